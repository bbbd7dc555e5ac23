"""A save captures the state, and then writes it. From step 2 on, Ctrl-C waits for its end.

1. Wait for the last background write, whose buffer is about to be reused.
2. Capture. `get_state`, with the user's overrides, gives RLlib's slots and our extras. Nothing is
   copied unless such an override could change it, and a Learner's state stays in its process.
3. Judge the weights: Tune gets no checkpoint with NaN or Inf. A background writer does this later.
4. Write the files into a draft, or into memory for the background writer to put into one. A large
   replay buffer always goes straight into the draft. Its segments, and the files of frozen modules,
   are linked from the last checkpoint if their bytes are the same.
5. Commit the draft, as `storage/commit.py` describes. If the disk has no room, steps 4 and 5 are
   repeated without the replay buffer.
"""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, TypeVar

import gymnasium
import numpy as np
import ray
import torch

from rllib_ckpt import interrupts, schema
from rllib_ckpt.errors import CheckpointError, logger, printable
from rllib_ckpt.reading.releases import results
from rllib_ckpt.rllib import preparing, remote, settings
from rllib_ckpt.rllib.buffers import buffer_saving as buffers
from rllib_ckpt.rllib.checkpointer import RunSave, SaveRequest, checkpointer_of
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, StateDict
from rllib_ckpt.rllib.runners import own_state
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import algorithm_attributes, changes
from rllib_ckpt.state import origins
from rllib_ckpt.state.convert import pack, sharing_memory
from rllib_ckpt.state.divergence import LaterSearch
from rllib_ckpt.state.rng import get_rngs
from rllib_ckpt.storage import commit, disk, manifest, reader
from rllib_ckpt.storage.files import Linkable, Sink
from rllib_ckpt.storage.location import Location, io_errors, locate
from rllib_ckpt.storage.names import KEY, is_buffer_file
from rllib_ckpt.storage.segments import Previous

T = TypeVar("T")
_Begun = tuple[commit.Draft, contextlib.ExitStack]  # a draft, and what commits it on exit

_VERSION = "unknown"  # when run from a checkout
with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    _VERSION = importlib.metadata.version("rllib_ckpt")


@dataclasses.dataclass(frozen=True)
class _Captured:
    state: StateDict
    buffers: dict[str, schema.Buffer]
    streams_buffers: bool  # the live ones go straight into the draft, and none are captured
    facts: schema.Facts


def to_path(
    algorithm: Algorithm, target: Location, state: StateDict | None = None, background: bool = False
) -> None:
    if _is_skipped(algorithm, target):
        return
    checkpointer = checkpointer_of(algorithm)
    opened = checkpointer.activity if isinstance(checkpointer.activity, commit.Draft) else None
    with interrupts.held(), remote.as_checkpoint_error(f"Saving to {target}"):
        if opened is None:
            checkpointer.writer.wait()
        interrupts.stop_if_asked(last_chance=True)
        search = LaterSearch() if background and not opened else None
        with stack_of(algorithm).without_updates(algorithm), own_state.saving_together(algorithm):
            if options_of(algorithm.config).verify_every and (opened or algorithm._storage):
                checkpointer.before_save = changes.fingerprints_of_run(algorithm)  # for its check
            captured = _capture(algorithm, _request(algorithm, "disk"), state, search)
            _judge_weights(algorithm, captured.facts["non_finite"])
            if for_run := _run_save(algorithm, target):
                for_run.approve()
            if opened and opened.folder == target.path:
                # Without links, through which the user's `save_checkpoint` might write.
                _write(algorithm, captured, opened)
            elif search is None:
                linkable = _frozen_files(algorithm, for_run)
                fill = partial(_write, algorithm, captured, linkable=linkable)
                _commit(algorithm, target, for_run, fill, "buffers" in captured.facts)
            else:
                _write_in_background(algorithm, captured, target, for_run, search)


def for_check(algorithm: Algorithm, folder: str, with_buffers: bool, is_whole: bool) -> None:
    """Saves past the user's `save_checkpoint`, for which this would count as one of the run's.

    What only `exact_resume` saves refers to all modules, so it is left out unless `is_whole`.
    """
    request = _request(algorithm, "check") if is_whole else SaveRequest("check")
    with remote.as_checkpoint_error("Saving"), own_state.saving_together(algorithm):
        captured = _capture(algorithm, request, with_buffers=with_buffers)
        fill = partial(_write, algorithm, captured)
        _commit(algorithm, locate(folder), None, fill, "buffers" in captured.facts, durable=False)


