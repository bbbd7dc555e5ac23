"""Which bytes are a checkpoint. Every entry point reads through a `Source`, under the lock.

They are the files that the manifest lists, and each is checked as it is read. So where there is no
lock, as on an object store, a save that comes in between is an error and never a mix.
"""

import contextlib
import copy
import fcntl
import functools
import io
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import BinaryIO

import numpy as np
import xxhash

from rllib_ckpt import interrupts
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.schema import Facts, FileEntry
from rllib_ckpt.storage import disk, manifest, names
from rllib_ckpt.storage.location import Location, copy_file, io_errors, locate
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import INFO, MANIFEST, NEW_STACK, PENDING, is_litter, is_rllib_file
from rllib_ckpt.storage.writing import CHUNK

_ARRAY_HEADER = 9  # pickle's BYTEARRAY8 opcode and a length

being_read: ContextVar[tuple["Source", ...]] = ContextVar("being_read", default=())


class Source:
    """The files of one checkpoint, or one file on its own.

    Attributes:
        place: The folder that they are read from. It may be PENDING, or a download.
        origin: The checkpoint as the user knows it, which is also what `str` gives.
        chosen: The name of the file that the user gave, if they gave one.
        facts: The manifest, or an empty dict.
        entries: The manifest's files, or None if there is no manifest.
        strict: Whether damage is an error. If not, it can be looked into, and `damage` lists it.
    """

    def __init__(self, place: Location, origin: Location | None = None, strict: bool = True):
        self.origin, self.strict = origin or place, strict
        self.is_one_file = not place.is_dir()
        self.place = place.parent if self.is_one_file else place
        self.chosen: str | None = None
        self.facts: Facts = {}
        self.entries: dict[str, FileEntry] | None = None
        self._bad_manifest: DamageError | None = None
        self._blobs: dict[str, np.ndarray] = {}
        self._checked: set[str] = set()
        try:
            if not self.is_one_file and (stated := manifest.read(place, self.origin)):
                self.facts, self.entries = stated, stated["files"]
        except DamageError as error:
            if strict:
                raise
            self._bad_manifest = error

    def __str__(self) -> str:
        return str(self.origin)

    def __getstate__(self) -> dict[str, object]:
        """A Learner needs only the name of the user's filesystem, which may not pickle."""
        return {**vars(self), "origin": Location(self.place.fs, str(self.origin))}

    @property
    def folder(self) -> str:
        return self.place.path

    @property
    def names(self) -> list[str]:
        """The checkpoint's own files."""
        return list(self.sizes if self.entries is None else self.entries)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Its own files that are there, and the user's, but none that an earlier save left."""
        if self.is_one_file:
            return {self.origin.name: self.origin.info().size}
        sizes = {name: size for name, size in self.place.sizes().items() if not is_litter(name)}
        if self.entries is not None:
            listed = {MANIFEST, *self.entries}
            return {n: size for n, size in sizes.items() if n in listed or not is_rllib_file(n)}
        # Stock RLlib deletes nothing, but this file tells which stack saved last.
        info = (self.place / INFO).read() if INFO in sizes else b""
        if b'"policy_ids"' in info:
            return {name: size for name, size in sizes.items() if not NEW_STACK.fullmatch(name)}
        if b'"class_and_ctor_args_file"' in info:
            return {name: size for name, size in sizes.items() if not name.startswith("policies/")}
        return sizes

    def below(self, part: str) -> "Source":
        """The component in the subfolder `part`, with the checksums of its files."""
        inner = Source(self.place / part, self.origin / part, self.strict)
        listed = [name for name in self.entries or () if name.startswith(f"{part}/")]
        if self.entries and listed:
            inner.entries = {name.removeprefix(f"{part}/"): self.entries[name] for name in listed}
        return inner

    def carried(self, prefix: str) -> "Source":
        """With the files below `prefix` in memory, for a node that cannot see the folder."""
        carried = copy.copy(self)
        carried._blobs = {}
        for name in self.names:
            if name.startswith(prefix):
                with self._stream(name) as file:
                    carried._blobs[name] = np.frombuffer(file.read(), np.uint8)
        return carried

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """A file that can seek, after its checksum has matched."""
        with self._stream(name) as stream:
            file = stream if stream.seekable() else io.BytesIO(stream.read())
            if self.strict and name in (self.entries or ()):
                self._match(name, manifest.measure_stream(file))
                file.seek(0)
            yield file

    def head(self, name: str) -> bytes:
        with self._stream(name) as file:
            return file.read(64)

    def read(self, name: str) -> tuple[BinaryIO, list[np.ndarray]]:
        """A local pickle's stream and its out-of-band buffers, after the checksum has matched.

        Large arrays go straight into the memory that they will keep, in one pass over the file.
        """
        if name not in self.names:
            raise DamageError.missing(self, name)
        with self._stream(name) as file:
            if self.entries is None:
                return io.BytesIO(file.read()), []
            stated, digest = self.entries[name], xxhash.xxh3_128()
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            pieces, buffers = [], []
            if size == stated["size"]:
                for start, length in stated.get("arrays", []):
                    digest.update(piece := file.read(start - file.tell()))
                    pieces += [piece[:-_ARRAY_HEADER], pickle.NEXT_BUFFER]
                    buffers.append(_read_aligned(file, length, digest))
            digest.update(piece := file.read())
        self._match(name, {"size": size, "xxh3": digest.hexdigest()})
        return io.BytesIO(b"".join([*pieces, piece])), buffers

    def damage(self, wanted: Callable[[str], bool] = bool) -> list[DamageError]:
        """Each listed file that is missing or changed. Those that were read have matched."""
        found = [self._bad_manifest] if self._bad_manifest else []
        for name in self.entries or ():
            try:
                if name not in self._checked and wanted(name):
                    with self._stream(name) as file:
                        self._match(name, manifest.measure_stream(file))
            except DamageError as error:
                found.append(error)
        return found

    def check_unread(self, wanted: Callable[[str], bool] = bool) -> None:
        """The files that a reader has no use for are part of the checkpoint all the same."""
        if errors := self.damage(wanted):
            raise errors[0]

    def _match(self, name: str, actual: FileEntry) -> None:
        manifest.match(self, name, (self.entries or {})[name], actual)
        self._checked.add(name)

    @contextlib.contextmanager
    def _stream(self, name: str) -> Iterator[BinaryIO]:
        if name in self._blobs:
            yield io.BytesIO(self._blobs[name].data)
            return
        folder = self.origin.parent if self.is_one_file else self.origin
        with io_errors(f"read {folder / name}"), manifest.stream(self.place, name, folder) as file:
            yield file


