"""Replay buffers, whole: the data, its priorities and the sampler's generator.

Their attributes are taken directly. Stock's `get_state` is slow, and leaves out the generator.
"""

import functools
import itertools
import re
from collections import defaultdict, deque

import gymnasium as gym
import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, logger
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ordering import OrderedEpisode
from rllib_ckpt.rllib.parts import baseline, data, ownership, scopes
from rllib_ckpt.rllib.plans import Commit, RestorePlan
from rllib_ckpt.rllib.ray_internals import compat, pickling, versions
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, ReplayBuffer
from rllib_ckpt.state import columns
from rllib_ckpt.state.attributes import declared, excluded
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.merging import is_trainable
from rllib_ckpt.state.tree import PLAIN, attributes, leaves
from rllib_ckpt.storage.reader import Source

SETTING = "store_buffer_in_checkpoints"
# Where an Algorithm holds its buffer. The second is DreamerV3's.
NAMES = ("local_replay_buffer", "replay_buffer")

_FROM_CONFIG = re.compile(
    r"capacity|batch_(size_B|length_T)|_alpha|storage_unit|_?metrics.*|.*_timer|underlying_.*"
    r"|prioritized_replay_.*|replay_(?!buffers).*"
)
_SAMPLED = 100
_BY_FIELD = re.compile(r".*Episode|InfiniteLookbackBuffer|(Sample|MultiAgent)Batch|.*SegmentTree")


def of(algorithm: Algorithm) -> dict[str, ReplayBuffer]:
    """The buffers in use, by attribute. Offline algorithms inherit one that stays empty."""
    if compat.is_new_stack(algorithm.config) and algorithm.config.is_offline:
        return {}
    found = {name: getattr(algorithm, name, None) for name in NAMES}
    return {name: b for name, b in found.items() if compat.is_a(b, "ReplayBufferInterface")}


def are_stored(config: AlgorithmConfig) -> bool:
    return bool(getattr(config, SETTING, False)) or options_of(config).exact_resume


def stored(algorithm: Algorithm) -> dict[str, ReplayBuffer]:
    return of(algorithm) if are_stored(algorithm.config) else {}


def capture(algorithm: Algorithm) -> dict[str, schema.Buffer]:
    return {name: encode(buffer) for name, buffer in stored(algorithm).items()}


def read(algorithm: Algorithm, source: Source) -> dict[str, schema.Buffer]:
    files = {name: f"{name}.pkl" for name in stored(algorithm)}
    return {n: pickling.read(source, file) for n, file in files.items() if file in source.names}


def record_baselines(algorithm: Algorithm) -> None:
    for buffer in stored(algorithm).values():
        owners = {"buffer": buffer} if ownership.is_users(buffer) else {}
        baseline.record(scopes.of_parts(buffer, algorithm.config, owners))


