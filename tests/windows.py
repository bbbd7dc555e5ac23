"""A Linux process in which what Windows lacks is missing, and files behave as they do there."""

import builtins
import contextlib
import errno
import importlib
import io
import os
import re
import select
import shutil
import signal
import socket
import sys
import warnings

MODULES = ["fcntl", "resource", "pwd", "grp", "termios"]
NAMES = {
    os: "fork register_at_fork O_DIRECTORY O_DIRECT O_NOFOLLOW posix_fadvise getuid fchmod",
    signal: "SIGALRM SIGHUP SIGUSR1 SIGUSR2 SIGURG SIGKILL alarm setitimer getitimer ITIMER_REAL",
    select: "poll",
    socket: "AF_UNIX",
}
SIGBREAK = signal.SIGWINCH  # any that nothing else uses

flushed = []  # the name of each file that `os.fsync` has accepted


def imitate(ray_address=None):
    """Call it before the package is imported. Ray and torch start first: they know their system."""
    if ray_address:
        import ray
        import ray.rllib.algorithms
        import torch._dynamo  # noqa: F401

        ray.init(ray_address, log_to_driver=False)
    assert "rllib_ckpt" not in sys.modules
    for name in [name for name in sys.modules if name.partition(".")[0] == "filelock"]:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(MODULES))
    for module, names in NAMES.items():
        for name in names.split():
            delattr(module, name)
    signal.SIGBREAK = SIGBREAK
    # As on Windows, they go by paths, and open no folder.
    shutil._use_fd_functions, shutil._rmtree_impl = False, shutil._rmtree_unsafe
    for name, wrapper in CALLS.items():
        setattr(os, name, wrapper(getattr(os, name)))
    builtins.open = io.open = _without_proc(io.open)
    warnings.filterwarnings("ignore", "only soft file lock")


def run(case, *args):
    getattr(importlib.import_module("tests.on_windows"), case)(*args)


def _denied(path):
    return PermissionError(errno.EACCES, "Access is denied", os.fspath(path))


def _refuse_if_open(path):
    """In this process. A mapped file has a descriptor too."""
    path = os.path.realpath(os.fsdecode(path))
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if f"{os.readlink(f'/proc/self/fd/{descriptor}')}/".startswith(f"{path}/"):
                raise _denied(path)


def _open(real):
    def call(path, *args, **kwargs):
        if os.path.isdir(path):
            raise _denied(path)
        return real(path, *args, **kwargs)

    return call


def _fsync(real):
    def call(descriptor):
        os.write(descriptor, b"")  # EBADF if it is open for reading only
        real(descriptor)
        flushed.append(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")))

    return call


def _delete(real):
    def call(path, **kwargs):
        # Windows frees a killed holder's lock. Here filelock does, by deleting an open file.
        if not re.search(r"rllib_ckpt-locks|\.lock(\.break\.|$)", os.fsdecode(path)):
            _refuse_if_open(path)
        real(path, **kwargs)

    return call


def _move(real):
    def call(source, target, **kwargs):
        if real.__name__ == "rename" and os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "The file exists", os.fspath(target))
        if os.path.isdir(target):
            raise _denied(target)
        _refuse_if_open(source)
        _refuse_if_open(target)
        real(source, target, **kwargs)

    return call


def _link(real):
    def call(source, target, **kwargs):
        raise OSError(errno.EINVAL, "Incorrect function", os.fspath(source))

    return call


def _kill(real):
    def call(process, number):
        # Not for 0, by which filelock asks whether a holder lives. Windows asks otherwise.
        real(process, number and 9)

    return call


def _without_proc(real):
    def call(file, *args, **kwargs):
        if str(file).startswith("/proc/") and _is_called_by_the_package():
            raise FileNotFoundError(errno.ENOENT, "No such file", file)
        return real(file, *args, **kwargs)

    return call


def _is_called_by_the_package():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("pathlib"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("rllib_ckpt")


CALLS = {
    "open": _open,
    "fsync": _fsync,
    **dict.fromkeys(["unlink", "remove", "rmdir"], _delete),
    **dict.fromkeys(["rename", "replace"], _move),
    **dict.fromkeys(["link", "symlink"], _link),
    "kill": _kill,
}
