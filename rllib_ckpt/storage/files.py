"""Where a save puts its files: in a folder, checksummed as they are written, or in memory."""

import contextlib
import dataclasses
import io
import mmap
import os
import pickle
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import xxhash
from xxhash import xxh3_128

from rllib_ckpt.errors import logger, printable
from rllib_ckpt.schema import FileEntry
from rllib_ckpt.storage import disk, manifest
from rllib_ckpt.storage.location import io_errors, locate
from rllib_ckpt.systems import IS_POSIX, fcntl

ARRAY_HEADER = 9  # pickle's BYTEARRAY8 opcode and a length
_SMALLEST_ALIGNED = 1 << 20
_SHARE = 1 << 23  # copied by one thread

CHUNK = 1 << 19  # hashed and copied while it is in the processor's cache
_SMALLEST_DIRECT = 1 << 23
_BLOCK = 1 << 26

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = min(4, os.cpu_count() or 1)


class Writable(Protocol):
    def write(self, data: Any, /) -> object: ...


class _Stream:
    """What a pickler writes to. It notes where large arrays land, which pickle hands over whole.

    The largest are moved to the place in a page that they have in memory, for `append`.
    """

    def __init__(self, write: Callable[[memoryview], None]) -> None:
        self._write = write
        self._held = memoryview(b"")  # the last write, which ends with the next array's header
        self.size = 0
        self.arrays: list[list[int]] = []

    def write(self, data: bytes | memoryview | np.ndarray | pickle.PickleBuffer) -> None:
        view = pickle.PickleBuffer(data).raw()  # type: ignore[arg-type]
        is_array = isinstance(data, pickle.PickleBuffer) and not view.readonly
        if is_array and len(view) >= _SMALLEST_ALIGNED:
            gap = address_of(view) - self.size - len(self._held)
            self._pass_on(self._held[:-ARRAY_HEADER])
            self._pass_on(memoryview(_padding(gap)))
            self._held = self._held[-ARRAY_HEADER:]
        self.flush()
        if is_array:
            self.arrays.append([self.size, len(view)])
        self._held = view

    def flush(self) -> None:
        held, self._held = self._held, memoryview(b"")
        self._pass_on(held)

    def _pass_on(self, view: memoryview) -> None:
        if view:
            self._write(view)
            self.size += len(view)


def _padding(gap: int) -> bytes:
    """Returns pickle instructions without effect, as long as `gap` give or take whole pages."""
    zeros = (gap - len(pickle.BINBYTES + pickle.POP) - 4) % mmap.PAGESIZE
    return pickle.BINBYTES + zeros.to_bytes(4, "little") + bytes(zeros) + pickle.POP


class Linkable(NamedTuple):
    """Files of an earlier checkpoint that are on the disk, and that a save may share."""

    folder: str
    entries: dict[str, FileEntry]


class FolderSink:
    """Writes files below a local folder, and collects their manifest entries.

    If they are `durable`, one with the name and the bytes of a `linkable` one is a hard link to it.
    """

    def __init__(
        self, folder: str, durable: bool = False, linkable: Linkable | None = None
    ) -> None:
        self.folder, self.durable, self.linkable = folder, durable, linkable
        self.entries: dict[str, FileEntry] = {}
        self.flushed: set[str] = set()  # links to files that are on the disk already

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[_Stream]:
        path = os.path.join(self.folder, name)
        with io_errors(f"write {name}"):
            if not os.path.isdir(os.path.dirname(path)):
                os.makedirs(os.path.dirname(path))
            if self.durable and (earlier := self.linkable) and name in earlier.entries:
                pieces: list[memoryview] = []
                yield (stream := _Stream(pieces.append))
                stream.flush()
                if not (checksum := self._link(earlier, name, pieces)):
                    with _Appender(path, self.durable) as file:
                        for piece in pieces:
                            file.append(piece)
            else:
                with _Appender(path, self.durable) as file:
                    yield (stream := _Stream(file.append))
                    stream.flush()
                checksum = None
        self.entries[name] = {"size": stream.size, "xxh3": checksum or file.digest.hexdigest()}
        if stream.arrays:
            self.entries[name]["arrays"] = stream.arrays

    def _link(self, earlier: Linkable, name: str, pieces: list[memoryview]) -> str | None:
        """Returns the checksum, if the earlier file has those bytes and is now linked."""
        file, path = os.path.join(earlier.folder, name), os.path.join(self.folder, name)
        stated, digest = earlier.entries[name], xxhash.xxh3_128()
        for piece in pieces:
            digest.update(piece)
        if digest.hexdigest() != stated["xxh3"] or not disk.link(file, path):
            return None
        # A link to a symbolic link would depend on the file that it points to.
        if stat.S_ISREG(os.lstat(path).st_mode):
            if is_intact(path, stated):
                self.flushed.add(name)
                return stated["xxh3"]
            if manifest.listed(locate(earlier.folder)).get(name) == stated:  # it was not replaced
                warn_of_damage(file, earlier.folder)
        os.unlink(path)
        return None

    def add(self, files: "dict[str, Held]") -> None:
        for name, held in files.items():
            with self.open(name) as stream:
                stream.write(held.data)
                stream.arrays = held.arrays


