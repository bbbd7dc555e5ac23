"""Bytes into a file and its checksum, in one pass."""

import contextlib
import mmap
import os

import numpy as np
from xxhash import xxh3_128

from rllib_ckpt.systems import IS_POSIX, fcntl

CHUNK = 1 << 19  # hashed and copied while it is in the processor's cache
_SMALLEST_DIRECT = 1 << 23
_BLOCK = 1 << 26


def address_of(view: memoryview | np.ndarray) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def aligned(length: int, boundary: int = 64) -> np.ndarray:
    """New bytes. Torch can adopt them as they are from the default `boundary` on."""
    block = np.empty(length + boundary, np.uint8)
    return block[-address_of(block) % boundary :][:length]


def write(descriptor: int, offset: int, view: memoryview, digest: xxh3_128, durable: bool) -> None:
    """Append `view` to a file that has `offset` bytes.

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
