"""A run's folder: its own checkpoints, the one to resume from, the next one's place, pruning."""

import itertools
import os
import string
import uuid

from rllib_ckpt.errors import CheckpointError, StorageError, UsageError, logger, printable
from rllib_ckpt.reading.catalog import listing, newest
from rllib_ckpt.reading.catalog.listing import Entry
from rllib_ckpt.runs import history
from rllib_ckpt.runs.retention import Retention
from rllib_ckpt.schema import Facts
from rllib_ckpt.storage import finding, remembered, unfinished
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import ALGORITHM, NUMBERED, RESUME_POINT, is_segment

# The run's id, which each checkpoint that it writes repeats in its manifest.
_ID_FILE = ".rllib_ckpt.run"


class RunFolder:
    def __init__(self, place: Location) -> None:
        self.place = place
        self.key = os.path.realpath(place.path) if place.is_local else str(place)
        # By name and time of saving, the checkpoints that have matched their checksums here.
        self._verified: set[tuple[str, float | None]] = set()

    def refuse_file(self) -> None:
        if self.place.info().is_file:
            raise UsageError(f"{self.place} is a file, and a run needs a folder.")

    @remembered.remembering()
    def entries(self) -> list[Entry]:
        """Lists the checkpoints that are named as a run's.

        Without any, it lists those of other Algorithms, or of a Tune trial.
        """
        self.refuse_file()
        found = finding.below(self.place) if self.place.exists() else []
        if found == [self.place]:
            raise UsageError(f"{self.place} is a checkpoint. A run needs a folder of its own.")
        direct = [each for each in found if each.parent.path == self.place.path]
        return listing.settled_entries(
            [each for each in direct if each.name.startswith((NUMBERED, RESUME_POINT))]
            or [each for each in direct if finding.holds(each, ALGORITHM)]
            or [each for each in found if newest.is_tunes(each.parent)]
        )

    def own(self, entries: list[Entry]) -> list[Entry]:
        """Returns the entries that are the run's, or too damaged to tell."""
        run_id = self._stored_id(entries)
        return [
            each
            for each in entries
            if _is_of(run_id, each.facts) or (each.health == "damaged" and not _is_told(each))
        ]

    def own_entries(self) -> list[Entry]:
        return self.own(self.entries())

    def has_written(self, facts: Facts) -> bool:
        return "run" in facts and _is_of(self._stored_id(), facts)

    def run_id(self) -> str:
        """Returns the run's id. The first call in a folder gives it one."""
        if not (run_id := self._id_in_file()):
            run_id = self._stored_id() or uuid.uuid4().hex
            (self.place / _ID_FILE).write(run_id.encode())
        return run_id

    def next_place(self, prefix: str, iteration: int, current: Location | None) -> Location:
        """Returns where to save, so that no good checkpoint but the job's `current` is replaced."""
        name = f"{prefix}{iteration:06d}"
        letters = (c * n for n in itertools.count(1) for c in string.ascii_lowercase[1:])
        names = itertools.chain([name], (name + letter for letter in letters))
        return next(self.place / each for each in names if self._is_free(each, current))

    def resume_points(self) -> list[Entry]:
        names = sorted(entry.base_name for entry in self.place.entries())
        points = [self.place / name for name in names if name.startswith(RESUME_POINT)]
        return self._deletable(listing.entries(points))

    def tidy(self, retention: Retention, iteration: int, written: Location | None = None) -> None:
        """Deletes leftovers and expendable checkpoints.

        Call it only while no save is under way. A failure here is no reason to stop training.
        """
        try:
            if written:
                unfinished.unmark(written)
            unfinished.clear(self.place)
            if written:
                self._roll_on(written)
            if retention.keep and not (written and written.name.startswith(RESUME_POINT)):
                own = [e for e in self._deletable(self.entries()) if not e.is_resume_point]
                # Checksums, which cost a download in a bucket, can only save more of them.
                if retention.expendable(own, iteration, lambda entry: entry.is_usable):
                    for entry in retention.expendable(own, iteration, self._is_good):
                        unfinished.delete(entry.place)
        except CheckpointError as error:
            logger.warning("Old checkpoints stay in %s for now. %s", printable(self.place), error)

    def _roll_on(self, written: Location) -> None:
        """Deletes the earlier resume points. Diverged weights take no good resume point's place."""
        (new,) = listing.entries([written])
        self._verified.add(_identity(new))
        for point in self.resume_points():
            if point.place.path != written.path and (new.is_usable or not point.is_usable):
                unfinished.delete(point.place)

    def _id_in_file(self) -> str:
        file = self.place / _ID_FILE
        return file.read().decode(errors="replace").strip() if file.exists() else ""

    def _stored_id(self, entries: list[Entry] | None = None) -> str:
        """Returns the run's id, if it has one.

        A copy of the whole run that has left out the hidden files is still that run.
        """
        if (run_id := self._id_in_file()) or not (self.place / history.FILE).exists():
            return run_id
        listed = self.entries() if entries is None else entries
        ids = {entry.facts["run"]["id"] for entry in listed if "run" in entry.facts}
        return ids.pop() if len(ids) == 1 else ""

    def _is_free(self, name: str, current: Location | None) -> bool:
        place = self.place / name
        if not place.exists():
            return True
        if not place.is_dir() or _is_link(place):
            return False
        (entry,) = listing.entries([place])
        if _is_told(entry) and not self._deletable([entry]):
            return False
        if current and place.path == current.path:
            return place.is_local  # in a bucket, a save beside it takes fewer requests
        return any(isinstance(fault, DamageError) for fault in newest.faults(place))

    def _deletable(self, entries: list[Entry]) -> list[Entry]:
        """Returns the entries that the run may delete. A renamed one is the user's to keep."""
        run_id = self._stored_id() if entries else ""
        return [
            each
            for each in entries
            if _is_of(run_id, each.facts) and each.facts["run"]["name"] == each.place.name
            if each.place.parent.path == self.place.path and not _is_link(each.place)
        ]

    def _is_good(self, entry: Entry) -> bool:
        if not entry.is_usable:
            return False
        if _identity(entry) in self._verified:
            return True
        faults = newest.faults(entry.place)
        if faults and not isinstance(faults[0], DamageError):
            raise faults[0]  # a read has failed, which says nothing about the checkpoint
        if not faults:
            self._verified.add(_identity(entry))
        return not faults


def choose_start(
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


def _lost_segments(checkpoint: Location) -> frozenset[str]:
    """Returns a checkpoint's bad segments, or none of them if anything else is wrong."""
    with finding.opened(checkpoint) as source:
        bad = set()
        for name in source.names:
            try:
                fault: object = source.damage(name.__eq__)
            except StorageError as error:
                fault = newest.as_fault(error)
            if fault:
                bad.add(name)
        is_confined = all(is_segment(name) and source.is_buffer(name) for name in bad)
        return frozenset(bad if is_confined and not source.facts.get("non_finite") else ())


def _is_of(run_id: str, facts: Facts) -> bool:
    return "run" in facts and facts["run"]["id"] == run_id


def _is_told(entry: Entry) -> bool:
    """Tells whether a manifest tells who has written it."""
    return "versions" in entry.facts


def _is_link(place: Location) -> bool:
    return place.is_local and os.path.islink(place.path)


def _identity(entry: Entry) -> tuple[str, float | None]:
    return entry.place.name, entry.facts.get("saved_at")
