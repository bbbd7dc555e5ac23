"""`rllib-ckpt evaluate --all`: every checkpoint of a run, on the same seeds."""

import math
from pathlib import Path
from typing import Any

from rllib_ckpt.api import tables
from rllib_ckpt.api.evaluating.evaluate import evaluate
from rllib_ckpt.api.evaluating.outcome import Evaluation
from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.reading import newest, overview
from rllib_ckpt.reading.listing import Entry
from rllib_ckpt.storage.location import locate


def rank(
    path: str, video: Path | None, options: dict[str, Any]
) -> tuple[list[Evaluation], dict[str, str]]:
    """The best first, and why each of the others was not played. `options` are `evaluate`'s."""
    played, skipped = [], {}
    for entry in _agents(overview.entries_at(locate(path))):
        if not entry.place.exists():
            continue  # a live run has pruned it meanwhile
        if faults := newest.faults(entry.place, buffers=False):
            skipped[str(entry.place)] = entry.problem or str(faults[0])
        else:
            played.append((evaluate(entry.place, **options), entry.place))
    if not played:
        raise CheckpointError(f"No checkpoint in {path} is good:", *skipped.values())
    played.sort(key=lambda pair: -math.inf if math.isnan(pair[0].mean) else pair[0].mean)
    played.reverse()  # of equals, the later one has trained for longer
    if video:
        evaluate(played[0][1], video=video, **{**options, "episodes": 1})
    return [evaluation for evaluation, _ in played], skipped


def text(path: str, ranked: list[Evaluation], skipped: dict[str, str]) -> str:
    prefix = f"{locate(path)}/"
    rows = [["rank", "checkpoint", "iteration", "steps", "mean return", "standard error"]]
    for place, each in enumerate(ranked, 1):
        error = None if math.isnan(each.standard_error) else each.standard_error
        counts = tables.number(each.iteration, "d"), tables.number(each.steps)
        name = each.checkpoint.removeprefix(prefix)
        rows.append([str(place), name, *counts, tables.score(each.mean), tables.score(error)])
    notes = [f"Not played: {name.removeprefix(prefix)}: {why}" for name, why in skipped.items()]
    notes.append(f"All played the same seeds. The best is {ranked[0].checkpoint}")
    return "\n".join([tables.table(rows, left=[1]), "", *map(printable, notes)])


def _agents(entries: list[Entry]) -> list[Entry]:
    """A lone module that lies beside a run's checkpoints has no iteration, and names no env."""
    return [e for e in entries if e.iteration >= 0 or not e.is_usable] or entries
