"""The limits that turn a small hostile or damaged file into a quick refusal."""

import collections
import io
import zipfile
from collections.abc import Callable
from typing import IO, Any, Protocol

import numpy as np

from rllib_ckpt.reading.files.arrays import RawBytes
from rllib_ckpt.reading.files.records import Findings, Record

MAX_DEPTH = 250  # containers within containers; real checkpoints stay under 40
MAX_LAYERS = 16  # files within files; real checkpoints have up to 3
MAX_KEY_PARTS = 1000  # of a tuple used as a key, since hashing it is recursive
# A file may unpack to, and its arrays may declare, the greater of these two.
MIN_BYTES = 256 * 2**20
BYTES_PER_BYTE = 100
# What a value counts for. A shared one counts each time it is met, as it does when printed.
BYTES_PER_VALUE = 16

_ATOMS = {str, int, float, bool, type(None)}
_DICTS = {dict, collections.OrderedDict, collections.defaultdict}
TOO_DEEP = f"its nesting is over the limit of {MAX_DEPTH} levels"


class OverLimit(Exception):
    """The file may be well formed, but asks for too much."""


class Budget:
    """The bytes that one file may still ask for."""

    def __init__(self, file_size: int, unlimited: bool = False) -> None:
        self.limit = 2**63 if unlimited else max(MIN_BYTES, BYTES_PER_BYTE * file_size)
        self.left = self.limit

    def spend(self, size: int, what: str) -> None:
        self.left -= max(size, 0)
        if self.left < 0:
            raise OverLimit(f"the size of {what} is over the limit of {self.limit:,} bytes")


def check_key(key: object) -> None:
    parts = [key]
    for part in parts:
        if isinstance(part, tuple | frozenset):
            parts.extend(part)
            if len(parts) > MAX_KEY_PARTS:
                raise OverLimit(f"a key is over the limit of {MAX_KEY_PARTS} nested parts")


def member_bytes(archive: zipfile.ZipFile, name: str) -> bytes:
    """Reads no more of a zip's member than it declares, unlike `ZipFile.read`."""
    with archive.open(name) as stream:
        return stream.read(archive.getinfo(name).file_size)


class BoundedFile:
    """A file that never allocates for more bytes than it still holds."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = file.seek(0, io.SEEK_END)
        file.seek(0)

    def require(self, count: int) -> int:
        left = self.size - self.file.tell()
        if not 0 <= count <= left:
            raise EOFError(f"it declares {count:,} more bytes where {left:,} are left")
        return count

    def read(self, count: int) -> bytes:
        data = self.file.read(self.require(count))
        if len(data) != count:
            raise EOFError("it ends too early")
        return data

    def readline(self) -> bytes:
        line = self.file.readline()
        if not line.endswith(b"\n"):
            raise EOFError("it ends too early")
        return line

    def readinto(self, buffer: bytearray | np.ndarray) -> None:
        if self.file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise EOFError("it ends too early")


class Reader(Protocol):
    """What reads a file within these limits. A pickle hands it the files that lie within."""

    findings: Findings
    budget: Budget
    trusted: bool

    def parse(self, data: bytes) -> Any: ...

    def unpickle(self, source: BoundedFile, storage: Callable | None = None) -> Any: ...


def open_nested(
    data: Any, layers: int, parse: Callable[[bytes, int], tuple[Any, int]], budget: Budget
) -> Any:
    """Replaces each byte string in `data` by what `parse` makes of it, within the limits.

    `layers` counts the files around a value. `parse` takes it, and gives it for the contents.
    """
    # By id: the value (so that its id is not reused), its replacement, its height and its size.
    done: dict[int, tuple[Any, Any, int, int]] = {}

    def visit(value: Any, depth: int, layers: int) -> tuple[Any, Any, int, int]:
        if id(value) in done:
            return done[id(value)]
        if depth > MAX_DEPTH:
            raise OverLimit(TOO_DEEP)
        result = bytearray(value) if type(value) is RawBytes else value
        if type(result) is bytes:
            result, layers = parse(result, layers)
        done[id(value)] = (value, result, 0, 1)  # for a cycle that leads back here
        slots = _slots(result)
        height, size, changed = 0, 1 + len(slots), {}
        items = slots.items() if isinstance(slots, dict) else enumerate(slots)
        for key, child in items:
            if type(child) not in _ATOMS:
                _, new, below, values = visit(child, depth + 1, layers)
                height, size = max(height, below + 1), size + values - 1
                if new is not child:
                    changed[key] = new
        if height > MAX_DEPTH:
            raise OverLimit(TOO_DEEP)
        if type(result) is tuple and changed:
            result = tuple(changed.get(index, item) for index, item in enumerate(result))
        else:
            for key, new in changed.items():
                slots[key] = new
        done[id(value)] = (value, result, height, size)
        return done[id(value)]

    _, result, _, size = visit(data, 0, layers)
    done.clear()  # `visit` refers to itself, and would keep the data until the next collection
    budget.spend(size * BYTES_PER_VALUE, "its values")
    return result


def _slots(value: Any) -> Any:
    kind = type(value)
    if kind in _DICTS or kind in (list, tuple, collections.deque):
        return value
    if kind is np.ndarray and value.dtype == object:
        return value.flat
    return vars(value) if kind is Record else ()
