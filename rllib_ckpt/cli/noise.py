"""Hiding Ray's start-up chatter."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator


def silence_ray() -> None:
    """Call it before ray is imported. Errors still show."""
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    warnings.simplefilter("ignore")
    # Ray sets its loggers' levels anew at import, at `init` and in each Algorithm.
    logging.setLoggerClass(_ErrorsOnly)


@contextlib.contextmanager
def native_log_hidden() -> Iterator[None]:
    """Ray's C++ core and its daemons write straight to descriptor 2. Python's stderr stays."""
    if sys.stderr is not sys.__stderr__:
        yield
        return
    with open(os.dup(2), "w", buffering=1) as real, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            with contextlib.redirect_stderr(real):
                yield
        finally:
            os.dup2(real.fileno(), 2)


class _ErrorsOnly(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        wanted = level >= logging.ERROR or self.name.startswith("rllib_ckpt")
        return wanted and super().isEnabledFor(level)
