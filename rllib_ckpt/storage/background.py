"""Writing a checkpoint while training goes on."""

import atexit
import threading
from collections.abc import Callable

from rllib_ckpt import interrupts, systems
from rllib_ckpt.errors import CheckpointError, logger
from rllib_ckpt.storage.files import MemorySink

_writing: set["BackgroundWriter"] = set()


class BackgroundWriter:
    """One write at a time, from one reused buffer."""

    def __init__(self) -> None:
        self.sink = MemorySink()
        # Not `Thread.join`: once that is interrupted, it takes a running thread for finished.
        self._done: threading.Event | None = None
        self._error: Exception | None = None

    @property
    def is_writing(self) -> bool:
        return self._done is not None and not self._done.is_set()

    def start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
                _writing.discard(self)
            except Exception as error:
                self._error = error
            finally:
                done.set()

        done = threading.Event()
        _writing.add(self)
        # Not a daemon, so that the interpreter waits for it at exit.
        threading.Thread(target=run, name="rllib_ckpt writer", daemon=False).start()
        self._done = done

    def join(self) -> None:
        with interrupts.held():
            while self._done and not self._done.wait(0.05):
                interrupts.stop_if_asked()

    def wait(self) -> None:
        """Waits for a write under way, and raises its error, once."""
        self.join()
        _writing.discard(self)
        error, self._error = self._error, None
        if error:
            raise CheckpointError(f"The last background save failed: {error}") from error


def join_all() -> None:
    """Lets every write of this process finish, before something reads what it writes."""
    for writer in list(_writing):
        writer.join()


def _forget_in_fork() -> None:
    """Forgets the writes under way, since the child has no writing thread to wait for."""
    while _writing:
        _writing.pop()._done = None


systems.after_fork(_forget_in_fork)


@atexit.register
def _report_unseen_failures() -> None:
    for writer in list(_writing):
        try:
            writer.wait()
        except CheckpointError as error:
            logger.error("%s", error)
