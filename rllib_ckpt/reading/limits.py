"""The limits that turn a small hostile or damaged file into a quick refusal."""

import io
import zipfile
from typing import IO

import numpy as np

MAX_DEPTH = 250  # containers within containers; real checkpoints stay under 40
MAX_LAYERS = 16  # files within files; real checkpoints have up to 3
MAX_KEY_PARTS = 1000  # of a tuple used as a key, since hashing it is recursive
# A file may unpack to, and its arrays may declare, the greater of these two.
MIN_BYTES = 256 * 2**20
BYTES_PER_BYTE = 100
# What a value counts for. A shared one counts each time it is met, as it does when printed.
BYTES_PER_VALUE = 16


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
    """No more than it declares, which `ZipFile.read` would unpack first."""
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
