"""What Windows lacks. No other module imports a module or a name that only POSIX has."""

import importlib
import os
import signal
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


def after_fork(call: Callable[[], None]) -> None:
    """Have each child of a fork make this call first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)
