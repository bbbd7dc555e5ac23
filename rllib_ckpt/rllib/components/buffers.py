"""Replay buffers, whole: the data, its priorities and the sampler's generator.

Their attributes are taken directly. Stock's `get_state` is slow, and leaves out the generator.
"""

import functools
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, logger
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.components import buffer_files, buffer_lists
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ordering import OrderedEpisode
from rllib_ckpt.rllib.parts import baseline, data, ownership, scopes
from rllib_ckpt.rllib.plans import Commit, RestorePlan
from rllib_ckpt.rllib.ray_internals import compat, origins, pickling, versions
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, ReplayBuffer
from rllib_ckpt.state import columns
from rllib_ckpt.state.attributes import declared, excluded
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.merging import is_trainable
from rllib_ckpt.state.tree import PLAIN, attributes, leaves
from rllib_ckpt.storage.commit import Draft
from rllib_ckpt.storage.reader import Source
from rllib_ckpt.storage.segments import Previous, SegmentWriter

SETTING = "store_buffer_in_checkpoints"
# Where an Algorithm holds its buffer. The second is DreamerV3's.
NAMES = ("local_replay_buffer", "replay_buffer")

_FROM_CONFIG = re.compile(
    r"capacity|batch_(size_B|length_T)|_alpha|storage_unit|_?metrics.*|.*_timer|underlying_.*"
    r"|prioritized_replay_.*|replay_(?!buffers).*"
)
_SAMPLED = 100
_SMALL = 1 << 23  # bytes, of which a second copy does not matter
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
    """Each in one piece, for a copy in memory."""
    return {name: _encode(buffer, contents(buffer)) for name, buffer in stored(algorithm).items()}


def are_small(algorithm: Algorithm) -> bool:
    """Too small for a segment. The size of a user's own class is unknown."""
    return not any(
        ownership.is_users(buffer) or buffer_lists.take_out(buffer, contents(buffer))
        for buffer in stored(algorithm).values()
    )


def write(algorithm: Algorithm, draft: Draft) -> None:
    # Only a durable draft becomes the checkpoint itself. Any other is copied, or thrown away.
    is_linked = draft.durable and algorithm._storage is None
    writer = SegmentWriter(draft, checkpointer_of(algorithm).linkable if is_linked else None)
    for name, buffer in stored(algorithm).items():
        fields = contents(buffer)
        lists = buffer_lists.take_out(buffer, fields)
        saved = _encode(buffer, fields)
        if lists:
            saved["lists"] = [buffer_files.write_list(writer, name, e, _treatment) for e in lists]
        pickling.write(draft, f"{name}.pkl", saved)


def read(algorithm: Algorithm, source: Source) -> dict[str, schema.Buffer]:
    found = {}
    for name in stored(algorithm):
        if f"{name}.pkl" in source.names:
            saved = unpickled(pickling.read(source, f"{name}.pkl"))
            found[name] = buffer_files.unread(saved, source)
    if origins.is_overridden(algorithm, "set_state", "__setstate__"):  # which may keep the state
        return {name: buffer_files.in_memory(saved) for name, saved in found.items()}
    return found


def record_baselines(algorithm: Algorithm) -> None:
    for buffer in stored(algorithm).values():
        owners = {"buffer": buffer} if ownership.is_users(buffer) else {}
        baseline.record(scopes.of_parts(buffer, algorithm.config, owners))


