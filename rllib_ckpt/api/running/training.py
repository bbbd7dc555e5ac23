"""One Algorithm at work in a run's folder: its resume, its saves, and the loop of `Run.train`."""

import datetime
import functools
import os
import sys
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.api.running.folder import Retention, RunFolder
from rllib_ckpt.api.running.stopping import Stop
from rllib_ckpt.errors import CheckpointError, UsageError, logger, printable, shortened
from rllib_ckpt.reading import listing, newest, results
from rllib_ckpt.rllib.checkpointer import RunSave, checkpointer_of
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ray_internals import compat, remote
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.restore import uses_buffers
from rllib_ckpt.storage import background, stamps, unfinished
from rllib_ckpt.storage.location import Location

# A return is missing until an episode has ended, and a loss until learning starts.
_PATIENCE = 10
Results = Generator[dict[str, Any], None, None]


class Job:
    """The caller holds the folder's lock."""

    def __init__(self, folder: RunFolder, retention: Retention, algorithm: Algorithm) -> None:
        if not hasattr(algorithm, "_ckpt"):
            raise UsageError(
                "Run takes an Algorithm that was built from an enabled config, as in "
                f"`rllib_ckpt.enable(config).build_algo()`, and not a {type(algorithm).__name__}."
            )
        self.folder, self.retention, self.algorithm = folder, retention, algorithm
        self.checkpointer = checkpointer_of(algorithm)
        place = folder.place
        self.key = os.path.realpath(place.path) if place.is_local else str(place)

    @property
    def has_joined(self) -> bool:
        """Whether the folder's checkpoints are this Algorithm's own past."""
        return self.key in self.checkpointer.run_folders

    @property
    def current(self) -> Location | None:
        """The checkpoint that it has last written or resumed from."""
        return self.checkpointer.run_folders.get(self.key)

    def leave(self) -> None:
        self.checkpointer.run_folders.pop(self.key, None)

    @stamps.remembering()
    def resume(self) -> bool:
        background.join_all()
        place, found = self.folder.place, self.folder.found()
        start = newest.newest_good(place, found, uses_buffers(self.algorithm)) if found else None
        if start:
            self.algorithm.restore(start)
            message = f"Resumed from {start} at iteration {self.algorithm.iteration}."
        else:
            message = f"Starting afresh, as {place} holds no checkpoint."
            if iteration := self.algorithm.iteration:
                message += f" The Algorithm is at iteration {iteration}, and counts on from there."
        logger.warning("%s", printable(message))
        self.checkpointer.run_folders[self.key] = self.checkpointer.replaceable = start
        self.folder.tidy(self.retention, self.algorithm.iteration)  # the last job may not have
        return start is not None

    def later_checkpoint(self) -> Location | None:
        later = [e.place for e in self.folder.entries() if e.iteration > self.algorithm.iteration]
        buffers = uses_buffers(self.algorithm)
        return next((place for place in reversed(later) if not newest.faults(place, buffers)), None)

    def save(
        self,
        result: Mapping[str, Any] | None = None,
        approve: Callable[[], None] = lambda: None,
        when_written: Callable[[Location], None] = lambda _: None,
    ) -> Location:
        """`approve` may raise once the state is captured, and then nothing is written."""
        self.checkpointer.writer.wait()
        iteration = self.algorithm.iteration
        if not self.has_joined and (later := self.later_checkpoint()):
            raise UsageError(
                f"This Algorithm is at iteration {iteration}, and {later} is later, so the next "
                "resume would pass over this save. Call `resume` first, or use another folder."
            )
        self.checkpointer.run_folders.setdefault(self.key, None)
        target = self.folder.next_place(iteration, self.checkpointer.replaceable)
        numbers = self._numbers(result, target)
        record: schema.RunRecord = {
            "id": self.folder.run_id(),
            "name": target.name,
            "best": self.retention.best,
            "mode": self.retention.mode,
            "metrics": results.finite(numbers),
        }
        finish = functools.partial(self._finish, target, iteration, when_written)
        unfinished.mark(target)
        try:
            with self.checkpointer.doing(RunSave(target, record, numbers, approve, finish)):
                # The user's own `save` expects text.
                self.algorithm.save(target.path if target.is_local else target)
        except Exception:
            self.checkpointer.writer.join()
            self.folder.tidy(Retention(None, None, "max"), iteration)
            raise
        return target

    def _numbers(self, result: Mapping[str, Any] | None, target: Location) -> results.Numbers:
        """A second save of one iteration keeps the scores that the first was given."""
        earlier, replaceable = {}, self.checkpointer.replaceable
        if replaceable and replaceable.path == target.path:
            earlier = results.recorded(listing.entries([target])[0].facts)
        if result is None:
            return self.checkpointer.numbers(self.algorithm.iteration) | earlier
        return earlier | results.numbers(result)

    def _finish(
        self, target: Location, iteration: int, when_written: Callable[[Location], None]
    ) -> None:
        """In the writer's thread, for a background save."""
        self.checkpointer.run_folders[self.key] = self.checkpointer.replaceable = target
        when_written(target)
        self.folder.tidy(self.retention, iteration, target)


