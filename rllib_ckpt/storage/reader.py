"""Which bytes are a checkpoint. Every entry point reads through a `Source`, under the lock.

They are the files that the manifest lists, and each is checked as it is read. So where there is no
lock, as on an object store, a save that comes in between is an error and never a mix. A file
that has matched is hashed again only if it may have changed, and one in a store is downloaded once
(`remembered.py`).
"""

import contextlib
import copy
import functools
import io
import math
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import BinaryIO

import numpy as np
import xxhash

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.schema import Facts, FileEntry
from rllib_ckpt.storage import disk, locks, manifest, names, remembered
from rllib_ckpt.storage.files import ARRAY_HEADER, CHUNK, aligned
from rllib_ckpt.storage.location import Location, RequestError, download, io_errors, locate
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.mapped import MappedFile
from rllib_ckpt.storage.names import INFO, MANIFEST, NEW_STACK, PENDING, is_litter, is_rllib_file

being_read: ContextVar[tuple["Source", ...]] = ContextVar("being_read", default=())

_LARGE = 1 << 22


class Source:
    """The files of one checkpoint, or one file on its own.

    Attributes:
        place: The folder that they are read from. It may be PENDING, or a download.
        origin: The checkpoint as the user knows it, which is also what `str` gives.
        chosen: The name of the file that the user gave, if they gave one.
        facts: The manifest, or an empty dict.
        entries: The manifest's files, or None if there is no manifest.
        strict: Whether damage is an error. If not, it can be looked into, and `damage` lists it.
        to_act: Whether only a policy is wanted of it, so that only the files that are read count.
    """

    def __init__(
        self,
        place: Location,
        origin: Location | None = None,
        strict: bool = True,
        is_stock: bool = False,
    ) -> None:
        """Reads the manifest.

        With `is_stock`, the state is not read for the mark of a lost manifest.
        """
        self.origin, self.strict = origin or place, strict
        self.is_one_file = not place.is_dir()
        self.place = place.parent if self.is_one_file else place
        self.chosen: str | None = None
        self.to_act = False
        self.facts: Facts = {}
        self.entries: dict[str, FileEntry] | None = None
        self._bad_manifest: DamageError | None = None
        self._blobs: dict[str, np.ndarray] = {}
        self._checked: set[str] = set()
        self._matches = remembered.matches()
        try:
            if not (self.is_one_file or is_stock) and (stated := manifest.read(place, self.origin)):
                self.facts, self.entries = stated, stated["files"]
        except DamageError as error:
            if strict:
                raise
            self._bad_manifest = error

    def __str__(self) -> str:
        return str(self.origin)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the user's filesystem, which may not pickle. A Learner needs only its name."""
        return {**vars(self), "origin": Location(self.place.fs, str(self.origin))}

    @property
    def folder(self) -> str:
        return self.place.path

    @property
    def home(self) -> Location:
        """The checkpoint's folder: `origin`, or the folder around it if that is one file."""
        return self.origin.parent if self.is_one_file else self.origin

    @property
    def names(self) -> list[str]:
        """The checkpoint's own files."""
        return list(self.sizes if self.entries is None else self.entries)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The sizes of its own files and the user's, but of none that an earlier save left."""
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

    def is_buffer(self, name: str) -> bool:
        """Tells whether the manifest lists a file as one of a replay buffer."""
        buffer = name.partition("/")[0].removesuffix(".pkl")
        is_listed = name in (self.entries or ()) and buffer in self.facts.get("buffers", ())
        return is_listed and names.is_buffer_file(name)

    def below(self, part: str) -> "Source":
        """Returns the component in the subfolder `part`, with the checksums of its files."""
        inner = Source(self.place / part, self.origin / part, self.strict)
        listed = [name for name in self.entries or () if name.startswith(f"{part}/")]
        if self.entries and listed:
            inner.entries = {name.removeprefix(f"{part}/"): self.entries[name] for name in listed}
        return inner

    def carried(self, prefix: str) -> "Source":
        """Returns a copy with the files below `prefix` in memory, for a node without the folder."""
        carried = copy.copy(self)
        carried._blobs, carried._matches = {}, set()
        for name in self.names:
            if name.startswith(prefix):
                with self._stream(name) as file:
                    carried._blobs[name] = np.frombuffer(file.read(), np.uint8)
        return carried

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Opens a file that can seek, after its checksum has matched."""
        with self._stream(name) as stream:
            file = stream if stream.seekable() else io.BytesIO(stream.read())
            if self.strict and name in (self.entries or ()):
                self._check(name, file)
                file.seek(0)
            yield file

    def head(self, name: str) -> bytes:
        if not self.place.is_local and self.sizes[name] > _LARGE and name not in self.names:
            return (self.place / name).head(64)  # the user's, such as a video
        with self._stream(name) as file:
            return file.read(64)

    def read(self, name: str) -> tuple[BinaryIO, list[np.ndarray]]:
        """Returns a local pickle's stream and out-of-band buffers, after its checksum has matched.

        Large arrays go straight into the memory that they will keep, in one pass over the file.
        """
        if name not in self.names:
            raise DamageError.missing(self, name)
        with self._stream(name) as file:
            if self.entries is None:
                return io.BytesIO(file.read()), []
            stated, stamp = self.entries[name], self._stamp(name)
            digest = None if self._has_matched(name, stamp) else xxhash.xxh3_128()
            manifest.match_size(self, name, stated, file.seek(0, os.SEEK_END))
            file.seek(0)
            pieces, buffers = [], []
            for start, length in stated.get("arrays", []):
                piece = _read_bytes(file, start - file.tell(), digest)
                pieces += [piece[:-ARRAY_HEADER], pickle.NEXT_BUFFER]
                buffers.append(_read_aligned(file, length, digest))
            pieces.append(_read_bytes(file, -1, digest))
        if digest:
            self._match(name, {"size": stated["size"], "xxh3": digest.hexdigest()}, stamp)
        elif self._stamp(name) != stamp:
            return self.read(name)
        return io.BytesIO(b"".join(pieces)), buffers

    def mapped(self, name: str) -> MappedFile | None:
        """Maps a file, if that is safe. Call `check_mapped` on the result, and `close`."""
        with self._stream(name) as file, contextlib.suppress(OSError):
            return MappedFile(file.fileno(), str(self.origin / name))
        return None

    def check_mapped(self, name: str, file: MappedFile) -> None:
        if not self._has_matched(name, file.stamp):
            self._match(name, file.measure(), file.stamp)

    def damage(
        self, wanted: Callable[[str], bool] = bool, buffers: bool = True
    ) -> list[DamageError]:
        """Returns each listed file that is missing or changed. Those that were read have matched.

        Without `buffers`, the files of a replay buffer need only be there and have their size.
        """
        found = [self._bad_manifest] if self._bad_manifest else []
        left = {
            n: e for n, e in (self.entries or {}).items() if n not in self._checked and wanted(n)
        }
        fetch(self.place, (name for name in left if buffers or not self.is_buffer(name)))
        for name, stated in left.items():
            try:
                if buffers or not self.is_buffer(name):
                    with self._stream(name) as file:
                        self._check(name, file)
                elif (info := (self.place / name).info()).is_file:
                    manifest.match_size(self, name, stated, info.size)
                else:
                    found.append(DamageError.missing(self, name))
            except DamageError as error:
                found.append(error)
        return found

    def check_unread(self, wanted: Callable[[str], bool] = bool, buffers: bool = True) -> None:
        """Raises for damage in the files that were not read, unless only a policy is wanted."""
        if not self.to_act and (errors := self.damage(wanted, buffers)):
            raise errors[0]

    def _check(self, name: str, file: BinaryIO) -> None:
        if not self._has_matched(name, stamp := self._stamp(name)):
            self._match(name, manifest.measure_stream(file), stamp)

    def _match(self, name: str, actual: FileEntry, stamp: remembered.Stamp | None) -> None:
        manifest.match(self, name, (self.entries or {})[name], actual)
        self._checked.add(name)
        if stamp:
            self._matches.add((stamp, actual["xxh3"]))

    def _has_matched(self, name: str, stamp: remembered.Stamp | None) -> bool:
        if has_matched := (stamp, (self.entries or {})[name]["xxh3"]) in self._matches:
            self._checked.add(name)
        return has_matched

    def _stamp(self, name: str) -> remembered.Stamp | None:
        is_file = self.place.is_local and name not in self._blobs
        return remembered.stamp_of((self.place / name).path) if is_file else None

    @contextlib.contextmanager
    def _stream(self, name: str) -> Iterator[BinaryIO]:
        if name in self._blobs:
            yield io.BytesIO(self._blobs[name].data)
            return
        folder = self.home
        with io_errors(f"read {folder / name}"), manifest.stream(self.place, name, folder) as file:
            yield file


@contextlib.contextmanager
def opened(home: Location, strict: bool = True) -> Iterator[Source]:
    """Opens the checkpoint in the folder `home`, and keeps writers out meanwhile."""
    with remembered.remembering(), locked(home):
        _make_room(home)
        with _noted(Source(whole(home), home, strict)) as source:
            yield source


@contextlib.contextmanager
def on_disk(source: Source, buffers: bool = True) -> Iterator[Source]:
    """Gives `source` itself, or a temporary download of it, with or without the `buffers`."""
    if source.place.is_local:
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        sizes = source.place.sizes()
        fetch(source.place, (name for name in sizes if buffers or not source.is_buffer(name)))
        for name, size in sizes.items():
            target = os.path.join(folder, name)
            with io_errors(f"copy {source.place / name} to {folder}"):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if not buffers and source.is_buffer(name):
                    with open(target, "wb") as file:
                        file.truncate(size)  # all that is checked of it
                elif not disk.link(fetched := (source.place / name).on_disk(), target):
                    disk.copy(fetched, target, durable=False)
        with _noted(Source(locate(folder), source.origin)) as downloaded:
            yield downloaded


def fetch(folder: Location, files: Iterable[str]) -> None:
    """Downloads files side by side, which are about to be read one by one.

    A missing file or an oversized manifest is left for that read to judge.
    """

    def is_readable(file: Location) -> bool:
        info = file.info()
        return info.is_file and (file.name != MANIFEST or info.size <= manifest.LARGEST)

    if not folder.is_local and remembered.answers_of(folder.fs):
        try:
            download(filter(is_readable, (folder / name for name in files)))
        except RequestError as error:
            if not error.is_of_missing_file:
                raise


def fetch_ahead(home: Location, buffers: bool, largest: float = math.inf) -> None:
    """Downloads RLlib's files together with the manifest, before that can tell which are wanted."""
    if not home.is_local and home.is_dir() and not _may_have_pending(home):
        _make_room(home)
        own = [n for n, size in home.sizes().items() if is_rllib_file(n) and size <= largest]
        fetch(home, (name for name in own if buffers or not names.is_buffer_file(name)))


