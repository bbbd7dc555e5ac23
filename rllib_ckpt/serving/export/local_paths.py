"""Takes the paths of the machine out of what goes into an exported checkpoint."""

import os
import re
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.state.origins import is_installed

_START = r"(?:(?:file|local)://)?(?:/|[A-Z]:[\\/]+)(?=[\w.])"
# A text that is all path may have spaces. In a longer one, a space ends the path.
_WHOLE = re.compile(rf"{_START}[^\n\"<>|:;]*")
_INSIDE = re.compile(rf"(?<![\w.~/\\+*)}}\]-]){_START}[^\s\"'<>|:;,()\[\]{{}}]*")
_IN_BYTES = re.compile(rb"/[\w.-]{3,}/[\w.-]{2,}")
# The checkpoint may come from another machine, or a folder may be gone by now.
_USUAL = {"home", "Users", "root", "tmp", "var", "private", "mnt", "Volumes", "scratch", "content"}
_EVERYWHERE = {"dev", "proc", "sys", "bin"}


class LocalPaths:
    """A path below the current folder becomes relative to that, and any other its last part.

    Attributes:
        count: How often a path has been replaced.
    """

    def __init__(self) -> None:
        self.count = 0
        self._here = Path.cwd()
        self._short: dict[PurePath, str] = {}

    def in_text(self, text: str) -> str:
        pattern = _WHOLE if _WHOLE.fullmatch(text) and " /" not in text else _INSIDE
        return pattern.sub(self._replacement, text)

    def of_code(self, file: object) -> object:
        """For what may be the name of a function's source file."""
        if not isinstance(file, str) or not (path := _path(file)).anchor:
            return file
        self.count += 1
        return self._below_here(path) or path.name

    def in_file(self, data: bytes, file: object) -> bytes:
        """A text is rewritten. A file of any other kind must hold no path."""
        try:
            if b"\0" not in data:
                return _INSIDE.sub(self._replacement, data.decode()).encode()
        except UnicodeDecodeError:
            pass
        for found in map(bytes.decode, _IN_BYTES.findall(data)):
            if _is_local(PurePosixPath(found), usual=set()):
                raise CheckpointError(
                    f"{file} holds a path below {found}, which no export may hold and which "
                    "cannot be taken out of a file of its kind. Export a checkpoint without it."
                )
        return data

    def notes(self) -> list[str]:
        return [
            f"{path} is now {short}, relative to the folder where the copy is used."
            for path, short in self._short.items()
            if path.name != "algorithm_state.pkl"  # which stock RLlib records, and never uses
        ]

    def _replacement(self, found: re.Match[str]) -> str:
        if not _is_local(path := _path(found[0].rpartition("://")[2]), _USUAL):
            return found[0]
        self.count += 1
        if path not in self._short:
            self._short[path] = self._below_here(path) or self._ending(path)
        return self._short[path] + "/" * found[0].endswith(("/", "\\"))

    def _below_here(self, path: PurePath) -> str | None:
        is_below = path.is_relative_to(self._here) and len(self._here.parts) > 1
        is_own = is_below and not is_installed(str(path))
        return path.relative_to(self._here).as_posix() if is_own else None

    def _ending(self, path: PurePath) -> str:
        """The shortest that keeps it apart from the other paths."""
        endings = ["/".join(path.parts[start:]) for start in range(len(path.parts) - 1, 0, -1)]
        return next((each for each in endings if each not in self._short.values()), endings[-1])


def _path(text: str) -> PurePath:
    return PurePosixPath(text) if text.startswith("/") else PureWindowsPath(text)


def _is_local(path: PurePath, usual: set[str]) -> bool:
    """Unlike a name that only looks like one, such as a robot's topic or the end of a URL."""
    if len(path.parts) < 3 or (path.parts[1] in _EVERYWHERE and path.parts[2] != "shm"):
        return False
    if path.drive or path.parts[1] in usual:
        return True
    return os.path.lexists(os.path.join(*path.parts[:3]))
