"""Running a function on every runner or Learner, hearing of every failure, and never for ever.

RLlib's own `foreach` calls drop errors, and end a runner in which a function raises.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

import ray
from ray.exceptions import RayError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_ckpt.errors import CheckpointError, Unavailable
from rllib_ckpt.rllib import compat, draining, pickling
from rllib_ckpt.rllib.shortages import shortage_in

logger = logging.getLogger("rllib_ckpt")

# Gives, for a runner's index or a Learner's rank, the function to run on it.
Job = Callable[[int], Callable[[Any], Any]]
# A result or an error's text, with the class to raise for the latter.
_Outcome = tuple[type[CheckpointError] | None, Any]

# A run may give its samples next to no time, and rely on the runners that are quickest.
_LEAST_PATIENCE = 5.0


def on_runners(
    group: EnvRunnerGroup | None,
    job: Job,
    only: Collection[int] | None = None,
    setting_up: bool = False,
) -> dict[int, Any]:
    """The results by worker index. A runner that is down or does not answer is left out.

    A job that is `setting_up` a runner gets the time that RLlib gives to restoring one.
    """
    results: dict[int, Any] = {}
    if group is None:
        return results
    if group.local_env_runner is not None and (only is None or 0 in only):
        with compat.all_policies_loaded(group.local_env_runner):
            results[0] = job(0)(group.local_env_runner)
    config, actors = group._remote_config, group._worker_manager.actors()
    calls = {i: _submit(actors[i], job(i)) for i in answering(group, only)}
    seconds = config.env_runner_restore_timeout_s if setting_up else longest_wait(config)
    for index, outcome in _from_runners(group, calls, seconds).items():
        results[index] = _unwrap(outcome, f"EnvRunner {index}")
    return results


def same_for_all(function: Callable[[Any], Any]) -> Job:
    return lambda _: function


def answering(
    group: EnvRunnerGroup, only: Collection[int] | None = None, seconds: float | None = None
) -> list[int]:
    """The remote runners that finish what they are at within the time that RLlib gives a sample.

    Only those get a job. In another's queue, it would run at some moment that nobody knows.
    """
    manager = group._worker_manager
    ids = [i for i in sorted(manager.healthy_actor_ids()) if only is None or i in only]
    pings = {i: manager.actors()[i].ping.remote() for i in ids if not is_silent(group, i)}
    return list(_from_runners(group, pings, seconds or _patience(group._remote_config)))


def is_silent(group: EnvRunnerGroup, index: int) -> bool:
    """Whether the actor has still not answered a call that we gave up on."""
    unanswered = _unanswered(group)
    if index in unanswered and ray.wait([unanswered[index]], timeout=0, fetch_local=False)[0]:
        del unanswered[index]
    return index in unanswered


def longest_wait(config: AlgorithmConfig) -> float:
    return max(_patience(config), config.env_runner_health_probe_timeout_s)


def on_learners(group: Any, job: Job, only: int | None = None) -> list[Any]:
    """The results in order of rank."""
    if group.is_local:
        return [job(0)(group._learner)]
    actors = group._worker_manager.actors()
    calls = {rank: _submit(actors[rank], job(rank)) for rank in actors if only in (None, rank)}
    seconds = group.config.env_runner_restore_timeout_s  # RLlib has no timeout for Learners
    outcomes, results = _gather(calls, seconds), []
    for rank in calls:
        if rank not in outcomes:
            raise Unavailable(
                f"Learner {rank} did not answer within {seconds:g} s, which is the config's "
                "`env_runner_restore_timeout_s`."
            )
        if isinstance(outcome := outcomes[rank], RayError):
            raise Unavailable(f"Learner {rank} does not answer: {outcome}") from outcome
        results.append(_unwrap(outcome, f"Learner {rank}"))
    return results


def require_learners(group: Any) -> None:
    """For work that can be left undone. An asynchronous run goes on beside a Learner that hangs."""
    if group is None or group.is_local:
        return
    actors, seconds = group._worker_manager.actors(), longest_wait(group.config)
    pings = {i: _submit(actor, bool) for i, actor in actors.items() if not is_silent(group, i)}
    answers = _gather(pings, seconds)
    _unanswered(group).update({rank: call for rank, call in pings.items() if rank not in answers})
    if silent := sorted(actors.keys() - answers.keys()):
        raise Unavailable(
            f"Learner {silent[0]} did not answer within {seconds:g} s. If it is only slow, raise "
            "the config's `sample_timeout_s`."
        )


def on_first_learner(group: Any, function: Callable[[Any], Any]) -> Any:
    return on_learners(group, lambda _: function, only=0)[0]


def fetched(value: Any) -> Any:
    """A large value goes to several actors as one reference, and to a local one as it is."""
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value


def drain(algorithm: Any) -> None:
    if not compat.is_asynchronous(algorithm):
        return
    job = functools.partial(draining.drain, seconds=longest_wait(algorithm.config))
    if algorithm.learner_group is None:
        job(algorithm)
    else:
        on_learners(algorithm.learner_group, lambda _: job)


@contextlib.contextmanager
def as_checkpoint_error(doing: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        text = f"{doing} failed: {type(error).__name__}: {error}"
        raise CheckpointError(*text.split("\n")) from error


class Bulk:
    """A result of plain arrays, which Ray carries without a copy."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _patience(config: AlgorithmConfig) -> float:
    timeout = (
        config.evaluation_sample_timeout_s if config.in_evaluation else config.sample_timeout_s
    )
    if timeout is None:
        return config.env_runner_health_probe_timeout_s
    return max(timeout, _LEAST_PATIENCE)


