"""Making many requests to a store at a time, in bounded memory.

The threads are not pyarrow's, in which an upload can wait for ever for its own parts.
"""

import contextvars
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

from pyarrow.fs import FileSystem

from rllib_ckpt import interrupts
from rllib_ckpt.storage import filesystems, remembered

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS = 25  # at a time, as pyarrow's S3 client has no more connections
MEMORY = 1 << 27  # bytes that the jobs under way hold together

# In a job's thread, it is set when nobody waits for the result any more.
_abandoned = contextvars.ContextVar[threading.Event | None]("abandoned", default=None)


def each(
    fs: FileSystem,
    job: Callable[[Item], Result],
    items: Iterable[Item],
    memory: Callable[[Item], int] = lambda _: 0,
) -> list[Result]:
    """Maps `job` over the items, in threads if `fs` gains from them and is safe in them.

    After an error or Ctrl-C no job starts, and those under way end before it is raised.

    Args:
        memory: The bytes that an item's job holds at most.
    """
    items, started = list(items), list[futures.Future[Result]]()
    if len(items) < 2 or _abandoned.get() or not filesystems.takes_threads(fs):
        return list(map(job, items))
    remembered.answers_of(fs)  # or each thread might begin a record of its own
    running: dict[futures.Future[Result], int] = {}
    abandoned = threading.Event()

    def wait() -> None:
        for done in futures.wait(running, 0.05, futures.FIRST_COMPLETED).done:
            del running[done]
            done.result()
        interrupts.stop_if_asked()

    with futures.ThreadPoolExecutor(REQUESTS, "rllib_ckpt request") as pool:
        try:
            for item in items:
                room = MEMORY - (needed := memory(item))
                while running and (len(running) == REQUESTS or sum(running.values()) > room):
                    wait()
                (context := contextvars.copy_context()).run(_abandoned.set, abandoned)
                try:
                    started.append(pool.submit(context.run, job, item))
                except RuntimeError:  # no thread starts in an exit handler, where users do save
                    break
                running[started[-1]] = needed
            while running:
                wait()
        finally:
            abandoned.set()
    return [*(done.result() for done in started), *map(job, items[len(started) :])]


def stop_if_asked() -> None:
    """Ends a long job after Ctrl-C, or after another one has failed."""
    interrupts.stop_if_asked()
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise futures.CancelledError
