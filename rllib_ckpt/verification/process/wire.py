"""Messages on a pipe. Arrays go from their memory into the pipe, and are not copied on the way."""

import io
import pickle
import struct
from typing import Any

# Ends the line after which the check process prints nothing, and only sends messages.
READY = b"rllib_ckpt is ready\n"


def send(pipe: io.RawIOBase, *message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, 5, buffer_callback=buffers.append)
    parts = [memoryview(data), *(each.raw() for each in buffers)]
    header = struct.pack(f"{len(parts) + 1}Q", len(parts), *map(len, parts))
    for part in (memoryview(header), *parts):
        while part:
            part = part[pipe.write(part) :]


def receive(pipe: io.RawIOBase) -> tuple[Any, ...]:
    """Raises EOFError once the other process has ended."""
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
