"""`Run`, the public face of this package."""

import contextlib
import dataclasses
import datetime
import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rllib_ckpt.api.running import stopping
from rllib_ckpt.api.running.folder import Retention, RunFolder
from rllib_ckpt.api.running.training import Job, Results, ScoreWatch, Training
from rllib_ckpt.errors import UsageError, logger, whole_number
from rllib_ckpt.reading import listing, newest
from rllib_ckpt.reading.listing import Entry, Mode
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.storage import background, job_lock
from rllib_ckpt.storage.location import CheckpointPath, Location, locate

# A `Path` in a local folder, and a URI below a URI. This package's calls take each of them.
RunPath = Path | str | Location

# By folder, the job whose `train` is under way. The folder's lock keeps out other processes only.
_training: dict[str, Job] = {}


class Run:
    """A folder of checkpoints that a job resumes from, saves to and prunes.

    Args:
        folder: A local folder or a URI such as `s3://bucket/run`. It need not exist yet.
        every: How often `train` saves: a number of iterations, or a `timedelta`.
        keep: How many of the newest checkpoints stay, besides the best. None keeps all.
        best: The metric that tells the best checkpoint, by its path in a result, such as
            "env_runners/episode_return_mean".
        mode: Whether its "max" or its "min" is best.
    """

    def __init__(
        self,
        folder: CheckpointPath,
        every: int | datetime.timedelta = 10,
        keep: int | None = None,
        best: str | None = None,
        mode: Mode = "max",
    ) -> None:
        if not isinstance(every, datetime.timedelta):
            every = whole_number("every", every, least=1, or_else=", or a timedelta")
        elif every < datetime.timedelta(0):
            raise UsageError(f"every must not be negative, and is {every.total_seconds():g} s.")
        if keep is not None:
            keep = whole_number("keep", keep, least=1, or_else=", or None")
        if best is not None and not (isinstance(best, str) and best):
            raise UsageError(f"best must be None or the name of a metric, not {best!r}.")
        if mode not in ("max", "min"):
            raise UsageError(f"mode must be 'max' or 'min', not {mode!r}.")
        self._folder = RunFolder(locate(folder))
        self._uri = folder if isinstance(folder, str) else None
        self._every, self._retention = every, Retention(keep, best, mode)
        self._scores = ScoreWatch(best, "no checkpoint is kept as the best")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A callback may hold it. All that it knows beyond its arguments is in the folder."""
        folder = self._as_given(self._folder.place)
        return type(self), (folder, self._every, *dataclasses.astuple(self._retention))

    def train(self, algorithm: Algorithm, iterations: int) -> Results:
        """Resume or start, and give each iteration's result until `iterations` are done in all.

        An iteration is saved once the body of your loop has run, and the last one always, also
        after a `break`. On SIGTERM, SIGUSR1 or Ctrl-C, it ends the iteration, saves, and raises
        `SystemExit` with 128 plus the signal's number, or `KeyboardInterrupt`.
        """
        iterations = whole_number("iterations", iterations, least=0)
        job = Job(self._folder, self._retention, algorithm)
        results = self._train(job, iterations)
        job.checkpointer.until_stop.callback(_end_loop, weakref.ref(results))
        return results

    def resume(self, algorithm: Algorithm) -> bool:
        """Restore the newest good checkpoint. False in an empty run, an error if all are bad."""
        return self._job_by_hand(algorithm).resume()

    def save(self, algorithm: Algorithm, result: Mapping[str, Any] | None = None) -> RunPath:
        """Save now, whatever `every` is, and prune. `result` is by default the last iteration's."""
        if result is not None and not isinstance(result, Mapping):
            raise UsageError(f"result must be what `train()` returned, not {result!r}.")
        job = self._job_by_hand(algorithm)
        place = job.save(result)
        if seen := job.checkpointer.last_result if result is None else result:
            self._scores.see(seen, algorithm, is_last=not self._scores.may_come_later(algorithm))
        return self._as_given(place)

    @property
    def checkpoints(self) -> list[RunPath]:
        """Those that have all their files and finite weights, the oldest first."""
        return [self._as_given(entry.place) for entry in self._entries() if entry.is_usable]

    @property
    def latest(self) -> RunPath | None:
        """The newest checkpoint that matches its checksums."""
        return self._first_good(reversed(self._entries()))

    @property
    def best(self) -> RunPath | None:
        """The best one that matches its checksums, by `best` or else by what the run was given."""
        entries, retention = self._entries(), self._retention
        if retention.best:
            return self._first_good(listing.best_first(entries, retention.best, retention.mode))
        metric = listing.recorded_metric(entries)
        return self._first_good(listing.best_first(entries, *metric)) if metric else None

    def _train(self, job: Job, iterations: int) -> Results:
        with stopping.listening() as stop, self._alone(job):
            self._start(job)
            yield from Training(job, self._every, stop, self._scores).results(iterations)

    def _start(self, job: Job) -> None:
        if not job.has_joined or job.later_checkpoint():
            job.resume()

    @contextlib.contextmanager
    def _alone(self, job: Job) -> Iterator[None]:
        self._refuse_second(job)
        with job_lock.held(self._folder.place):
            _training[job.key] = job
            try:
                yield
            finally:
                if _training.get(job.key) is job:
                    del _training[job.key]

    def _job_by_hand(self, algorithm: Algorithm) -> Job:
        """A loop of the user's has no end that we see, so the lock lasts as the Algorithm does."""
        job = Job(self._folder, self._retention, algorithm)
        self._refuse_second(job)
        job.checkpointer.until_stop.enter_context(job_lock.held(self._folder.place))
        return job

    def _refuse_second(self, job: Job) -> None:
        self._folder.refuse_file()
        if _training.get(job.key, job).algorithm is not job.algorithm:
            raise UsageError(
                f"Another job is running in {self._folder.place}: a loop over `train` in this "
                "process. Let it end, or use another folder."
            )

    def _entries(self) -> list[Entry]:
        background.join_all()
        return self._folder.entries()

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


def _end_loop(reference: "weakref.ref[Results]") -> None:
    """When the Algorithm stops. A loop that the user still holds has not seen its own end."""
    results = reference()
    if results is not None and inspect.getgeneratorstate(results) == inspect.GEN_SUSPENDED:
        results.close()