def _make_room(home: Location) -> None:
    """Deletes the downloads of all checkpoints but `home` and those that are open."""
    if not home.is_local:
        homes = [home.path, *(each.origin.path for each in being_read.get())]
        remembered.keep_only(
            lambda path: (
                path.endswith(MANIFEST) or any(remembered.is_within(path, h) for h in homes)
            )
        )


def locked(folder: Location, exclusive: bool = False, wait: bool = True) -> locks.Lock:
    """Locks a folder. Readers share it, and a save has it alone while it changes the checkpoint."""
    if not folder.is_local or names.is_scratch(folder.name):  # a draft is its writer's alone
        return contextlib.nullcontext(True)
    return locks.on_folder(folder.path, exclusive, wait)


def whole(home: Location) -> Location:
    """Returns where the files of the checkpoint `home` are to be read."""
    try:
        is_newer = home.is_dir() and _may_have_pending(home) and is_whole(home / PENDING)
    except RequestError:
        raise
    except CheckpointError:
        # Either a writer has just removed it, or the reader is to meet the same error.
        is_newer = (home / PENDING).exists()
    return home / PENDING if is_newer else home


def _may_have_pending(home: Location) -> bool:
    # In a store, this one request also answers all that a reader will ask about the files.
    return home.is_local or any(PENDING in each.path for each in home.entries(recursive=True))


