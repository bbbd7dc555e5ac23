"""What the steps of one `load_algorithm` share."""

import dataclasses
import re
import types
from typing import Any

from rllib_ckpt.errors import CheckpointError, UsageError, logger, printable
from rllib_ckpt.reading.files.records import Record, fields_of
from rllib_ckpt.reading.releases.stacks import old_inference
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.checkpointer import PolicyChange
from rllib_ckpt.rllib.pickling.pickler import instances_in
from rllib_ckpt.serving.stock_classes import is_rllibs

# From this release on, RLlib's own classes and states are those of the installed one.
_FIRST_CURRENT = (2, 49)
_OVERRIDES = {"callbacks_class": "callbacks=...", "policies": "policies={id: PolicySpec(MyPolicy)}"}
# Keys of a state that hold a setting, and that setting.
STATE_SETTINGS = {
    "policy_mapping_fn": "policy_mapping_fn",
    "eval_policy_mapping_fn": "policy_mapping_fn",
    "agent_to_module_mapping_fn": "policy_mapping_fn",
    "is_policy_to_train": "policies_to_train",
    "should_module_be_updated": "policies_to_train",
    "current_kl_coeff": "kl_coeff",
}
_RATE = re.compile(r"(\w+_)?lr(_schedule)?|optimization")
_CONVERTED = "its weights are converted from TensorFlow to torch, and the optimizer starts afresh"
HOW_TO_SET = "overrides such as model={...} (--set KEY=VALUE)"


@dataclasses.dataclass
class Job:
    checkpoint: Checkpoint  # with the overrides merged into its config
    overrides: dict[str, Any]  # by today's names
    trusted: bool = False
    is_safe_to_unpickle: bool = True  # whether `restore` may read the files
    notes: list[str] = dataclasses.field(default_factory=list)  # for the log
    missing: dict[str, list[Record]] = dataclasses.field(default_factory=dict)  # by setting
    policy_change: PolicyChange = dataclasses.field(default_factory=PolicyChange)

    def __post_init__(self) -> None:
        if self.checkpoint.was_tensorflow:
            self.overrides.pop("framework_str", None)  # which told what it was

    @property
    def is_current(self) -> bool:
        """Whether the checkpoint's classes and states are those of the installed RLlib."""
        parts = str(self.checkpoint.ray_version).split(".")[:2]
        release = tuple(int(part) for part in parts if part.isdigit())
        is_whole = self.checkpoint.era in ("component tree", "policy folders")
        return is_whole and release >= _FIRST_CURRENT and not self.checkpoint.was_tensorflow

    @property
    def is_without_env(self) -> bool:
        return "env" in self.overrides and self.overrides["env"] is None

    @property
    def is_without_data(self) -> bool:
        return "input_" in self.overrides and self.overrides["input_"] is None

    @property
    def has_new_rate(self) -> bool:
        return any(_RATE.fullmatch(key) for key in self.overrides)

    @property
    def specified(self) -> set[str]:
        """The policies for which the user has passed a spec, and not only the id."""
        given = fields_of(self.overrides.get("policies"))
        return {key for key, spec in given.items() if spec is not None}

    @property
    def worker(self) -> dict[str, Any]:
        """The saved state of the old stack's local worker, which is later than the config."""
        return fields_of(self.checkpoint.state.get("worker"))

    def log(self, heading: str) -> None:
        notes = dict.fromkeys([_CONVERTED] * self.checkpoint.was_tensorflow + self.notes)
        logger.info("%s", "\n- ".join(map(printable, [heading, *notes])))

    def refuse_lost(self, lost: list[tuple[str, str]]) -> None:
        """Raises if anything is `lost`: what the run had, with the override that settles it."""
        if lost:
            raise UsageError(
                f"The run of {self.checkpoint.folder} would not go on as it was:",
                *(f"{what}: pass {override}." for what, override in dict.fromkeys(lost)),
            )

    def saved_kl(self, policy_id: str) -> float | None:
        """Returns an old-stack policy's KL coefficient. Ray 1.x has it only in its statistics."""
        last_used = old_inference.learner_stats(self.checkpoint, policy_id).get("cur_kl_coeff")
        return self.checkpoint.modules[policy_id].state.get("current_kl_coeff", last_used)

    def without_settings(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns a saved state less the settings that the config has a better value for."""
        kept = {key: value for key, value in state.items() if key not in STATE_SETTINGS}
        for key in state.keys() & STATE_SETTINGS.keys():
            value, setting = state[key], STATE_SETTINGS[key]
            if key == "is_policy_to_train" and isinstance(ids := trained_by(value), list):
                value = ids
            if value is None or setting in self.overrides:
                continue
            if not (records := records_in(value)):
                kept[key] = value
            elif not is_rllibs(value):  # the run may have replaced the config's, as a league does
                self.missing[setting] = records
        self.refuse_missing()
        return kept

    def refuse_missing(self) -> None:
        """Raises if a setting needs a `missing` class, and names the override that replaces it."""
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
    """Returns what could not be rebuilt within `value`, even in a closure or a class's methods."""
    return instances_in(value, Record)


def trained_by(function: Any) -> Any:
    """Returns the ids in RLlib's function for `policies_to_train`, if it cannot run here.

    Anything else is returned as it is.
    """
    if not (isinstance(function, Record) and is_rllibs(function)):
        return function
    return next((sorted(ids, key=str) for ids in closure_of(function) if type(ids) is set), None)


def closure_of(function: object) -> list[Any]:
    """Returns the values in the closure of a function that is a record."""
    found: list[Any] = []
    for cell in fields_of(function).get("__closure__") or ():
        if isinstance(cell, Record):
            found += cell.args or ()
        elif cell != types.CellType():
            found.append(cell.cell_contents)
    return found
