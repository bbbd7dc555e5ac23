"""What has a new name at one restore, be it an attribute or a log folder, and what starts fresh."""

import contextlib
import dataclasses
import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

from rllib_ckpt.state import reach

_SEPARATOR = re.compile(r"[./]")


@dataclasses.dataclass(frozen=True)
class Renaming:
    """A name has parts, as in `League.level` or `main/pi.net.0.weight`.

    What is said of a name holds for all that is below it.
    """

    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    start_fresh: tuple[str, ...] = ()
    # Globs that the saved run has carried out. What it has learned since is restored, if it fits.
    spent: tuple[str, ...] = ()
    folders: dict[str, str] = dataclasses.field(default_factory=dict)  # the saved run's, and ours

    def __bool__(self) -> bool:
        return bool(self.renamed or self.start_fresh or self.spent)

    def new_name(self, name: str, *owners: str) -> str:
        """Returns what a saved name is now. A key may begin with an owner: its class or module."""
        if not self.renamed:
            return name
        for start in reversed(_beginnings(name)):
            for old in (*_qualified(start, owners), start):
                if (new := self.renamed.get(old)) is not None:
                    prefixes = _qualified("", owners) if old != start else []
                    owner = next(filter(new.startswith, prefixes), "")
                    return new.removeprefix(owner) + name.removeprefix(start)
        return name

    def is_fresh(self, name: str, *owners: str, fits: bool = True) -> bool:
        """Tells whether a name keeps the value that the build gave it."""
        if not self:
            return False
        names = [*owners]
        for start in _beginnings(name):
            names += [start, *_qualified(start, owners)]
        return any(
            each == glob or fnmatch.fnmatchcase(each, glob)
            for glob in (*self.start_fresh, *(() if fits else self.spent))
            for each in names
        )

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Makes this the `current` one, since RLlib's `set_state` has no argument for it.

        It holds in the jobs that are sent to runners and Learners meanwhile, too.
        """
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Renaming | None] = ContextVar("renaming", default=None)


def current() -> Renaming:
    return Renaming() if (found := _current.get()) is None else found


def _beginnings(name: str) -> list[str]:
    return [*(name[: found.start()] for found in _SEPARATOR.finditer(name)), name]


def _qualified(name: str, owners: tuple[str, ...]) -> list[str]:
    return [f"{owner}{separator}{name}" for owner in owners for separator in "./"]


def may_name_folder(pickles: Iterable[bytes], plain: Iterable[object]) -> bool:
    """Tells quickly whether `follow_folders` may find anything. A `Path` is pickled in parts."""
    names = [os.path.basename(folder) for folder in current().folders]
    texts = [*pickles, *(os.fsencode(each) for each in plain if isinstance(each, str))]
    return any(os.fsencode(name) in text for name in names for text in texts)


def follow_folders(values: dict[str, Any], foreign: Collection[int] = ()) -> None:
    """Points each path below the saving run's log folder below that of the restoring run."""
    if folders := current().folders:
        holders = reach.reachable(values, lambda x: id(x) in foreign or isinstance(x, PurePath))
        reach.replace(values, holders, lambda _, value: _followed(value, folders))


def _followed(value: Any, folders: dict[str, str]) -> Any:
    text = str(value) if issubclass(type(value), str | PurePath) else ""
    for old, new in folders.items():
        if text == old or text.startswith((f"{old}/", old + os.sep)):
            moved = new + text.removeprefix(old)
            if os.path.isdir(new):  # code that has made its folder once does not make it again
                os.makedirs(moved if os.path.isdir(text) else os.path.dirname(moved), exist_ok=True)
            return type(value)(moved)
    return value
