"""`Run`, and the loop of its `train`."""

import contextlib
import dataclasses
import datetime
import errno
import inspect
import json
import os
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rllib_ckpt import credentials
from rllib_ckpt.errors import (
    CheckpointError,
    StorageError,
    UsageError,
    logger,
    printable,
    shortened,
    whole_number,
)
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.catalog.listing import Entry, Mode
from rllib_ckpt.reading.releases.results import ITERATION, Numbers
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.checkpointer import Outcome
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.runs import history, limits, stopping
from rllib_ckpt.runs.folder import RunFolder
from rllib_ckpt.runs.job import Job, Plan, job_of
from rllib_ckpt.runs.retention import Retention
from rllib_ckpt.storage import background, locks
from rllib_ckpt.storage.location import CheckpointPath, Location, locate
from rllib_ckpt.storage.names import NUMBERED, RESUME_POINT

# A `Path` in a local folder, and a URI below a URI. This package's calls take each of them.
RunPath = Path | str | Location
Results = Generator[dict[str, Any], None, None]
Every = int | datetime.timedelta

# A kill costs at most the time of 50 saves. The rest is for a save or an iteration that is slower.
_SAVES_AT_RISK = 40
_READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS
_MOST_METADATA = 1 << 20  # bytes of JSON, which every listing of the run reads for each checkpoint

# By folder, the job whose `train` is under way. The folder's lock keeps out other processes only.
_training: dict[str, Job] = {}


