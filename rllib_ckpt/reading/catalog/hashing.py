"""Matching local checkpoints with their checksums, as far as a budget of bytes allows."""

import dataclasses

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.storage import reader, segments, stamps
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import MANIFEST, is_segment


@dataclasses.dataclass
class Checked:
    place: Location
    is_hashed: bool = False
    faults: list[CheckpointError] = dataclasses.field(default_factory=list)

    def shared_with(self, other: Location) -> DamageError | None:
        """The fault that `other` has too, by a hard link to a damaged segment."""
        for fault in self.faults:
            if not isinstance(fault, DamageError) or not is_segment(fault.file):
                continue
            if name := segments.link_in(other.path, self.place, fault.file):
                return DamageError(other, name, fault.expected, fault.found)
        return None


class Budget:
    """Within `stamps.remembering`, a file that several checkpoints link is paid for once."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._spent: dict[str, int] = {}  # by checkpoint, so that a second look is not refused

    def check(self, place: Location) -> Checked:
        """It hashes all of a checkpoint that has a manifest, or nothing."""
        try:
            with reader.opened(place) as source:
                if source.entries is None:
                    raise DamageError.missing(place, MANIFEST)
                matches = stamps.matches()
                cost = sum(
                    file["size"]
                    for name, file in source.entries.items()
                    if (stamps.of((source.place / name).path), file["xxh3"]) not in matches
                )
                if place.path not in self._spent and sum(self._spent.values()) + cost > self._size:
                    return Checked(place)
                self._spent[place.path] = self._spent.get(place.path, 0) + cost
                return Checked(place, True, [*source.damage()])
        except CheckpointError as error:
            return Checked(place, True, [newest.as_fault(error)])
