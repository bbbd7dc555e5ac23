"""Freeing a check's copies, without a full garbage collection.

RLlib's objects refer to each other in circles, so only the collector frees a copy. It would move
one that is in use to its oldest generation, which a long run hardly ever collects.
"""

import contextlib
import ctypes
import gc
import mmap
from collections.abc import Iterator
from pathlib import Path

from rllib_ckpt.systems import IS_POSIX

# Less is left in the heap, where the next check finds it faster than it gets new pages.
_WORTH_RETURNING = 8 << 20


@contextlib.contextmanager
def collected() -> Iterator[None]:
    """What the block makes stays young, and is freed at its end if nothing refers to it."""
    was_enabled, before = gc.isenabled(), _resident()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(1)
        if was_enabled:
            gc.enable()
        if _resident() - before > _WORTH_RETURNING:
            _trim_heap()


def collect_newest() -> None:
    """What was made since the last call. Whatever is still in use is left for the block's end."""
    gc.collect(0)


def _resident() -> int:
    """In bytes, or 0 on a system other than Linux."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def _trim_heap() -> None:
    """glibc keeps freed memory for the process, unless it was a very large block."""
    if IS_POSIX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
