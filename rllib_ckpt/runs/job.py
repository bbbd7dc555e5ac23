"""One Algorithm at work in a run's folder: its resume, rollbacks, history, scores and saves."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.errors import StorageError, UsageError, logger, printable
from rllib_ckpt.reading.catalog.listing import Entry
from rllib_ckpt.reading.catalog.newest import Line
from rllib_ckpt.reading.releases import results
from rllib_ckpt.reading.releases.results import ITERATION, Numbers
from rllib_ckpt.rllib.checkpointer import (
    Outcome,
    Restored,
    RestoreRequest,
    RunSave,
    checkpointer_of,
)
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.restore import uses_buffers
from rllib_ckpt.runs import history
from rllib_ckpt.runs.folder import RunFolder, choose_start
from rllib_ckpt.runs.history import History
from rllib_ckpt.runs.retention import Retention
from rllib_ckpt.storage import background, commit, reader, remembered, unfinished
from rllib_ckpt.storage.location import Location, copy_file, locate
from rllib_ckpt.storage.names import NUMBERED, RESUME_POINT

_MOST_UNWRITTEN = 10_000  # rows, for an Algorithm that trains on without its run
# RLlib's metrics of training, which the first results lack until there is something to report.
_OF_TRAINING = ("env_runners/", "learners/", "info/")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the `Run` that is being called was given."""

    retention: Retention
    on_save: Callable[[Location, bool], object] | None
    metadata: dict[str, Any]


def job_of(algorithm: Algorithm, folder: RunFolder, plan: Plan) -> "Job":
    if not hasattr(algorithm, "_ckpt"):
        raise UsageError(
            "Run takes an Algorithm that was built from an enabled config, as in "
            f"`rllib_ckpt.enable(config).build_algo()`, and not a {type(algorithm).__name__}."
        )
    jobs = checkpointer_of(algorithm).jobs
    if not isinstance(job := jobs.get(folder.key), Job):
        job = jobs[folder.key] = Job(algorithm, folder, plan)
    return job


class Scores:
    """The values of the metric `best`, if the run has one.

    Attributes:
        has_come: Whether it has had a value.
        is_sparse: Whether it comes only now and then, so that `every` may miss its best.
        noted: By name, whether a metric comes through the Algorithm's own logger.
        leading: The scores on disk, the best first. None once the checkpoints have changed.
    """

    def __init__(self, algorithm: Algorithm, folder: RunFolder, retention: Retention) -> None:
        self.folder, self.retention = folder, retention
        self.name = results.modern(retention.best or "")
        self.is_sparse = self.name.startswith(results.EVALUATION)
        self.has_come = False
        self.leading: list[float] | None = None
        watch = checkpointer_of(algorithm).watch
        self.noted = watch(algorithm.metrics, self.name) if self.name else {}

    def recall(self, restored: Restored | None) -> None:
        """Takes over what earlier jobs have found out."""
        record = restored.facts.get("run") if restored else None
        if self.name and record and record["best"] == self.retention.best:
            self.is_sparse |= record.get("sparse", False)
            self.noted[self.name] |= record.get("logged", False)
            self.has_come |= self._score(record["metrics"]) is not None

    def see(self, numbers: Numbers) -> None:
        if self._score(numbers) is not None:
            self.has_come = True
        elif self.name and (self.has_come or not self.name.startswith(_OF_TRAINING)):
            self.is_sparse = True

    def is_new_best(self, numbers: Numbers) -> bool:
        """Tells whether a result beats one of the `keep_best`."""
        if (score := self._score(numbers)) is None:
            return False
        count, held = self.retention.keep_best, self.leading
        if held is None:
            ranked = self.retention.ranked(self.folder.own_entries())
            held = self.leading = [entry.score(self.retention.best) or 0.0 for entry in ranked]
        if len(held) < count:
            return True
        return score > held[count - 1] if self.retention.mode == "max" else score < held[count - 1]

    def _score(self, numbers: Numbers) -> float | None:
        best = self.retention.best
        return results.value_of(best, results.finite(numbers)) if best else None


