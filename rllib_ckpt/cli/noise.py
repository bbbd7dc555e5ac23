"""Hiding Ray's start-up chatter."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

import click

from rllib_ckpt.errors import printable
from rllib_ckpt.systems import IS_POSIX


def silence_ray() -> None:
    """Hides all of Ray's log but its errors. Call it before ray is imported."""
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    warnings.simplefilter("ignore")
    # Ray sets its loggers' levels anew at import, at `init` and in each Algorithm.
    logging.setLoggerClass(_ErrorsOnly)


@contextlib.contextmanager
def native_log_hidden() -> Iterator[None]:
    """Hides what Ray's C++ core and daemons write to descriptor 2. Python's stderr stays."""
    encoding, errors = sys.stderr.encoding, sys.stderr.errors
    # On Windows, a log handler's stream fails if its console is taken from under it.
    if sys.stderr is not sys.__stderr__ or (not IS_POSIX and os.isatty(2)):
        yield
        return
    with (
        open(os.dup(2), "w", 1, encoding, errors) as real,
        open(os.devnull, "wb") as nowhere,
    ):
        os.dup2(nowhere.fileno(), 2)
        try:
            with contextlib.redirect_stderr(real):
                yield
        finally:
            os.dup2(real.fileno(), 2)


@contextlib.contextmanager
def own_warnings_shown() -> Iterator[None]:
    """Shows this package's warnings, each once and as a plain line, and none of its libraries'."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning, module="rllib_ckpt")
        try:
            yield
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                click.echo(printable(f"warning: {message}"), err=True)


class _ErrorsOnly(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        wanted = level >= logging.ERROR or self.name.startswith("rllib_ckpt")
        return wanted and super().isEnabledFor(level)
