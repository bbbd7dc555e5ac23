"""The loop of `Run.train`: when it saves, and how it ends."""

import datetime
import os
import sys
import time
from collections.abc import Generator
from typing import Any

from rllib_ckpt.errors import CheckpointError, logger, printable, shortened
from rllib_ckpt.reading.releases.results import ITERATION, Numbers
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.checkpointer import Outcome
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.runs import limits
from rllib_ckpt.runs.job import Job
from rllib_ckpt.runs.stopping import Stop
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.names import NUMBERED, RESUME_POINT

Results = Generator[dict[str, Any], None, None]

# A kill costs at most the time of 50 saves. The rest is for a save or an iteration that is slower.
_SAVES_AT_RISK = 40


class Training:
    def __init__(
        self,
        job: Job,
        every: int | datetime.timedelta,
        ends: Numbers,
        watch: limits.Watch,
        stop: Stop,
    ) -> None:
        self.job, self.algorithm, self.checkpointer = job, job.algorithm, job.checkpointer
        self.every, self.ends, self.watch, self.stop = every, ends, watch, stop
        self.is_exact = options_of(self.algorithm.config).exact_resume
        self.has_actors = _has_actors(self.algorithm)
        job.catch_up()
        is_kept = not (job.head and job.head.name.startswith(RESUME_POINT))
        # Of the state that needs no numbered checkpoint, or has one.
        self.kept: Outcome | None = self.checkpointer.outcome if is_kept else None
        self.kept_at, self.saved_at = time.monotonic(), -float("inf")
        self.processes = self._runner_processes()

    def results(self) -> Results:
        stop = self.stop
        stop.standing, stop.is_training, stop.needs_ray = self.job.head, True, self.has_actors
        try:
            yield from self._until_end()
        finally:
            stop.is_training = stop.needs_ray = False

    def _until_end(self) -> Results:
        try:
            missing = yield from self._iterate()
        except GeneratorExit:  # the user's loop has ended early
            if not self.stop.is_urgent and not sys.is_finalizing():
                self._conclude_early()
            raise
        except BaseException as error:
            if self.stop.is_urgent:  # Ray turns what a handler raises into errors of its own
                raise self.stop.exit() from None
            self.checkpointer.writer.join()
            if self.stop.number is None or not isinstance(error, Exception):
                self.job.leave()
                raise
            self._save_after(error)
        else:
            self._conclude()
        self.job.announce()
        if self.stop.number is not None:
            raise self.stop.exit()
        if missing:
            raise type(missing)(*missing.args, f"The run is saved in {self.job.head}")

    def _iterate(self) -> Generator[dict[str, Any], None, CheckpointError | None]:
        """Returns the error for a metric that cannot appear."""
        while not self._is_done() and self.stop.number is None:
            self.stop.needs_ray = self.has_actors or stack_of(self.algorithm).SYNCS_THROUGH_RAY
            began = time.monotonic()
            result = self.algorithm.train()
            self.stop.needs_ray = self.has_actors
            trained = self.checkpointer.outcome
            if trained.is_trained:  # and not restored by a callback
                trained.result = result  # the user's own `train` may have made a copy
            # First, so that what the user's loop does to the Algorithm is in the checkpoint.
            yield result
            seconds = time.monotonic() - began
            self.watch.see(trained.reported())
            if self.stop.number is not None:
                break
            line, had_score = self.job.line, self.job.scores.has_come
            self.job.catch_up()
            self._see_score()
            is_last = self._is_done()
            if missing := self.job.missing_metric(self.watch, is_last):
                return missing
            # A rollback is to outlast a kill, and a first score may be the only one for long.
            is_turning_point = (line, had_score) != (self.job.line, self.job.scores.has_come)
            if self._is_due():
                self._save(NUMBERED, goes_on=not is_last)
            elif not is_last and (is_turning_point or self._is_at_risk(seconds)):
                self._save(RESUME_POINT, goes_on=True)
            self.job.announce()
        return None

    def _is_done(self) -> bool:
        numbers = self.checkpointer.outcome.reported() | {ITERATION: self.algorithm.iteration}
        return bool(limits.reached(self.ends, numbers))

    def _see_score(self) -> None:
        """Notes the score before a save, which would delete a resume point that holds a best."""
        scores, outcome = self.job.scores, self.checkpointer.outcome
        if outcome.is_trained and not scores.is_sparse:
            scores.see(outcome.measured())
            if scores.is_sparse:
                self.job.keep_resume_point()
                self.stop.standing = self.job.head

    def _is_due(self) -> bool:
        """Tells whether a numbered checkpoint is due."""
        iteration, scores = self.algorithm.iteration, self.job.scores
        now = self.checkpointer.outcome
        if scores.is_sparse and now.is_trained and scores.is_new_best(now.measured()):
            return True
        if self.job.plan.retention.is_milestone(iteration):
            return True
        if isinstance(self.every, datetime.timedelta):
            return time.monotonic() - self.kept_at >= self.every.total_seconds()
        return iteration % self.every == 0

    def _is_at_risk(self, seconds: float) -> bool:
        """Tells whether a kill at the end of another such iteration would cost too much."""
        if self.checkpointer.writer.is_writing:
            return False
        return time.monotonic() - self.saved_at + seconds >= _SAVES_AT_RISK * min(self.job.seconds)

    def _save(self, prefix: str, goes_on: bool) -> None:
        self.job.save(None, prefix, goes_on, self._approve, self._note_written)
        self.saved_at = time.monotonic()
        if prefix == NUMBERED:
            self.kept, self.kept_at = self.checkpointer.outcome, self.saved_at

    def _note_written(self, place: Location) -> None:
        self.stop.standing = place

    def _approve(self) -> None:
        """Refuses a save if the signal has ended runners, which Ray restarts without their envs."""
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
            if self.checkpointer.outcome is not self.kept:
                self._see_score()
                self._save(NUMBERED, goes_on=not self._is_done())
            self.checkpointer.writer.wait()
        except Exception as error:
            if self.stop.number is None:
                raise
            self._say_unsaved(error)
        else:
            if self.stop.number is not None:
                self._say_saved()

    def _conclude_early(self) -> None:
        """Saves after a `break`.

        Python drops what a generator raises when a `break` lets go of it, so this also logs.
        """
        try:
            self._conclude()
        except Exception as error:
            self._say_unsaved(error)
            raise
        try:
            self.job.announce()
        except Exception as error:
            logger.warning("The last iteration is saved, and on_save failed (%s).", _reason(error))
            raise

    def _save_after(self, error: Exception) -> None:
        """Saves if that is sound, after an error that the signal has probably caused."""
        if self.is_exact or isinstance(error, CheckpointError):
            self._say_unsaved(error)
        else:
            logger.warning("The last iteration failed (%s).", _reason(error))
            self._conclude()
        self.job.leave()

    def _say_saved(self) -> None:
        outcome = "Nothing was trained."
        if self.job.head:
            outcome = f"Saved to {self.job.head}"
        if self.checkpointer.left_out:
            outcome = f"EnvRunners that had ended are left out. {outcome}"
        logger.info("Stopped at iteration %d. %s", self.algorithm.iteration, printable(outcome))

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
