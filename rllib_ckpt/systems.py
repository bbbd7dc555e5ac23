"""How systems differ. No other module imports a module or a name that only POSIX has."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


# Each is None where there is no such module.
fcntl = _module("fcntl")
resource = _module("resource")

# If not, files and signals are taken to behave as on Windows, which is safe on any system.
IS_POSIX = fcntl is not None

# For CUDA_VISIBLE_DEVICES. Windows takes an empty variable for none at all.
NO_GPUS = "" if IS_POSIX else "-1"

# By the controllers in a line of /proc/self/cgroup: the folder, and the names of three numbers.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def room_in_cgroups(root: Path = Path("/")) -> list[int]:
    """Returns the free bytes under each memory limit on this process, such as a SLURM job's."""
    found = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for kind in _CGROUPS.keys() & controllers.split(","):
                mount, limit, used, cache = _CGROUPS[kind]
                for group in (own := PurePosixPath(path.lstrip("/")), *own.parents):
                    folder = root / "sys/fs/cgroup" / mount / group
                    with contextlib.suppress(OSError, ValueError):  # it has no limit
                        most, now = (int((folder / name).read_text()) for name in (limit, used))
                        words = (folder / "memory.stat").read_text().split()
                        found.append(most - now + int(words[words.index(cache) + 1]))
    return found


def signals(*names: str) -> list[signal.Signals]:
    """Returns those of the named signals that this system has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def load_condas_cpp_library() -> None:
    """Loads conda's libstdc++ first. pip's pyarrow would load the system's, which can be too old
    for conda's torch.
    """
    name = "libstdc++.so.6"
    if os.path.exists(os.path.join(sys.prefix, "lib", name)):
        import ctypes  # not at the top: other environments can spare its time

        with contextlib.suppress(OSError):
            ctypes.CDLL(name)  # by name, so that a process that has one gets no second


def after_fork(call: Callable[[], None]) -> None:
    """Has each child of a fork make this call first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)
