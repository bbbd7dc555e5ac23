"""An exclusive lock by `filelock`, alike on every system and in each of that library's releases."""

import contextlib
import os
from typing import Any

import filelock

from rllib_ckpt import systems

# Any other kind keeps the file's contents to itself, and removes the file when it lets go.
IS_FLOCK = filelock.FileLock.__name__ == "UnixFileLock"
_RELEASE = tuple(map(int, filelock.__version__.split(".")[:2]))
# On a mount without locks it would fall back on a mere file, which outlasts a job on another node.
_OPTIONS: dict[str, Any] = {"fallback_to_soft": False} if _RELEASE >= (3, 30) else {}

_held: set["LockFile"] = set()


class LockFile:
    """A killed holder lets go, a fork holds nothing, and the file is gone after the release."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock: Any = filelock.FileLock(path, thread_local=False, **_OPTIONS)
        self._identity: tuple[int, int] | None = None

    @property
    def is_held(self) -> bool:
        return self in _held

    @property
    def is_lost(self) -> bool:
        """Whether its file was deleted, so that it keeps nobody out."""
        return self.is_held and self._identity != _identity(self.path)

    def take(self) -> bool:
        """False if another holds it. On a mount without locks it is True, and nothing is held."""
        is_free = self._try()
        if is_free is False:
            # filelock takes some refusals of a mount for a holder. A new name has none.
            unused = LockFile(f"{self.path}.{os.urandom(4).hex()}")
            if unused._try():
                unused.release()
                return False
            _unlink(unused.path)
        if not is_free:
            _unlink(self.path)
        return True

    def release(self) -> None:
        if not self.is_held:
            return
        if IS_FLOCK and not self.is_lost:
            _unlink(self.path)  # first, or it might be the next holder's
        _held.remove(self)
        self._lock.release()

    def _try(self) -> bool | None:
        """None if the mount has no locks."""
        while True:
            before = _identity(self.path)
            is_free = self._acquire()
            if type(self._lock) is not filelock.FileLock:  # it has fallen back all the same
                self._lock.release()
                return None
            self._identity = _identity(self.path)
            if is_free and self._identity and before in (None, self._identity):
                _held.add(self)
                return True
            if is_free is None or (not is_free and before == self._identity):
                return is_free
            self._lock.release()  # the last holder's file was removed in between

    def _acquire(self) -> bool | None:
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError) as error:
            if getattr(error, "filename", None):  # it cannot even be created
                raise
            return None
        return True


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _forget_in_fork() -> None:
    """An env's subprocess that outlives a killed job would keep the next one out."""
    while _held:
        lock = _held.pop()._lock
        if lock.is_locked:  # a recent filelock has seen to it. `release` would unlock the parent.
            os.close(lock._context.lock_file_fd)
            lock._context.lock_file_fd = None


systems.after_fork(_forget_in_fork)
