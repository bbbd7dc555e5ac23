"""One live job in a run's folder. The kernel lets go of the lock when its process is killed."""

import contextlib
import dataclasses
import fcntl
import os
import socket
from collections.abc import Iterator

from rllib_ckpt.errors import UsageError
from rllib_ckpt.storage.location import Location, io_errors

_FILE = ".rllib_ckpt.lock"  # not the folder itself, which readers lock


@dataclasses.dataclass
class _Lock:
    descriptor: int
    users: int = 0


_locks: dict[str, _Lock] = {}


@contextlib.contextmanager
def held(folder: Location) -> Iterator[None]:
    """A process may hold it several times over. An object store has no locks."""
    if not folder.is_local:
        yield
        return
    path = os.path.join(os.path.realpath(folder.path), _FILE)
    if path not in _locks or not _is_at(path, _locks[path].descriptor):
        with io_errors(f"write to {folder}"):
            os.makedirs(folder.path, exist_ok=True)
            _locks[path] = _Lock(_acquire(path))
    lock = _locks[path]
    lock.users += 1
    try:
        yield
    finally:
        lock.users -= 1
        if lock.users == 0:
            _release(path, lock)


def _acquire(path: str) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 200).decode(errors="replace")
            os.close(descriptor)
            raise UsageError(
                f"Another job is running in {os.path.dirname(path)} ({holder or 'starting'}). "
                "Wait for its end, or use another folder."
            ) from None
        except OSError:  # a mount without locks
            return descriptor
        if _is_at(path, descriptor):
            with contextlib.suppress(OSError):  # it is only for the message above
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            return descriptor
        os.close(descriptor)  # the last holder removed it in between


def _release(path: str, lock: _Lock) -> None:
    if _locks.get(path) is not lock:  # in a fork, or the folder was deleted and made anew
        return
    del _locks[path]
    if _is_at(path, lock.descriptor):
        with contextlib.suppress(OSError):
            os.unlink(path)
    os.close(lock.descriptor)


def _is_at(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _forget_in_fork() -> None:
    """An env's subprocess that outlives a killed job would keep the next one out."""
    while _locks:
        os.close(_locks.popitem()[1].descriptor)


os.register_at_fork(after_in_child=_forget_in_fork)
