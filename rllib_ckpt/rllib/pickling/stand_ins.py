"""What a copy holds in place of files, actors and other things that must not be copied."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from rllib_ckpt.state.origins import is_ours, is_stock

_used: ContextVar[list[str] | None] = ContextVar("used", default=None)


class Absent:
    """Stands for what must not be copied, such as a file or an actor, and does nothing.

    It is true, so that `if not self.file` opens no file. One without a name is false. That is what
    the attributes and calls of any other give.
    """

    def __init__(self, name: str = "") -> None:
        self._ckpt_name = name

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith(("__", "_ckpt")):
            raise AttributeError(name)
        return self._use()

    def __call__(self, *args: object, **kwargs: object) -> "Absent":
        return self._use()

    __getitem__ = __setitem__ = __call__

    def __bool__(self) -> bool:
        return bool(self._ckpt_name)

    def __iter__(self) -> Iterator[object]:
        self._use()
        return iter(())

    def __enter__(self) -> "Absent":
        return self

    def __exit__(self, *args: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<stand-in for {self._ckpt_name or 'a part of the run'}>"

    def _use(self) -> "Absent":
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if not (is_stock(caller) or is_ours(caller)):
            note_use(f"its {self._ckpt_name}" if self._ckpt_name else "the env")
        return Absent()


class Uncopied(Absent):
    """Stands for what refuses to be copied, and may well hold state: a generator, a C++ object."""


@contextlib.contextmanager
def watching(used: list[str]) -> Iterator[list[str]]:
    """Adds to `used` the names of the stand-ins that the user's code touches in the block."""
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)


def note_use(name: str) -> None:
    used = _used.get()
    if used is not None and name not in used:
        used.append(name)
