"""The check process's main loop, and the messages on its pipes."""

import ctypes
import functools
import gc
import importlib
import io
import logging
import os
import pickle
import queue
import shutil
import signal
import struct
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

# Ends the line after which the check process prints nothing, and only sends messages.
READY = b"rllib_ckpt is ready\n"
# What a first check would otherwise wait for.
_PRELOADED = (
    *("rllib_ckpt.verification.check", "rllib_ckpt.rllib.algorithm", "ray.rllib.algorithms"),
    *("torch._dynamo", "torch._inductor.config", "scipy.signal"),
)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(OSError):  # if memory runs out, Linux ends this process and not the run
        Path("/proc/self/oom_score_adj").write_text("1000")
    folder, inbox = os.environ["TMPDIR"], queue.SimpleQueue[tuple[Any, ...]]()
    incoming, outgoing = io.FileIO(os.dup(0)), io.FileIO(os.dup(1), "w")
    threading.Thread(target=_listen, args=(incoming, inbox, folder), daemon=True).start()
    gc.disable()  # copies are freed at known points, and cheaply, since they stay young
    for name in _PRELOADED:
        importlib.import_module(name)

    # Not at the top: a parent that dies during these imports is noticed at once.
    import torch

    from rllib_ckpt.verification import obstacles
    from rllib_ckpt.verification.process import mirror, shield

    for standard in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)
    logging.disable()
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")
    shield.install(folder)
    gc.freeze()
    outgoing.write(READY)
    send(outgoing, frozenset(name.partition(".")[0] for name in sys.modules))
    while True:
        (directory, sys.path[:], environment), (threads, dtype), seconds, parcel = inbox.get()
        try:
            os.chdir(directory)
            os.environ.update(environment)
            torch.set_num_threads(threads)
            torch.set_default_dtype(dtype)
            result = mirror.run_job(parcel, functools.partial(send, outgoing), inbox, seconds)
        except Exception as error:
            result = pickle.dumps(obstacles.NotChecked(obstacles.explained(error)))
        send(outgoing, "done", result)
        del parcel
        gc.collect()
        with suppress(AttributeError, OSError, TypeError):  # glibc keeps freed memory otherwise
            ctypes.CDLL(None).malloc_trim(0)


def _listen(pipe: io.FileIO, inbox: queue.SimpleQueue[tuple[Any, ...]], folder: str) -> None:
    """Ends the process with the pipe, which ends when the parent does, however that dies."""
    try:
        while True:
            inbox.put(receive(pipe))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def send(pipe: io.RawIOBase, *message: object) -> None:
    """Writes a message. Arrays go from their memory into the pipe, and are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, 5, buffer_callback=buffers.append)
    parts = [memoryview(data), *(each.raw() for each in buffers)]
    header = struct.pack(f"{len(parts) + 1}Q", len(parts), *map(len, parts))
    for part in (memoryview(header), *parts):
        while part:
            part = part[pipe.write(part) :]


def receive(pipe: io.RawIOBase) -> tuple[Any, ...]:
    """Reads a message. Raises EOFError once the other process has ended."""
    (count,) = struct.unpack("Q", _read(pipe, 8))
    data, *buffers = (_read(pipe, n) for n in struct.unpack(f"{count}Q", _read(pipe, 8 * count)))
    return pickle.loads(data, buffers=buffers)


def _read(pipe: io.RawIOBase, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := pipe.readinto(rest)):
            raise EOFError
        rest = rest[count:]
    return data
