"""Holding back Ctrl-C, and any other signal with a Python handler, during a save or a restore.

A handler may raise between any two instructions, also in the code that cleans up. So it runs only
where the work can stop cleanly: at the end, or at a call of `stop_if_asked`.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from rllib_ckpt.errors import logger

# A signal that comes again after so many seconds is let through, since the work may hang.
_PATIENCE = 3.0
_SIGNALS: list[int] = sorted(signal.valid_signals())

_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
_arrivals: dict[int, float] = {}
_holder: int | None = None  # the process, so that a fork in the meantime holds nothing


@contextlib.contextmanager
def held() -> Iterator[None]:
    global _holder
    if _holder == os.getpid() or not _is_main_thread():
        yield
        return
    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)) and handler is not _receive:
                _handlers[number] = handler
                signal.signal(number, _receive)
        _holder = os.getpid()
        yield
    finally:
        _holder = None
        for number, handler in _handlers.items():
            if signal.getsignal(number) is _receive:
                signal.signal(number, handler)
        _deliver()


def stop_if_asked() -> None:
    """Raises for a Ctrl-C that is held back. A handler of the user's waits, since it may save."""
    is_default = _handlers.get(signal.SIGINT) is signal.default_int_handler
    if is_default and _is_main_thread() and signal.SIGINT in _arrivals:
        del _arrivals[signal.SIGINT]
        raise KeyboardInterrupt


def _is_main_thread() -> bool:
    """Python runs handlers in no other."""
    return threading.current_thread() is threading.main_thread()


def _deliver() -> None:
    if _arrivals:
        number = next(iter(_arrivals))
        del _arrivals[number]
        try:
            _handlers[number](number, None)
        finally:
            _deliver()


def _receive(number: int, frame: FrameType | None) -> None:
    is_overdue = number in _arrivals and time.monotonic() > _arrivals[number] + _PATIENCE
    if is_overdue or _holder != os.getpid():
        _arrivals.pop(number, None)
        _handlers[number](number, frame)
    elif number not in _arrivals:
        _arrivals[number] = time.monotonic()
        if number == signal.SIGINT:
            logger.warning(
                "Stopping as soon as the save or restore allows. If it hangs, another Ctrl-C after "
                "%g s stops it at once, which can leave a restore half done.",
                _PATIENCE,
            )
