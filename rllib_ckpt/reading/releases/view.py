"""One shape for an RLlib checkpoint, whichever release wrote it. `eras.read` makes it.

A class or function is a `Record`, or the real thing if the checkpoint was read as trusted and it
imports. `records.name_of`, `short_name` and `lineage` work on both.
"""

import base64
import io
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files import formats
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.schema import AlgorithmExtras


@dataclass
class Stats:
    """The running statistics of one leaf of an observation."""

    count: int
    mean: np.ndarray
    sum_of_squares: np.ndarray  # of the differences from the mean

    @classmethod
    def read(cls, saved: Any) -> "Stats":
        """From a `RunningStat` or its `to_state()`, of any release."""
        fields = fields_of(saved)

        def get(*names: str) -> Any:
            return fields[next((name for name in names if name in fields), names[0])]

        return cls(
            int(get("num_pushes", "_n", "n")),
            unpack_array(get("mean_array", "_M")),
            unpack_array(get("sum_sq_diff_array", "std_array", "_S")),
        )

    def to_state(self) -> dict[str, Any]:
        """What today's `RunningStat.from_state` takes."""
        return {
            "num_pushes": self.count,
            "num_pushes_delta": 0,
            "mean_array": _pack_array(self.mean),
            # The new stack merges this from each runner as the mean of its latest observations.
            # From zero, each merge would pull the mean towards zero.
            "mean_delta_array": _pack_array(self.mean),
            "sum_sq_diff_array": _pack_array(self.sum_of_squares),
            "sum_sq_diff_delta_array": _pack_array(np.zeros_like(self.mean)),
        }


@dataclass
class Filter:
    """The old stack's `MeanStdFilter`. It sees the observation after the preprocessor."""

    demean: bool
    destd: bool
    clip: float | None
    stats: list[Stats]  # one per leaf, in dm-tree's order


@dataclass
class Connector:
    """One ConnectorV2: `cls(*args, **kwargs).set_state(state)`, with the state in today's form."""

    cls: Any
    args: tuple
    kwargs: dict[str, Any]
    state: Any


@dataclass
class Pipeline:
    """A ConnectorV2 pipeline. Its input spaces are the env's; in multi-agent, dicts by agent."""

    observation_space: Any
    action_space: Any
    connectors: list[Connector]
    folder: str  # where it lies in the checkpoint
    is_ordered: bool = True  # early releases did not record the order of the user's connectors


@dataclass
class Module:
    """One policy of the old stack, or one RLModule of the new.

    Spaces are gymnasium's, or a `Record` for any other kind. On the old stack, the observation
    space is the env's, before the preprocessor. On the new, it is the one the module sees.
    """

    cls: Any  # on the old stack perhaps a str, the name under which RLlib registers the policy
    observation_space: Any
    action_space: Any
    weights: dict[str, Any]  # numpy arrays, or torch tensors
    optimizers: dict[str, dict] = field(default_factory=dict)  # `state_dict()`s, in order
    # Old stack: the policy's whole config, with the names of `Checkpoint.config`.
    config: dict[str, Any] = field(default_factory=dict)
    filter: Filter | None = None
    connectors: list[str] = field(default_factory=list)  # old stack: their names, agent's first
    state: dict[str, Any] = field(default_factory=dict)  # old stack: the policy's state as saved
    # New stack: the other arguments of `cls`, such as `model_config` and `catalog_class`.
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class Checkpoint:
    """An algorithm, or a single policy or module that was saved on its own."""

    folder: Folder
    stack: Literal["old", "new"]
    modules: dict[str, Module]
    era: str = ""
    ray_version: str | None = None
    framework: str = "torch"
    algorithm: str | None = None  # RLlib's name for it, such as "PPO", also for a subclass
    variant: str = ""  # the letters before that in its class's name, as in MAPPO
    algorithm_class: Any = None
    # By today's attribute names of `AlgorithmConfig`. What is absent has today's default.
    config: dict[str, Any] = field(default_factory=dict)
    saved_config: dict[str, Any] = field(default_factory=dict)  # with nothing inferred or given
    iteration: int | None = None
    # By the old stack's names: "num_env_steps_sampled", "num_env_steps_trained" and so on.
    counters: dict[str, int] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # the algorithm's own state as saved
    extras: AlgorithmExtras | None = None  # in a checkpoint of ours
    env_to_module: Pipeline | None = None  # None: not saved
    module_to_env: Pipeline | None = None
    # What the files do not say, and actions depend on. Each names the setting that would say it.
    assumed: list[str] = field(default_factory=list)
    named: str | None = None  # the policy or module whose own folder the user gave

    def require_settings(self, how: str) -> None:
        """Raise if anything is `assumed`. `how` is the way in which the caller takes settings."""
        if assumed := "; ".join(dict.fromkeys(self.assumed)):
            raise UsageError(
                f"{self.folder} does not record all that its actions depend on: {assumed}. "
                f"Pass what it was trained with as {how}."
            )

    def seats(self, group: Literal["train", "eval"] = "train") -> dict[str, set[str]]:
        """By `str(agent)`, the policies that have played it. Empty if that is not recorded."""
        found: dict[str, set[str]] = {}
        for runner in self.extras["runners"].get(group, {}).values() if self.extras else ():
            for agent, policies in runner.get("seats", {}).items():
                found.setdefault(agent, set()).update(policies)
        return found


def with_later_constants(weights: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    """Later releases keep a setting among the weights. It comes from the `built` network's."""
    return {k: v for k, v in built.items() if k.endswith("log_std_clip_param_const")} | weights


def unpack_array(value: Any) -> np.ndarray:
    """RLlib writes an array as base64 of zlib of `.npy`."""
    if isinstance(value, str):
        value = formats.read(io.BytesIO(base64.b64decode(value)), "an array in the checkpoint")
    return np.asarray(value)


def _pack_array(array: np.ndarray) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(zlib.compress(buffer.getvalue())).decode()
