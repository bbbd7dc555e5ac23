"""Bytes into a file and its checksum, in one pass."""

import contextlib
import fcntl
import mmap
import os

import numpy as np
from xxhash import xxh3_128

CHUNK = 1 << 19  # hashed and copied while it is in the processor's cache
_BLOCK = 1 << 22


def write(descriptor: int, offset: int, view: memoryview, digest: xxh3_128, durable: bool) -> None:
    """Append `view` to a file that has `offset` bytes.

    A `durable` file must reach the disk anyway, so its large arrays go around the kernel's page
    cache. That is no slower than writing and flushing, and takes less than half the CPU. The next
    restore reads them from the disk, which `mapped.py` does for little CPU.
    """
    if durable and len(view) >= 2 * _BLOCK and hasattr(os, "O_DIRECT"):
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
    memory = mmap.mmap(-1, _BLOCK, flags=mmap.MAP_PRIVATE)  # aligned, as direct writes need
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    block, source = np.frombuffer(memory, np.uint8), np.frombuffer(view, np.uint8)
    done, flags = 0, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        while size := min(_BLOCK, (len(view) - done) // mmap.PAGESIZE * mmap.PAGESIZE):
            block[:size] = source[done : done + size]
            written = os.write(descriptor, block[:size].data)
            digest.update(block[:written].data)
            done += written
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return done
