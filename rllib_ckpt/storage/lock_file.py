"""An exclusive lock by the `filelock` library, for systems without `flock`."""

import os

import filelock


class LockFile:
    """A killed holder lets go."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = filelock.FileLock(path, thread_local=False)

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    @property
    def is_lost(self) -> bool:
        """Whether its file was deleted, so that it keeps nobody out."""
        return self.is_held and not os.path.exists(self.path)

    def take(self) -> bool:
        """False if another holds it. On a mount without locks it is True, and nothing is held."""
        return self._try() or self._try()  # the first may only clear what a killed holder left

    def release(self) -> None:
        self._lock.release()

    def _try(self) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            return False
        except OSError as error:
            if error.filename:  # it cannot even be created
                raise
        return True
