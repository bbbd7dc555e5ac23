"""Taking back what a restore has committed."""

import contextlib
from collections.abc import Iterator

from rllib_ckpt.errors import CheckpointError, logger, printable
from rllib_ckpt.rllib.checkpointer import Transaction, checkpointer_of
from rllib_ckpt.rllib.components import attributes, buffers
from rllib_ckpt.rllib.plans import RestoreRequest, SaveRequest
from rllib_ckpt.rllib.ray_internals import metrics
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.state.convert import sharing_memory
from rllib_ckpt.state.rng import get_rngs, set_rngs

# Stock's `restore` resets these before it reads a file.
_TUNE_FIELDS = (
    *attributes.PROGRESS,
    "_iteration",
    "_time_since_restore",
    "_timesteps_since_restore",
    "_iterations_since_restore",
)


def hold(algorithm: Algorithm, transaction: Transaction) -> None:
    """Keep a copy of the state, before the first change."""
    if transaction.undo or transaction.request.purpose != "resume":
        return
    checkpointer = checkpointer_of(algorithm)
    with checkpointer.doing(SaveRequest("undo")), sharing_memory(False):
        state = {**algorithm._state_but_learned(), **stack_of(algorithm).hold(algorithm)}

    def undo() -> None:
        with checkpointer.doing(Transaction(RestoreRequest("undo"))):
            algorithm._set_state(state)
        metrics.recount(algorithm, buffers.of(algorithm).values())

    transaction.undo = undo


@contextlib.contextmanager
def on_failure(algorithm: Algorithm, transaction: Transaction) -> Iterator[None]:
    fields, rngs = {name: getattr(algorithm, name) for name in _TUNE_FIELDS}, get_rngs()
    try:
        yield
    except BaseException:
        try:
            if transaction.undo:
                transaction.undo()
        except BaseException as error:
            logger.error("The failed restore could not be undone: %s", printable(repr(error)))
        finally:
            vars(algorithm).update(fields)
            set_rngs(rngs)
        raise
    finally:
        transaction.undo = None


@contextlib.contextmanager
def released(algorithm: Algorithm) -> Iterator[None]:
    """Afterwards the Learners hold no copy and no file."""
    try:
        yield
    finally:
        with contextlib.suppress(CheckpointError):  # a dead Learner holds nothing
            stack_of(algorithm).release(algorithm)