class Run:
    """A folder of checkpoints that a job resumes from, saves to and prunes, and their history.

    It takes Algorithms from an enabled config. Each path that it gives is a `Path`, or a URI if
    `folder` is one. A local folder is locked while `train` runs, and after `resume` or `save` until
    the Algorithm stops.

    Args:
        folder: A local folder or a URI such as `s3://bucket/run`. It need not exist yet.
        every: `train` saves a numbered checkpoint at each multiple of this many iterations, or
            once this `timedelta` has passed since the last one.
        keep: How many of the newest checkpoints stay, besides those below. None keeps all. Files
            that you have put into a checkpoint are never deleted.
        best: The metric that tells the best checkpoint, by its path in a result, such as
            "env_runners/episode_return_mean", or by an earlier name such as "episode_reward_mean".
            It counts only in an iteration that measured it: one that evaluated, ended an episode or
            logged it. NaN and Inf are no score, and nothing is deleted until there is one. A job
            without `best` keeps the best by the metric of the job before.
        mode: Whether its "max" or its "min" is best.
        keep_best: How many of the best checkpoints stay.
        keep_every: Each multiple of this many iterations is saved, and stays.
        on_save: Called as `on_save(path, is_best)` once a numbered checkpoint is whole on disk, and
            before it can be deleted. With `background=True`, `train` calls it after a later
            iteration, and `save` waits for the write.
        metadata: A dict for each checkpoint to record: up to 1 MB of what JSON can hold, paths and
            numpy values. Credentials are withheld.
    """

    def __init__(
        self,
        folder: CheckpointPath,
        every: int | datetime.timedelta = 10,
        keep: int | None = None,
        best: str | None = None,
        mode: Mode = "max",
        keep_best: int = 1,
        keep_every: int | None = None,
        on_save: Callable[[Any, bool], object] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(every, datetime.timedelta):
            every = whole_number("every", every, least=1, or_else=", or a timedelta")
        elif every < datetime.timedelta(0):
            raise UsageError(f"every must not be negative, and is {every.total_seconds():g} s.")
        if on_save is not None and not callable(on_save):
            raise UsageError(f"on_save must be a function of a path and a bool, not {on_save!r}.")
        retention = Retention(keep, best, mode, keep_best, keep_every)
        self._folder = RunFolder(locate(folder))
        self._uri = folder if isinstance(folder, str) else None
        self._every, self._on_save = every, on_save
        self._plan = Plan(retention, None if on_save is None else self._announce, _plain(metadata))
        self._watch: limits.Watch | None = None  # of the saves by hand

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickles the arguments, as a callback may hold the run. All else is in the folder."""
        folder, retention = self._as_given(self._folder.place), self._plan.retention
        rest = *dataclasses.astuple(retention), self._on_save, self._plan.metadata
        return type(self), (folder, self._every, *rest)

    def train(
        self,
        algorithm: Algorithm,
        iterations: int | None = None,
        stop: Mapping[str, Any] | None = None,
    ) -> Results:
        """Resumes or starts, and yields each iteration's result until the run has reached its end.

        An iteration is saved once the body of your loop has run. The last one always is, also after
        a `break`, an error in the body or `algorithm.stop()`. If that save fails after a `break`,
        there is only a warning, since Python cannot raise there.

        On SIGTERM, SIGUSR1 or Ctrl-C, it ends the iteration, saves, and raises `SystemExit` with
        128 plus the signal's number, or `KeyboardInterrupt`. If the signal has ended EnvRunners,
        their state is left out, or with `exact_resume` the iteration is not saved. Your own
        handlers are put back when the loop ends. Outside the main thread, no signal is handled.

        Args:
            algorithm: One that was built from an enabled config.
            iterations: The total over all jobs, so a job in a finished run trains nothing.
            stop: By metric, named as for `best`, a limit at or above which the run ends, as in
                `{"num_env_steps_sampled_lifetime": 1e6}`. That of "time_total_s" may be a
                `timedelta`. Without this and `iterations`, only a signal or a `break` ends it.

        Raises:
            CheckpointError: After a save, if no result has a metric that `best` or `stop` names.
                It waits 30 iterations, or up to 5 for a likely typo, from when the metric can be
                expected. It also waits `evaluation_interval`, and for `best` up to `every` more.
        """
        ends = limits.parsed(stop)
        if iterations is not None:
            last = whole_number("iterations", iterations, least=0, or_else=", or None")
            ends[ITERATION] = min(last, ends.get(ITERATION, last))
        job = job_of(algorithm, self._folder, self._plan)
        results = self._train(job, ends)
        job.checkpointer.until_stop.callback(_end_loop, weakref.ref(results))
        return results

    def resume(self, algorithm: Algorithm) -> bool:
        """Restores the run's newest good checkpoint, and returns whether there was one.

        It raises if all are bad, or if the folder has only checkpoints that the run did not write
        and the Algorithm has not been started from one. It also works in a read-only folder.
        """
        job, may_write = job_of(algorithm, self._folder, self._plan), True
        try:
            self._job_by_hand(algorithm)
        except StorageError as error:
            if getattr(error.__cause__, "errno", None) not in _READ_ONLY:
                raise
            may_write = False
        job.is_starting = False
        return job.resume(may_write)

    def save(self, algorithm: Algorithm, result: Mapping[str, Any] | None = None) -> RunPath:
        """Saves now, whatever `every` is, prunes, and returns the checkpoint's path.

        `result` defaults to the last iteration's. Without a `resume` first, it raises if the folder
        holds a later checkpoint. Inside the loop over `train`, it follows that loop's `Run`.
        """
        if result is not None and not isinstance(result, Mapping):
            raise UsageError(f"result must be what `train()` returned, not {result!r}.")
        job = self._job_by_hand(algorithm)
        place = job.save(result)
        if self._folder.key in _training:  # the loop does the rest
            return self._as_given(place)
        if self._on_save is not None:
            job.checkpointer.writer.wait()
            job.announce()
        self._watch = self._watch or self._watching(algorithm, {})
        self._watch.see(job.checkpointer.outcome.reported())
        rows = history.read(self._folder.place)
        if missing := self._watch.error(algorithm.iteration, rows, is_last=False):
            raise UsageError(*missing.args, f"The run is saved in {place}")
        return self._as_given(place)

    @property
    def checkpoints(self) -> list[RunPath]:
        """The numbered checkpoints that have all their files and finite weights, oldest first."""
        usable = [e for e in self._entries() if e.is_usable and not e.is_resume_point]
        return [self._as_given(entry.place) for entry in usable]

    @property
    def latest(self) -> RunPath | None:
        """The run's newest checkpoint that matches its checksums, or None.

        After a kill that may be the resume point. Inside the loop over `train` it is a numbered
        one, since the resume point is soon gone.
        """
        entries, is_rolling = self._own_entries(), self._folder.key in _training
        return self._first_good(e for e in entries[::-1] if not (is_rolling and e.is_resume_point))

    @property
    def best(self) -> RunPath | None:
        """The best checkpoint that matches its checksums, or None.

        It goes by `best`, or else by the metric that the run was trained with. It may be one that a
        rollback has abandoned.
        """
        return self._first_good(self._plan.retention.ranked(self._own_entries()))

    @property
    def history(self) -> list[Numbers]:
        """The finite numbers of each iteration over all jobs, by their paths in the result.

        An evaluation is only in the row of the iteration that ran it. A row after a rollback or a
        fallback has a `run_branch`, which counts those. With a loop of your own, rows are written
        at the next `save`. A run of format 6 or earlier has none from before its next resume.
        """
        job = _training.get(self._folder.key)
        return job.rows() if job else list(history.read(self._folder.place))

    def _train(self, job: Job, ends: Numbers) -> Results:
        with stopping.listening() as stop, self._alone(job):
            job.use(self._plan)
            job.start()
            loop = _Training(job, self._every, ends, self._watching(job.algorithm, ends), stop)
            stop.standing, stop.is_training, stop.needs_ray = job.head, True, loop.has_actors
            try:
                yield from loop.results()
            finally:
                stop.is_training = stop.needs_ray = False

    def _watching(self, algorithm: Algorithm, ends: Numbers) -> limits.Watch:
        names = dict.fromkeys(ends, ("stop", 0))
        if best := self._plan.retention.best:  # the user may add it only where it is saved
            names[best] = "best", self._every if isinstance(self._every, int) else 0
        return limits.Watch(names, algorithm.config)

    @contextlib.contextmanager
    def _alone(self, job: Job) -> Iterator[None]:
        self._refuse_second(job)
        with locks.on_run(self._folder.place):
            _training[self._folder.key] = job
            try:
                yield
            finally:
                if _training.get(self._folder.key) is job:
                    del _training[self._folder.key]

    def _job_by_hand(self, algorithm: Algorithm) -> Job:
        """Returns the job for a loop of the user's.

        Such a loop has no end that we see, so the lock lasts as the Algorithm does.
        """
        job = job_of(algorithm, self._folder, self._plan)
        self._refuse_second(job)
        if self._folder.key not in _training:  # a call from inside a loop follows the loop's plan
            job.use(self._plan)
        job.checkpointer.until_stop.enter_context(locks.on_run(self._folder.place))
        return job

    def _refuse_second(self, job: Job) -> None:
        self._folder.refuse_file()
        if _training.get(self._folder.key, job) is not job:
            raise UsageError(
                f"Another job is running in {self._folder.place}: a loop over `train` in this "
                "process. Let it end, or use another folder."
            )

    def _announce(self, place: Location, is_best: bool) -> None:
        if self._on_save is not None:
            self._on_save(self._as_given(place), is_best)

    def _entries(self) -> list[Entry]:
        background.join_all()
        return self._folder.entries()

    def _own_entries(self) -> list[Entry]:
        """Returns the run's entries, or all of a folder that no `Run` has written to."""
        return self._folder.own(entries := self._entries()) or entries

    def _first_good(self, entries: Iterable[Entry]) -> RunPath | None:
        for entry in entries:
            if not (faults := newest.faults(entry.place)):
                return self._as_given(entry.place)
            logger.warning("%s", faults[0])
        return None

    def _as_given(self, place: Location) -> RunPath:
        if place.is_local:
            return Path(place.path)
        if self._uri is None:
            return place
        parts, below = urlsplit(self._uri), place.path.removeprefix(self._folder.place.path)
        query = f"?{parts.query}" if parts.query else ""
        return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}{below}{query}"