class ScoreWatch:
    """Tells the user when the results lack a metric that they have named."""

    def __init__(self, metric: str | None, consequence: str) -> None:
        self.metric, self.consequence = metric, consequence
        self._is_settled = False
        self._names: set[str] = set()
        self._count = 0

    def see(self, result: Mapping[str, Any], algorithm: Algorithm, is_last: bool = False) -> None:
        if self._is_settled or self.metric is None:
            return
        self._names |= results.numbers(result).keys()
        self._count += 1
        if self.metric in self._names:
            self._is_settled = True
        elif is_last or self._count > _PATIENCE + (algorithm.config.evaluation_interval or 0):
            self._is_settled = True
            nearest = results.nearest(self.metric, self._names)
            hint = f" The nearest name is {nearest!r}." if nearest else ""
            message = f"No result so far has had {self.metric!r}, so {self.consequence}.{hint}"
            logger.warning("%s", printable(message))

    def may_come_later(self, algorithm: Algorithm) -> bool:
        """Whether it is one of RLlib's own that the first results lack."""
        name = (self.metric or "").removeprefix("evaluation/")
        if name != self.metric and not algorithm.config.evaluation_interval:
            return False
        return name.removesuffix("_mean").removesuffix("_max").removesuffix("_min") in (
            "env_runners/episode_return",
            "env_runners/episode_len",
        )


