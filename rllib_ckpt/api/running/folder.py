"""A run's folder: which checkpoints it holds, where the next one goes, and which are deleted."""

import dataclasses
import itertools
import os
import string
import uuid

from rllib_ckpt.errors import CheckpointError, UsageError, logger, printable
from rllib_ckpt.reading import listing, newest
from rllib_ckpt.reading.listing import Entry, Mode
from rllib_ckpt.storage import finding, unfinished
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import ALGORITHM

# The run's id, which each checkpoint that it writes repeats in its manifest.
_ID_FILE = ".rllib_ckpt.run"


@dataclasses.dataclass(frozen=True)
class Retention:
    keep: int | None
    best: str | None
    mode: Mode


class RunFolder:
    def __init__(self, place: Location) -> None:
        self.place = place
        # By name and time of saving, the checkpoints that have matched their checksums here.
        self._verified: set[tuple[str, float | None]] = set()

    def refuse_file(self) -> None:
        if self.place.info().is_file:
            raise UsageError(f"{self.place} is a file, and a run needs a folder.")

    def found(self) -> list[Location]:
        """Its `checkpoint_*` folders. Without any, other Algorithms in it, or a Tune trial's.

        So an opponent or an exported module that the user keeps there is not resumed from.
        """
        self.refuse_file()
        if not self.place.exists():
            return []
        found = finding.below(self.place)
        if found == [self.place]:
            raise UsageError(f"{self.place} is a checkpoint. A run needs a folder of its own.")
        direct = [each for each in found if each.parent.path == self.place.path]
        return (
            [each for each in direct if each.name.startswith("checkpoint_")]
            or [each for each in direct if finding.holds(each, ALGORITHM)]
            or [each for each in found if newest.is_tunes(each.parent)]
        )

    def entries(self) -> list[Entry]:
        return listing.entries(self.found())

    def run_id(self) -> str:
        file = self.place / _ID_FILE
        data = file.read() if file.exists() else b""
        if not data:  # a kill may have left it empty
            file.write(data := uuid.uuid4().hex.encode())
        return data.decode(errors="replace").strip()

    def next_place(self, iteration: int, current: Location | None) -> Location:
        """It replaces no good checkpoint but the job's `current` one, and that only atomically."""
        name = f"checkpoint_{iteration:06d}"
        letters = (c * n for n in itertools.count(1) for c in string.ascii_lowercase[1:])
        names = itertools.chain([name], (name + letter for letter in letters))
        return next(self.place / each for each in names if self._is_free(each, current))

    def tidy(self, retention: Retention, iteration: int, written: Location | None = None) -> None:
        """Only while no save is under way. A failure here is no reason to stop training."""
        try:
            if written:
                unfinished.unmark(written)
            unfinished.clear(self.place)
            for entry in self._expendable(retention, iteration, written):
                unfinished.delete(entry.place)
        except CheckpointError as error:
            logger.warning("Old checkpoints stay in %s for now. %s", printable(self.place), error)

    def _is_free(self, name: str, current: Location | None) -> bool:
        place = self.place / name
        if not place.exists():
            return True
        if not place.is_dir() or (place.is_local and os.path.islink(place.path)):
            return False
        (entry,) = listing.entries([place])
        if current and place.path == current.path:
            return place.is_local and self._is_own(entry, self.run_id())
        has_manifest = "versions" in entry.facts
        if has_manifest and not self._is_own(entry, self.run_id()):
            return False
        return any(isinstance(fault, DamageError) for fault in newest.faults(place))

    def _expendable(
        self, retention: Retention, iteration: int, written: Location | None
    ) -> list[Entry]:
        if retention.keep is None:
            return []
        run_id = self.run_id()
        # Later ones are left from before a fallback or a rollback, and have no newer one yet.
        own = [e for e in self.entries() if self._is_own(e, run_id) and e.iteration <= iteration]
        self._verified |= {_identity(e) for e in own if written and e.place.path == written.path}
        newest_first = list({entry.iteration: entry for entry in own}.values())[::-1]
        if len(own) <= retention.keep:
            return []
        # A damaged or diverged one takes no good one's place.
        good = list(itertools.islice(filter(self._is_good, newest_first), retention.keep))
        kept = newest_first[: retention.keep] + good
        # A job without `best`, or with a typo in it, must not cost the run its best.
        asked = (retention.best, retention.mode) if retention.best else None
        for metric in filter(None, [asked, listing.recorded_metric(own)]):
            kept += itertools.islice(filter(self._is_good, listing.best_first(own, *metric)), 1)
        names = {entry.place.name for entry in kept}
        return [entry for entry in own if entry.place.name not in names]

    def _is_own(self, entry: Entry, run_id: str) -> bool:
        """A copy from another run has another id, and a renamed one is the user's to keep."""
        record, place = entry.facts.get("run"), entry.place
        if not record or place.parent.path != self.place.path:
            return False
        is_link = place.is_local and os.path.islink(place.path)
        return not is_link and (record["id"], record["name"]) == (run_id, place.name)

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


def _identity(entry: Entry) -> tuple[str, float | None]:
    return entry.place.name, entry.facts.get("saved_at")
