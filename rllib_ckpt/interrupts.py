"""Holding back Ctrl-C, and the other signals that end a run, during a save or a restore.

A handler may raise between any two instructions, also in the code that cleans up. So it runs only
where the work can stop cleanly: at the end, or at a call of `stop_if_asked`.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from signal import SIGINT
from types import FrameType

from rllib_ckpt import systems
from rllib_ckpt.errors import logger

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = systems.signals(
    "SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM"
)
_ALARM = getattr(signal, "SIGALRM", None)
# A signal that comes again after so many seconds is let through, since the work may hang.
_PATIENCE = 3.0


class Patient:
    """The base of a handler that itself waits for the work to end, and so is not held back."""


class _Hold(threading.local):
    """The signals that are held back.

    Python runs handlers in the main thread only, so the other threads' stays empty.
    """

    def __init__(self) -> None:
        self.process: int | None = None  # so that a fork in the meantime holds nothing
        self.may_stop = False
        self.arrivals: dict[int, tuple[float, Handler, FrameType | None]] = {}


_hold = _Hold()


@contextlib.contextmanager
def held() -> Iterator[None]:
    if _hold.process == os.getpid() or threading.current_thread() is not threading.main_thread():
        yield
        return
    replaced = {}
    try:
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and not isinstance(handler, Patient):
                replaced[number] = handler, functools.partial(_receive, handler)
                signal.signal(number, replaced[number][1])
        _hold.may_stop, _hold.process = True, os.getpid()
        yield
    finally:
        _hold.may_stop = False
        try:
            for number, (handler, ours) in reversed(replaced.items()):  # that of Ctrl-C last
                if signal.getsignal(number) is ours:
                    signal.signal(number, handler)
        finally:
            _hold.process = None
            arrivals, _hold.arrivals = _hold.arrivals, {}
        if _ALARM in arrivals and not signal.getitimer(signal.ITIMER_REAL)[1]:
            signal.alarm(0)  # the second one, which `_receive` asked for
        with contextlib.ExitStack() as stack:  # all of them, though one raises
            for arrived, (_, receiver, frame) in reversed(arrivals.items()):
                stack.callback(receiver, arrived, frame)


def stop_if_asked(last_chance: bool = False) -> None:
    """Raises for a Ctrl-C that is held back. A handler of the user's waits, since it may save."""
    arrival = _hold.arrivals.get(SIGINT)
    if _hold.may_stop and arrival and arrival[1] is signal.default_int_handler:
        del _hold.arrivals[SIGINT]
        _hold.may_stop = False
        raise KeyboardInterrupt
    if last_chance:
        _hold.may_stop = False


def _receive(handler: Handler, number: int, frame: FrameType | None) -> None:
    arrival = _hold.arrivals.get(number)
    if _hold.process != os.getpid() or (arrival and time.monotonic() >= arrival[0] + _PATIENCE):
        _hold.arrivals.pop(number, None)
        handler(number, frame)
    elif arrival is None:
        _hold.arrivals[number] = time.monotonic(), handler, frame
        if number == _ALARM and not any(signal.getitimer(signal.ITIMER_REAL)):
            signal.setitimer(signal.ITIMER_REAL, _PATIENCE)  # a watchdog barks only once
        if number == SIGINT:
            logger.info(
                "Stopping as soon as the save or restore allows. If it hangs, another Ctrl-C after "
                "%g s stops it at once, which can leave a restore half done.",
                _PATIENCE,
            )
