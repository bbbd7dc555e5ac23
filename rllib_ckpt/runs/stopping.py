"""Signals as requests to stop: the first is noted, and the second ends the process at once."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from rllib_ckpt import interrupts, systems
from rllib_ckpt.errors import logger, printable

# Beside Ctrl-C. SIGBREAK is Ctrl-Break on Windows, and what its schedulers can send.
OTHER_SIGNALS = systems.signals("SIGTERM", "SIGUSR1", "SIGBREAK")


class Stop(interrupts.Patient):
    """The handler of those signals.

    Attributes:
        number: The last of them that has come.
        is_urgent: Whether a second one has come.
        is_training: Whether the loop has begun and not ended.
        standing: The checkpoint that the next job would resume from.
        needs_ray: Whether the work under way cannot end without Ray's processes.
    """

    def __init__(self) -> None:
        self.number: int | None = None
        self.is_urgent = False
        self.is_training = False
        self.standing: object = None
        self.needs_ray = False
        self._replaced: dict[int, Any] = {}
        self._is_over = threading.Event()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.note(number)
        if self.is_urgent:
            self.put_back()
            raise self.exit()
        # A handler may interrupt a write to the log, so it leaves the words to a thread.
        threading.Thread(target=self._watch, name="rllib_ckpt stop", daemon=True).start()

    def note(self, number: int) -> None:
        self.is_urgent, self.number = self.number is not None, number

    def exit(self) -> BaseException:
        if self.number == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(128 + (self.number or 0))

    def what_stands(self) -> str:
        if self.standing is None:
            return "There is no checkpoint yet."
        return printable(f"The last checkpoint is unchanged: {self.standing}")

    def install(self) -> None:
        """Handles the signals. Call it again after `ray.init`, which takes SIGTERM for itself."""
        for number in (signal.SIGINT, *OTHER_SIGNALS):
            if (before := signal.signal(number, self)) is not self:
                self._replaced.setdefault(number, signal.SIG_DFL if before is None else before)

    def put_back(self) -> None:
        self._is_over.set()
        while self._replaced:
            signal.signal(*self._replaced.popitem())

    def _watch(self) -> None:
        """Announces the stop, and ends the process if Ray ends first.

        Without its node's processes, Ray hangs, or ends ours with code 1 and no word.
        """
        name = "Ctrl-C" if self.number == signal.SIGINT else signal.Signals(self.number or 0).name
        if not self.is_training:
            logger.info("%s: stopping. A second signal quits at once.", name)
            return
        logger.info(
            "%s: stopping after this iteration. A second signal quits without saving. %s",
            *(name, self.what_stands()),
        )
        if not self.needs_ray:
            return
        # Not at the top: the command listens before it spends seconds on imports.
        from rllib_ckpt.rllib.ray_internals import compat
        from rllib_ckpt.storage import background

        compat.wait_for_death(until=self._is_over)
        while not self._is_over.is_set():
            if self.needs_ray:
                background.join_all()
                logger.warning(
                    "Ray has ended too, so nothing more is saved. %s", self.what_stands()
                )
                os._exit(128 + (self.number or 0))
            self._is_over.wait(0.01)


_listening: list[Stop] = []


@contextlib.contextmanager
def listening() -> Iterator[Stop]:
    """Blocks that overlap share one `Stop`. Python gives signals to the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        yield Stop()
        return
    stop = _listening[0] if _listening and not _listening[0].is_urgent else Stop()
    _listening.insert(0, stop)
    is_dropped = False
    try:
        stop.install()
        yield stop
    except GeneratorExit:
        is_dropped = True
        raise
    finally:
        if stop in _listening:
            _listening.remove(stop)
        if stop not in _listening:
            stop.put_back()
            if is_dropped and stop.number is not None and not stop.is_urgent:
                _send_again(stop.number)


def _send_again(number: int) -> None:
    """Gives a signal to the earlier handler, since a loop that ends by `break` cannot raise."""
    if systems.IS_POSIX:  # to the process, so that it wakes the main thread
        timer = threading.Timer(0.1, os.kill, [os.getpid(), number])
    else:  # `os.kill` would end the process without calling a handler
        timer = threading.Timer(0.1, signal.raise_signal, [number])
    timer.daemon = True
    timer.start()


def _forget_in_fork() -> None:
    """Puts the earlier handlers back: an env's subprocess has to end when it is told to."""
    while _listening:
        _listening.pop().put_back()


systems.after_fork(_forget_in_fork)
