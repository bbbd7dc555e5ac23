"""Replacing a checkpoint all at once, in a folder that may also hold the user's files.

Swapping the whole folder would be simpler, but it fails for a mount point or the working
directory, and moves files that are not ours. So everything happens inside the folder:

1. The files and the manifest are written to a hidden draft folder, and flushed.
2. The draft is renamed to PENDING. This is the commit: readers prefer PENDING, which stays whole.
3. Its files are hard-linked into RLlib's usual places, and PENDING is removed.

An object store has no rename. There the manifest is uploaded first, so that a partial upload
never matches it.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.storage import manifest
from rllib_ckpt.storage.files import FolderSink
from rllib_ckpt.storage.finding import PENDING, around, find, whole
from rllib_ckpt.storage.location import Location, copy_file, io_errors, locate
from rllib_ckpt.storage.names import ALGORITHM_STATE, MANIFEST

_DRAFT = ".rllib_ckpt.draft"


class Draft(FolderSink):
    """A checkpoint being written. Files that others put in its folder become part of it."""

    def __init__(self, folder: str, durable: bool = False) -> None:
        super().__init__(folder, durable)
        self.facts: dict[str, Any] = {}

    def seal(self) -> list[str]:
        names = files_below(self.folder)
        for name in self.entries.keys() - set(names):
            raise CheckpointError(f"{name} vanished during the save. Is another one under way?")
        here = locate(self.folder)
        entries = {}
        for name in names:
            entry = self.entries.get(name)
            unchanged = entry and entry["size"] == os.path.getsize((here / name).path)
            entries[name] = entry if entry and unchanged else manifest.measure(here / name)
        with self.open(MANIFEST) as stream:
            stream.write(manifest.encode(self.facts, entries))
        return [*names, MANIFEST]


@contextlib.contextmanager
def replacing(target: Location, durable: bool = True) -> Iterator[Draft]:
    """A draft that becomes the checkpoint at `target` if the block ends without an error."""
    if not target.is_local:
        with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
            yield (draft := Draft(folder))
            _upload(draft, target)
        return
    if os.path.isfile(target.path):
        raise UsageError(f"Cannot save to {target}: it is a file, and a checkpoint is a folder.")
    action = f"save to {target}"
    with io_errors(action):
        os.makedirs(target.path, exist_ok=True)
    with locked(target, exclusive=True):
        with io_errors(action):
            _settle(target.path, durable)
            for stale in [n for n in os.listdir(target.path) if n.startswith(_DRAFT)]:
                shutil.rmtree(os.path.join(target.path, stale), ignore_errors=True)
            os.mkdir(folder := os.path.join(target.path, f"{_DRAFT}-{os.urandom(4).hex()}"))
        try:
            yield (draft := Draft(folder, durable))
            _refuse_non_finite(draft, target)
            with io_errors(action):
                names = draft.seal()
                if durable:
                    _flush(os.path.join(folder, name) for name in [*names, *_folders(names)])
                os.rename(folder, os.path.join(target.path, PENDING))
                if durable:
                    _flush([target.path, os.path.dirname(target.path)])
                _settle(target.path, durable)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def opened(place: Location) -> Iterator[str]:
    """A local folder with the checkpoint that `place` means, safe from writers meanwhile."""
    found = find(place)
    if not found.is_dir():
        raise UsageError(f"{place} is not an RLlib checkpoint, nor a file in one.")
    home = found.parent if found.name == PENDING else found
    home = around(home) or home
    with locked(home), whole(home).local_copy() as folder:
        yield folder


@contextlib.contextmanager
def locked(folder: Location, exclusive: bool = False) -> Iterator[None]:
    """Writers to one folder take turns, and readers wait for them. A killed holder lets go."""
    with contextlib.ExitStack() as stack:
        # Where there are no such locks (NFS, object stores), checksums still expose a mix.
        with contextlib.suppress(OSError):
            if folder.is_local:
                descriptor = os.open(folder.path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
        yield


def files_below(folder: str) -> list[str]:
    found = []
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((_DRAFT, PENDING))]
        found += [os.path.join(root, name)[len(folder) + 1 :] for name in files]
    return sorted(found)


def _settle(target: str, durable: bool) -> None:
    """Step 3, which is safe to repeat after a kill."""
    pending = os.path.join(target, PENDING)
    if not os.path.isdir(pending):
        return
    names = files_below(pending)
    for name in _listed(locate(target)) - set(names):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(target, name))
            os.removedirs(os.path.dirname(os.path.join(target, name)))  # only if empty
    for folder in _folders(names):
        os.makedirs(os.path.join(target, folder), exist_ok=True)
    spare = os.path.join(target, f"{_DRAFT}-link")
    for name in names:
        source, place = os.path.join(pending, name), os.path.join(target, name)
        try:
            os.link(source, place)
        except OSError:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(spare)
            try:
                os.link(source, spare)
            except OSError:  # a filesystem without hard links
                shutil.copyfile(source, spare)
                _flush([spare])
            os.replace(spare, place)
    if durable:
        _flush(os.path.join(target, folder) for folder in _folders(names))
    with contextlib.suppress(FileNotFoundError):
        os.unlink(spare)  # renaming a link onto its twin leaves both
    os.rename(pending, done := os.path.join(target, f"{_DRAFT}-{os.urandom(4).hex()}"))
    if durable:
        _flush([target])
    shutil.rmtree(done)


def _upload(draft: Draft, target: Location) -> None:
    _refuse_non_finite(draft, target)
    names, stale = draft.seal(), _listed(target)
    for name in reversed(names):
        copy_file(locate(draft.folder) / name, target / name)
    for name in stale - set(names):
        with contextlib.suppress(OSError):
            target.fs.delete_file((target / name).path)


def _refuse_non_finite(draft: Draft, target: Location) -> None:
    if draft.facts.get("non_finite") and (whole(target) / ALGORITHM_STATE).exists():
        raise CheckpointError(
            f"{draft.facts['non_finite'][0]} holds NaN or Inf, so the checkpoint in {target} "
            "was left as it is. Save to a new folder to keep these weights for study."
        )


def _listed(folder: Location) -> set[str]:
    """The files of the checkpoint that is there now: the only ones that we may delete."""
    try:
        stated = manifest.read(folder) if (folder / MANIFEST).exists() else None
    except CheckpointError:
        return set()
    return set(stated["files"]) if stated else set()


def _folders(names: list[str]) -> list[str]:
    parts = [name.split("/") for name in names]
    return sorted({"/".join(p[:depth]) for p in parts for depth in range(len(p))})


def _flush(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except PermissionError:  # a parent folder that we may enter but not read
            continue
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
