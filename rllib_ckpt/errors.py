"""The package's errors and logger, and the one way to print text that came from a file."""

import contextlib
import importlib.util
import logging
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from rllib_ckpt import credentials


class _Log(logging.LoggerAdapter):  # type: ignore[type-arg]
    """Shows progress wherever warnings show, unless the program gives our logger a level."""

    def info(self, msg: object, *args: object, **kwargs: Any) -> None:
        log: logging.Logger = self.logger
        is_wanted = log.isEnabledFor(logging.INFO if log.level else logging.WARNING)
        if is_wanted and log.manager.disable < logging.INFO:
            record = log.makeRecord(log.name, logging.INFO, "", 0, msg, args, None)
            # By itself, Python's handler of last resort takes only warnings.
            (log if log.hasHandlers() else logging.lastResort or log).handle(record)


logger = _Log(logging.getLogger("rllib_ckpt"), {})


class CheckpointError(Exception):
    """The base of every error that the package raises.

    Each argument is a line. Any text in it may have come from a file, so it is made `printable`.
    """

    def __str__(self) -> str:
        return "\n  ".join(printable(a) if isinstance(a, str) else str(a) for a in self.args)


class UsageError(CheckpointError):
    """The request is wrong, not the checkpoint. The command line exits with 2."""


class Unavailable(CheckpointError):
    """Something that the work needs is not there, which says nothing about the checkpoint."""


class StorageError(CheckpointError):
    """A disk or a store has failed a request, which says nothing about the checkpoint."""


class Misfit(CheckpointError):
    """The saved weights are not those of the network."""


@contextlib.contextmanager
def explained(problem: str, advice: str = "") -> Iterator[None]:
    """Turns any error into a CheckpointError.

    It is for work on a file's contents or with the user's code, which can fail in any way at all.
    """
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        # A traceback would print the cause as it is.
        cause = error if reason.replace("\n", "").isprintable() else None
        raise CheckpointError(f"{problem} ({reason[:1000]}). {advice}".rstrip()) from cause


def whole_number(name: str, value: Any, least: int, or_else: str = "") -> int:
    """Returns an argument of the user's as an int, or refuses it."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up{or_else}, not {value!r}.")
    return operator.index(value)


def printable(text: object) -> str:
    """Returns `text` without credentials, and escaped so that a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in credentials.masked(str(text)))


def shortened(text: object, width: int = 200) -> str:
    """Returns `printable(text)`, with the middle left out if it is longer than `width`."""
    text = printable(text)
    return text if len(text) <= width else f"{text[: width * 2 // 3 - 3]}...{text[-(width // 3) :]}"


def require_extra(extra: str, packages: Sequence[str], what: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UsageError(
            f"{what} needs {', '.join(missing)}. They are in the `{extra}` extra: "
            f"pip install '.[{extra}]' in a clone, or pip install {' '.join(missing)}"
        )
