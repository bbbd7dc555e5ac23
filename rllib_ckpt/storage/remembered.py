"""What one public call has found out, so that it hashes no file twice and repeats no request.

A call may open a checkpoint several times: to choose it, to build an Algorithm and to restore.
A local file's match counts while its stamp is the same. A store's listings count until this process
changes something in a store. Downloads are temporary files.
"""

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from pyarrow.fs import FileSystem, FileType

from rllib_ckpt.storage.filesystems import Info
from rllib_ckpt.systems import IS_POSIX

# Writing to a file, or putting another in its place, changes it.
Stamp = tuple[int, ...]
# Each stamp with the checksum that the file had under it.
Matches = set[tuple[Stamp, str]]


@dataclasses.dataclass
class _Call:
    matches: Matches = dataclasses.field(default_factory=set)
    stores: list["Answers"] = dataclasses.field(default_factory=list)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_in_use: set["Answers"] = set()  # in any thread


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Makes all that is read until the outermost of such blocks ends count as one call."""
    if _call.get():
        yield
        return
    token = _call.set(call := _Call())
    try:
        yield
    finally:
        _call.reset(token)
        for answers in call.stores:
            _in_use.discard(answers)
            answers.discard(lambda _: True)


def matches() -> Matches:
    return (_call.get() or _Call()).matches


def stamp_of(file: str | int) -> Stamp | None:
    """Returns a file's stamp, or None where a change may not show, as with whole seconds."""
    if not IS_POSIX:  # Windows gives the time of creation, and a writer can set the other one back
        return None
    try:
        found = os.stat(file)
    except OSError:
        return None
    if found.st_ctime_ns % 10**9 == 0:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class Answers:
    """What one store has answered, by `key` of the path."""

    def __init__(self, fs: FileSystem) -> None:
        self.fs, self.is_current = fs, True
        self.downloads: dict[str, str] = {}
        self._infos: dict[str, Info] = {}
        self._children: dict[str, dict[str, Info]] = {}
        self._trees: dict[str, list[Info]] = {}

    def info(self, path: str, ask: Callable[[], Info]) -> Info:
        if not self.is_current:
            return ask()
        if (known := self._known(key(path))) is None:
            known = self._infos[key(path)] = ask()
        return known

    def entries(self, path: str, recursive: bool, ask: Callable[[], list[Info]]) -> list[Info]:
        folder = key(path)
        if not self.is_current:
            return ask()
        if recursive and folder in self._trees:
            return list(self._trees[folder])
        if folder in self._children:
            found = list(self._children[folder].values())
            inner = [key(each.path) for each in found if each.is_dir and recursive]
            if all(each in self._trees for each in inner):
                return found + [info for each in inner for info in self._trees[each]]
        if found := ask():
            self._infos.setdefault(folder, Info(path, FileType.Directory))
        children: dict[str, dict[str, Info]] = {folder: {}}
        for info in found:
            # Some stores list no folder that only the names of its files imply.
            while is_below(info.path, folder):
                parent = posixpath.dirname(info.path)
                children.setdefault(key(parent), {}).setdefault(info.base_name, info)
                info = Info(parent, FileType.Directory)
        self._children |= children
        if recursive:
            self._trees[folder] = list(found)
        return found

    def discard(self, unwanted: Callable[[str], bool]) -> None:
        """Deletes those downloads."""
        for path in filter(unwanted, list(self.downloads)):
            with contextlib.suppress(OSError, KeyError):
                os.unlink(self.downloads.pop(path))

    def _known(self, path: str) -> Info | None:
        parent, name = posixpath.split(path)
        if path in self._infos or not name:
            return self._infos.get(path)
        if parent in self._children:
            return self._children[parent].get(name, Info(path))
        above = self._known(parent)
        return Info(path) if above and not above.is_dir else None


def answers_of(fs: FileSystem) -> Answers | None:
    """Returns what that store has told this call, or None outside a block of `remembering`."""
    if (call := _call.get()) is None:
        return None
    found = next((each for each in call.stores if each.fs is fs or each.fs == fs), None)
    if found is None:
        call.stores.append(found := Answers(fs))
        _in_use.add(found)
    return found


def keep_only(wanted: Callable[[str], bool]) -> None:
    """Deletes this call's other downloads."""
    for answers in (_call.get() or _Call()).stores:
        answers.discard(lambda path: not wanted(path))


def outdate(fs: FileSystem, path: str) -> None:
    """Notes that a file or folder changes."""
    answers_of(fs)  # also if this call has asked nothing yet
    for answers in list(_in_use):
        answers.is_current = False
        answers.discard(lambda each: is_within(each, path))


def key(path: str) -> str:
    """Returns a path in one spelling: filesystems differ in whether they list a leading slash."""
    return path.strip("/")


def is_within(path: str, folder: str) -> bool:
    return key(path) == key(folder) or is_below(path, folder)


def is_below(path: str, folder: str) -> bool:
    return key(path).startswith(f"{key(folder)}/") if key(folder) else bool(key(path))
