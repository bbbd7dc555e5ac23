"""Running a function on every runner or Learner, and hearing of every failure.

RLlib's own `foreach` calls drop errors, and end a runner in which a function raises.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import RayError

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib import compat, pickling

logger = logging.getLogger("rllib_ckpt")

# Gives, for a runner's index or a Learner's rank, the function to run on it.
Job = Callable[[int], Callable[[Any], Any]]


def on_runners(group: Any, job: Job, only: int | None = None) -> dict[int, Any]:
    """The results by worker index. A dead runner is left out: RLlib restores it from the rest."""
    results: dict[int, Any] = {}
    if group is not None and group.local_env_runner is not None and not only:
        with compat.all_policies_loaded(group.local_env_runner):
            results[0] = job(0)(group.local_env_runner)
    if group is None or only == 0:
        return results
    manager = group._worker_manager
    ids = [i for i in sorted(manager.healthy_actor_ids()) if only in (None, i)]
    for index, outcome in _call(manager, ids, job).items():
        if isinstance(outcome, RayError):
            logger.warning("EnvRunner %d is down, and is left out.", index)
            manager.set_actor_state(index, healthy=False)
        else:
            results[index] = _unwrap(outcome, f"EnvRunner {index}")
    return results


def on_learners(group: Any, job: Job, only: int | None = None) -> list[Any]:
    """The results in order of rank."""
    if group.is_local:
        return [job(0)(group._learner)]
    manager = group._worker_manager
    ranks = [rank for rank in manager.actor_ids() if only in (None, rank)]
    return [_unwrap(each, f"Learner {rank}") for rank, each in _call(manager, ranks, job).items()]


def on_first_learner(group: Any, function: Callable[[Any], Any]) -> Any:
    return on_learners(group, lambda _: function, only=0)[0]


def fetched(value: Any) -> Any:
    """A large value goes to several actors as one reference, and to a local one as it is."""
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value


def drain(algorithm: Any) -> None:
    if compat.is_asynchronous(algorithm) and algorithm.learner_group is not None:
        on_learners(algorithm.learner_group, lambda _: compat.drain)
    else:
        compat.drain(algorithm)


@contextlib.contextmanager
def as_checkpoint_error(doing: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{doing} failed: {type(error).__name__}: {error}") from error


class Bulk:
    """A result of plain arrays, which Ray carries without a copy."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _call(manager: Any, ids: list[int], job: Job) -> dict[int, Any]:
    """Waits for all, so that none is still at work when the caller hears of one's failure."""
    actors, outcomes = manager.actors(), {}
    for i, ref in [(i, actors[i].apply.remote(functools.partial(_guarded, job(i)))) for i in ids]:
        try:
            outcomes[i] = ray.get(ref)
        except RayError as error:
            outcomes[i] = error
    return outcomes


def _guarded(function: Callable[[Any], Any], actor: Any) -> tuple[bool, Any]:
    try:
        with compat.all_policies_loaded(actor):
            result = function(actor)
        return True, result if isinstance(result, Bulk) else pickling.dumps(result)
    except Exception as error:
        ours = isinstance(error, CheckpointError)
        return False, str(error) if ours else f"{type(error).__name__}: {error}"


def _unwrap(outcome: tuple[bool, Any] | RayError, who: str) -> Any:
    if isinstance(outcome, RayError):
        raise CheckpointError(f"{who} does not answer: {outcome}") from outcome
    ok, result = outcome
    if not ok:
        raise CheckpointError(f"{who}: {result}")
    return result if isinstance(result, Bulk) else pickling.loads(result)