def with_overrides(algorithm: Algorithm, target: Location, durable: bool = True) -> None:
    """Saves through `save_checkpoint`, where a subclass may add files or return a dict."""
    if _is_skipped(algorithm, target):
        return
    checkpointer = checkpointer_of(algorithm)
    with interrupts.held(), remote.as_checkpoint_error(f"Saving to {target}"):
        checkpointer.writer.wait()
        interrupts.stop_if_asked(last_chance=True)
        for_run = _run_save(algorithm, target)

        def fill(draft: commit.Draft) -> None:
            with checkpointer.doing(draft):
                write_returned(draft, algorithm.save_checkpoint(draft.folder))
            if for_run:
                for_run.approve()
            draft.facts = draft.facts or facts(algorithm, [], algorithm.iteration)

        _commit(algorithm, target, for_run, fill, bool(buffers.stored(algorithm)), durable)


def as_room_allows(target: object, write: Callable[[bool], T], has_buffers: bool) -> T:
    """Calls `write`, and again without the replay buffers if the disk has no room.

    `write` is told whether to take the buffers. If it fails, it must leave no files.
    """
    try:
        return write(True)
    except (CheckpointError, OSError) as error:
        if not has_buffers or not disk.lacks_room(error):
            raise
        logger.warning(
            "There is no room for the replay buffer in %s, so the rest is saved without it. A run "
            "that resumes from there fills its buffer again before it learns. %s",
            *map(printable, (target, error)),
        )
    return write(False)


def write_returned(draft: commit.Draft, returned: object) -> None:
    if isinstance(returned, dict):
        pickler.write(draft, "_dict_checkpoint.pkl", returned)


def with_extras(algorithm: Algorithm, get_stock_state: Callable[[], StateDict]) -> StateDict:
    """Returns stock's state with our extras, as the body of `get_state`."""
    checkpointer = checkpointer_of(algorithm)
    request = checkpointer.activity
    if not isinstance(request, SaveRequest):
        request = _request(algorithm, "memory")
    is_seen = origins.is_overridden(algorithm, "get_state", "__getstate__")
    config = {} if request.purpose == "undo" else algorithm.config  # an undo sees no edits
    is_written = request.purpose in ("disk", "check")
    with (
        interrupts.held(),
        sharing_memory(is_written and not is_seen),
        own_state.saving_together(algorithm),
    ):
        remote.drain(algorithm)
        with compat.all_policies_loaded(algorithm.env_runner):
            state = get_stock_state()
            networks, digests = stack_of(algorithm).capture(algorithm, request)
            extras: schema.AlgorithmExtras = {
                **networks,
                "format_version": schema.FORMAT_VERSION,
                "settings": settings.record(checkpointer.initial_settings, config),
                "declared": algorithm_attributes.capture(algorithm),
                "progress": {key: getattr(algorithm, key) for key in algorithm_attributes.PROGRESS},
                "counters": dict(algorithm._counters),
                "runners": own_state.capture(algorithm, request, digests),
                "buffer_sizes": {name: len(each) for name, each in buffers.of(algorithm).items()},
                "folders": log_folders(algorithm),
                "rngs": get_rngs() if request.exact else None,
            }
        if (given := options_of(algorithm.config)).renamed or given.start_fresh:
            extras["applied"] = {"renamed": {**given.renamed}, "start_fresh": [*given.start_fresh]}
        if checkpointer.refills_since is not None:
            extras["refills_since"] = checkpointer.refills_since
        if history := algorithm_attributes.capture_history(algorithm):
            extras["episode_history"] = history
        if aggregated := remote.on_aggregators(algorithm, own_state.capture_aggregator):
            extras["aggregators"] = aggregated
        if request.purpose == "memory":
            # On disk the buffers are files of their own.
            extras["buffers"] = {n: pickler.dumps(b) for n, b in buffers.capture(algorithm).items()}
            if "metrics_logger" in state:  # it may hold CUDA tensors
                state["metrics_logger"] = pack(state["metrics_logger"])[0]
    return {**state, KEY: extras}


