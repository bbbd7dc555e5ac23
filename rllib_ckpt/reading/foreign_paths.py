"""Paths in a pickle from another system or version of Python."""

from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any

_FOREIGN, _PURE = (
    (WindowsPath, PureWindowsPath) if isinstance(Path(), PosixPath) else (PosixPath, PurePosixPath)
)


def public(module: str) -> str:
    """Python 3.13 pickles paths under a module that earlier versions lack."""
    return "pathlib" if module == "pathlib._local" else module


def usable(found: Any) -> Any:
    """For what an unpickler has looked up. POSIX makes no WindowsPath, nor Windows a PosixPath."""
    return _path if found is _FOREIGN else found


def _path(*parts: str) -> PurePath:
    """A relative one means the same here. An absolute one names no file of this system."""
    path = _PURE(*parts)
    return path if path.anchor else Path(*path.parts)
