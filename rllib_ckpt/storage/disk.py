"""Calls on a local path that a mount may refuse, and how a refusal differs from a failure."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterable

from rllib_ckpt.systems import IS_POSIX, fcntl


def _codes(*names: str) -> set[int]:
    return {getattr(errno, name) for name in names if hasattr(errno, name)}


_FULL = _codes("ENOSPC", "EDQUOT")
_NO_ROOM = {*_FULL, errno.EFBIG}
_FAILED = {*_FULL, errno.EIO}
_UNSUPPORTED = {
    *_codes("EINVAL", "ENOSYS", "ENOTSUP", "EOPNOTSUPP", "ENOTTY"),
    *_codes("EBADF", "EACCES", "EPERM"),  # for a file that is open, or can be, for reading only
}


def raise_if_full(error: OSError) -> None:
    """Mounts refuse a rename or a link with any errno, so only a full disk is a failure."""
    if error.errno in _FULL:
        raise error


def lacks_room(error: BaseException) -> bool:
    """Tells whether a full disk, a quota or a limit on a file's size has caused the error."""
    # Of an error in another process, only the text arrives.
    codes = {getattr(error, "errno", None), *map(int, re.findall(r"\[Errno (\d+)\]", str(error)))}
    return bool(codes & _NO_ROOM) or (error.__cause__ is not None and lacks_room(error.__cause__))


def allowed(call: Callable[[str, str], None], source: str, target: str) -> bool:
    """Tries a rename or a link, and tells whether the mount did it."""
    try:
        call(source, target)
    except OSError as error:
        raise_if_full(error)
        return False
    return True


def link(source: str, target: str) -> bool:
    """Tries a hard link, and tells whether there is one."""
    return hasattr(os, "link") and allowed(os.link, source, target)


def copy(source: str, target: str, durable: bool) -> None:
    """Copies a file with only what every mount can do: write it from its start to its end."""
    try:
        os.unlink(target)
    except OSError:  # such as a file that is open, on Windows
        if os.path.isfile(target) and os.stat(target).st_nlink > 1:
            if os.path.samefile(source, target):
                return
            raise  # writing into it would also change its hard links
    shutil.copyfile(source, target)
    if durable:
        flush_files([target])


def remove(path: str) -> None:
    """Removes a file or a folder, as far as the mount lets us."""
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def flush_files(paths: Iterable[str]) -> None:
    """Flushes files. An unknown error may mean that data was lost, so it is raised."""
    _flush(paths, lambda code: code not in _UNSUPPORTED)


def flush_folders(paths: Iterable[str]) -> None:
    """Flushes folders where it can.

    Many shares cannot flush a folder, and a parent folder may not even be ours to read.
    """
    if IS_POSIX:  # Windows opens no folder
        _flush(paths, lambda code: code in _FAILED)


def folders_of(root: str, names: list[str]) -> list[str]:
    """Returns `root` and each folder below it that holds one of `names`, parents first."""
    parts = {tuple(name.split("/")[:-1]) for name in names}
    inner = {each[:depth] for each in parts for depth in range(len(each) + 1)}
    return sorted(os.path.join(root, *each) for each in inner)


def _flush(paths: Iterable[str], is_failure: Callable[[int | None], bool]) -> None:
    for path in paths:
        try:
            # Windows flushes only what is open for writing.
            descriptor = os.open(path, os.O_RDONLY if IS_POSIX else os.O_RDWR)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if is_failure(error.errno):
                raise


def _sync(descriptor: int) -> None:
    """Flushes an open file. On macOS, `fsync` leaves the data in the drive's own cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # network shares refuse it, each with another errno
            if error.errno in _FAILED:
                raise
    os.fsync(descriptor)
