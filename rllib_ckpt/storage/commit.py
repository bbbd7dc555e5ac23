"""Replacing a checkpoint all at once, in a folder that may also hold the user's files.

Swapping the whole folder would be simpler, but it fails for a mount point or the working
directory, and moves files that are not ours. So everything happens inside the folder:

1. The files and the manifest are written to a hidden draft folder, and flushed.
2. The draft becomes PENDING. This is the commit: readers prefer PENDING while it is whole.
3. Its files are hard-linked or copied into RLlib's usual places, and PENDING is removed.

Some mounts move a folder object by object, and on others we have to. A kill can therefore leave
a part of PENDING, on its way in or out. Its name proves nothing: it counts only while it matches
its own manifest. The folder around it is changed only during that time.

Readers are kept out only during steps 2 and 3, so a save that hangs holds up none. A draft has a
lock of its own, which tells another save that it was not left by a kill.

`upload.py` has steps 2 and 3 for an object store.
"""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator

from rllib_ckpt.errors import CheckpointError, UsageError, logger
from rllib_ckpt.schema import Facts
from rllib_ckpt.storage import disk, locks, manifest, reader, upload
from rllib_ckpt.storage.files import FolderSink
from rllib_ckpt.storage.location import Location, io_errors, locate
from rllib_ckpt.storage.names import ALGORITHM_STATE, DRAFT, MANIFEST, PENDING, is_scratch


class Draft(FolderSink):
    """A checkpoint being written. Files that others put in its folder become part of it."""

    def __init__(self, folder: str, durable: bool = False) -> None:
        super().__init__(folder, durable)
        self.facts: Facts = {}
        self.takes_buffers = True  # unless the disk has no room for the replay buffers

    def seal(self) -> list[str]:
        names = (here := locate(self.folder)).files()
        if lost := sorted(self.entries.keys() - set(names)):
            raise CheckpointError(f"{lost[0]} vanished during the save. Is another one under way?")
        entries = {}
        for name in names:
            entry = self.entries.get(name)
            unchanged = entry and entry["size"] == os.path.getsize((here / name).path)
            entries[name] = entry if entry and unchanged else manifest.measure(here / name)
        # A user's `save_checkpoint` may have put a file of its own in the place of a buffer's.
        replaced = {name for name, entry in self.entries.items() if entries[name] is not entry}
        if buffers := self.facts.get("buffers"):
            ours = [name for name in buffers if f"{name}.pkl" not in replaced]
            self.facts = {**self.facts, "buffers": ours}
        with self.open(MANIFEST) as stream:
            stream.write(manifest.encode(self.facts, entries))
        return [*names, MANIFEST]


@contextlib.contextmanager
def replacing(target: Location, durable: bool = True, at_once: bool = False) -> Iterator[Draft]:
    """Gives a draft that becomes the checkpoint at `target` if the block ends without an error.

    With `at_once`, only the end of the block waits for readers, and clears up after a killed save.
    """
    if not target.is_local:
        with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
            yield (draft := Draft(folder))
            _refuse_non_finite(draft, target)
            upload.commit(locate(folder), draft.seal(), target)
        return
    if os.path.isfile(target.path):
        raise UsageError(f"Cannot save to {target}: it is a file, and a checkpoint is a folder.")
    action = f"save to {target}"
    with io_errors(action):
        os.makedirs(target.path, exist_ok=True)
    with contextlib.ExitStack() as drafting:
        with io_errors(action), contextlib.ExitStack() as alone:
            if not at_once:
                alone.enter_context(reader.locked(target, exclusive=True))
                _finish_killed_save(target.path, durable)
            drafting.callback(disk.remove, folder := _draft_path(target.path))
            drafting.enter_context(locks.new_draft(folder))
        yield (draft := Draft(folder, durable))
        with io_errors(action):
            names = draft.seal()
            if durable:
                unflushed = [name for name in names if name not in draft.flushed]
                disk.flush_files(os.path.join(folder, name) for name in unflushed)
                disk.flush_folders(disk.folders_of(folder, names))
            with reader.locked(target, exclusive=True):
                if at_once:
                    _finish_killed_save(target.path, durable, spared=folder)
                _refuse_non_finite(draft, target)
                make_pending(folder, target.path, names, durable)
                _publish(target.path, names, durable)