class Job:
    """An Algorithm's work in a run, for as long as it lives. Who calls it holds the folder's lock.

    Attributes:
        line: None until the folder's checkpoints are this Algorithm's own past.
        head: The checkpoint that it has last written or gone on from.
        is_starting: Until it has trained, or the user has called `resume`.
        seconds: How long each of its last saves took.
    """

    def __init__(self, algorithm: Algorithm, folder: RunFolder, plan: Plan) -> None:
        self.algorithm, self.checkpointer = algorithm, checkpointer_of(algorithm)
        self.folder, self.plan = folder, plan
        self.line: Line | None = None
        self.head: Location | None = None
        self.seconds = collections.deque([0.0], maxlen=2)
        self.scores = Scores(algorithm, folder, plan.retention)
        self._restored: Restored | None = None  # the last restore that `line` accounts for
        self._history: History | None = None  # until the files are known to fit `line`
        self._joined_at, self._began_with = 0, ""
        self.is_starting = True
        self._unwritten = collections.deque[tuple[Restored | None, Numbers]](maxlen=_MOST_UNWRITTEN)
        self._unannounced: list[tuple[Location, bool]] = []

    def use(self, plan: Plan) -> None:
        if plan.retention.best != self.plan.retention.best:
            self.scores = Scores(self.algorithm, self.folder, plan.retention)
            self.scores.recall(self._restored)
        elif plan.retention != self.plan.retention:
            self.scores.retention, self.scores.leading = plan.retention, None
        self.plan = plan

    def note(self, outcome: Outcome) -> None:
        """Notes an iteration's numbers. The Algorithm also calls it, whenever it leaves one."""
        if self.line and (outcome.is_trained or outcome.given):
            self._unwritten.append((outcome.since, outcome.reported()))

    def rows(self) -> list[Numbers]:
        """Returns the history up to the present iteration, without a change to any file."""
        found = list(self._history.rows() if self._history else history.read(self.folder.place))
        found = [row for row in found if row[ITERATION] <= self.algorithm.iteration]
        now = results.finite(self.checkpointer.outcome.reported())
        is_new = not found or found[-1][ITERATION] < self.algorithm.iteration
        return [*found, now] if is_new and self.checkpointer.outcome.is_trained else found

    def leave(self) -> None:
        """Notes that the Algorithm's state is no checkpoint's, so the next `start` resumes."""
        self.line, self._restored = None, self.checkpointer.outcome.since
        self._unwritten.clear()

    def start(self) -> None:
        """Resumes, unless the job is ahead of the folder, or the user has restored from the run."""
        background.join_all()
        if self._join_if_rolled_back():
            return
        if not self.line:
            self.resume()
        elif self.checkpointer.outcome.since is self._restored:  # the user has restored nothing
            usable = [entry for entry in self.folder.own_entries() if entry.is_usable]
            if _line_from(self.line, self.algorithm.iteration, usable) != self.line:
                self.resume()  # another job has saved since

    @remembered.remembering()
    def resume(self, may_write: bool = True) -> bool:
        background.join_all()
        self.announce()
        place, entries = self.folder.place, self.folder.entries()
        if own := self.folder.own(entries):
            keep = self.plan.retention.keep
            start, lost = choose_start(place, own, uses_buffers(self.algorithm), keep)
            with self.checkpointer.doing(RestoreRequest(lost_segments=lost)):
                self.algorithm.restore(start.place)
            line = _line_from(Line.of(start.facts), start.iteration, own)
            self._join(line, self.algorithm.iteration, start.place)
            self.checkpointer.replaceable = start.place
            message = f"Resumed from {start.place} at iteration {self.algorithm.iteration}."
            if entries[-1] not in own:
                message += f" {entries[-1].place.name} is not this run's, so it was passed over."
        else:
            is_warm = "warm_started_from" in self.checkpointer.origins
            if entries and self.checkpointer.outcome.since is None and not is_warm:
                other = entries[-1].place
                raise UsageError(
                    f"{place} holds {other.name}, which this run has not written, and a run "
                    "resumes only from its own checkpoints. To start from it, call "
                    f"`algo.restore({str(other)!r})` or `rllib_ckpt.warm_start` before the run, or "
                    "give it as `restore` in a run file. To start afresh, move it into a subfolder "
                    "or use another folder."
                )
            self._join(Line(), -1)  # any rows are those of a run whose checkpoints are gone
            message = f"Starting afresh, as {place} holds no checkpoint of this run."
            if iteration := self.algorithm.iteration:
                message += f" The Algorithm is at iteration {iteration}, and counts on from there."
        logger.info("%s", printable(message))
        if may_write:
            # A key may only read. A save, which needs more, tries again and raises the error.
            with contextlib.suppress(StorageError):
                self.catch_up()
            self.folder.tidy(self.plan.retention, self.algorithm.iteration)  # a kill may have not
        return bool(own)

    def catch_up(self) -> History:
        """Brings the line and the history up to the Algorithm's present state."""
        self.note(self.checkpointer.outcome)
        try:
            while self._unwritten:
                since, numbers = self._unwritten[0]
                line, record = self._following(since)
                record.add(line, numbers)
                self._joined_at = int(numbers[ITERATION])
                self._unwritten.popleft()
                self.is_starting = False
            return self._following(self.checkpointer.outcome.since)[1]
        except BaseException:
            self._history = None  # a part of a row may have been written
            raise

    def save(
        self,
        result: Mapping[str, Any] | None = None,
        prefix: str = NUMBERED,
        goes_on: bool = True,
        approve: Callable[[], None] = lambda: None,
        when_written: Callable[[Location], None] = lambda _: None,
    ) -> Location:
        """Saves a checkpoint of the run, and prunes.

        `approve` may raise once the state is captured, and then nothing is written.
        """
        self.checkpointer.writer.wait()
        self.announce()
        if not self.line:
            self.join_to_save()
        iteration, outcome = self.algorithm.iteration, self.checkpointer.outcome
        given = {} if result is None or result is outcome.result else outcome.measured(result)
        if given and given.setdefault(ITERATION, iteration) == iteration:
            outcome.given |= given
        began, written, tidied = time.monotonic(), 0.0, 0.0
        self.catch_up().flush()
        target = self.folder.next_place(prefix, iteration, self.checkpointer.replaceable)
        numbers = results.finite(outcome.measured() if self.checkpointer.numbers(iteration) else {})
        facts: schema.Facts = {"run": self._record(target, numbers, goes_on)}
        if self.plan.metadata:
            facts["metadata"] = self.plan.metadata
        unfinished.mark(target)

        def finish_timed() -> None:  # in the writer's thread, for a background save
            nonlocal written, tidied
            self.seconds.append(written := time.monotonic() - began)
            self.head = self.checkpointer.replaceable = target
            when_written(target)
            self._finish(target, iteration)
            tidied = time.monotonic() - began - written

        # After damage to a shared file, there must still be a checkpoint to fall back to.
        kind, copies = RESUME_POINT, 1
        if target.name.startswith(NUMBERED):
            kind, copies = NUMBERED, 0 if self.plan.retention.keep == 1 else 2
        asked = RunSave(target, facts, approve, finish_timed, kind, copies)
        try:
            with self.checkpointer.doing(asked):
                # The user's own `save` expects text.
                self.algorithm.save(target.path if target.is_local else target)
        except Exception:
            self.checkpointer.writer.join()
            self.folder.tidy(Retention(), iteration)
            raise
        if tidied:  # the check of the user's own `save_checkpoint` comes after the write
            self.seconds[-1] = time.monotonic() - began - tidied
        return target

    def keep_resume_point(self) -> None:
        """Copies the resume point to a numbered checkpoint, if it is among the best."""
        self.checkpointer.writer.wait()
        for point in self.folder.resume_points():
            record = point.facts["run"]
            if point.is_usable and self.scores.is_new_best(record["metrics"]):
                self.announce()
                target = self.folder.next_place(NUMBERED, point.iteration, None)
                unfinished.mark(target)
                with (
                    reader.opened(point.place) as opened,
                    reader.on_disk(opened) as source,
                    commit.replacing(target) as draft,
                ):
                    for name in source.names:
                        copy_file(source.place / name, locate(draft.folder) / name)
                    draft.entries |= source.entries or {}
                    draft.facts = {**source.facts, "run": {**record, "name": target.name}}
                self.head = target
                self._finish(target, point.iteration)

    def announce(self) -> None:
        """Calls `on_save` for what is on disk by now. Trackers keep their state by thread."""
        while self._unannounced:
            written = self._unannounced.pop(0)
            if self.plan.on_save:
                self.plan.on_save(*written)

    def _finish(self, target: Location, iteration: int) -> None:
        self.folder.tidy(self.plan.retention, iteration, target)
        if not target.name.startswith(RESUME_POINT):
            self.scores.leading = None
            if self.plan.on_save:
                best = self.plan.retention.ranked(self.folder.own_entries())[:1]
                self._unannounced.append((target, any(e.place.path == target.path for e in best)))

    def _record(self, target: Location, numbers: Numbers, goes_on: bool) -> schema.RunRecord:
        line, retention = self.line or Line(), self.plan.retention
        return {
            "id": self.folder.run_id(),
            "name": target.name,
            "best": retention.best,
            "mode": retention.mode,
            "keep_best": retention.keep_best,
            "metrics": numbers,
            "branch": line.branch,
            "forks": [list(fork) for fork in line.forks],
            "goes_on": goes_on,
            "began_with": self._began_with,
            "sparse": self.scores.is_sparse,
            "logged": self.scores.noted.get(self.scores.name, False),
        }

    def _join(self, line: Line, iteration: int, head: Location | None = None) -> None:
        self.leave()
        self.line, self._joined_at, self._history = line, iteration, None
        self.head, self.scores.leading = head, None
        self.scores.recall(self._restored)

    def _join_if_rolled_back(self) -> bool:
        """Joins the run if the user has restored one of its checkpoints, and tells whether so.

        Another run's checkpoint is only where a script starts, which it does in each job.
        """
        restored = self.checkpointer.outcome.since
        if self.line or restored is None or restored is self._restored:
            return False
        if not self.folder.has_written(restored.facts):
            return False
        own = self.folder.own_entries()
        line = self._line_after(restored, Line(), own)
        head = next((e.place for e in own if e.facts.get("run") == restored.facts["run"]), None)
        self._join(line, restored.iteration, head)
        return True

    def join_to_save(self) -> None:
        if self._join_if_rolled_back():
            return
        own = self.folder.own_entries()
        iteration, usable = self.algorithm.iteration, [entry for entry in own if entry.is_usable]
        if usable and usable[-1].iteration > iteration:
            raise UsageError(
                f"This Algorithm is at iteration {iteration}, and {usable[-1].place} is later, so "
                "this save would undo that work. Call `resume` first, or use another folder."
            )
        line = Line.of(usable[-1].facts) if usable else Line()
        self._join(_line_from(line, iteration, own), iteration if own else -1)

    def _following(self, restored: Restored | None) -> tuple[Line, History]:
        """Returns the line and the history, once they account for that restore."""
        line = self.line or Line()
        if restored and restored is not self._restored:
            self.line = line = self._line_after(restored, line, self.folder.own_entries())
            self._restored, self._joined_at, self._history = restored, restored.iteration, None
        if self._history is None:
            if not self.head:
                self.folder.run_id()  # first, since a history without an id means a copied run
            (record := History(self.folder.place)).go_to(line, self._joined_at)
            self._history = record
        return line, self._history

    def _line_after(self, restored: Restored, present: Line, own: list[Entry]) -> Line:
        """Returns the line after a restore.

        A state from anywhere but the run's own checkpoints goes on from the `present` line.
        """
        base = present
        if self.folder.has_written(restored.facts):
            base = Line.of(restored.facts)
            if self.is_starting:
                _refuse_second_rollback(name := restored.facts["run"]["name"], own)
                self._began_with = name
        line = _line_from(base, restored.iteration, own, present.branch)
        if line != base:
            message = "The run goes on from the restored iteration %d, and abandons the later ones."
            logger.info(message, restored.iteration)
        return line


def _line_from(line: Line, iteration: int, own: list[Entry], least: int = 0) -> Line:
    """Returns the line that goes on from a state on `line`.

    It forks if a checkpoint or branch `least` is newer.
    """
    places = [(Line.of(e.facts).branch, e.iteration) for e in own if "run" in e.facts]
    branch, last = max([(least, 0), *places])
    return line.forked(iteration, branch + 1) if (branch, last) > (line.branch, iteration) else line


def _refuse_second_rollback(name: str, own: list[Entry]) -> None:
    """Raises if the last job began with the same restore, and was cut off.

    A script that restores a checkpoint does so again whenever a scheduler relaunches it.
    """
    head = next((entry for entry in reversed(own) if "run" in entry.facts), None)
    if head and head.facts["run"].get("goes_on") and head.facts["run"].get("began_with") == name:
        raise UsageError(
            f"The last job began by restoring {name} too, and was cut off at iteration "
            f"{head.iteration}. To go on from {head.place}, take the restore out of the script. "
            "To go back once more, call `run.resume(algo)` before the restore."
        )
