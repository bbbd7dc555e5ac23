"""A mark beside a checkpoint that is being written or deleted.

A kill leaves a part of it, which looks like damage. The mark tells that nothing was lost: it is
ignored by readers, and removed by the run's next job. A marked checkpoint that is whole counts.
"""

import contextlib
import os
from collections.abc import Iterable

from rllib_ckpt.storage import disk, manifest, parallel, reader
from rllib_ckpt.storage.location import Location, io_errors
from rllib_ckpt.storage.names import ALGORITHM_STATE, MANIFEST, NUMBERED, RESUME_POINT, is_scratch

_MARK = ".rllib_ckpt.unfinished-"


def mark(checkpoint: Location) -> None:
    _mark_of(checkpoint).write(b"")
    if checkpoint.is_local:
        with io_errors(f"write to {checkpoint.parent}"):
            disk.flush_folders([checkpoint.parent.path])


def unmark(checkpoint: Location) -> None:
    _mark_of(checkpoint).delete()


def marked(names: Iterable[str]) -> list[str]:
    """Returns the checkpoints that have a mark, among the names in a run's folder."""
    found = [name.removeprefix(_MARK) for name in names if name.startswith(_MARK)]
    return [name for name in found if name.startswith((NUMBERED, RESUME_POINT))]


def is_partial(checkpoint: Location) -> bool:
    with reader.locked(checkpoint):
        if (checkpoint / ALGORITHM_STATE).exists() and not (checkpoint / MANIFEST).exists():
            return False  # another writer's, as ours has its manifest from first to last
        return not reader.is_whole(reader.whole(checkpoint))


def clear(folder: Location) -> None:
    """Removes what killed saves and deletions have left in a run's folder."""
    for name in marked(entry.base_name for entry in folder.entries()):
        if is_partial(folder / name):
            delete(folder / name)
        else:
            unmark(folder / name)


def delete(checkpoint: Location) -> None:
    """Deletes a checkpoint.

    The user's own files in it stay. So does all of it, for now, if it is being read.
    """
    with reader.locked(checkpoint, exclusive=True, wait=False) as is_free:
        if is_free:
            mark(checkpoint)
            _delete_own_files(checkpoint)
            if not checkpoint.exists():  # else the mark goes on telling that this is no damage
                unmark(checkpoint)


def _delete_own_files(checkpoint: Location) -> None:
    present, own = set(checkpoint.files()), set(manifest.listed(checkpoint))
    # Without the first, not even stock RLlib opens the rest. The last lists what is left to do.
    for names in {ALGORITHM_STATE}, own - {ALGORITHM_STATE, MANIFEST}, {MANIFEST}:
        files = [checkpoint / name for name in sorted(names & present)]
        parallel.each(checkpoint.fs, Location.delete, files)
    if checkpoint.is_local:
        for entry in checkpoint.entries():
            if is_scratch(entry.base_name):
                disk.remove(entry.path)
        for folder, _, _ in os.walk(checkpoint.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)  # only if empty
    elif checkpoint.is_dir() and not checkpoint.files():
        checkpoint.delete_folder()


def _mark_of(checkpoint: Location) -> Location:
    return checkpoint.parent / f"{_MARK}{checkpoint.name}"
