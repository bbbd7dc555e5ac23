"""Running a function on every runner or Learner, with a timeout, and hearing of every failure.

RLlib's own `foreach` calls drop errors, and end a runner in which a function raises.
"""

import contextlib
import functools
import itertools
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import ray
import torch
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, OutOfMemoryError, RayError

from rllib_ckpt.errors import CheckpointError, Unavailable, logger
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    EnvRunnerGroup,
    LearnerGroup,
)
from rllib_ckpt.state import renaming

Result = TypeVar("Result")
Value = TypeVar("Value")
# A function to run on a runner or a Learner.
Job = Callable[[Any], Result]
# A result or an error's text, with the class to raise for the latter.
_Outcome = tuple[type[CheckpointError] | None, Any]

# A run may give its samples next to no time, and rely on the runners that are quickest.
_LEAST_PATIENCE = 5.0
_MEMORY = (MemoryError, torch.OutOfMemoryError, OutOfMemoryError, ObjectStoreFullError)
# torch raises a plain RuntimeError for these.
_TORCH_MEMORY = re.compile(r"can't allocate memory|not enough memory|out of memory")
_TORCH_DISK = re.compile(r"PytorchStreamWriter failed|unexpected pos \d+")


def runner_groups(algorithm: Algorithm) -> dict[str, EnvRunnerGroup]:
    found = {"train": algorithm.env_runner_group, "eval": algorithm.eval_env_runner_group}
    return {name: group for name, group in found.items() if group is not None}


def on_runners(
    group: EnvRunnerGroup | None, job: Job[Result], only: Collection[int] | None = None
) -> dict[int, Result]:
    """Returns the results by worker index. A runner that is down or does not answer is left out."""
    if group is None:
        return {}
    indices = [i for i in (0, *answering(group, only)) if only is None or i in only]
    return _run(group, dict.fromkeys(indices, job), longest_wait(group._remote_config))


def set_up(group: EnvRunnerGroup, jobs: Mapping[int, Job[Result]]) -> dict[int, Result]:
    """Runs a step of a restore, by worker index. A runner that misses it goes out of service."""
    retire_silent(group, jobs)
    present = {i: jobs[i] for i in (0, *group.healthy_worker_ids()) if i in jobs}
    return _run(group, present, group._remote_config.env_runner_restore_timeout_s)


def send(
    group: EnvRunnerGroup,
    function: Callable[[EnvRunner, Value], None],
    value: Value,
    local: Value | None = None,
) -> None:
    """Sets each runner up with `value`, which travels once. The local one may get another."""
    indices = group.healthy_worker_ids()
    shared = ray.put(value) if indices else None
    jobs: dict[int, Job[None]] = {i: lambda each: function(each, ray.get(shared)) for i in indices}
    set_up(group, {**jobs, 0: lambda each: function(each, value if local is None else local)})


def retire_silent(group: EnvRunnerGroup, only: Collection[int] | None = None) -> None:
    """Takes the runners that do not answer out of service.

    RLlib would otherwise wait for them in `add_module`, and later sample with their stale weights.
    """
    for index in set(group.healthy_worker_ids()) - set(answering(group, only)):
        if only is None or index in only:
            group._worker_manager.set_actor_state(index, healthy=False)


def answering(
    group: EnvRunnerGroup, only: Collection[int] | None = None, seconds: float | None = None
) -> list[int]:
    """Returns the remote runners that finish what they are at in the time of one sample.

    Only those get a job. In another's queue, it would run at some moment that nobody knows.
    """
    manager = group._worker_manager
    ids = [i for i in sorted(manager.healthy_actor_ids()) if only is None or i in only]
    pings = {i: manager.actors()[i].ping.remote() for i in ids if not is_silent(group, i)}
    return list(_from_runners(group, pings, seconds or _patience(group._remote_config)))


def is_silent(group: EnvRunnerGroup, index: int) -> bool:
    """Tells whether the actor has still not answered a call that we gave up on."""
    unanswered = _unanswered(group)
    if index in unanswered and ray.wait([unanswered[index]], timeout=0, fetch_local=False)[0]:
        del unanswered[index]
    return index in unanswered


def longest_wait(config: AlgorithmConfig) -> float:
    return max(_patience(config), config.env_runner_health_probe_timeout_s)


def on_learners(
    group: LearnerGroup | None, job: Job[Result], only: int | None = None
) -> list[Result]:
    return [] if group is None else on_each_learner(group, lambda _: job, only)


def on_first_learner(group: LearnerGroup, job: Job[Result]) -> Result:
    return on_learners(group, job, only=0)[0]


def on_each_learner(
    group: LearnerGroup, job_of: Callable[[int], Job[Result]], only: int | None = None
) -> list[Result]:
    """Runs the job that `job_of` gives for each rank, and returns the results in that order."""
    if group.is_local:
        return [job_of(0)(group._learner)]
    actors = group._worker_manager.actors()
    calls = {
        rank: _submit(actors[rank], job_of(rank), group) for rank in actors if only in (None, rank)
    }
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


def on_aggregators(algorithm: Algorithm, *jobs: Job[Result]) -> list[Result]:
    """Runs the jobs, in turn, on the aggregator actors. One that is down is left out."""
    if (manager := getattr(algorithm, "_aggregator_actor_manager", None)) is None:
        return []
    pairs = zip(sorted(manager.healthy_actor_ids()), itertools.cycle(jobs))
    calls = {index: _submit(manager.actors()[index], job) for index, job in pairs}
    outcomes, results = _gather(calls, longest_wait(algorithm.config)), []
    for index in calls:
        if index not in outcomes or isinstance(outcomes[index], RayError):
            logger.warning("Aggregator %d does not answer, and is left out.", index)
        else:
            results.append(_unwrap(outcomes[index], f"Aggregator {index}"))
    return results