class _Appender(io.FileIO):
    """A new file, which is hashed as it is written."""

    def __init__(self, path: str, durable: bool) -> None:
        super().__init__(path, "wb")
        self.durable, self.size, self.digest = durable, 0, xxhash.xxh3_128()

    def append(self, view: memoryview) -> None:
        append(self.fileno(), self.size, view, self.digest, self.durable)
        self.size += len(view)


def is_intact(path: str, stated: FileEntry) -> bool:
    """Reads every byte, since a failing disk changes neither a file's size nor its time."""
    try:
        with open(path, "rb", buffering=0) as file:
            return manifest.measure_stream(file)["xxh3"] == stated["xxh3"]
    except OSError:
        return False


def warn_of_damage(file: object, checkpoint: object) -> None:
    logger.warning(
        "%s is damaged, so this save writes its data anew. `rllib-ckpt verify %s` names the "
        "other checkpoints that share the damage.",
        *map(printable, (file, checkpoint)),
    )


@dataclasses.dataclass
class Held:
    """A file in memory."""

    data: np.ndarray
    arrays: list[list[int]]


class MemorySink:
    """Holds files in buffers that the next save reuses: fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self.files: dict[str, Held] = {}
        self._buffers: dict[str, np.ndarray] = {}
        self._copies: dict[tuple[int, int], np.ndarray] = {}

    def clear(self) -> None:
        self.files, self._copies = {}, {}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[_Stream]:
        pieces: list[memoryview] = []
        yield (stream := _Stream(pieces.append))
        stream.flush()
        if len(self._buffers.get(name, ())) < stream.size:
            self._buffers[name] = aligned(stream.size + stream.size // 32, mmap.PAGESIZE)
        data = self._buffers[name][: stream.size]
        self._gather(pieces, data)
        self.files[name] = Held(data, stream.arrays)

    def add(self, files: dict[str, Held]) -> None:
        self.files.update(files)

    def copy_of(self, address: int, length: int) -> np.ndarray | None:
        """Returns the copy of the large array that lay at `address`, if a file holds it."""
        return self._copies.get((address, length))

    def _gather(self, pieces: list[memoryview], target: np.ndarray) -> None:
        shares, end = [], 0
        for piece in pieces:
            place, end = target[end : end + len(piece)], end + len(piece)
            source = np.frombuffer(piece, np.uint8)
            if len(piece) < _SMALLEST_ALIGNED:
                place[:] = source
                continue
            self._copies[address_of(piece), len(piece)] = place
            for start in range(0, len(piece), _SHARE):
                shares.append((place[start : start + _SHARE], source[start : start + _SHARE]))
        in_threads(lambda share: np.copyto(*share), shares)  # training waits for this


Sink = FolderSink | MemorySink


NO_MSGPACK = (
    "RLlib's msgpack mode is not supported, as it cannot hold every type. Use the default format."
)


def address_of(view: memoryview | np.ndarray) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def aligned(length: int, boundary: int = 64) -> np.ndarray:
    """Returns new bytes. Torch can adopt them as they are from the default `boundary` on."""
    block = np.empty(length + boundary, np.uint8)
    return block[-address_of(block) % boundary :][:length]


def append(descriptor: int, offset: int, view: memoryview, digest: xxh3_128, durable: bool) -> None:
    """Appends `view` to a file that has `offset` bytes.

    A `durable` file must reach the disk anyway. So the disk takes a large array straight from
    memory, if it lies there at the same place in a page as in the file. That is no slower than
    writing and flushing, and the CPU has only the checksum to do.
    """
    is_large = durable and len(view) >= _SMALLEST_DIRECT and IS_POSIX and hasattr(os, "O_DIRECT")
    if is_large and (address_of(view) - offset) % mmap.PAGESIZE == 0:
        head = -offset % mmap.PAGESIZE
        _cached(descriptor, offset, view[:head], digest)
        done = head + _direct(descriptor, view[head:], digest)
        offset, view = offset + done, view[done:]
    _cached(descriptor, offset, view, digest)


def _cached(descriptor: int, offset: int, view: memoryview, digest: xxh3_128) -> None:
    # Chunks that start at round offsets in the file get large pages in the kernel's cache.
    for start in range(-(offset % CHUNK), len(view), CHUNK):
        digest.update(chunk := view[max(start, 0) : start + CHUNK])
        while chunk:
            chunk = chunk[os.write(descriptor, chunk) :]


def _direct(descriptor: int, view: memoryview, digest: xxh3_128) -> int:
    """Returns how much it wrote. A filesystem may refuse, and a real error comes again later."""
    done, flags = 0, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        while size := min(_BLOCK, (len(view) - done) // mmap.PAGESIZE * mmap.PAGESIZE):
            written = os.write(descriptor, view[done : done + size])
            digest.update(view[done : done + written])
            done += written
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return done


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps `function` over the items, and may call it again for one.

    One thread cannot use all of the memory's bandwidth to copy or hash.
    """
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            results = pool.map(function, items)
        except RuntimeError:  # no thread starts in an exit handler, from which users do save
            results = map(function, items)
        return list(results)
