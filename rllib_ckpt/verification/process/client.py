"""The training process's end: it starts the check process, gives it a job, and waits in time."""

import atexit
import contextlib
import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from rllib_ckpt import systems
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.verification.obstacles import NotChecked, attempt
from rllib_ckpt.verification.process import server
from rllib_ckpt.verification.process.mirror import Sender

# Not multiprocessing's spawn, which runs the user's script again.
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__} import server; server.main()"
_OWN_MEMORY = 600 << 20
_SECONDS_TO_START = 180.0

# What the check process is to call, and the seconds that each of its steps may take.
Job = tuple[Callable[[], Any], float]


class Process:
    def __init__(self) -> None:
        if (free := compat.free_memory()) < _OWN_MEMORY:
            raise MemoryError(f"it needs {_OWN_MEMORY >> 20} MB, and {free >> 20} are free")
        self.folder = tempfile.mkdtemp(prefix="rllib_ckpt-check-")  # all that it may write to
        self.popen: Any = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(os.path.abspath, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._environment(),
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        self.libraries: frozenset[str] = frozenset()  # which it has imported, once it is ready
        self.due, self.last_line, self.is_busy = math.inf, "", False

    def run(self, take: Callable[[], Job | None]) -> Any:
        """Returns the result of the job that `take` gives, if it gives one."""
        with self._watched():
            self._wait_until_ready()
            sender = Sender(self.libraries)
            with attempt():
                if (taken := take()) is None:
                    return None
                job, seconds = taken
                settings = os.getcwd(), sys.path, self._environment()
                of_torch = torch.get_num_threads(), torch.get_default_dtype()
                message = settings, of_torch, seconds, sender.pack(job)
            self.is_busy = True
            pickled = self._converse(sender, message, seconds)
            self.is_busy = False
        with attempt():
            if isinstance(result := pickle.loads(pickled), NotChecked):
                raise result
        return result

    def stop(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self.let_go()
        shutil.rmtree(self.folder, ignore_errors=True)

    def let_go(self) -> None:
        self.popen.stdin.close()
        self.popen.stdout.close()

    def _environment(self) -> dict[str, str]:
        gpus = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), systems.NO_GPUS)
        return {**os.environ, **gpus, "TMPDIR": self.folder, "RAY_ENABLE_AUTO_CONNECT": "0"}

    def _wait_until_ready(self) -> None:
        if self.libraries:
            return
        self.due, self.is_busy = time.monotonic() + _SECONDS_TO_START, True
        while (line := self.popen.stdout.readline()) and not line.endswith(server.READY):
            self.last_line = line.decode(errors="replace").strip()
        (self.libraries,) = server.receive(self.popen.stdout)
        self.due, self.last_line, self.is_busy = math.inf, "", False

    def _converse(self, sender: Sender, message: tuple[Any, ...] | None, seconds: float) -> Any:
        allowed = seconds
        while True:
            self.due = time.monotonic() + allowed
            if message is not None:
                server.send(self.popen.stdin, *message)
            kind, *content = server.receive(self.popen.stdout)
            self.due, message = math.inf, None
            if kind == "done":
                return content[0]
            if kind == "step":
                allowed = seconds + content[0]
            else:
                with attempt():
                    message = (getattr(sender, kind)(*content),)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Kills a process that is late, which ends any wait for its pipes."""
        is_over, was_late = threading.Event(), threading.Event()

        def watch() -> None:
            while not is_over.wait(0.1):
                if time.monotonic() > self.due:
                    was_late.set()
                    self.popen.kill()

        with attempt():  # no thread starts in an exit handler
            threading.Thread(target=watch, name="rllib_ckpt check", daemon=True).start()
        try:
            yield
        except (EOFError, BrokenPipeError):
            self.stop()
            code = self.popen.returncode
            cause = self.last_line or ("killed, as for too little memory" if code == -9 else code)
            ended = f"the check process ended ({cause}). The next check starts another."
            raise NotChecked(_HUNG if was_late.is_set() else ended) from None
        finally:
            is_over.set()
            if self.is_busy:  # as when a signal handler has raised, in the middle of a message
                self.stop()


_HUNG = (
    "a step missed the deadline that follows from the run's timings. Its code may wait for a "
    "thread, an actor or a server, which a copy lacks."
)
_current: Process | None = None
_turn = threading.Lock()
# Whether the caller has interrupted a check, as a signal handler does.
is_in_use_here = ContextVar("is_in_use_here", default=False)


def start() -> None:
    """Starts the process for the next check, which also tells why it could not start."""
    if not _turn.locked():
        with _turn, contextlib.suppress(NotChecked):
            _running()


def run(take: Callable[[], Job | None]) -> Any:
    """Does what `Process.run` does, for one caller at a time. Raises `NotChecked`."""
    if is_in_use_here.get():
        raise NotChecked("it was asked for during another check.")
    token = is_in_use_here.set(True)
    try:
        with _turn:
            return _running().run(take)
    except NotChecked:
        start()
        raise
    finally:
        is_in_use_here.reset(token)


@atexit.register
def stop() -> None:
    global _current
    if _current is not None:
        _current.stop()
    _current = None


def _running() -> Process:
    global _current
    if _current is None or _current.popen.poll() is not None:
        stop()
        with attempt():
            _current = Process()
    return _current


def _forget_in_fork() -> None:
    """Closes the fork's pipes, since it is by their end that the process knows its parent's."""
    global _current, _turn
    if _current is not None:
        _current.let_go()
    _current, _turn = None, threading.Lock()


systems.after_fork(_forget_in_fork)
