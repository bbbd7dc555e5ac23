"""Running an env in a fork that is cut off from files, sockets, programs and shared memory."""

import contextlib
import ctypes
import gc
import mmap
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from rllib_ckpt import systems
from rllib_ckpt.verification.process import shield

T = TypeVar("T")

_SECONDS = 20
# The beginnings of Python's audit events for calls that reach beyond the process.
_OUTWARD = (
    *(*shield.OUTWARD, "sqlite3.", "shutil.", "tempfile.", "os.remove", "os.rename", "os.mkdir"),
    *("os.rmdir", "os.link", "os.symlink", "os.truncate"),
)
_MAPS = Path("/proc/self/maps")
_LARGEST_COPIED = 64 << 20
_MAP_FIXED = 0x10


class _ReachedOut(BaseException):
    """Ends a trial that reaches beyond its process, past any `except Exception` of the env's."""


def is_possible() -> bool:
    return hasattr(os, "fork") and _MAPS.exists()


def isolated(trial: Callable[[], T], failed: Callable[[str], T]) -> T:
    """Returns what `trial` gives in a fork, or what `failed` makes of why it gave nothing."""
    reading, writing = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            writing.send(_cut_off(trial, failed, writing.fileno()))
        finally:
            os._exit(0)
    writing.close()
    try:
        if not reading.poll(_SECONDS):
            return failed(f"the trial on a copy took more than {_SECONDS} s")
        return reading.recv()
    except EOFError:
        return failed("its copy crashed, or wrote to a large array that the run shares")
    finally:
        reading.close()
        with contextlib.suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _unshare_memory() -> None:
    """Makes each mapping that a fork still shares a copy, or read-only if large or a device's."""
    libc = ctypes.CDLL(None)
    for line in _MAPS.read_text(errors="replace").splitlines():
        span, rights, *rest = line.split(maxsplit=5)
        if rights[1] != "w" or rights[3] != "s":
            continue
        start, end = (int(each, 16) for each in span.split("-"))
        place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if end - start > _LARGEST_COPIED or re.match("/dev/(?!shm|zero)|anon_inode", rest[-1]):
            libc.mprotect(*place, mmap.PROT_READ)
            continue
        data = ctypes.string_at(start, end - start)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
        ctypes.memmove(start, data, len(data))


def _cut_off(trial: Callable[[], T], failed: Callable[[str], T], pipe: int) -> T:
    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if shield.opens_to_write(event, arguments) or event.startswith(_OUTWARD):
            raise _ReachedOut(event)

    try:
        gc.disable()  # a destructor might remove the run's files
        systems.resource.setrlimit(systems.resource.RLIMIT_CORE, (0, 0))
        _unshare_memory()
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor not in (pipe, null):
                os.dup2(null, descriptor)
        sys.dont_write_bytecode = True
        torch.set_num_threads(1)  # its pool of threads is not copied
        sys.addaudithook(refuse)
        return trial()
    except _ReachedOut as event:
        return failed(f"a copy of it would have side effects ({event})")
    except BaseException as error:
        return failed(f"its copy raised {type(error).__name__}: {error}"[:500])
