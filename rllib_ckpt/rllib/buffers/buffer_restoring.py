"""Filling a live replay buffer from a saved one, which may be of another class, size or Ray.

A run that resumes without its buffer fills it again before it learns. RLlib alone would not wait:
it compares a setting with the run's lifetime steps, which a resumed run has long passed.
"""

import contextlib
import functools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator
from typing import Any, cast

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, explained, logger
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import Commit, RestorePlan, checkpointer_of
from rllib_ckpt.rllib.configs import Unsaved
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, ReplayBuffer
from rllib_ckpt.rllib.runners import in_flight
from rllib_ckpt.rllib.stacks import dropping, stack_of
from rllib_ckpt.rllib.user_state import baseline, scopes
from rllib_ckpt.rllib.user_state.three_way import ThreeWay
from rllib_ckpt.state import columns
from rllib_ckpt.state.attributes import declared, excluded
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.origins import is_a, is_overridden
from rllib_ckpt.state.tree import attributes, leaves
from rllib_ckpt.storage.reader import Source
from rllib_ckpt.storage.segments import Previous, Segment
from rllib_ckpt.systems import IS_POSIX, resource

# DreamerV3 has none. It looks at the buffer itself, and samples until that holds a batch.
_SETTING = "num_steps_sampled_before_learning_starts"
_SMALL = 1 << 23  # bytes, of which a second copy does not matter


def read(algorithm: Algorithm, source: Source, lost: frozenset[str]) -> dict[str, schema.Buffer]:
    """Reads each buffer's own file. The `lost` segments are left out."""
    found = {}
    for name in buffer_saving.stored(algorithm):
        is_listed = source.is_buffer(file := f"{name}.pkl")
        if not is_listed and file not in source.names:
            continue
        # Before format 6, a manifest does not always list ours. Any other file is the user's own.
        if is_listed or cast(int, source.facts.get("format_version", 0)) < 6:
            saved = pickler.read(source, file)
            if is_listed or (isinstance(saved, dict) and "columns" in saved):
                found[name] = unread(buffer_saving.unpickled(saved), source, lost)
    if is_overridden(algorithm, "set_state", "__setstate__"):  # which may keep the state
        return {name: in_memory(saved) for name, saved in found.items()}
    return found


