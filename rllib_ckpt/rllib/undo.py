"""A restore is all or nothing."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from ray.rllib.callbacks.utils import make_callback

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.rllib import (
    buffers,
    building,
    compat,
    recovery,
    remote,
    runners,
    snapshot,
)
from rllib_ckpt.state.convert import sharing_memory
from rllib_ckpt.state.rng import get_rngs, set_rngs

logger = logging.getLogger("rllib_ckpt")

_TUNE_FIELDS = (
    *snapshot.PROGRESS,
    "_iteration",
    "_time_since_restore",
    "_timesteps_since_restore",
    "_iterations_since_restore",
)


@contextlib.contextmanager
def transaction(algorithm: Any) -> Iterator[None]:
    """If the block raises, the Algorithm is as it was. The outermost of nested blocks decides."""
    keeper = algorithm._ckpt
    if keeper.finishing is not None:
        yield
        return
    building.finish(algorithm)
    keeper.writer.wait()
    with remote.as_checkpoint_error("Restoring"), compat.all_policies_loaded(algorithm.env_runner):
        undo = None
        if not keeper.is_twin:
            remote.drain(algorithm)
            recovery.retire_silent(algorithm)
            undo = _hold(algorithm)
        keeper.finishing, keeper.from_path = [], False
        try:
            yield
            steps = keeper.finishing
        except BaseException:
            if undo:
                undo()
                _recount(algorithm)
            raise
        finally:
            keeper.finishing = None
            with contextlib.suppress(CheckpointError):  # a dead Learner holds nothing
                snapshot.stack_of(algorithm).release(algorithm)
        for step in steps:
            step()
        _recount(algorithm)
    if keeper.from_path and not keeper.is_twin:
        functions = algorithm.config.callbacks_on_checkpoint_loaded
        kwargs = {"algorithm": algorithm}
        make_callback("on_checkpoint_loaded", algorithm.callbacks, functions, kwargs=kwargs)


def _hold(algorithm: Any) -> Callable[[], None]:
    """Returns the function that undoes a restore."""
    keeper = algorithm._ckpt
    fields, rngs = {name: getattr(algorithm, name) for name in _TUNE_FIELDS}, get_rngs()
    keeper.purpose = "undo"
    try:
        with sharing_memory(False):
            state = algorithm._state_but_learned()
    finally:
        keeper.purpose = "memory"
    state.update(snapshot.stack_of(algorithm).hold(algorithm))

    def undo() -> None:
        keeper.purpose = "undo"
        try:
            algorithm._set_state(state)
        except Exception as error:
            logger.error("The failed restore could not be undone: %s", printable(error))
        finally:
            keeper.purpose = "memory"
            vars(algorithm).update(fields)
            set_rngs(rngs)

    return undo


def _recount(algorithm: Any) -> None:
    if compat.ADDS_UP_GROWTH and compat.is_new_stack(algorithm.config):
        sums = remote.on_learners(algorithm.learner_group, lambda _: compat.lifetime_sums)
        for group in runners.groups(algorithm).values():
            sums += remote.on_runners(group, lambda _: compat.lifetime_sums).values()
        compat.count_from(
            algorithm, [*sums, *map(compat.lifetime_sums, buffers.of(algorithm).values())]
        )
