"""What the steps of one `load_algorithm` share."""

import dataclasses
from typing import Any

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.records import Record, name_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.checkpointer import PolicyChange
from rllib_ckpt.rllib.ray_internals.other_python import instances_in

# From this release on, RLlib's own classes and states are those of the installed one.
_FIRST_CURRENT = (2, 49)
_OVERRIDES = {"callbacks_class": "callbacks=...", "policies": "policies={id: PolicySpec(MyPolicy)}"}


@dataclasses.dataclass
class Job:
    checkpoint: Checkpoint  # with the overrides merged into its config
    overrides: dict[str, Any]  # by today's names
    notes: list[str] = dataclasses.field(default_factory=list)  # for the warning
    missing: dict[str, list[Record]] = dataclasses.field(default_factory=dict)  # by setting
    policy_change: PolicyChange = dataclasses.field(default_factory=PolicyChange)

    @property
    def is_current(self) -> bool:
        parts = str(self.checkpoint.ray_version).split(".")[:2]
        release = tuple(int(part) for part in parts if part.isdigit())
        is_whole = self.checkpoint.era in ("component tree", "policy folders")
        return is_whole and release >= _FIRST_CURRENT

    @property
    def is_without_env(self) -> bool:
        return "env" in self.overrides and self.overrides["env"] is None

    def refuse_missing(self) -> None:
        """Name each class that a setting needs, with the override that replaces it."""
        lines = []
        for key, records in self.missing.items():
            override = _OVERRIDES.get(key, f"{key.strip('_')}=...")
            lines.append(f"{self._cause(records)}: pass `{override}` to replace it.")
        if lines:
            raise CheckpointError(
                "The checkpoint needs what cannot be imported or run here:", *lines
            )

    def _cause(self, records: list[Record]) -> str:
        reasons = self.checkpoint.folder.findings.missing
        for record in records:
            if record.name in reasons:
                return f"{record.name} ({reasons[record.name]})"
            if isinstance(code := record.fields.get("__code__"), Record):
                return f"{record.name} ({reasons.get(code.name)})"
            for base in record.fields.get("__bases__", ()):
                if isinstance(base, Record):
                    return f"{record.name}, a subclass of {self._cause([base])}"
        return records[0].name


def records_in(value: Any) -> list[Record]:
    """What could not be rebuilt within `value`, even in a closure or a class's methods."""
    return instances_in(value, Record)


def is_rllibs(value: Any) -> bool:
    """Whether a class or function, or the name of one, is RLlib's own."""
    return (value if isinstance(value, str) else name_of(value)).startswith("ray.")