def is_whole(folder: Location) -> bool:
    """Tells whether a folder has a manifest, and matches it.

    Errors other than damage are raised.
    """
    try:
        if not (folder / MANIFEST).exists() or (stated := manifest.read(folder)) is None:
            return False
        fetch(folder, stated["files"])
        for name, entry in stated["files"].items():
            manifest.check(folder, name, entry)
    except DamageError:
        return False
    return True


def without_arrays(entry: FileEntry, read: Callable[[int, int], bytes]) -> bytes:
    """Returns a file's pickle, changed to take its large arrays as out-of-band buffers."""
    pieces, position = [], 0
    for start, length in entry.get("arrays", []):
        pieces += [read(position, start - ARRAY_HEADER), pickle.NEXT_BUFFER]
        position = start + length
    return b"".join([*pieces, read(position, entry["size"])])


@contextlib.contextmanager
def _noted(source: Source) -> Iterator[Source]:
    token = being_read.set((*being_read.get(), source))
    try:
        yield source
    finally:
        being_read.reset(token)


def _read_bytes(file: BinaryIO, length: int, digest: xxhash.xxh3_128 | None) -> bytes:
    data = file.read(length)
    if digest:
        digest.update(data)
    return data


def _read_aligned(file: BinaryIO, length: int, digest: xxhash.xxh3_128 | None) -> np.ndarray:
    array = aligned(length)
    for offset in range(0, length, CHUNK):
        file.readinto(chunk := array.data[offset : offset + CHUNK])  # type: ignore[attr-defined]
        if digest:
            digest.update(chunk)
    return array
