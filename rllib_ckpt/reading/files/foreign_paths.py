"""Paths in a pickle from another system."""

from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any

_FOREIGN, _PURE = (
    (WindowsPath, PureWindowsPath) if isinstance(Path(), PosixPath) else (PosixPath, PurePosixPath)
)


def usable(found: Any) -> Any:
    """For what an unpickler has looked up. POSIX makes no WindowsPath, nor Windows a PosixPath."""
    return _path if found is _FOREIGN else found


def _path(*parts: str) -> PurePath:
    """A relative one means the same here. An absolute one names no file of this system."""
    path = _PURE(*parts)
    return path if path.anchor else Path(*path.parts)
