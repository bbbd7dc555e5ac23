"""Calls on a local path that a mount may refuse, and how a refusal differs from a failure."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator

_FULL = {errno.ENOSPC, errno.EDQUOT}
_FAILED = {*_FULL, errno.EIO}
_UNSUPPORTED = {
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOTTY,
    # For a descriptor that is open for reading only.
    errno.EBADF,
    errno.EACCES,
    errno.EPERM,
}


def raise_if_full(error: OSError) -> None:
    """Mounts refuse a rename or a link with any errno, so only a full disk is a failure."""
    if error.errno in _FULL:
        raise error


def allowed(call: Callable[[str, str], None], source: str, target: str) -> bool:
    """Try a rename or a link, and tell whether the mount did it."""
    try:
        call(source, target)
    except OSError as error:
        raise_if_full(error)
        return False
    return True


def copy(source: str, target: str, durable: bool) -> None:
    """Needs only what every mount can do: write a file from its start to its end."""
    with contextlib.suppress(OSError):
        os.unlink(target)  # writing into it would also change its hard links
    shutil.copyfile(source, target)
    if durable:
        flush_files([target])


def remove(path: str) -> None:
    """Remove a file or a folder, as far as the mount lets us."""
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def flocked(folder: str, operation: int) -> Iterator[bool]:
    """Gives False if another holds it, with `LOCK_NB`. A killed holder lets go."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, operation)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
        except OSError as error:  # where there are no such locks, checksums still expose a mix
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def flush_files(paths: Iterable[str]) -> None:
    """An unknown error may mean that data was lost, so it is raised."""
    _flush(paths, lambda code: code not in _UNSUPPORTED)


def flush_folders(paths: Iterable[str]) -> None:
    """Many shares cannot flush a folder, and a parent folder may not even be ours to read."""
    _flush(paths, lambda code: code in _FAILED)


def folders_of(root: str, names: list[str]) -> list[str]:
    """`root` and each folder below it that holds one of `names`, parents first."""
    parts = [name.split("/") for name in names]
    return sorted({os.path.join(root, *p[:depth]) for p in parts for depth in range(len(p))})


def _flush(paths: Iterable[str], is_failure: Callable[[int | None], bool]) -> None:
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if is_failure(error.errno):
                raise
