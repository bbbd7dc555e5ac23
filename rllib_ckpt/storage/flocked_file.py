"""A `LockFile` for systems with `flock`.

Users bring their own release of `filelock`. On these systems, some of its releases leave the file
behind, and others remove it in a way that lets two holders in.
"""

import contextlib
import os

from rllib_ckpt.systems import after_fork, fcntl

_held: set["FlockedFile"] = set()


class FlockedFile:
    """A killed holder lets go, a fork holds nothing, and the file is gone after the release."""

    _descriptor: int

    def __init__(self, path: str) -> None:
        self.path = path

    @property
    def is_held(self) -> bool:
        return self in _held

    @property
    def is_lost(self) -> bool:
        """Whether its file was deleted, so that it keeps nobody out."""
        return self.is_held and not _is_at(self.path, self._descriptor)

    def take(self) -> bool:
        """False if another holds it. On a mount without locks it is True, and keeps nobody out."""
        while True:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            except OSError:  # a mount without locks
                break
            if _is_at(self.path, descriptor):
                break
            os.close(descriptor)  # the last holder removed it in between
        self._descriptor = descriptor
        _held.add(self)
        return True

    def release(self) -> None:
        if not self.is_held:
            return
        if not self.is_lost:
            with contextlib.suppress(OSError):
                os.unlink(self.path)  # first, or it might be the next holder's
        _held.remove(self)
        os.close(self._descriptor)


def _is_at(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _forget_in_fork() -> None:
    """An env's subprocess that outlives a killed job would keep the next one out."""
    while _held:
        os.close(_held.pop()._descriptor)


after_fork(_forget_in_fork)
