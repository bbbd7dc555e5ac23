"""Locks on folders and files. Each gives False if it is not to wait and another holds it.

On POSIX the folder itself is locked, so that reading writes nothing and works where nothing may be
written. That is our own call of `flock`: filelock locks only files and shares none, and portalocker
and fasteners do not import without `fcntl`. Windows can lock no folder, so there lock files do it.

A killed holder lets go. Where no lock can be had, the work goes on, and checksums expose a mix.
"""

import contextlib
import dataclasses
import glob
import os
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from rllib_ckpt import systems
from rllib_ckpt.errors import UsageError
from rllib_ckpt.storage import disk
from rllib_ckpt.storage.location import Location, io_errors
from rllib_ckpt.storage.names import DRAFT
from rllib_ckpt.systems import after_fork, fcntl

# In the folder for temporary files, since a reader may not be able to write to the checkpoint's.
LOCK_FILES = "rllib_ckpt-locks"

Lock = contextlib.AbstractContextManager[bool]

HAS_FLOCK = hasattr(fcntl, "flock") and hasattr(os, "O_DIRECTORY")
_held: set["FlockedFile"] = set()

_RUN_LOCK = ".rllib_ckpt.lock"  # not the folder itself, which readers lock
# It names the job, for the refusal of another. On Windows, nobody can read a locked file.
_HOLDER = _RUN_LOCK if HAS_FLOCK else ".rllib_ckpt.job"


def on_folder(folder: str, exclusive: bool, wait: bool) -> Lock:
    return (_flock if HAS_FLOCK else _by_files)(folder, exclusive, wait)


@contextlib.contextmanager
def new_draft(folder: str) -> Iterator[None]:
    """Makes the folder, with a lock that tells other saves that no kill has left it."""
    if HAS_FLOCK:
        os.mkdir(folder)
        with _flock(folder, exclusive=True, wait=True):
            yield
    else:
        with _beside(folder):
            os.mkdir(folder)
            yield


def on_leftover(path: str) -> Lock:
    """Locks what a save has left.

    It gives False for the draft of a save under way, and for its lock file.
    """
    return _flock(path, exclusive=True, wait=False) if HAS_FLOCK else _beside(path)


@contextlib.contextmanager
def _flock(folder: str, exclusive: bool, wait: bool) -> Iterator[bool]:
    operation = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB)
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, operation)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


@contextlib.contextmanager
def _beside(path: str) -> Iterator[bool]:
    """Locks a draft by a file beside it, since a folder with an open file cannot be renamed."""
    with contextlib.ExitStack() as stack:
        is_free = True
        if os.path.basename(path).startswith(DRAFT):
            with contextlib.suppress(OSError):
                is_free = _take(f"{path.removesuffix('.lock')}.lock", stack)
        yield is_free


@contextlib.contextmanager
def _by_files(folder: str, exclusive: bool, wait: bool) -> Iterator[bool]:
    key = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.normcase(os.path.realpath(folder))))
    with contextlib.ExitStack() as stack:
        is_free = True
        with contextlib.suppress(OSError):
            os.makedirs(home := os.path.join(tempfile.gettempdir(), LOCK_FILES), exist_ok=True)
            while not (is_free := _enter(os.path.join(home, key), exclusive, stack)) and wait:
                time.sleep(0.01)
        yield is_free


def _enter(gate: str, exclusive: bool, stack: contextlib.ExitStack) -> bool:
    """Takes a folder's lock files.

    A reader passes the gate and holds a file of its own. A writer holds the gate.

    It does not while it waits for readers, since one of them may have to pass it again.
    """
    with contextlib.ExitStack() as passing:
        if not _take(gate, passing):
            return False
        if not exclusive:
            return _take(f"{gate}-{os.urandom(8).hex()}", stack)
        readers = glob.glob(f"{glob.escape(gate)}-{'?' * 16}")  # and none of filelock's own files
        if not all(_take(file, passing) for file in readers):
            return False
        stack.enter_context(passing.pop_all())
        return True


