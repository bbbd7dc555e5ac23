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

An object store has no locks or renames. There the draft is a local folder, step 2 is an upload, and
the store itself copies in step 3. If there is no checkpoint to lose, PENDING is left out.
"""

import contextlib
import errno
import os
import posixpath
import tempfile
from collections.abc import Collection, Iterator

from rllib_ckpt.errors import CheckpointError, StorageError, UsageError, logger, printable
from rllib_ckpt.schema import Facts
from rllib_ckpt.storage import disk, locks, manifest, reader, remembered
from rllib_ckpt.storage.files import FolderSink
from rllib_ckpt.storage.location import (
    Location,
    RequestError,
    copy_file,
    io_errors,
    is_refusal,
    locate,
)
from rllib_ckpt.storage.names import (
    ALGORITHM_STATE,
    DRAFT,
    MANIFEST,
    PENDING,
    is_rllib_file,
    is_scratch,
)


class Draft(FolderSink):
    """A checkpoint being written. Files that others put in its folder become part of it."""

    def __init__(self, folder: str, durable: bool = False) -> None:
        super().__init__(folder, durable)
        self.facts: Facts = {}
        self.takes_buffers = True  # unless the disk has no room for the replay buffers
        self.flushed: set[str] = set()  # links to files that are on the disk already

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
            _upload(locate(folder), draft.seal(), target)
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


# Steps 2 and 3 in an object store.


def _upload(draft: Location, names: list[str], target: Location) -> None:
    """Commits a sealed draft to a store. `names` are the draft's files, with the manifest last."""
    remembered.outdate(target.fs, target.path)
    pending, present = target / PENDING, target.entries()
    if any(each.base_name == PENDING for each in present):
        # An earlier save has failed, and this may be the only whole copy.
        if reader.is_whole(pending) and (stated := manifest.read(pending)):
            _publish_in_store([*stated["files"], MANIFEST], target)
        with _as_allowed(target):
            pending.delete_folder()
    if not present or not any(name in names or is_rllib_file(name) for name in _sizes(target)):
        # With the manifest first, a part is never taken for a stock checkpoint.
        _send(draft, names[::-1], target)
        return
    _send(draft, names, pending)
    _publish_in_store(names, target)
    with _as_allowed(target):
        pending.delete_folder()


def _send(draft: Location, names: list[str], folder: Location) -> None:
    """Uploads files. If it fails, it takes back what it has sent, as far as the store lets it."""
    try:
        _copy(draft, names, folder)
    except CheckpointError:
        with contextlib.suppress(CheckpointError):
            _delete(folder, names[::-1])
        raise


def _publish_in_store(names: list[str], target: Location) -> None:
    """Copies the files of a whole PENDING into their places. It is safe to repeat."""
    with _as_allowed(target):  # first, since only the old manifest tells what is stale
        _delete(target, manifest.listed(target).keys() - names)
    _copy(target / PENDING, names[::-1], target)


def _copy(source: Location, names: list[str], target: Location) -> None:
    for name in names:
        copy_file(source / name, target / name)
    sent, arrived = _sizes(source), _sizes(target)
    for name in names:
        if name not in arrived or arrived[name] != sent.get(name):
            found = f"{arrived[name]} bytes" if name in arrived else "no such file"
            raise RequestError(
                f"Cannot write {target / name}: expected {sent.get(name)} bytes in the store, "
                f"found {found}. Save again, and let only one job save there."
            )


def _delete(folder: Location, names: Collection[str]) -> None:
    """Deletes those files, and the subfolders that they leave empty."""
    if not names:
        return
    present, emptied = set(_sizes(folder)), set()
    for name in names:
        if name in present:
            (folder / name).delete()
        while name := posixpath.dirname(name):
            emptied.add(name)
    for inner in sorted(emptied):
        is_empty = not any(name.startswith(f"{inner}/") for name in present.difference(names))
        if is_empty and (folder / inner).is_dir():
            (folder / inner).delete_folder()


def _sizes(folder: Location) -> dict[str, int]:
    """Returns the files' sizes.

    Unlike a reader, a save has no need to mind an odd name in the listing.
    """
    files = [each for each in folder.entries(recursive=True) if each.is_file]
    prefix = f"{remembered.key(folder.path)}/"
    named = {remembered.key(each.path).removeprefix(prefix): each.size for each in files}
    return {name: size for name, size in named.items() if not is_scratch(name)}


@contextlib.contextmanager
def _as_allowed(target: Location) -> Iterator[None]:
    """Turns a refusal into a warning, since a key may be allowed to write but not to delete."""
    try:
        yield
    except StorageError as error:
        if not is_refusal(error):
            raise
        logger.warning("Files of earlier saves stay in %s. %s", printable(target), error)
