"""One shape for an RLlib checkpoint, whichever release wrote it. `eras.read` makes it.

A class or function is a `Record`, or the real thing if the checkpoint was read as trusted and it
imports. `records.name_of`, `short_name` and `lineage` work on both.
"""

import base64
import collections
import io
import zlib
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np
import tree
from gymnasium import spaces

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files import formats
from rllib_ckpt.reading.files.records import Record, fields_of, name_of, short_name
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.schema import AlgorithmExtras, Normalizer, Runner

T = TypeVar("T")

# RLlib's name for an algorithm, and how its classes have been named. Subclasses come first.
ALGORITHMS = {
    "APPO": "(?<![A-Z])APPO|AsyncPPO",
    "PPO": "PPO",
    "IMPALA": "IMPALA|Impala|VTrace",
    **{name: name for name in ("CQL", "TQC", "IQL", "SAC", "R2D2", "DQN", "SimpleQ", "BC")},
    **{name: name for name in ("MARWIL", "DreamerV3", "A2C", "A3C", "TD3", "DDPG", "PG")},
}


@dataclass
class Stats:
    """The running statistics of one leaf of an observation."""

    count: int
    mean: np.ndarray
    sum_of_squares: np.ndarray  # of the differences from the mean

    @classmethod
    def read(cls, saved: Any) -> "Stats":
        """Reads a `RunningStat` or its `to_state()`, of any release."""
        return cls(
            int(_field(saved, "num_pushes", "_n", "n")),
            unpack_array(_field(saved, "mean_array", "_M")),
            unpack_array(_field(saved, "sum_sq_diff_array", "std_array", "_S")),
        )

    def attributes(self) -> dict[str, Any]:
        """Returns the attributes of today's `RunningStat`, with arrays of their own."""
        return {
            "num_pushes": self.count,
            "num_pushes_delta": 0,
            "mean_array": np.array(self.mean),
            # The new stack merges this from each runner as the mean of its latest observations.
            # From zero, each merge would pull the mean towards zero.
            "mean_delta_array": np.array(self.mean),
            "sum_sq_diff_array": np.array(self.sum_of_squares),
            "sum_sq_diff_delta_array": np.zeros_like(self.mean),
        }

    def to_state(self) -> dict[str, Any]:
        """Returns what today's `RunningStat.from_state` takes."""
        found = self.attributes().items()
        return {key: _pack_array(v) if isinstance(v, np.ndarray) else v for key, v in found}


@dataclass
class Filter:
    """RLlib's `MeanStdFilter` as data.

    The old stack keeps one per policy, behind the preprocessor. The new one keeps one per agent.
    """

    demean: bool
    destd: bool
    clip: float | None
    stats: list[Stats]  # one per leaf, in dm-tree's order

    @classmethod
    def read(cls, saved: Any) -> "Filter":
        """Reads a `MeanStdFilter`, live or a record, or a connector's state for one.

        It takes the place of RLlib's `from_state`, which unpickles what a file holds.
        """
        stats = _field(saved, "running_stats", "rs")
        if not isinstance(stats, list) or not all(isinstance(each, dict) for each in stats):
            stats = tree.flatten(stats)
        return cls(
            _field(saved, "demean", "de_mean_to_zero"),
            _field(saved, "destd", "de_std_to_one"),
            _field(saved, "clip", "clip_by_value"),
            list(map(Stats.read, stats)),
        )

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [each.mean.shape for each in self.stats]

    def fill(self, live: Any, no_clip: float | None = None) -> None:
        """Puts it into a live `MeanStdFilter`, whose `clip` is `no_clip` if it is to have none."""
        running_stat = type(tree.flatten(live.running_stats)[0])
        filled = [running_stat() for _ in self.stats]
        for each, saved in zip(filled, self.stats, strict=True):
            vars(each).update(saved.attributes())
        live.running_stats = tree.unflatten_as(live.running_stats, filled)
        live.demean, live.destd, live.clip = self.demean, self.destd, self.clip or no_clip
        live.reset_buffer()

    def to_state(self) -> dict[str, Any]:
        """Returns one agent's part of the state of the new stack's connector."""
        return {
            "de_mean_to_zero": self.demean,
            "de_std_to_one": self.destd,
            "clip_by_value": self.clip,
            "running_stats": [each.to_state() for each in self.stats],
        }

    def is_like(self, *others: "Filter") -> bool:
        from rllib_ckpt.state.compare import compare  # not at the top: listings need no torch

        return not any(compare(asdict(self), asdict(other)) for other in others)

    def reordered(self, positions: np.ndarray | None) -> "Filter":
        """Returns the filter for flat observations whose values are taken from `positions`."""
        # The new stack's filter may also have come before the flattening.
        if positions is None or self.shapes != [positions.shape]:
            return self
        stats = [Stats(s.count, s.mean[positions], s.sum_of_squares[positions]) for s in self.stats]
        return replace(self, stats=stats)