def facts(algorithm: Algorithm, non_finite: list[str], iteration: int) -> schema.Facts:
    checkpointer, config = checkpointer_of(algorithm), algorithm.config
    spaces = algorithm.spaces or {"__env__": (config.observation_space, config.action_space)}
    checkpointer.spaces = checkpointer.spaces or {
        name: {"observation": str(pair[0]), "action": str(pair[1])} for name, pair in spaces.items()
    }
    libraries = {library.__name__: library.__version__ for library in (ray, torch, np, gymnasium)}
    return {
        "versions": {"rllib_ckpt": _VERSION, "python": platform.python_version(), **libraries},
        "algorithm": type(algorithm).__name__,
        "api_stack": stack_of(algorithm).NAME,
        "iteration": iteration,
        "spaces": checkpointer.spaces,
        "non_finite": non_finite,
        "saved_at": round(time.time(), 3),
        **checkpointer.origins,
        **results.progress(checkpointer.numbers(iteration)),
    }


def log_folders(algorithm: Algorithm) -> list[str]:
    """Returns the Algorithm's own log folder, and in a trial also the one that Tune keeps."""
    found = [algorithm.logdir, getattr(algorithm._storage, "trial_fs_path", None)]
    return [str(each).rstrip("/") for each in found if each]


def _run_save(algorithm: Algorithm, target: Location) -> RunSave | None:
    """Returns what a `Run` has asked for. A second copy by the user's `save` is not the run's."""
    activity = checkpointer_of(algorithm).activity
    if isinstance(activity, RunSave) and activity.target.path == target.path:
        return activity
    return None


def _commit(
    algorithm: Algorithm,
    target: Location,
    for_run: RunSave | None,
    fill: Callable[[commit.Draft], None],
    has_buffers: bool,
    durable: bool = True,
    begun: _Begun | None = None,
) -> None:
    """Does steps 4 and 5. `fill` writes the files, into the `begun` draft if there is one."""

    def write(takes_buffers: bool) -> None:
        if begun and takes_buffers:
            draft, committing = begun
        else:
            committing = contextlib.ExitStack()
            draft = committing.enter_context(_committing(algorithm, target, for_run, durable))
        with committing:
            draft.takes_buffers = takes_buffers
            fill(draft)

    as_room_allows(target, write, has_buffers)
    if for_run:
        for_run.when_written()


@contextlib.contextmanager
def _committing(
    algorithm: Algorithm,
    target: Location,
    for_run: RunSave | None,
    durable: bool = True,
    at_once: bool = False,
) -> Iterator[commit.Draft]:
    with commit.replacing(target, durable, at_once) as draft:
        yield draft
        if for_run:
            draft.facts |= for_run.facts
    if draft.durable and "buffers" in draft.facts:
        checkpointer_of(algorithm).linkable = Previous(target, is_flushed=True)
    if draft.durable:
        _line_of(algorithm, for_run).append(Linkable(target.path, draft.entries))


def _line_of(algorithm: Algorithm, for_run: RunSave | None) -> deque[Linkable]:
    """Returns the files of the last saves of this kind, of which the next may link the oldest."""
    kind, copies = (for_run.kind, for_run.copies) if for_run else ("", 1)
    return checkpointer_of(algorithm).lines.setdefault((kind, copies), deque(maxlen=copies))


def _frozen_files(algorithm: Algorithm, for_run: RunSave | None) -> Linkable | None:
    """Returns an earlier save's files of the modules or policies that do not train."""
    if not (line := _line_of(algorithm, for_run)) or len(line) != line.maxlen:
        return None
    last = line[0]
    folders = set(stack_of(algorithm).frozen_folders(algorithm))
    entries = {n: each for n, each in last.entries.items() if n.rpartition("/")[0] in folders}
    return Linkable(last.folder, entries)


def _is_skipped(algorithm: Algorithm, target: Location) -> bool:
    """Tells whether the Algorithm is being built from, or restored from, the folder `target`.

    A callback may save whenever an Algorithm is built. During `from_checkpoint`, that save would
    wait for our own lock, or replace the checkpoint by untrained weights before it is read.
    """
    folders = [each.origin.path for each in reader.being_read.get() if each.origin.is_local]
    is_built = "_ckpt_as_built" in vars(algorithm)
    if not is_built and (call := compat.calling_from_checkpoint()):
        folders.append(call["checkpoint_info"]["checkpoint_dir"])
    if target.is_local and os.path.realpath(target.path) in map(os.path.realpath, folders):
        logger.warning("Not saving to %s, as the Algorithm is being loaded from it.", target)
        return True
    return False


def _request(algorithm: Algorithm, purpose: Literal["memory", "disk", "check"]) -> SaveRequest:
    preparing.finish_build(algorithm)
    return SaveRequest(purpose, options_of(algorithm.config).exact_resume)