class Training:
    def __init__(
        self, job: Job, every: int | datetime.timedelta, stop: Stop, scores: ScoreWatch
    ) -> None:
        self.job, self.algorithm, self.every = job, job.algorithm, every
        self.stop, self.scores = stop, scores
        self.is_exact = options_of(self.algorithm.config).exact_resume
        self.has_actors = _has_actors(self.algorithm)
        self.saved_iteration, self.saved_time = self.algorithm.iteration, time.monotonic()
        self.result: dict[str, Any] | None = None
        self.processes = self._runner_processes()

    def results(self, iterations: int) -> Results:
        stop = self.stop
        stop.standing, stop.is_training, stop.needs_ray = self.job.current, True, self.has_actors
        try:
            yield from self._until_end(iterations)
        finally:
            stop.is_training = stop.needs_ray = False

    def _until_end(self, iterations: int) -> Results:
        try:
            yield from self._iterate(iterations)
        except GeneratorExit:  # the user's loop has ended early
            if not self.stop.is_urgent and not sys.is_finalizing():
                self._conclude_early()
            raise
        except BaseException as error:
            if self.stop.is_urgent:  # Ray turns what a handler raises into errors of its own
                raise self.stop.exit() from None
            self.job.checkpointer.writer.join()
            if self.stop.number is None or not isinstance(error, Exception):
                self.job.leave()  # its state is now that of no checkpoint
                raise
            self._save_after(error)
        else:
            self._conclude()
        if self.stop.number is not None:
            raise self.stop.exit()

    def _iterate(self, iterations: int) -> Results:
        while self.algorithm.iteration < iterations and self.stop.number is None:
            # The new stack sends its weights through Ray even to a local runner.
            self.stop.needs_ray = self.has_actors or compat.is_new_stack(self.algorithm.config)
            self.result = self.algorithm.train()
            self.stop.needs_ray = self.has_actors
            # First, so that what the user's loop does to the Algorithm is in the checkpoint.
            yield self.result
            self.scores.see(self.result, self.algorithm)
            if self._is_due() and self.stop.number is None:
                self._save()

    def _is_due(self) -> bool:
        if self.algorithm.iteration == self.saved_iteration:
            return False
        if isinstance(self.every, datetime.timedelta):
            return time.monotonic() - self.saved_time >= self.every.total_seconds()
        return self.algorithm.iteration % self.every == 0

    def _save(self) -> None:
        # The user's loop may have rolled the Algorithm back to another iteration.
        is_current = self.result and self.result[results.ITERATION] == self.algorithm.iteration
        self.job.save(self.result if is_current else None, self._approve, self._note_written)
        self.saved_iteration, self.saved_time = self.algorithm.iteration, time.monotonic()

    def _note_written(self, place: Location) -> None:
        self.stop.standing = place

    def _approve(self) -> None:
        """The signal may have ended the runners too, and Ray restarts them without their envs."""
        before, self.processes = self.processes, self._runner_processes()
        if self.stop.number is not None and self.processes != before:
            raise CheckpointError("EnvRunners have ended, so a resume would not be exact")

    def _runner_processes(self) -> list[dict[int, int]]:
        if not self.is_exact or not self.has_actors:
            return []
        groups = remote.runner_groups(self.algorithm).values()
        return [remote.on_runners(group, _process_id) for group in groups]

    def _conclude(self) -> None:
        try:
            if self.algorithm.iteration != self.saved_iteration:
                self._save()
            self.job.checkpointer.writer.wait()
        except Exception as error:
            if self.stop.number is None:
                raise
            self._say_unsaved(error)
        else:
            if self.stop.number is not None:
                self._say_saved()
            elif self.result is not None:
                self.scores.see(self.result, self.algorithm, is_last=True)

    def _conclude_early(self) -> None:
        """Python drops what a generator raises when a `break` lets go of it, so this also logs."""
        try:
            self._conclude()
        except Exception as error:
            self._say_unsaved(error)
            raise

    def _save_after(self, error: Exception) -> None:
        """An iteration or a save has failed after the signal, which has probably caused that."""
        if self.is_exact or isinstance(error, CheckpointError):
            self._say_unsaved(error)
        else:
            logger.warning("The last iteration failed (%s).", _reason(error))
            self._conclude()
        self.job.leave()

    def _say_saved(self) -> None:
        outcome = "Nothing was trained."
        if self.job.current:
            outcome = f"Saved to {self.job.current}"
        if self.job.checkpointer.left_out:
            outcome = f"EnvRunners that had ended are left out. {outcome}"
        logger.warning("Stopped at iteration %d. %s", self.algorithm.iteration, printable(outcome))

    def _say_unsaved(self, error: Exception) -> None:
        logger.warning(
            "Stopped at iteration %d, which is not saved (%s). %s",
            *(self.algorithm.iteration, _reason(error), self.stop.what_stands()),
        )


def _reason(error: Exception) -> str:
    kind = "" if isinstance(error, CheckpointError) else f"{type(error).__name__}: "
    return shortened(kind + " ".join(str(error).split()), 300)


def _has_actors(algorithm: Any) -> bool:
    runners = [group.num_remote_env_runners() for group in remote.runner_groups(algorithm).values()]
    learners = algorithm.learner_group
    return any(runners) or (learners is not None and not learners.is_local)


def _process_id(runner: object) -> int:
    return os.getpid()