def prepare(algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
    """One commit for each buffer that the state holds. They cannot be undone."""
    commits: list[Commit] = []
    files = plan.extras.get("buffers", {}) if plan.extras else {}
    for name in stored(algorithm):
        if name in files:
            saved = unpickled(files[name])
        elif name in plan.state and plan.origin != "partial":  # stock's slot, on the old stack
            (filled := empty_like(algorithm, name)).set_state(copy_of(plan.state[name]))
            saved = _encode(filled, contents(filled))
        else:
            continue
        commits.append(_prepare(algorithm, name, saved, plan))
    return commits


def unpickled(saved: schema.Pickled | schema.Buffer) -> schema.Buffer:
    found = pickling.loads(saved) if isinstance(saved, bytes) else saved
    return schema.parse(schema.Buffer, found, "The replay buffer")


def seed(algorithm: Algorithm) -> None:
    """Stock leaves this generator unseeded, so that no two runs with one seed agree."""
    for buffer in of(algorithm).values():
        if algorithm.config.seed is not None and hasattr(buffer, "rng"):
            buffer.rng = np.random.default_rng(algorithm.config.seed)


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


def _encode(buffer: ReplayBuffer, fields: schema.Attributes) -> schema.Buffer:
    saved: schema.Buffer = {
        "class": type(buffer).__name__,
        "capacity": buffer.capacity,
        "ray": versions.RAY,
        "columns": columns.encode(fields, _treatment),
    }
    if built := baseline.of(buffer).starts.get("buffer"):
        saved["starts"] = {name: repr(start.outline) for name, start in built.items()}
        saved["settings"] = baseline.of(buffer).digest
    if versions.COUNTS_ARE_METRICS and hasattr(buffer, "metrics"):
        saved["metrics"] = buffer.metrics.get_state()
    return saved


def _prepare(algorithm: Algorithm, name: str, saved: schema.Buffer, plan: RestorePlan) -> Commit:
    fields, live = columns.decode(saved["columns"]), getattr(algorithm, name)
    if ("episodes" in fields) != hasattr(live, "episodes"):
        raise CheckpointError(f"A saved {saved['class']} cannot fill a {type(live).__name__}.")
    for episode in fields.get("episodes", ()):
        _renewed(episode, saved)
    lists, later = saved.get("lists", []), []
    if (saved["class"], saved["capacity"]) != (type(live).__name__, live.capacity):
        fields = _added_anew(empty_like(algorithm, name), fields, saved)
    else:
        for attribute in _from_config(live, saved):
            fields.pop(attribute, None)
        lists = [each for each in lists if each["path"][0] in fields]
        if _needs_room(name, live, lists, plan):
            later = lists
            _prove_readable(lists, saved)
        else:
            _read_lists(fields, lists, saved)

    def commit() -> None:
        for each in later:
            buffer_lists.free(live, each["path"])
        _read_lists(fields, later, saved)
        _fill(live, fields)
        if "metrics" in saved and versions.COUNTS_ARE_METRICS:
            live.metrics.set_state(saved["metrics"])
        if files := buffer_files.files_of(lists):
            checkpointer_of(algorithm).linkable = Previous(files[0].source.origin, is_flushed=False)

    return commit


def _needs_room(
    name: str, live: ReplayBuffer, lists: list[schema.BufferList], plan: RestorePlan
) -> bool:
    """Whether the live data is to be freed before the saved data is read."""
    files = buffer_files.files_of(lists)
    if plan.extras is None or sum(file.entry["size"] for file in files) < _SMALL:
        return False
    is_filled = len(live) > plan.extras["buffer_sizes"][name] / 10
    return is_filled and buffer_files.can_hold_open(files)


def _prove_readable(lists: list[schema.BufferList], saved: schema.Buffer) -> None:
    """Read everything and keep nothing, so that reading it again cannot fail."""
    for file in buffer_files.files_of(lists):
        file.hold_open()
    for each in lists:
        deque(_items(each, saved), maxlen=0)


def _read_lists(
    fields: schema.Attributes, lists: list[schema.BufferList], saved: schema.Buffer
) -> None:
    for each in lists:
        items = buffer_lists.at(fields, each["path"])
        items.clear()  # a commit that Ctrl-C has cut short is repeated
        with columns.no_collection():
            items.extend(_items(each, saved))


def _items(part: schema.BufferList, saved: schema.Buffer) -> Iterator[Any]:
    items = buffer_files.items_of(part)
    if part["path"] == ("episodes",):
        return (_renewed(episode, saved) for episode in items)
    return items


def _added_anew(
    buffer: ReplayBuffer, fields: schema.Attributes, saved: schema.Buffer
) -> schema.Attributes:
    logger.warning(
        "The replay buffer's class or capacity has changed. Its data is added anew, without "
        "priorities."
    )
    for each in saved.get("lists", []):
        if each["path"] == ("episodes",):  # which the buffer copies, so one at a time
            fields["episodes"] = _items(each, saved)
        else:
            _read_lists(fields, [each], saved)
    _add_again(buffer, fields)
    return {key: value for key, value in contents(buffer).items() if key != "rng"}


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


def _renewed(episode: object, saved: schema.Buffer) -> object:
    """What a lookback buffer derives from its space has had several names."""
    if saved["ray"] == versions.RAY:
        return episode
    singles = getattr(episode, "agent_episodes", {None: episode}).values()
    for _, value in leaves([attributes(each) for each in (episode, *singles)]):
        if compat.is_a(value, "InfiniteLookbackBuffer"):
            vars(value).pop("space_struct", None)
            value.space = value.space
    return episode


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