@contextlib.contextmanager
def opened(home: Location, strict: bool = True) -> Iterator[Source]:
    """The checkpoint in the folder `home`, safe from writers meanwhile."""
    with locked(home), _noted(Source(whole(home), home, strict)) as source:
        yield source


@contextlib.contextmanager
def on_disk(source: Source) -> Iterator[Source]:
    """`source` itself, or a temporary download of it."""
    if source.place.is_local:
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        for name in source.place.files():
            interrupts.stop_if_asked()
            copy_file(source.place / name, locate(folder) / name)
        with _noted(Source(locate(folder), source.origin)) as downloaded:
            yield downloaded


def locked(folder: Location, exclusive: bool = False) -> contextlib.AbstractContextManager[object]:
    """Readers share it, and a save has it alone while it changes the checkpoint."""
    if not folder.is_local or names.is_scratch(folder.name):  # a draft is its writer's alone
        return contextlib.nullcontext()
    return disk.flocked(folder.path, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)


def whole(home: Location) -> Location:
    """Where the files of the checkpoint `home` are to be read."""
    try:
        is_newer = home.is_dir() and is_whole(home / PENDING)
    except CheckpointError:
        # Either a writer has just removed it, or the reader is to meet the same error.
        is_newer = (home / PENDING).exists()
    return home / PENDING if is_newer else home


def is_whole(folder: Location) -> bool:
    """Whether it has a manifest, and matches it. Only damage shows a part: other errors raise."""
    try:
        return (folder / MANIFEST).exists() and manifest.check(folder) is not None
    except DamageError:
        return False


@contextlib.contextmanager
def _noted(source: Source) -> Iterator[Source]:
    token = being_read.set((*being_read.get(), source))
    try:
        yield source
    finally:
        being_read.reset(token)


def _read_aligned(file: BinaryIO, length: int, digest: xxhash.xxh3_128) -> np.ndarray:
    """Into memory that torch can adopt as it is."""
    block = np.empty(length + 64, np.uint8)
    array = block[-block.ctypes.data % 64 :][:length]
    for offset in range(0, length, CHUNK):
        file.readinto(chunk := array.data[offset : offset + CHUNK])  # type: ignore[attr-defined]
        digest.update(chunk)
    return array