def prepare(algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
    """Returns one commit for each buffer that the state holds. They cannot be undone."""
    commits: list[Commit] = []
    files = plan.extras.get("buffers", {}) if plan.extras else {}
    for name in buffer_saving.stored(algorithm):
        if name in files:
            saved = buffer_saving.unpickled(files[name])
        elif name in plan.state and plan.origin != "partial":  # stock's slot, on the old stack
            filled = buffer_saving.empty_like(algorithm, name)
            filled.set_state(copy_of(plan.state[name]))
            saved = buffer_saving.encode(filled, buffer_saving.contents(filled))
        else:
            continue
        commits.append(_prepare(algorithm, name, saved, plan))
    return commits


def conclude(algorithm: Algorithm, plan: RestorePlan, has_buffers: bool) -> None:
    """Begins a refill and warns, if a whole state that was restored lacked a buffer's data."""
    checkpointer, extras = checkpointer_of(algorithm), plan.extras
    checkpointer.refills_since = extras.get("refills_since") if extras else None
    sizes = extras["buffer_sizes"] if extras else {}
    had_data = extras is None or any(sizes.values())
    is_exact = options_of(algorithm.config).exact_resume
    files = extras.get("buffers", {}) if extras and has_buffers else {}
    for name, saved in files.items():
        if isinstance(saved, dict) and _has_gaps(saved):
            had, has = sizes[name], len(getattr(algorithm, name))
            _begin_refill(algorithm)
            logger.warning(
                "Segments of the replay buffer are damaged, so it has lost %d of its %d steps. The "
                "others are added anew, without priorities.",
                *(had - has, had),
            )
            if is_exact:
                in_flight.warn(algorithm, ["a part of the replay buffer is lost"])
    if has_buffers or not had_data or not buffer_saving.of(algorithm):
        return
    _begin_refill(algorithm)
    if plan.policy_change.dropped and not dropping.keeps_buffer(algorithm):
        return  # `load_algorithm` says so
    reason = (
        "the checkpoint has none" if buffer_saving.stored(algorithm) else "save_buffer is False"
    )
    message = f"Resuming without the replay buffer, as {reason}."
    if steps := _steps_wanted(algorithm):
        message += f" Learning goes on once it holds {steps} steps."
    checkpointer.warn_once(message)
    if is_exact and buffer_saving.stored(algorithm):
        in_flight.warn(algorithm, ["the checkpoint has no replay buffer"])


def unread(saved: schema.Buffer, source: Source, lost: Container[str] = ()) -> schema.Buffer:
    """Returns a buffer from its own file, whose segments are read once they are asked for."""
    return _with_data(saved, lambda name: None if name in lost else Segment(source, name))


def _has_gaps(saved: schema.Buffer) -> bool:
    return any(each["data"] is None for part in saved.get("lists", []) for each in part["segments"])


def in_memory(saved: schema.Buffer) -> schema.Buffer:
    """Returns a buffer that no longer needs its checkpoint."""
    return _with_data(saved, _loaded)


def _files_of(lists: list[schema.BufferList]) -> list[Segment]:
    """Returns the segments that are still to be read."""
    found = [each["data"] for part in lists for each in part["segments"]]
    return [data for data in found if isinstance(data, Segment)]


def _with_data(saved: schema.Buffer, change: Callable[[Any], Any]) -> schema.Buffer:
    lists: list[schema.BufferList] = []
    for part in saved.get("lists", []):
        segments = [each.copy() for each in part["segments"]]
        for segment in segments:
            segment["data"] = change(segment["data"])
        lists.append({**part, "segments": segments})
    return {**saved, "lists": lists}


def _loaded(data: Segment | columns.Column) -> columns.Column:
    if not isinstance(data, Segment):
        return data
    with data.open() as (file, arrays), explained(f"Cannot read {data.name} in {data.source}"):
        return pickler.Unpickler(file, buffers=arrays).load()


def _prepare(algorithm: Algorithm, name: str, saved: schema.Buffer, plan: RestorePlan) -> Commit:
    fields, live = columns.decode(saved["columns"]), getattr(algorithm, name)
    if ("episodes" in fields) != hasattr(live, "episodes"):
        raise CheckpointError(f"A saved {saved['class']} cannot fill a {type(live).__name__}.")
    for episode in fields.get("episodes", ()):
        _renewed(episode, saved)
    lists, later = saved.get("lists", []), []
    if (saved["class"], saved["capacity"]) != (type(live).__name__, live.capacity):
        logger.warning(
            "The replay buffer's class or capacity has changed. Its data is added anew, without "
            "priorities."
        )
        fields = _added_anew(buffer_saving.empty_like(algorithm, name), fields, saved)
    elif _has_gaps(saved):
        _take_edits(live, fields, saved)
        own = {key: fields[key] for key in fields.keys() & scopes.own_values(live)}
        fields = _added_anew(buffer_saving.empty_like(algorithm, name), fields, saved)
        fields |= own if scopes.is_users(live) else {}
    else:
        _take_edits(live, fields, saved)
        lists = [each for each in lists if each["path"][0] in fields]
        if _needs_room(name, live, lists, plan):
            later = lists
            # Everything is read and nothing kept, so that reading it again cannot fail.
            for file in _files_of(lists):
                file.hold_open()
            for each in lists:
                deque(_items(each, saved), maxlen=0)
        else:
            _read_lists(fields, lists, saved)

    def commit() -> None:
        for field in {each["path"][0] for each in later}:  # to make room
            if field == "replay_buffers":
                live.replay_buffers.clear()
            else:
                setattr(live, field, [])
        _read_lists(fields, later, saved)
        _fill(live, fields)
        if "metrics" in saved and versions.COUNTS_ARE_METRICS:
            live.metrics.set_state(saved["metrics"])
        if files := _files_of(lists):
            checkpointer_of(algorithm).linkable = Previous(files[0].source.origin, is_flushed=False)

    return commit


def _needs_room(
    name: str, live: ReplayBuffer, lists: list[schema.BufferList], plan: RestorePlan
) -> bool:
    """Tells whether the live data is to be freed before the saved data is read."""
    files = _files_of(lists)
    if plan.extras is None or sum(file.entry["size"] for file in files) < _SMALL:
        return False
    if not IS_POSIX or resource is None:  # on Windows, open files could not be deleted
        return False
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    can_hold_open = len(files) < limit // 2 and all(file.source.place.is_local for file in files)
    return can_hold_open and len(live) > plan.extras["buffer_sizes"][name] / 10


def _read_lists(
    fields: schema.Attributes, lists: list[schema.BufferList], saved: schema.Buffer
) -> None:
    for each in lists:
        items: Any = functools.reduce(operator.getitem, each["path"], fields)
        items.clear()  # a commit that Ctrl-C has cut short is repeated
        with columns.no_collection():
            items.extend(_items(each, saved))


def _items(part: schema.BufferList, saved: schema.Buffer) -> Iterator[Any]:
    for segment in part["segments"]:
        if segment["data"] is not None:
            for item in columns.decode(_loaded(segment["data"]), segment["volatile"]):
                yield _renewed(item, saved) if part["path"] == ("episodes",) else item


def _added_anew(
    buffer: ReplayBuffer, fields: schema.Attributes, saved: schema.Buffer
) -> schema.Attributes:
    for each in saved.get("lists", []):
        if each["path"] == ("episodes",):  # which the buffer copies, so one at a time
            fields["episodes"] = _items(each, saved)
        else:
            _read_lists(fields, [each], saved)
    _add_again(buffer, fields)
    return {key: value for key, value in buffer_saving.contents(buffer).items() if key != "rng"}


def _take_edits(live: ReplayBuffer, fields: schema.Attributes, saved: schema.Buffer) -> None:
    """Writes the script's edits into `fields`. What it removes stays as the script built it."""
    staying = excluded(live)
    if "built" in saved and (build := baseline.of(live).build_of("buffer")):
        merge = ThreeWay(type(live).__name__, saved["built"], build, declared(live))
        merge.apply(fields)
        staying += [edit.path[0] for edit in merge.edits if len(edit.path) == 1]
    for name in staying:
        fields.pop(name, None)


def _renewed(episode: object, saved: schema.Buffer) -> object:
    """Derives anew what a lookback buffer derives from its space, which has had several names."""
    if saved["ray"] == versions.RAY:
        return episode
    singles = getattr(episode, "agent_episodes", {None: episode}).values()
    for _, value in leaves([attributes(each) for each in (episode, *singles)]):
        if is_a(value, "InfiniteLookbackBuffer"):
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


# Refilling


def _steps_wanted(algorithm: Algorithm) -> int:
    return vars(algorithm.config).get(_SETTING) or 0


def _begin_refill(algorithm: Algorithm) -> None:
    """Postpones learning from the restored counters on. What the buffer still holds counts."""
    sampled = stack_of(algorithm).steps_sampled(algorithm) if _steps_wanted(algorithm) else 0
    since = sampled - _steps_held(algorithm)
    checkpointer_of(algorithm).refills_since = since if since > 0 else None


def refill_if_empty(algorithm: Algorithm) -> None:
    if buffer_saving.of(algorithm) and not _steps_held(algorithm):
        _begin_refill(algorithm)


@contextlib.contextmanager
def postponing_learning(algorithm: Algorithm) -> Iterator[None]:
    """Makes the setting read higher during a step. Its stored value, which saves take, stays."""
    checkpointer, config, stack = checkpointer_of(algorithm), algorithm.config, stack_of(algorithm)
    if checkpointer.refills_since and checkpointer.refills_since == stack.steps_sampled(algorithm):
        _begin_refill(algorithm)  # the user's own code may have filled the buffer since the restore
    if (since := checkpointer.refills_since) is None:
        yield
        return

    def raised(config: AlgorithmConfig) -> int:
        return vars(config)[_SETTING] + since

    def store(config: AlgorithmConfig, value: int) -> None:
        vars(config)[_SETTING] = value

    own = type(config)
    config["__class__"] = type(own.__name__, (Unsaved, own), {_SETTING: property(raised, store)})
    try:
        yield
    finally:
        config["__class__"] = own
    if stack.steps_sampled(algorithm) > since + _steps_wanted(algorithm):
        checkpointer.refills_since = None


def _steps_held(algorithm: Algorithm) -> int:
    return sum(map(len, buffer_saving.of(algorithm).values()))