def _take(path: str, stack: contextlib.ExitStack) -> bool:
    stack.callback((lock := LockFile(path)).release)
    return lock.take()


class FlockedFile:
    """A `LockFile` for systems with `flock`. A fork holds nothing, and a release removes the file.

    Users bring their own release of `filelock`. On these systems, some of its releases leave the
    file behind, and others remove it in a way that lets two holders in.
    """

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
        """Takes the lock, or returns False if another holds it.

        On a mount without locks it returns True, and keeps nobody out.
        """
        while True:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            if not _lock_on_all_nodes(descriptor):
                os.close(descriptor)
                return False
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


def _lock_on_all_nodes(descriptor: int) -> bool:
    """Takes both kinds of lock.

    On GPFS `flock` holds on one node, and a record lock on all. Some mounts lack those.
    """
    if not _is_granted(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
        return False
    if sys.platform != "linux":
        return True
    # The classic kind would end when the process closes any handle on the file, as a backup does.
    record = fcntl.fcntl, descriptor, fcntl.F_OFD_SETLK, struct.pack("h30x", fcntl.F_WRLCK)
    if _is_granted(*record):
        return True
    _is_granted(fcntl.flock, descriptor, fcntl.LOCK_UN)  # on NFS, that is itself a record lock
    return _is_granted(*record)


def _is_granted(call: Callable[..., object], *arguments: object) -> bool:
    """Asks for a lock. A mount without such locks grants all."""
    try:
        call(*arguments)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _is_at(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _forget_in_fork() -> None:
    """Closes the locks.

    An env's subprocess that outlives a killed job would keep the next one out.
    """
    while _held:
        os.close(_held.pop()._descriptor)


after_fork(_forget_in_fork)


class LockFile:
    """An exclusive lock by the `filelock` library, for systems without `flock`."""

    def __init__(self, path: str) -> None:
        import filelock  # not at the top: POSIX readers can spare its tenth of a second

        self.path, self._busy = path, filelock.Timeout
        self._lock = filelock.FileLock(path, thread_local=False)

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    @property
    def is_lost(self) -> bool:
        """Whether its file was deleted, so that it keeps nobody out."""
        return self.is_held and not os.path.exists(self.path)

    def take(self) -> bool:
        """Takes the lock, or returns False if another holds it.

        On a mount without locks it returns True, and nothing is held.
        """
        return self._try() or self._try()  # the first may only clear what a killed holder left

    def release(self) -> None:
        self._lock.release()

    def _try(self) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except self._busy:
            return False
        except OSError as error:
            if error.filename:  # it cannot even be created
                raise
        return True


@dataclasses.dataclass
class _RunLock:
    file: FlockedFile | LockFile
    users: int = 0


_run_locks: dict[str, _RunLock] = {}
systems.after_fork(_run_locks.clear)


@contextlib.contextmanager
def on_run(folder: Location) -> Iterator[None]:
    """Keeps other jobs out of a run's folder.

    A process may hold it several times over. An object store has no locks.
    """
    if not folder.is_local:
        yield
        return
    path = os.path.realpath(folder.path)
    if path in _run_locks and _run_locks[path].file.is_lost:  # the folder was deleted and made anew
        _run_locks.pop(path).file.release()
    if path not in _run_locks:
        with io_errors(f"write to {folder}"):
            os.makedirs(folder.path, exist_ok=True)
            _run_locks[path] = _RunLock(_acquire_run(path))
    lock = _run_locks[path]
    lock.users += 1
    try:
        yield
    finally:
        lock.users -= 1
        if lock.users == 0 and _run_locks.get(path) is lock:
            del _run_locks[path]
            if lock.file.is_held and _HOLDER != _RUN_LOCK:
                disk.remove(os.path.join(path, _HOLDER))
            lock.file.release()


def _acquire_run(folder: str) -> FlockedFile | LockFile:
    path, note = os.path.join(folder, _RUN_LOCK), Path(folder, _HOLDER)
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
