"""One Algorithm at work in a run's folder: its resume, its rollbacks, its history and its saves."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, StorageError, UsageError, logger, printable
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.catalog.lines import Line
from rllib_ckpt.reading.catalog.listing import Entry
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
from rllib_ckpt.runs.folder import RunFolder
from rllib_ckpt.runs.history import History
from rllib_ckpt.runs.limits import Watch
from rllib_ckpt.runs.retention import Retention
from rllib_ckpt.runs.scores import Scores
from rllib_ckpt.storage import background, commit, finding, reader, remembered, unfinished
from rllib_ckpt.storage.location import Location, copy_file, locate
from rllib_ckpt.storage.names import NUMBERED, RESUME_POINT, is_segment
from rllib_ckpt.storage.reader import Source

_MOST_UNWRITTEN = 10_000  # rows, for an Algorithm that trains on without its run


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


class Job:
    """An Algorithm's work in a run.

    It lasts as its Algorithm does. Who calls it holds the folder's lock.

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
            self.scores.recall(self._restored.facts if self._restored else {})
        self.scores.go_by(plan.retention)
        self.plan = plan

    def note(self, outcome: Outcome) -> None:
        """Notes an iteration's numbers.

        The Algorithm also calls it as it leaves an iteration, which may be at any time.
        """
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
        if self._is_rolled_back():
            self._join_rolled_back()
        elif not self.line or self._is_overtaken():
            self.resume()

    @remembered.remembering()
    def resume(self, may_write: bool = True) -> bool:
        background.join_all()
        self.announce()
        place, entries = self.folder.place, self.folder.entries()
        if own := self.folder.own(entries):
            start, lost = _choose_start(
                place, own, uses_buffers(self.algorithm), self.plan.retention.keep
            )
            with self.checkpointer.doing(RestoreRequest(lost_segments=lost)):
                self.algorithm.restore(start.place)
            line = _line_from(Line.of(start.facts), start.iteration, own)
            self._join(line, self.algorithm.iteration, start)
            self.checkpointer.replaceable = start.place
            message = f"Resumed from {start.place} at iteration {self.algorithm.iteration}."
            if entries[-1] not in own:
                message += f" {entries[-1].place.name} is not this run's, so it was passed over."
        else:
            is_warm = "warm_started_from" in self.checkpointer.origins
            if self.checkpointer.outcome.since is None and not is_warm:
                _refuse_foreign(place, entries)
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

        try:
            with self.checkpointer.doing(RunSave(target, facts, approve, finish_timed)):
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
                with reader.opened(point.place) as source, commit.replacing(target) as draft:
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

    def missing_metric(self, watch: Watch, is_last: bool = False) -> UsageError | None:
        return watch.error(self.algorithm.iteration, history.read(self.folder.place), is_last)

    def _finish(self, target: Location, iteration: int) -> None:
        self.folder.tidy(self.plan.retention, iteration, target)
        if not target.name.startswith(RESUME_POINT):
            self.scores.forget()
            if self.plan.on_save:
                self._unannounced.append((target, self.scores.is_best(target)))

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
            "logged": self.scores.is_logged,
        }

    def _join(self, line: Line, iteration: int, head: Entry | None = None) -> None:
        self.leave()
        self.line, self._joined_at, self._history = line, iteration, None
        self.head = head.place if head else None
        self.scores.forget()
        if self._restored:
            self.scores.recall(self._restored.facts)

    def _is_rolled_back(self) -> bool:
        """Tells whether the user has restored one of this run's checkpoints.

        Another run's checkpoint is only where a script starts, which it does in each job.
        """
        restored = self.checkpointer.outcome.since
        if self.line or restored is None or restored is self._restored:
            return False
        return self.folder.has_written(restored.facts)

    def _is_overtaken(self) -> bool:
        """Tells whether another job has saved since, and the user has restored nothing."""
        if self.checkpointer.outcome.since is not self._restored or not self.line:
            return False
        usable = [entry for entry in self.folder.own_entries() if entry.is_usable]
        return _line_from(self.line, self.algorithm.iteration, usable) != self.line

    def _join_rolled_back(self) -> None:
        restored, own = self.checkpointer.outcome.since, self.folder.own_entries()
        assert restored
        line = self._line_after(restored, Line(), own)
        self._join(line, restored.iteration, _entry_of(restored, own))

    def join_to_save(self) -> None:
        if self._is_rolled_back():
            return self._join_rolled_back()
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


def _entry_of(restored: Restored, own: list[Entry]) -> Entry | None:
    return next((each for each in own if each.facts.get("run") == restored.facts["run"]), None)


def _choose_start(
    folder: Location, own: list[Entry], buffers: bool, keep: int | None
) -> tuple[Entry, frozenset[str]]:
    """Returns the checkpoint to go on from, and the segments that it has lost.

    That is the newest whole one on the run's line, or else the newest that lacks only segments.

    The `keep` newest go first, since one that has stayed as the best may be days older.
    """
    line, reasons = [entry for entry in reversed(own) if not entry.is_abandoned], list[str]()
    recent = keep + line[0].is_resume_point if keep and line else len(line)
    for group in line[:recent], line[recent:]:
        for entry in group:
            if not (faults := newest.faults(entry.place, buffers)):
                if reasons:
                    place = printable(entry.place)
                    logger.warning("Falling back to %s. %s", place, " ".join(reasons))
                return entry, frozenset()
            reasons.append(str(faults[0]))
        for entry in group:
            if "run" in entry.facts and (lost := _lost_segments(entry.place)):
                return entry, lost
    if left := [entry.place.name for entry in own if entry.is_abandoned]:
        reasons.append(f"A rollback has abandoned {left[-1]}. To go on from it, restore it first.")
    raise CheckpointError(f"No checkpoint in {folder} is good:", *reasons)


def _line_from(line: Line, iteration: int, own: list[Entry], least: int = 0) -> Line:
    """Returns the line that goes on from a state on `line`.

    It forks if a checkpoint or branch `least` is newer.
    """
    places = [(Line.of(e.facts).branch, e.iteration) for e in own if "run" in e.facts]
    branch, last = max([(least, 0), *places])
    return line.forked(iteration, branch + 1) if (branch, last) > (line.branch, iteration) else line


def _refuse_foreign(folder: Location, entries: list[Entry]) -> None:
    """Raises if a folder that has none of a run's own checkpoints has others."""
    if entries:
        place = entries[-1].place
        raise UsageError(
            f"{folder} holds {place.name}, which this run has not written, and a run resumes only "
            f"from its own checkpoints. To start from it, call `algo.restore({str(place)!r})` or "
            "`rllib_ckpt.warm_start` before the run, or give it as `restore` in a run file. To "
            "start afresh, move it into a subfolder or use another folder."
        )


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


def _lost_segments(checkpoint: Location) -> frozenset[str]:
    """Returns a checkpoint's bad segments, or none of them if anything else is wrong."""
    with finding.opened(checkpoint) as source:
        bad = {name for name in source.names if _is_bad(source, name)}
        is_confined = all(is_segment(name) and source.is_buffer(name) for name in bad)
        return frozenset(bad if is_confined and not source.facts.get("non_finite") else ())


def _is_bad(source: Source, name: str) -> bool:
    try:
        return bool(source.damage(name.__eq__))
    except StorageError as error:
        return bool(newest.as_fault(error))