class _Training:
    """The loop of `Run.train`: when it saves, and how it ends."""

    def __init__(
        self, job: Job, every: Every, ends: Numbers, watch: limits.Watch, stop: stopping.Stop
    ) -> None:
        self.job, self.algorithm, self.checkpointer = job, job.algorithm, job.checkpointer
        self.every, self.ends, self.watch, self.stop = every, ends, watch, stop
        self.is_exact = options_of(self.algorithm.config).exact_resume
        groups, learners = remote.runner_groups(self.algorithm), self.algorithm.learner_group
        has_runners = any(group.num_remote_env_runners() for group in groups.values())
        self.has_actors = has_runners or (learners is not None and not learners.is_local)
        job.catch_up()
        is_kept = not (job.head and job.head.name.startswith(RESUME_POINT))
        # Of the state that needs no numbered checkpoint, or has one.
        self.kept: Outcome | None = self.checkpointer.outcome if is_kept else None
        self.kept_at, self.saved_at = time.monotonic(), -float("inf")
        self.processes = self._runner_processes()

    def results(self) -> Results:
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
            # The signal has probably caused the error.
            if self.is_exact or isinstance(error, CheckpointError):
                self._say_unsaved(error)
            else:
                logger.warning("The last iteration failed (%s).", _reason(error))
                self._conclude()
            self.job.leave()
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
            rows = history.read(self.job.folder.place)
            if missing := self.watch.error(self.algorithm.iteration, rows, is_last):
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
        """Tells whether a kill at the end of another such iteration would cost too much.

        It does after a job's first two iterations, whose saves give the time of one.
        """
        if self.checkpointer.writer.is_writing:
            return False
        return time.monotonic() - self.saved_at + seconds >= _SAVES_AT_RISK * min(self.job.seconds)

    def _save(self, prefix: str, goes_on: bool) -> None:
        note_written = partial(setattr, self.stop, "standing")
        self.job.save(None, prefix, goes_on, self._approve, note_written)
        self.saved_at = time.monotonic()
        if prefix == NUMBERED:
            self.kept, self.kept_at = self.checkpointer.outcome, self.saved_at

    def _approve(self) -> None:
        """Refuses a save if the signal has ended runners, which Ray restarts without their envs."""
        before, self.processes = self.processes, self._runner_processes()
        if self.stop.number is not None and self.processes != before:
            raise CheckpointError("EnvRunners have ended, so a resume would not be exact")

    def _runner_processes(self) -> list[dict[int, int]]:
        if not self.is_exact or not self.has_actors:
            return []
        groups = remote.runner_groups(self.algorithm).values()
        return [remote.on_runners(group, lambda _: os.getpid()) for group in groups]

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
            return
        if self.stop.number is not None:
            said = f"Saved to {self.job.head}" if self.job.head else "Nothing was trained."
            if self.checkpointer.left_out:
                said = f"EnvRunners that had ended are left out. {said}"
            logger.info("Stopped at iteration %d. %s", self.algorithm.iteration, printable(said))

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

    def _say_unsaved(self, error: Exception) -> None:
        logger.warning(
            "Stopped at iteration %d, which is not saved (%s). %s",
            *(self.algorithm.iteration, _reason(error), self.stop.what_stands()),
        )


def _reason(error: Exception) -> str:
    kind = "" if isinstance(error, CheckpointError) else f"{type(error).__name__}: "
    return shortened(kind + " ".join(str(error).split()), 300)


def _plain(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the metadata as it will be read back, and without credentials."""

    def convert(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else os.fsdecode(value)

    try:
        text = json.dumps({**(metadata or {})}, allow_nan=False, default=convert)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"metadata must be a dict of what JSON can hold: {error}") from error
    if len(text) > _MOST_METADATA:
        raise UsageError(f"metadata must be at most 1 MB of JSON, and is {len(text):,} bytes.")
    return credentials.without(json.loads(text))


def _end_loop(reference: "weakref.ref[Results]") -> None:
    """Closes a loop that the user still holds when the Algorithm stops."""
    results = reference()
    if results is not None and inspect.getgeneratorstate(results) == inspect.GEN_SUSPENDED:
        results.close()
