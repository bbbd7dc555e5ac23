"""Reading the checkpoints of a run that writes and deletes them meanwhile."""

from collections.abc import Callable
from typing import TypeVar

from rllib_ckpt.errors import CheckpointError, StorageError, Unavailable
from rllib_ckpt.storage import finding, unfinished
from rllib_ckpt.storage.location import Location

T = TypeVar("T")

LOOKS = 10


def is_withdrawn(checkpoint: Location) -> bool:
    """Whether it is gone, or is a part of one that its run is writing or deleting."""
    # The mark first: a deletion removes it last, so it cannot slip between the two questions.
    if checkpoint.name not in unfinished.marked(e.base_name for e in checkpoint.parent.entries()):
        return not checkpoint.exists()
    try:
        return unfinished.is_partial(checkpoint)
    except StorageError:  # where there is no lock, a file can go while it is being read
        if unfinished.is_partial(checkpoint):
            return True
        raise


def settled(
    checkpoint: Location,
    read: Callable[[Location], T],
    is_good: Callable[[T], bool] = lambda result: True,
) -> T | None:
    """What `read` gives, or None if it failed since the checkpoint is withdrawn."""
    for _ in range(2):  # a save may have ended between a bad result and the question
        try:
            result = read(checkpoint)
        except CheckpointError:
            if is_withdrawn(checkpoint):
                return None
            raise
        if is_good(result):
            break
        if is_withdrawn(checkpoint):
            return None
    return result


def surviving(
    place: Location, found: list[Location], read: Callable[[list[Location]], dict[str, T]]
) -> dict[str, T]:
    """What `read` gives for those that were `found` in `place`, and for any that replaced them.

    `read` gives its results by path, and none for a checkpoint that is withdrawn.
    """
    results: dict[str, T] = {}
    for look in range(LOOKS):
        if look or not found:  # the only one may have gone during the search
            found = [each for each in finding.checkpoints(place) if each.path not in results]
        results |= (new := read(found) if found else {})
        # Only the first losses are made up for, or a fast run would never let this end.
        if len(new) == len(found) or (look and new):
            return results
    if not results:
        raise Unavailable(
            f"Each checkpoint in {place} was being written or deleted when it was read. Try "
            "again, or let the run keep more checkpoints."
        )
    return results
