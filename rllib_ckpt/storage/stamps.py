"""Which local files have matched their checksums, so that one call hashes each only once.

A call may open a checkpoint several times: to choose it, to build an Algorithm and to restore.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from rllib_ckpt.storage import answers
from rllib_ckpt.systems import IS_POSIX

# Writing to a file, or putting another in its place, changes it.
Stamp = tuple[int, ...]
# Each stamp with the checksum that the file had under it.
Matches = set[tuple[Stamp, str]]

_matches: ContextVar[Matches | None] = ContextVar("matches", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """All that is opened in the block shares its matches, and the `answers` of object stores.

    The next call trusts none of them.
    """
    token = _matches.set(matches())
    try:
        with answers.kept():
            yield
    finally:
        _matches.reset(token)


def matches() -> Matches:
    shared = _matches.get()
    return set() if shared is None else shared


def of(file: str | int) -> Stamp | None:
    """By path or descriptor. None where a change may not show, as when times are whole seconds."""
    if not IS_POSIX:  # Windows gives the time of creation, and a writer can set the other one back
        return None
    try:
        found = os.stat(file)
    except OSError:
        return None
    if found.st_ctime_ns % 10**9 == 0:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
