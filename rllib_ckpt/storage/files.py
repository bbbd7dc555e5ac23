"""Where a save puts its files: in a folder, checksummed as they are written, or in memory."""

import contextlib
import dataclasses
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import xxhash

from rllib_ckpt.schema import FileEntry
from rllib_ckpt.storage import writing
from rllib_ckpt.storage.location import io_errors

_SHARE = 1 << 24  # copied by one thread


class Writable(Protocol):
    def write(self, data: Any, /) -> object: ...


class _Stream:
    """What a pickler writes to. It notes where large arrays land, which pickle hands over whole."""

    def __init__(self, write: Callable[[memoryview], None]) -> None:
        self._write = write
        self.size = 0
        self.arrays: list[list[int]] = []

    def write(self, data: bytes | memoryview | np.ndarray | pickle.PickleBuffer) -> None:
        view = pickle.PickleBuffer(data).raw()  # type: ignore[arg-type]
        if isinstance(data, pickle.PickleBuffer) and not view.readonly:
            self.arrays.append([self.size, len(view)])
        self._write(view)
        self.size += len(view)


class FolderSink:
    """Writes files below a local folder, and collects their manifest entries."""

    def __init__(self, folder: str, durable: bool = False) -> None:
        self.folder, self.durable = folder, durable
        self.entries: dict[str, FileEntry] = {}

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


def _gather(pieces: list[memoryview], target: np.ndarray) -> None:
    """Training waits for this copy, and one thread cannot use all of the memory's bandwidth."""
    parts = [
        np.frombuffer(piece[start : start + _SHARE], np.uint8)
        for piece in pieces
        for start in range(0, len(piece), _SHARE)
    ]
    places = np.split(target, np.cumsum([len(part) for part in parts])[:-1])
    with ThreadPoolExecutor(4) as pool:
        run = pool.map if len(target) > _SHARE else map
        list(run(np.copyto, places, parts))


NO_MSGPACK = (
    "RLlib's msgpack mode is not supported, as it cannot hold every type. Use the default format."
)