def _refuse_non_finite(draft: Draft, target: Location) -> None:
    if draft.facts.get("non_finite") and (reader.whole(target) / ALGORITHM_STATE).exists():
        raise CheckpointError(
            f"{draft.facts['non_finite'][0]} holds NaN or Inf, so the checkpoint in {target} "
            "was left as it is. Save to a new folder to keep these weights for study."
        )


# Steps 2 and 3 on a disk.


def _draft_path(target: str) -> str:
    """Returns an unused name that readers ignore and that the next save removes."""
    return os.path.join(target, f"{DRAFT}-{os.urandom(4).hex()}")


def _finish_killed_save(target: str, durable: bool, spared: str | None = None) -> None:
    """Finishes a killed save if it had committed, and removes what it left but `spared`."""
    pending = locate(target) / PENDING
    if reader.is_whole(pending) and (stated := manifest.read(pending)):
        _publish(target, [*stated["files"], MANIFEST], durable)
    for name in filter(is_scratch, os.listdir(target)):
        path = os.path.join(target, name)
        with locks.on_leftover(path) as left:
            if left and path != spared:  # else it is the draft of a save under way
                disk.remove(path)


def make_pending(draft: str, target: str, names: list[str], durable: bool) -> None:
    """Makes the sealed `draft` PENDING. `names` are its files, with the manifest last."""
    pending = os.path.join(target, PENDING)
    try:
        os.rename(draft, pending)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST) and os.path.exists(pending):
            raise  # it is another writer's, on a filesystem without locks
        try:
            disk.raise_if_full(error)
            _move_files(draft, pending, names, durable)
        except BaseException:
            disk.remove(pending)
            raise
    if durable:
        disk.flush_folders([target, os.path.dirname(target)])


def _publish(target: str, names: list[str], durable: bool) -> None:
    """Puts the files of a whole PENDING in RLlib's places. It is safe to repeat after a kill."""
    pending = os.path.join(target, PENDING)
    for name in manifest.listed(locate(target)).keys() - names:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(target, name))
            os.removedirs(os.path.dirname(os.path.join(target, name)))  # only if empty
    folders = disk.folders_of(target, names)
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
    spare, can_swap = _draft_path(target), True
    # The manifest goes first, as on an object store, so that a mix never matches it.
    for name in reversed(names):
        source, place = os.path.join(pending, name), os.path.join(target, name)
        can_swap = can_swap and _swap_in(source, place, spare, durable)
        if not can_swap:
            disk.copy(source, place, durable)
    if durable:
        disk.flush_folders(folders)
    _retire(target, durable)


def _move_files(draft: str, pending: str, names: list[str], durable: bool) -> None:
    folders = disk.folders_of(pending, names)
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
    for name in names:
        source, place = os.path.join(draft, name), os.path.join(pending, name)
        if os.path.exists(place) and not os.path.exists(source):
            continue  # the mount had moved it before it gave up on the folder
        if not disk.allowed(os.rename, source, place):
            disk.copy(source, place, durable)
            disk.remove(source)
    if durable:
        disk.flush_folders(folders)


def _swap_in(source: str, place: str, spare: str, durable: bool) -> bool:
    """Gives `place` the contents of `source` in one step. False if the mount cannot."""
    if disk.link(source, place):
        return True
    try:
        if not disk.link(source, spare):
            disk.copy(source, spare, durable)
        return disk.allowed(os.replace, spare, place)
    finally:
        if os.path.lexists(spare):  # also after a link was renamed onto its twin
            disk.remove(spare)


def _retire(target: str, durable: bool) -> None:
    pending, done = os.path.join(target, PENDING), _draft_path(target)
    try:
        os.rename(pending, done)
    except OSError:
        disk.remove(pending)
    if durable:
        disk.flush_folders([target])
    disk.remove(done)
    if os.path.exists(pending):
        logger.warning(
            "The checkpoint in %s is saved, but the hidden copies beside it cannot be deleted. "
            "Allow deleting on the mount, or save to the bucket's URI.",
            target,
        )
