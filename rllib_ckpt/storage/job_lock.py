"""One live job in a run's folder. The system lets go of the lock when its process is killed."""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from rllib_ckpt import systems
from rllib_ckpt.errors import UsageError
from rllib_ckpt.storage import disk
from rllib_ckpt.storage.location import Location, io_errors
from rllib_ckpt.storage.locks import HAS_FLOCK, FlockedFile, LockFile

_FILE = ".rllib_ckpt.lock"  # not the folder itself, which readers lock
# It names the job, for the refusal of another. On Windows, nobody can read a locked file.
_HOLDER = _FILE if HAS_FLOCK else ".rllib_ckpt.job"


@dataclasses.dataclass
class _Lock:
    file: FlockedFile | LockFile
    users: int = 0


_locks: dict[str, _Lock] = {}
systems.after_fork(_locks.clear)


@contextlib.contextmanager
def held(folder: Location) -> Iterator[None]:
    """A process may hold it several times over. An object store has no locks."""
    if not folder.is_local:
        yield
        return
    path = os.path.realpath(folder.path)
    if path in _locks and _locks[path].file.is_lost:  # the folder was deleted and made anew
        _locks.pop(path).file.release()
    if path not in _locks:
        with io_errors(f"write to {folder}"):
            os.makedirs(folder.path, exist_ok=True)
            _locks[path] = _Lock(_acquire(path))
    lock = _locks[path]
    lock.users += 1
    try:
        yield
    finally:
        lock.users -= 1
        if lock.users == 0 and _locks.get(path) is lock:
            del _locks[path]
            if lock.file.is_held and _HOLDER != _FILE:
                disk.remove(os.path.join(path, _HOLDER))
            lock.file.release()


def _acquire(folder: str) -> FlockedFile | LockFile:
    path, note = os.path.join(folder, _FILE), Path(folder, _HOLDER)
    file = FlockedFile(path) if HAS_FLOCK else LockFile(path)
    if not file.take():
        holder = ""
        with contextlib.suppress(OSError):
            holder = note.read_bytes()[:200].decode(errors="replace")
        raise UsageError(
            f"Another job is running in {folder} ({holder or 'its name is not known'}). "
            "Wait for its end, or use another folder."
        )
    if file.is_held:
        with contextlib.suppress(OSError):
            note.write_bytes(f"process {os.getpid()} on {socket.gethostname()}".encode())
    return file