@dataclass
class Connector:
    """One ConnectorV2: `cls(*args, **kwargs).set_state(state)`, with the state in today's form."""

    cls: Any
    args: tuple
    kwargs: dict[str, Any]
    state: Any

    def filters(self) -> dict[Hashable, Filter]:
        """Returns its filters by agent. None stands for the one agent of a single-agent run."""
        return {a: Filter.read(s) for a, s in self.state.items()} if self.is_filter else {}

    @property
    def is_filter(self) -> bool:
        """Whether its state is a filter's. A subclass's bases are not known without its code."""
        states = self.state.values() if isinstance(self.state, dict) else []
        return bool(states) and all(isinstance(s, dict) and "running_stats" in s for s in states)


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
    was_tensorflow: bool = False  # and `eras.read` has converted it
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
    normalizers_by_env: list[list[Normalizer]] = field(default_factory=list)
    env_to_module: Pipeline | None = None  # None: not saved
    module_to_env: Pipeline | None = None
    # What the files do not say, and actions depend on. Each names the setting that would say it.
    assumed: list[str] = field(default_factory=list)
    named: str | None = None  # the policy or module whose own folder the user gave

    def require_settings(self, how: str) -> None:
        """Raises if anything is `assumed`. `how` says how the caller takes settings."""
        if assumed := "; ".join(dict.fromkeys(self.assumed)):
            raise UsageError(
                f"{self.folder} does not record all that its actions depend on: {assumed}. "
                f"Pass what it was trained with as {how}."
            )

    def seats(self, group: Literal["train", "eval"] = "train") -> dict[str, set[str]]:
        """Returns the policies that have played each `str(agent)`, as far as that is recorded."""
        found: dict[str, set[str]] = {}
        for runner in self.extras["runners"].get(group, {}).values() if self.extras else ():
            for agent, policies in runner.get("seats", {}).items():
                found.setdefault(agent, set()).update(policies)
        return found

    def runners(self, group: Literal["train", "eval"] = "train") -> list[Runner]:
        """Returns what was saved of the runners that sample. Stock RLlib saves nothing of them."""
        return sampling(self.extras["runners"].get(group, {})) if self.extras else []

    def normalizers(self) -> list[Normalizer]:
        """Returns Gymnasium's normalising wrappers, with the statistics of all training envs."""
        return pooled(self.normalizers_by_env)

    def filters(self, module_id: str) -> dict[Hashable, Filter]:
        """Returns the filters behind which a module could act, by agent. None is any agent."""
        if saved := self.modules[module_id].filter:
            return {None: saved}
        connector = self._filter_connector()
        return connector.filters() if connector else {}

    def with_filters(self, filters: Mapping[Hashable, Filter]) -> "Checkpoint":
        """Returns a copy that has these filters, by policy on the old stack and else by agent."""
        modules = {
            key: replace(each, filter=filters.get(key, each.filter)) if each.filter else each
            for key, each in self.modules.items()
        }
        result = replace(self, modules=modules)
        if (connector := self._filter_connector()) and (pipeline := self.env_to_module):
            states = {a: each.to_state() for a, each in filters.items() if a in connector.state}
            changed = replace(connector, state=connector.state | states)
            listed = [changed if each is connector else each for each in pipeline.connectors]
            result.env_to_module = replace(pipeline, connectors=listed)
        return result

    def without_filter(self, module_id: str) -> "Checkpoint":
        """Returns a copy in which the module gets its observations unfiltered."""
        filters = self.filters(module_id).items()
        off = {agent: Filter(False, False, None, each.stats) for agent, each in filters}
        return self.with_filters({module_id: off[None]} | off if None in off else off)

    def _filter_connector(self) -> Connector | None:
        listed = self.env_to_module.connectors if self.env_to_module else []
        return next((each for each in listed if each.is_filter), None)