def _capture(
    algorithm: Algorithm,
    request: SaveRequest,
    state: StateDict | None = None,
    search: LaterSearch | None = None,
    with_buffers: bool = True,
) -> _Captured:
    """Does step 2, unless the user has given a `state`. Only a background save has a `search`."""
    found, streams_buffers = {}, False
    if state is None:
        if search and stack_of(algorithm).local_learner(algorithm) is not None:
            request = dataclasses.replace(request, search_later=search.add)
        with checkpointer_of(algorithm).doing(request):
            state = algorithm.get_state(not_components=stack_of(algorithm).WRITES_ITSELF)
        if request.exact and KEY in state:  # the run goes on after what an override has drawn
            state[KEY]["rngs"] = get_rngs()
        # A background save copies them to memory like all else, if there is surely room.
        if search is not None and buffers.are_small(algorithm):
            found = buffers.capture(algorithm)
        else:
            streams_buffers = with_buffers
    extras = {**state.get(KEY, {}), "mark": manifest.MARK}
    found |= {name: buffers.unpickled(each) for name, each in extras.pop("buffers", {}).items()}
    iteration = state.get("training_iteration", algorithm.iteration)
    described = facts(algorithm, extras.get("non_finite", []), iteration)
    if saved := list(buffers.stored(algorithm) if streams_buffers else found):
        described["buffers"] = saved
    return _Captured({**state, KEY: extras}, found, streams_buffers, described)


def _judge_weights(algorithm: Algorithm, non_finite: list[str]) -> None:
    if non_finite and algorithm._storage is not None:
        raise CheckpointError(
            f"{non_finite[0]} holds NaN or Inf. No checkpoint is made, since Tune would "
            "resume from it and might delete a good one to make room."
        )
    if non_finite:
        logger.warning("%s holds NaN or Inf. No resume will choose this save.", non_finite[0])


def _write(
    algorithm: Algorithm, captured: _Captured, draft: commit.Draft, linkable: Linkable | None = None
) -> None:
    draft.linkable = linkable
    if not draft.takes_buffers:
        captured = _Captured(captured.state, {}, False, without_buffers(captured.facts))
    if captured.streams_buffers:
        buffers.write(algorithm, draft)
    _write_captured(algorithm, captured, draft)
    draft.facts = captured.facts


def without_buffers(described: schema.Facts) -> schema.Facts:
    (described := described.copy()).pop("buffers", None)
    return described


def _write_captured(algorithm: Algorithm, captured: _Captured, sink: Sink) -> None:
    with pickler.writing_together():
        stack_of(algorithm).write(algorithm, sink, captured.state)
    for name, buffer in captured.buffers.items():
        pickler.write(sink, f"{name}.pkl", buffer)


def _write_in_background(
    algorithm: Algorithm,
    captured: _Captured,
    target: Location,
    for_run: RunSave | None,
    search: LaterSearch,
) -> None:
    writer = checkpointer_of(algorithm).writer
    writer.sink.clear()
    _write_captured(algorithm, captured, writer.sink)
    search.let_go(writer.sink)
    described = captured.facts  # the writer must not keep the whole state alive
    linkable = _frozen_files(algorithm, for_run)
    if target.is_local:
        with io_errors(f"save to {target}"):
            target.fs.create_dir(target.path)

    def begin(takes_buffers: bool) -> _Begun | None:
        if not takes_buffers:
            return None
        with contextlib.ExitStack() as stack:
            draft = stack.enter_context(_committing(algorithm, target, for_run, at_once=True))
            buffers.write(algorithm, draft)
            return draft, stack.pop_all()

    begun, has_buffers = None, "buffers" in captured.facts
    if captured.streams_buffers and not (begun := as_room_allows(target, begin, has_buffers)):
        has_buffers = False

    def fill(draft: commit.Draft) -> None:
        files, draft.facts = writer.sink.files, described
        if not (has_buffers and draft.takes_buffers):
            files = {name: each for name, each in files.items() if not is_buffer_file(name)}
            draft.facts = without_buffers(described)
        draft.linkable = linkable
        draft.add(files)
        if non_finite := search.non_finite():
            _judge_weights(algorithm, non_finite)
            draft.facts["non_finite"] = non_finite

    writer.start(partial(_commit, algorithm, target, for_run, fill, has_buffers, begun=begun))
