"""What has a new name at one restore, and what starts fresh."""

import contextlib
import dataclasses
import fnmatch
import re
from collections.abc import Iterator
from contextvars import ContextVar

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
        """What a saved name is now. It may be given after one of `owners`, its class or module."""
        for start in reversed(_beginnings(name)):
            for old in (*_qualified(start, owners), start):
                if old in self.renamed:
                    return _without(self.renamed[old], owners if old != start else ()) + (
                        name.removeprefix(start)
                    )
        return name

    def is_fresh(self, name: str, *owners: str, fits: bool = True) -> bool:
        """Whether it keeps the value that the build gave it."""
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
        """For `set_state`, whose signature is RLlib's and has no room for it.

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


def _without(name: str, owners: tuple[str, ...]) -> str:
    prefixes = [each for each in _qualified("", owners) if name.startswith(each)]
    return name.removeprefix(prefixes[0]) if prefixes else name
