"""Freeing a check's copies, without a full garbage collection.

RLlib's objects refer to each other in circles, so only the collector frees a copy. It would move
one that is in use to its oldest generation, which a long run hardly ever collects.
"""

import contextlib
import ctypes
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collected() -> Iterator[None]:
    """What the block makes stays young, and is freed at its end if nothing refers to it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(1)
        if was_enabled:
            gc.enable()
        _trim_heap()


def collect_newest() -> None:
    """What was made since the last call. Whatever is still in use is left for the block's end."""
    gc.collect(0)


def _trim_heap() -> None:
    """glibc keeps freed memory for the process, unless it was a very large block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
