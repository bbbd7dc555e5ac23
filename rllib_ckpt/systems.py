"""How systems differ. No other module imports a module or a name that only POSIX has."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Callable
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


def signals(*names: str) -> list[signal.Signals]:
    """Those of them that this system has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def load_condas_cpp_library() -> None:
    """pip's pyarrow would load the system's, which can be too old for conda's torch."""
    name = "libstdc++.so.6"
    if os.path.exists(os.path.join(sys.prefix, "lib", name)):
        import ctypes  # not at the top: other environments can spare its time

        with contextlib.suppress(OSError):
            ctypes.CDLL(name)  # by name, so that a process that has one gets no second


def after_fork(call: Callable[[], None]) -> None:
    """Have each child of a fork make this call first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)