def sampling(by_index: Mapping[int, T]) -> list[T]:
    """Returns the values of the remote runners, or else the local one's, whose index is 0."""
    return [each for index, each in sorted(by_index.items()) if index] or list(by_index.values())


def pooled(of_envs: list[list[Normalizer]]) -> list[Normalizer]:
    """Returns the normalisers of one env that has seen all that these envs have."""
    return [_as_one(alike) for alike in zip(*filter(None, of_envs), strict=False)]


def _as_one(alike: tuple[Normalizer, ...]) -> Normalizer:
    if len(alike) == 1:
        return alike[0]
    counts = [each["count"] for each in alike]
    mean = np.average([each["mean"] for each in alike], axis=0, weights=counts)
    squares = [each["variance"] + (each["mean"] - mean) ** 2 for each in alike]
    variance = np.average(squares, axis=0, weights=counts)
    return {**alike[0], "mean": mean, "variance": variance, "count": sum(counts)}


def with_later_constants(weights: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    """Adds, from the `built` network's, the settings that today's torch keeps among the weights."""
    settings = "log_std_clip_param_const", "target_entropy"
    return {k: v for k, v in built.items() if k.endswith(settings)} | weights


def unpack_array(value: Any) -> np.ndarray:
    """Returns an array, which RLlib may have written as base64 of zlib of `.npy`."""
    if isinstance(value, str):
        value = formats.read(io.BytesIO(base64.b64decode(value)), "an array in the checkpoint")
    return np.asarray(value)


def _pack_array(array: np.ndarray) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(zlib.compress(buffer.getvalue())).decode()


def _field(saved: Any, *names: str) -> Any:
    """Returns a field by whichever of its names the release gave it."""
    fields = fields_of(saved)
    return fields[next((name for name in names if name in fields), names[0])]


def to_space(saved: Any) -> Any:
    """Returns the saved space, before any preprocessor, or a `Record` for an unknown kind."""
    fields = fields_of(saved)
    if "original_space" in fields:
        return to_space(fields["original_space"])
    if isinstance(saved, dict):  # RLlib's own form
        if not isinstance(saved["space"], str):
            return to_space(saved["space"])
        kind = saved["space"].title().replace("-", "").replace("_", "")
        other = Record(f"ray.rllib.utils.spaces.{kind}", (), saved)
        return _BUILDERS[kind](fields) if kind in _BUILDERS else other
    if name_of(saved).startswith(("gym.spaces.", "gymnasium.spaces.")):
        return _BUILDERS.get(short_name(saved), lambda _: saved)(fields)
    return saved


def is_space(value: Any) -> bool:
    """Tells whether `value` is the record of a space that `to_space` can rebuild."""
    return (
        isinstance(value, Record)
        and value.name.startswith(("gym.spaces.", "gymnasium.spaces."))
        and value.args is not None
        and short_name(value) in _BUILDERS
    )


def _box(fields: dict) -> spaces.Box:
    low, high = unpack_array(fields["low"]), unpack_array(fields["high"])
    kind: Any = np.dtype(fields.get("dtype", low.dtype))
    return spaces.Box(low.astype(kind), high.astype(kind), low.shape, kind)


def _multi_discrete(fields: dict) -> spaces.MultiDiscrete:
    nvec = unpack_array(fields["nvec"])
    return spaces.MultiDiscrete(nvec, fields.get("dtype", nvec.dtype), start=fields.get("start"))


def _parts(kind: type, fields: dict) -> Any:
    saved = fields["spaces"]
    if kind is spaces.Tuple:
        parts: Any = [to_space(part) for part in saved]
    else:  # an OrderedDict, since gymnasium would sort the keys of a plain one
        parts = collections.OrderedDict((key, to_space(part)) for key, part in saved.items())
    values = parts if kind is spaces.Tuple else parts.values()
    if all(isinstance(part, spaces.Space) for part in values):
        return kind(parts)
    return Record(name_of(kind), (), {"spaces": parts})


_BUILDERS = {
    "Box": _box,
    "Discrete": lambda fields: spaces.Discrete(fields["n"], start=fields.get("start", 0)),
    "MultiDiscrete": _multi_discrete,
    "MultiBinary": lambda fields: spaces.MultiBinary(fields["n"]),
    "Tuple": lambda fields: _parts(spaces.Tuple, fields),
    "Dict": lambda fields: _parts(spaces.Dict, fields),
}
