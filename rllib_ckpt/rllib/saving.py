"""From an Algorithm to a sealed checkpoint."""

import contextlib
import importlib.metadata
import logging
import platform
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import ray
import torch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib import buffers, compat, loading, pickling, remote
from rllib_ckpt.rllib.snapshot import stack_of
from rllib_ckpt.state.convert import sharing_memory
from rllib_ckpt.state.rng import get_rngs, rngs_preserved
from rllib_ckpt.storage import commit, manifest
from rllib_ckpt.storage.background import BackgroundWriter
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.location import Location, io_errors
from rllib_ckpt.storage.names import KEY

logger = logging.getLogger("rllib_ckpt")

try:
    _VERSION = importlib.metadata.version("rllib_ckpt")
except importlib.metadata.PackageNotFoundError:  # run from a checkout
    _VERSION = "unknown"


def save(algorithm: Any, target: Location, state: Any = None, background: bool = False) -> None:
    keeper = algorithm._ckpt
    if _is_skipped(algorithm, target):
        return
    if keeper.draft is not None and keeper.draft.folder == target.path:
        keeper.draft.facts = _write(algorithm, keeper.draft, state)
    elif not background or keeper.draft is not None:
        with _drafting(algorithm, target) as draft:
            draft.facts = _write(algorithm, draft, state)
    else:
        keeper.writer.wait()
        (sink := keeper.writer.sink).files = {}
        written = _write(algorithm, sink, state)
        if target.is_local:
            with io_errors(f"save to {target}"):
                target.fs.create_dir(target.path)

        def write_out() -> None:
            with commit.replacing(target) as draft:
                draft.add(sink.files)
                draft.facts = written

        keeper.writer.start(write_out)


@contextlib.contextmanager
def _drafting(algorithm: Any, target: Location, durable: bool = True) -> Iterator[commit.Draft]:
    """Whatever the block saves to the draft's folder, the user's files too, is one checkpoint."""
    keeper = algorithm._ckpt
    keeper.writer.wait()
    outer = keeper.draft
    with (
        remote.as_checkpoint_error(f"Saving to {target}"),
        commit.replacing(target, durable) as new,
    ):
        keeper.draft = new
        try:
            yield new
        finally:
            keeper.draft = outer
        new.facts = new.facts or facts(algorithm, [])


def save_with_overrides(algorithm: Any, target: Location, durable: bool = True) -> None:
    """Through `save_checkpoint`, where a subclass may add files, or return a dict for Tune's."""
    if _is_skipped(algorithm, target):
        return
    with _drafting(algorithm, target, durable) as draft:
        write_returned(draft, algorithm.save_checkpoint(draft.folder))


def write_returned(draft: commit.Draft, returned: object) -> None:
    if isinstance(returned, dict):
        pickling.write(draft, "_dict_checkpoint.pkl", returned)


def save_for_check(algorithm: Any, target: Location) -> None:
    """A real save, though not flushed to disk. A failed background save waits for the user's."""
    keeper = algorithm._ckpt
    writer, keeper.writer, keeper.checking = keeper.writer, BackgroundWriter(), True
    try:
        save_with_overrides(algorithm, target, durable=False)
    finally:
        keeper.writer, keeper.checking = writer, False


def _is_skipped(algorithm: Any, target: Location) -> bool:
    if skipped := loading.is_being_loaded(target, algorithm):
        logger.warning("Not saving to %s, as the Algorithm is being loaded from it.", target)
    return skipped


def _write(algorithm: Any, sink: Sink, state: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the manifest's facts."""
    keeper, stack = algorithm._ckpt, stack_of(algorithm)
    with remote.as_checkpoint_error("Saving"), rngs_preserved(), sharing_memory():
        if state is None:
            keeper.purpose, rngs = "disk", get_rngs()
            try:
                new = compat.is_new_stack(algorithm.config)
                state = algorithm.get_state(not_components="learner_group" if new else None)
            finally:
                keeper.purpose = "memory"
            if state.get(KEY, {}).get("rngs"):  # the live run forgets what the save has drawn
                state[KEY]["rngs"] = rngs
            stored = buffers.are_stored(algorithm.config)
            found = buffers.of(algorithm) if stored else {}
            encoded = ((name, buffers.encode(buffer)) for name, buffer in found.items())
        else:
            found = state.get(KEY, {}).get("buffers", {})
            encoded = ((name, pickling.loads(data)) for name, data in found.items())
        own = {k: v for k, v in state.get(KEY, {}).items() if k != "buffers"}
        stack.write(algorithm, sink, {**state, KEY: {**own, "mark": manifest.MARK}})
        for name, columns in encoded:
            pickling.write(sink, f"{name}.pkl", columns)
    if non_finite := own.get("non_finite", []):
        if algorithm._storage is not None and not keeper.checking:
            raise CheckpointError(
                f"{non_finite[0]} holds NaN or Inf. No checkpoint is made, since Tune would "
                "resume from it and might delete a good one to make room."
            )
        if not keeper.checking:
            logger.warning("%s holds NaN or Inf. No resume will choose this save.", non_finite[0])
    return facts(algorithm, non_finite, state.get("training_iteration"))


def facts(algorithm: Any, non_finite: list[str], iteration: int | None = None) -> dict[str, Any]:
    keeper, config = algorithm._ckpt, algorithm.config
    spaces = algorithm.spaces or {"__env__": (config.observation_space, config.action_space)}
    keeper.spaces = keeper.spaces or {
        name: {"observation": str(pair[0]), "action": str(pair[1])} for name, pair in spaces.items()
    }
    libraries = {library.__name__: library.__version__ for library in (ray, torch, np, gymnasium)}
    return {
        "versions": {"rllib_ckpt": _VERSION, "python": platform.python_version(), **libraries},
        "algorithm": type(algorithm).__name__,
        "api_stack": "new" if compat.is_new_stack(config) else "old",
        "iteration": algorithm.iteration if iteration is None else iteration,
        "spaces": keeper.spaces,
        "non_finite": non_finite,
    }
