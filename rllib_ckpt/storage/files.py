"""The files of one checkpoint, checksummed as they are written and as they are read."""

import contextlib
import dataclasses
import io
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np
import xxhash

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.storage import manifest, writing
from rllib_ckpt.storage.location import io_errors
from rllib_ckpt.storage.manifest import DamageError, Entry

_SHARE = 1 << 24  # copied by one thread
_ARRAY_HEADER = 9  # pickle's BYTEARRAY8 opcode and a length


class _Stream:
    """What a pickler writes to. It notes where large arrays land, which pickle hands over whole."""

    def __init__(self, write: Callable[[memoryview], Any]) -> None:
        self._write = write
        self.size = 0
        self.arrays: list[list[int]] = []

    def write(self, data: Any) -> None:
        is_array = isinstance(data, pickle.PickleBuffer)
        view = data.raw() if is_array else memoryview(data).cast("B")
        if is_array and not view.readonly:
            self.arrays.append([self.size, len(view)])
        self._write(view)
        self.size += len(view)


class FolderSink:
    """Writes files below a local folder, and collects their manifest entries."""

    def __init__(self, folder: str, durable: bool = False) -> None:
        self.folder, self.durable = folder, durable
        self.entries: dict[str, Entry] = {}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[_Stream]:
        path, digest = os.path.join(self.folder, name), xxhash.xxh3_128()

        def write(view: memoryview) -> None:
            writing.write(file.fileno(), stream.size, view, digest, self.durable)

        with io_errors(f"write {name}"):
            if not os.path.isdir(os.path.dirname(path)):
                os.makedirs(os.path.dirname(path))
            with open(path, "wb", buffering=0) as file:
                yield (stream := _Stream(write))
        self.entries[name] = {"size": stream.size, "xxh3": digest.hexdigest()}
        if stream.arrays:
            self.entries[name]["arrays"] = stream.arrays

    def add(self, files: "dict[str, Held]") -> None:
        for name, held in files.items():
            with self.open(name) as stream:
                stream.write(held.data)
                stream.arrays = held.arrays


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

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[_Stream]:
        pieces: list[memoryview] = []
        yield (stream := _Stream(pieces.append))
        if len(self._buffers.get(name, ())) < stream.size:
            self._buffers[name] = np.empty(stream.size + stream.size // 32, np.uint8)
        data = self._buffers[name][: stream.size]
        _gather(pieces, data)
        self.files[name] = Held(data, stream.arrays)

    def add(self, files: dict[str, Held]) -> None:
        self.files.update(files)


Sink = FolderSink | MemorySink


@dataclasses.dataclass
class Source:
    """Reads files below a local folder, or from `blobs` on a node that cannot see it.

    `entries` is None for a checkpoint without a manifest.
    """

    folder: str
    names: list[str]
    entries: dict[str, Entry] | None
    blobs: dict[str, np.ndarray] | None = None
    _seen: set[str] = dataclasses.field(default_factory=set)

    def check_unread(self, wanted: Callable[[str], bool]) -> None:
        """The files that a restore has no use for are part of the checkpoint all the same."""
        for name in self.names if self.entries else ():
            if name not in self._seen and wanted(name):
                self.read(name)

    def read(self, name: str) -> tuple[BinaryIO, list[np.ndarray]]:
        """A pickle stream and its out-of-band buffers, after the checksum has matched.

        Large arrays go straight into the memory that they will keep, in one pass over the file.
        """
        with io_errors(f"read {os.path.join(self.folder, name)}"), self._open(name) as file:
            if self.entries is None:
                return io.BytesIO(file.read()), []
            stated, digest = self.entries[name], xxhash.xxh3_128()
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            pieces, buffers = [], []
            for start, length in stated.get("arrays", []) if size == stated["size"] else []:
                digest.update(piece := file.read(start - file.tell()))
                pieces += [piece[:-_ARRAY_HEADER], pickle.NEXT_BUFFER]
                buffers.append(_aligned(length))
                for offset in range(0, length, writing.CHUNK):
                    file.readinto(chunk := buffers[-1].data[offset : offset + writing.CHUNK])
                    digest.update(chunk)
            digest.update(piece := file.read())
        self._seen.add(name)
        actual = {"size": size, "xxh3": digest.hexdigest()}
        if error := manifest.mismatch(self.folder, name, stated, actual):
            raise error
        return io.BytesIO(b"".join([*pieces, piece])), buffers

    def carried(self, prefix: str) -> "Source":
        """The files below `prefix`, for another node."""
        names = [name for name in self.names if name.startswith(prefix)]
        blobs = {}
        for name in names:
            with io_errors(f"read {name}"), self._open(name) as file:
                blobs[name] = np.frombuffer(file.read(), np.uint8)
        return Source(self.folder, names, self.entries, blobs)

    def _open(self, name: str) -> Any:
        if name in self.names and self.blobs is not None:
            return io.BytesIO(self.blobs[name].data)
        if name not in self.names or not os.path.isfile(os.path.join(self.folder, name)):
            raise DamageError(self.folder, name, "a file", "no such file")
        return open(os.path.join(self.folder, name), "rb")

    def refuse_msgpack(self) -> None:
        if found := [
            name for name in self.names if name.endswith(("state.msgpack", "state.msgpck"))
        ]:
            raise CheckpointError(f"{found[0]} in {self.folder}: {NO_MSGPACK}")


def _gather(pieces: list[memoryview], target: np.ndarray) -> None:
    """Training waits for this copy, and one thread cannot use all of the memory's bandwidth."""
    parts = [
        np.frombuffer(piece[start : start + _SHARE], np.uint8)
        for piece in pieces
        for start in range(0, len(piece), _SHARE)
    ]
    places = np.split(target, np.cumsum([len(part) for part in parts])[:-1])
    with ThreadPoolExecutor(4) as pool:
        list((pool.map if len(target) > _SHARE else map)(np.copyto, places, parts))


def _aligned(length: int) -> np.ndarray:
    """Memory that torch can adopt as it is."""
    block = np.empty(length + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:length]


NO_MSGPACK = (
    "RLlib's msgpack mode is not supported, as it cannot hold every type. Use the default format."
)