def prepare(algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
    """One commit for each buffer that the state holds. They cannot be undone."""
    commits: list[Commit] = []
    files = plan.extras.get("buffers", {}) if plan.extras else {}
    for name, buffer in stored(algorithm).items():
        if name in files:
            saved = unpickled(files[name])
        elif name in plan.state and plan.origin != "partial":  # stock's slot, on the old stack
            (filled := empty_like(algorithm, name)).set_state(copy_of(plan.state[name]))
            saved = encode(filled)
        else:
            continue
        commits.append(functools.partial(install, buffer, decode(algorithm, name, saved)))
    return commits


def unpickled(saved: schema.Pickled | schema.Buffer) -> schema.Buffer:
    found = pickling.loads(saved) if isinstance(saved, bytes) else saved
    return schema.parse(schema.Buffer, found, "The replay buffer")


def seed(algorithm: Algorithm) -> None:
    """Stock leaves this generator unseeded, so that no two runs with one seed agree."""
    for buffer in of(algorithm).values():
        if algorithm.config.seed is not None and hasattr(buffer, "rng"):
            buffer.rng = np.random.default_rng(algorithm.config.seed)


def encode(buffer: ReplayBuffer) -> schema.Buffer:
    saved: schema.Buffer = {
        "class": type(buffer).__name__,
        "capacity": buffer.capacity,
        "ray": versions.RAY,
        "columns": columns.encode(contents(buffer), _treatment),
    }
    if built := baseline.of(buffer).starts.get("buffer"):
        saved["starts"] = {name: repr(start.outline) for name, start in built.items()}
        saved["settings"] = baseline.of(buffer).digest
    if versions.COUNTS_ARE_METRICS and hasattr(buffer, "metrics"):
        saved["metrics"] = buffer.metrics.get_state()
    return saved


def decode(algorithm: Algorithm, name: str, saved: schema.Buffer) -> schema.Buffer:
    fields, live = columns.decode(saved["columns"]), getattr(algorithm, name)
    if ("episodes" in fields) != hasattr(live, "episodes"):
        raise CheckpointError(f"A saved {saved['class']} cannot fill a {type(live).__name__}.")
    if saved["ray"] != versions.RAY:
        for episode in fields.get("episodes", ()):
            _renew(episode)
    if (saved["class"], saved["capacity"]) != (type(live).__name__, live.capacity):
        logger.warning(
            "The replay buffer's class or capacity has changed. Its data is added anew, without "
            "priorities."
        )
        _add_again(other := empty_like(algorithm, name), fields)
        fields = {key: value for key, value in contents(other).items() if key != "rng"}
    else:
        for attribute in _from_config(live, saved):
            fields.pop(attribute, None)
    return {**saved, "columns": fields}


def install(buffer: ReplayBuffer, decoded: schema.Buffer) -> None:
    _fill(buffer, decoded["columns"])
    if "metrics" in decoded and versions.COUNTS_ARE_METRICS:
        buffer.metrics.set_state(decoded["metrics"])


def empty_like(algorithm: Algorithm, name: str) -> ReplayBuffer:
    if name == "local_replay_buffer":
        return algorithm._create_local_replay_buffer_if_necessary(algorithm.config)
    like = getattr(algorithm, name)
    shape = {"batch_size_B": like.batch_size_B, "batch_length_T": like.batch_length_T}
    return type(like)(capacity=like.capacity, **shape)


def contents(buffer: ReplayBuffer) -> schema.Attributes:
    fields, users, left_out = {}, ownership.own_values(buffer), _left_out(buffer)
    for name, value in attributes(buffer).items():
        if name == "replay_buffers":
            fields[name] = {policy_id: contents(each) for policy_id, each in value.items()}
        elif name in users and ownership.is_users(buffer):
            if name not in left_out:
                fields[name] = dict(value) if isinstance(value, defaultdict) else value
        elif not (_FROM_CONFIG.fullmatch(name) or callable(value) or name.startswith("_ckpt")):
            fields[name] = dict(value) if isinstance(value, defaultdict) else value
    return fields


def _left_out(buffer: ReplayBuffer) -> set[str]:
    """The user's attributes that are not saved. The others may be its data, so size is no bar."""
    if not ownership.is_users(buffer):
        return set()
    users, built = ownership.own_values(buffer), baseline.of(buffer).starts.get("buffer")
    code = {name for name, value in users.items() if callable(value) and not is_trainable(value)}
    handles = {n for n, v in users.items() if type(v) not in PLAIN and not _pickles(v)} - code
    left_out = {*code, *handles, *excluded(buffer)}
    if built is not None and any(n not in built or built[n].value is None for n in handles):
        left_out |= {name for name, value in users.items() if isinstance(value, bool)}
    return left_out - set(declared(buffer))


def _pickles(value: object) -> bool:
    """A long sequence is judged by its first items."""
    if isinstance(value, list | deque):
        value = list(itertools.islice(value, _SAMPLED))
    return data.pickles(value, {})


def _from_config(live: ReplayBuffer, saved: schema.Buffer) -> list[str]:
    """The user's attributes that a changed setting builds otherwise, and those excluded."""
    built = baseline.of(live)
    now = {name: repr(start.outline) for name, start in built.starts.get("buffer", {}).items()}
    then = saved.get("starts", {}) if saved.get("settings") != built.digest else {}
    return [*(name for name, text in then.items() if now.get(name, text) != text), *excluded(live)]


def _renew(episode: object) -> None:
    """What a lookback buffer derives from its space has had several names."""
    singles = getattr(episode, "agent_episodes", {None: episode}).values()
    for _, value in leaves([attributes(each) for each in (episode, *singles)]):
        if compat.is_a(value, "InfiniteLookbackBuffer"):
            vars(value).pop("space_struct", None)
            value.space = value.space


def _fill(buffer: ReplayBuffer, fields: schema.Attributes) -> None:
    for name, value in fields.items():
        live = getattr(buffer, name, None)
        if not isinstance(live, defaultdict):
            setattr(buffer, name, value)
            continue
        live.clear()
        if name == "replay_buffers":
            for policy_id, each in value.items():
                _fill(live[policy_id], each)
        else:
            live.update(value)


def _add_again(buffer: ReplayBuffer, fields: schema.Attributes) -> None:
    for episode in fields.get("episodes", ()):
        buffer.add(episode)
    items, oldest = fields.get("_storage", []), fields.get("_next_idx", 0)
    for item in items[oldest:] + items[:oldest]:
        buffer._add_single_batch(item)
    for policy_id, each in fields.get("replay_buffers", {}).items():
        _add_again(buffer.replay_buffers[policy_id], each)
        buffer._num_added = fields["_num_added"]


@functools.cache
def _treatment(kind: type) -> str | None:
    if issubclass(kind, gym.Space):  # every episode holds deep copies of the same spaces
        return "shared"
    known = compat.is_stock(kind) and _BY_FIELD.fullmatch(kind.__name__)
    return "fields" if known or kind is OrderedEpisode else None