def require_learners(group: LearnerGroup | None) -> None:
    """Raises if a Learner does not answer, for work that can be left undone.

    An asynchronous run goes on beside a Learner that hangs.
    """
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


def fetched(value: Value | ray.ObjectRef) -> Value:
    """Returns a large value, which comes to remote actors as a reference, and else as it is."""
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value


class Bulk:
    """A result of plain arrays, which Ray carries without a copy."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _run(
    group: EnvRunnerGroup, jobs: Mapping[int, Job[Result]], seconds: float
) -> dict[int, Result]:
    results, actors = {}, group._worker_manager.actors()
    if group.local_env_runner is not None and 0 in jobs:
        with compat.all_policies_loaded(group.local_env_runner):
            results[0] = jobs[0](group.local_env_runner)
    calls = {index: _submit(actors[index], jobs[index], group) for index in sorted(jobs) if index}
    for index, outcome in _from_runners(group, calls, seconds).items():
        results[index] = _unwrap(outcome, f"EnvRunner {index}")
    return results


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


def _submit(
    actor: ray.actor.ActorHandle, function: Job[Result], group: object = None
) -> ray.ObjectRef:
    # A view of a group has the function that gives the same view of each of its actors.
    view = getattr(group, "_ckpt_view", None)
    return actor.apply.remote(functools.partial(_guarded, function, view, renaming.current()))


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


def _guarded(
    function: Job[Result], view: Job[object] | None, names: renaming.Renaming, actor: object
) -> _Outcome:
    try:
        actor = view(actor) if view else actor
        with compat.all_policies_loaded(actor), names.in_force():
            result = function(actor)
        return None, result if isinstance(result, Bulk) else pickler.dumps(result)
    except Exception as error:
        ours = isinstance(error, CheckpointError)
        text = str(error) if ours else f"{type(error).__name__}: {error}"
        return Unavailable if shortage_in(error) else CheckpointError, text


def _unwrap(outcome: _Outcome, who: str) -> Any:
    error, result = outcome
    if error:
        raise error(*f"{who}: {result}".split("\n"))
    return result if isinstance(result, Bulk) else pickler.loads(result)


# Waiting for a learner thread


def drain(algorithm: Algorithm) -> None:
    """Waits until each learner thread of IMPALA or APPO has used up its queued batches."""
    if not compat.is_asynchronous(algorithm):
        return
    job = functools.partial(drain_thread, seconds=longest_wait(algorithm.config))
    job(algorithm)
    on_learners(algorithm.learner_group, job)


def drain_thread(owner: object, seconds: float) -> None:
    """Waits for the thread of a Learner or an Algorithm, if it has one.

    Only the caller feeds the thread, so the weights then stand still. The wait goes on for as long
    as the thread takes up another batch every `seconds`.
    """
    thread = getattr(owner, "_learner_thread", None)
    if thread is None:
        return
    threads = [thread, *getattr(owner, "_gpu_loader_threads", [])]
    threads += [thread.loader_thread] if hasattr(thread, "loader_thread") else []
    places = [(thread, "_in_queue"), (thread, "inqueue"), (thread, "ready_tower_stacks")]
    places += [(owner, "_gpu_loader_in_queue")]
    queues = [getattr(holder, name) for holder, name in places if hasattr(holder, name)]
    calm, last, deadline = 0, None, 0.0
    while calm < 2 and thread.is_alive():
        sizes = [queue.qsize() if hasattr(queue, "qsize") else len(queue) for queue in queues]
        progress = sizes, getattr(owner, "_weights_seq_no", getattr(thread, "num_steps", 0))
        if progress != last:
            last, deadline = progress, time.monotonic() + seconds
        elif time.monotonic() > deadline:
            raise Unavailable(
                f"The learner thread has not finished an update in {seconds:g} s, so its state "
                "would be torn, and is neither saved nor replaced. If an update takes that long, "
                "raise the config's `sample_timeout_s`."
            )
        idle = not any(sizes) and all(map(_is_waiting, threads))
        calm = calm + 1 if idle else 0
        time.sleep(0.002)


def _is_waiting(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return True
    while frame.f_back and frame.f_code.co_filename == threading.__file__:
        frame = frame.f_back
    polling = ("step", "__len__") if versions.RAY < (2, 54) else ()
    return frame.f_code.co_name in ("get", "sample", *polling) and "self" in frame.f_locals


# Telling a failure of the machine from one of the checkpoint


def shortage_in(error: BaseException) -> BaseException | None:
    """Returns the error or its cause, if that is a lack of memory, of disk, or of an answer."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Unavailable) or is_of_memory(cause) or is_of_disk(cause):
            return cause
        cause = cause.__cause__
    return None


def is_of_memory(error: BaseException) -> bool:
    in_torch = isinstance(error, RuntimeError) and _TORCH_MEMORY.search(str(error))
    return isinstance(error, _MEMORY) or bool(in_torch)


def is_of_disk(error: BaseException) -> bool:
    in_torch = isinstance(error, RuntimeError) and _TORCH_DISK.search(str(error))
    return isinstance(error, OSError | OutOfDiskError) or bool(in_torch)


@contextlib.contextmanager
def as_checkpoint_error(doing: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        text = f"{doing} failed: {type(error).__name__}: {error}"
        raise CheckpointError(*text.split("\n")) from error
