"""Segments: files that never change, so that successive checkpoints can share them by hard links.

A segment's name holds a fingerprint of its data, by which a save finds it in the last checkpoint.
The rest is random, and another in each checkpoint. So copying one checkpoint over another writes
into no file that they share.
"""

import contextlib
import glob
import os
import stat
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from rllib_ckpt.schema import FileEntry
from rllib_ckpt.storage import disk, manifest
from rllib_ckpt.storage.commit import Draft
from rllib_ckpt.storage.files import FolderSink, Writable, in_threads, is_intact, warn_of_damage
from rllib_ckpt.storage.location import Location, io_errors
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import is_segment
from rllib_ckpt.storage.reader import Source

# Of a pickle, without its large arrays. That of a very long episode is read twice instead.
_LARGEST_COPY = 1 << 25


class Previous(NamedTuple):
    """The checkpoint to link segments from."""

    place: Location
    is_flushed: bool  # one that was only restored may be a copy that has not reached the disk


class SegmentWriter:
    """Puts segments into a draft."""

    def __init__(self, draft: Draft, previous: Previous | None) -> None:
        self._draft = draft
        # Through the page cache, since the next save reads them again. The commit flushes them.
        self._sink = FolderSink(draft.folder)
        self._linkable = _by_stem(previous.place) if previous and previous.place.is_local else {}
        self._links_are_flushed = previous is not None and previous.is_flushed
        self._unproven: dict[str, Location] = {}  # the files that were linked, by name

    def add(self, folder: str, fingerprint: str, dump: Callable[[Writable], None]) -> str:
        """Returns the segment's name. `dump` writes its bytes, unless they can be linked."""
        stem = f"{folder}/segment-{fingerprint}"
        name = f"{stem}-{os.urandom(4).hex()}.pkl"
        if stem in self._linkable:
            file, entry = self._linkable.pop(stem)
            if self._link(file, name):
                self._draft.entries[name] = entry
                self._unproven[name] = file
                if self._links_are_flushed:
                    self._draft.flushed.add(name)
                return name
        with self._sink.open(name) as stream:
            dump(stream)
        self._draft.entries[name] = self._sink.entries[name]
        return name

    def drop_damaged(self) -> set[str]:
        """Removes the links so far whose files have gone bad.

        Those segments must be added again.
        """
        linked, self._unproven = self._unproven, {}
        verdicts = in_threads(self._is_intact, list(linked))
        damaged = [name for name, is_intact in zip(linked, verdicts, strict=True) if not is_intact]
        for name in damaged:
            del self._draft.entries[name]
            disk.remove(os.path.join(self._draft.folder, name))
        if damaged:
            file = linked[damaged[0]]
            warn_of_damage(file, file.parent.parent)
        return set(damaged)

    def _link(self, file: Location, name: str) -> bool:
        link = os.path.join(self._draft.folder, name)
        with io_errors(f"write {name}"):
            os.makedirs(os.path.dirname(link), exist_ok=True)
            # A link to a symbolic link would depend on the file that it points to.
            return disk.link(os.path.realpath(file.path), link)

    def _is_intact(self, name: str) -> bool:
        path = os.path.join(self._draft.folder, name)
        return os.path.isfile(path) and is_intact(path, self._draft.entries[name])


class Segment:
    """A segment that a checkpoint holds, and that has not been read yet."""

    def __init__(self, source: Source, name: str) -> None:
        if source.entries is None or name not in source.entries:
            raise DamageError.missing(source, name)
        self.source, self.name, self.entry = source, name, source.entries[name]
        self._held: BinaryIO | None = None

    def hold_open(self) -> None:
        """Keeps the file readable even after its checkpoint is replaced or deleted."""
        with io_errors(f"read {self.source.origin / self.name}"):
            self._held = manifest.stream(self.source.place, self.name, self.source.origin)
        weakref.finalize(self, self._held.close)

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[BinaryIO, list[np.ndarray]]]:
        """Gives the pickle and its out-of-band buffers, after the checksum has matched."""
        copied = self.entry["size"] - sum(length for _, length in self.entry.get("arrays", []))
        if self._held:
            with io_errors(f"read {self.source.origin / self.name}"):
                self._held.seek(0)
                found = manifest.measure_stream(self._held)
                self._held.seek(0)
            manifest.match(self.source, self.name, self.entry, found)
            yield self._held, []
        elif self.source.place.is_local and copied <= _LARGEST_COPY:
            yield self.source.read(self.name)
        else:
            with self.source.open(self.name) as file:
                yield file, []


def sharing(checkpoint: Location, name: str) -> tuple[list[str], int]:
    """Returns the checkpoints beside this one that link its file `name`, and how many others do."""
    if not checkpoint.is_local:
        return [], 0
    try:
        file = os.stat((checkpoint / name).path)
        folders = sorted(os.scandir(checkpoint.parent.path), key=lambda entry: entry.name)
    except OSError:
        return [], 0
    # The count of links also tells where Windows gives all files the same number.
    if file.st_nlink == 1 or not stat.S_ISREG(file.st_mode):
        return [], 0
    others = [each for each in folders if each.name != checkpoint.name and not each.is_symlink()]
    found = [each.name for each in others if link_in(each.path, checkpoint, name)]
    return found, max(0, file.st_nlink - 1 - len(found))


def link_in(folder: str, checkpoint: Location, name: str) -> str | None:
    """Returns the name in `folder` of a hard link to that file of a local checkpoint."""
    with contextlib.suppress(OSError):
        file = os.stat((checkpoint / name).path)
        pattern = f"{_stem(name)}-*" if is_segment(name) else glob.escape(name)
        for each in Path(folder).glob(pattern):
            if file.st_nlink > 1 and os.path.samestat(file, each.stat()):
                return each.relative_to(folder).as_posix()
    return None


def _stem(name: str) -> str:
    return name.rpartition("-")[0]


def _by_stem(checkpoint: Location) -> dict[str, tuple[Location, FileEntry]]:
    files = manifest.listed(checkpoint).items()
    return {_stem(name): (checkpoint / name, entry) for name, entry in files if is_segment(name)}
