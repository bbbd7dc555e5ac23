"""What a restore does with one thing that the checkpoint or the script has."""

from typing import Literal, NamedTuple

Outcome = Literal["restored", "edited", "new", "dropped"]


class Finding(NamedTuple):
    outcome: Outcome
    name: str  # as `renamed` and `start_fresh` take it
    detail: str = ""
    refusal: str = ""  # why the restore raises instead, and what to do