def _unanswered(group: EnvRunnerGroup) -> dict[int, ray.ObjectRef]:
    return vars(group._worker_manager).setdefault("_ckpt_unanswered", {})


def _from_runners(
    group: EnvRunnerGroup, calls: dict[int, ray.ObjectRef], seconds: float
) -> dict[int, Any]:
    outcomes, answers = _gather(calls, seconds), {}
    for index, call in calls.items():
        if index not in outcomes:
            logger.warning(
                "EnvRunner %d did not answer within %g s, and is left out until it does.",
                *(index, seconds),
            )
            _unanswered(group)[index] = call
        elif isinstance(outcomes[index], RayError):
            logger.warning("EnvRunner %d is down, and is left out.", index)
            group._worker_manager.set_actor_state(index, healthy=False)
        else:
            answers[index] = outcomes[index]
    return answers


def _submit(actor: Any, function: Callable[[Any], Any]) -> ray.ObjectRef:
    return actor.apply.remote(functools.partial(_guarded, function))


def _gather(calls: dict[int, ray.ObjectRef], seconds: float) -> dict[int, Any]:
    """Waits for all, so that none is still at work when the caller hears of one's failure."""
    if not calls:
        return {}
    ready, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=float(seconds))
    outcomes = {}
    for i, call in calls.items():
        if call in ready:
            try:
                outcomes[i] = ray.get(call)
            except RayError as error:
                outcomes[i] = error
    return outcomes


def _guarded(function: Callable[[Any], Any], actor: Any) -> _Outcome:
    try:
        with compat.all_policies_loaded(actor):
            result = function(actor)
        return None, result if isinstance(result, Bulk) else pickling.dumps(result)
    except Exception as error:
        ours = isinstance(error, CheckpointError)
        text = str(error) if ours else f"{type(error).__name__}: {error}"
        return Unavailable if shortage_in(error) else CheckpointError, text


def _unwrap(outcome: _Outcome, who: str) -> Any:
    error, result = outcome
    if error:
        raise error(*f"{who}: {result}".split("\n"))
    return result if isinstance(result, Bulk) else pickling.loads(result)
