"""What `rllib-ckpt list` shows: a listing, with as many checksums as a budget of bytes allows."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.catalog import listing, newest
from rllib_ckpt.reading.catalog.listing import Entry
from rllib_ckpt.storage import finding, reader, remembered, segments
from rllib_ckpt.storage.location import CheckpointPath, Location, locate
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import MANIFEST, is_segment

# What `overview` hashes at most, so that it answers at once for any run.
_HASHED_BYTES = 256_000_000
_HASHED_CHECKPOINTS = 20


def overview(path: CheckpointPath) -> dict[str, Any]:
    """Returns what `rllib-ckpt list` shows.

    Each trial has a newest checkpoint, and all have one best.
    """
    place = locate(path)
    with remembered.remembering():
        found = newest.surviving(place, finding.checkpoints(place), _hashed_entries)
    if not (entries := listing.in_order(found.values())):
        raise UsageError(f"{place} holds no checkpoint.")
    metric, mode = listing.recorded_metric(entries) or (None, "max")
    best, now = _best(entries), time.time()
    last = {entry.place.path for entry in _newest(entries)}
    rows = []
    for entry in entries:
        saved_at = entry.facts.get("saved_at")
        rows.append(
            {
                "name": _name_below(place, entry.place),
                "path": str(entry.place),
                "iteration": entry.facts.get("iteration"),
                "steps": entry.facts.get("steps"),
                "return": entry.score(None),
                "score": entry.score(metric),
                "size": entry.size,
                "age": None if saved_at is None else round(max(now - saved_at, 0), 3),
                "health": entry.health,
                "problem": entry.problem or None,
                "newest": entry.place.path in last,
                "best": bool(best) and entry is best[0],
                "abandoned": entry.is_abandoned,
            }
        )
    return {"path": str(place), "best_by": metric, "mode": mode, "checkpoints": rows}


def _best(listed: list[Entry]) -> list[Entry]:
    return listing.best_first(listed, *(listing.recorded_metric(listed) or (None, "max")))[:1]


def _newest(listed: list[Entry]) -> list[Entry]:
    """Returns the newest entry of each trial, the last saved first."""
    last = [trial[-1] for trial in listing.by_trial(entry for entry in listed if entry.is_usable)]
    return sorted(last, key=lambda entry: -entry.facts.get("saved_at", 0))


def _hashed_entries(found: list[Location]) -> dict[str, Entry]:
    """Returns the entries by path. As many as the budget allows become "ok" or "damaged"."""
    listed = {entry.place.path: entry for entry in listing.settled_entries(found)}
    budget, tried = _Budget(_HASHED_BYTES), set[str]()
    queue = _to_hash(list(listed.values()), tried)
    while len(tried) < _HASHED_CHECKPOINTS and (entry := next(queue, None)):
        tried.add(entry.place.path)
        checked = newest.settled(entry.place, budget.check, lambda each: not each.faults)
        if checked is None:
            del listed[entry.place.path]
        elif checked.faults:
            entry.note_damage(checked.faults[0])
            for other in listed.values():
                if other.health != "damaged" and (shared := checked.shared_with(other.place)):
                    other.note_damage(shared)
        elif checked.is_hashed:
            entry.health = "ok"
        if checked is None or checked.faults:  # which may move a mark
            queue = _to_hash(list(listed.values()), tried)
    return listed


def _to_hash(listed: list[Entry], tried: set[str]) -> Iterator[Entry]:
    """Yields the newest and the best entries first, and then the rest from the newest back."""
    last = _newest(listed)
    ranks = [pair for trial in listing.by_trial(listed) for pair in enumerate(reversed(trial))]
    backwards = [entry for _, entry in sorted(ranks, key=lambda pair: pair[0])]
    for entry in (*last[:1], *_best(listed), *last[1:], *backwards):
        can_be_hashed = entry.place.is_local and "files" in entry.facts
        if can_be_hashed and entry.health == "unchecked" and entry.place.path not in tried:
            yield entry


def _name_below(place: Location, checkpoint: Location) -> str:
    is_below = checkpoint.path.startswith(f"{place.path}/")
    return checkpoint.path.removeprefix(f"{place.path}/") if is_below else checkpoint.name


@dataclasses.dataclass
class _Checked:
    place: Location
    is_hashed: bool = False
    faults: list[CheckpointError] = dataclasses.field(default_factory=list)

    def shared_with(self, other: Location) -> DamageError | None:
        """Returns the fault that `other` has too, by a hard link to a damaged segment."""
        for fault in self.faults:
            if not isinstance(fault, DamageError) or not is_segment(fault.file):
                continue
            if name := segments.link_in(other.path, self.place, fault.file):
                return DamageError(other, name, fault.expected, fault.found)
        return None


class _Budget:
    """The bytes that may be hashed. A file that several checkpoints link is paid for once."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._spent: dict[str, int] = {}  # by checkpoint, so that a second look is not refused

    def check(self, place: Location) -> _Checked:
        """Hashes all of a checkpoint that has a manifest, or nothing."""
        try:
            with reader.opened(place) as source:
                if source.entries is None:
                    raise DamageError.missing(place, MANIFEST)
                matches = remembered.matches()
                cost = sum(
                    file["size"]
                    for name, file in source.entries.items()
                    if (remembered.stamp_of((source.place / name).path), file["xxh3"])
                    not in matches
                )
                if place.path not in self._spent and sum(self._spent.values()) + cost > self._size:
                    return _Checked(place)
                self._spent[place.path] = self._spent.get(place.path, 0) + cost
                return _Checked(place, True, [*source.damage()])
        except CheckpointError as error:
            return _Checked(place, True, [newest.as_fault(error)])
