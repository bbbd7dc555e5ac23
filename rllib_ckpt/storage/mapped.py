"""A large local file that is hashed first and copied later, and takes no memory in between.

That is sound only if the bytes stay as they were. So the file must lie on one of this machine's own
filesystems, and we hold a lease on it, with which Linux makes any writer wait.
"""

import contextlib
import mmap
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.schema import FileEntry
from rllib_ckpt.storage import manifest, remembered
from rllib_ckpt.storage.files import in_threads
from rllib_ckpt.storage.location import io_errors
from rllib_ckpt.systems import fcntl

_WINDOW = 1 << 23  # mapped by one thread at a time, since mapped pages count as resident memory
_POPULATE_READ = 22  # from Linux 5.14 on. It returns the errors that an access turns into SIGBUS.
_OWN_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"}


class MappedFile:
    def __init__(self, descriptor: int, name: str) -> None:
        """Raises OSError if it cannot be done, such as for another user's file."""
        has_leases = sys.platform == "linux" and hasattr(fcntl, "F_SETLEASE")
        if not has_leases or _filesystem(descriptor) not in _OWN_FILESYSTEMS:
            raise OSError(f"{name} may change without notice")
        self.name = name
        with contextlib.ExitStack() as stack:
            self._descriptor = descriptor = os.dup(descriptor)
            stack.callback(os.close, descriptor)
            # A writer that waits sends a signal, and the default one would end the process.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            stack.callback(_end_lease, descriptor)
            self.stamp = remembered.stamp_of(descriptor)
            # No MADV_HUGEPAGE: on virtual machines, new huge pages cost more than they save.
            self._map = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
            stack.callback(self._map.close)
            self._map.madvise(_POPULATE_READ, 0, 1)  # which an older Linux refuses
            self.close = stack.pop_all().close

    def measure(self) -> FileEntry:
        """Hashes the file by plain reads, which fetch uncached pages sooner than page faults do."""
        with io_errors(f"read {self.name}"), open(self._descriptor, "rb", closefd=False) as file:
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            file.seek(0)
            return manifest.measure_stream(file)

    def read(self, start: int, stop: int) -> bytes:
        with self._resident(start, stop) as data:
            return data.tobytes()

    def copy(self, start: int, target: np.ndarray) -> None:
        with self._resident(start, start + len(target)) as data:
            np.copyto(target, np.frombuffer(data, np.uint8))

    def equals(self, start: int, target: np.ndarray) -> bool:
        with self._resident(start, start + len(target)) as data:
            return xxhash.xxh3_128_digest(data) == xxhash.xxh3_128_digest(target.data)

    def require_unchanged(self) -> None:
        """Raises if a writer has come.

        A writer that comes after this waits for 45 s, by Linux's default.
        """
        if fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
            raise CheckpointError(f"{self.name} was opened for writing while it was being read.")

    @contextlib.contextmanager
    def _resident(self, start: int, stop: int) -> Iterator[memoryview]:
        first = start - start % mmap.PAGESIZE
        with io_errors(f"read {self.name}"):
            self._map.madvise(_POPULATE_READ, first, stop - first)
        with memoryview(self._map) as whole, whole[start:stop] as part:
            yield part
        with contextlib.suppress(OSError):  # a process may have locked its memory
            self._map.madvise(mmap.MADV_DONTNEED, first, stop - first)


class Copy(NamedTuple):
    """The bytes of a file from `start` on, as many as the target has."""

    file: MappedFile
    start: int
    target: np.ndarray


def copy_all(copies: Sequence[Copy]) -> None:
    in_threads(lambda part: part.file.copy(part.start, part.target), _parts(copies))


def are_done(copies: Sequence[Copy]) -> bool:
    """Tells whether each target has those bytes already."""
    return all(part.file.equals(part.start, part.target) for part in _parts(copies))


def _parts(copies: Sequence[Copy]) -> list[Copy]:
    return [
        Copy(file, first, target[first - start : stop - start])
        for file, start, target in copies
        for first, stop in _windows(start, start + len(target))
    ]


def _windows(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cuts a range at round offsets, and so through none of the cache's large pages."""
    for first in range(start - start % _WINDOW, stop, _WINDOW):
        yield max(first, start), min(first + _WINDOW, stop)


def _end_lease(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # a writer's patience may have ended it
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _filesystem(descriptor: int) -> str | None:
    about = Path(f"/proc/self/fdinfo/{descriptor}").read_text("utf-8")
    mount = about.partition("mnt_id:")[2].split()[:1]
    for line in Path("/proc/self/mountinfo").read_text("utf-8", "replace").splitlines():
        if line.split()[:1] == mount:
            return line.partition(" - ")[2].split()[0]
    return None
