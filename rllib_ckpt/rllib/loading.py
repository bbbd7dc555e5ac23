"""The folders that this thread is loading from, to which it must not save meanwhile.

A callback may save whenever an Algorithm is built. During `from_checkpoint`, that save would wait
for our own lock, or replace the checkpoint by untrained weights before it is read.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.storage import commit
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.names import PENDING

_open: ContextVar[tuple[str, ...]] = ContextVar("open", default=())


@contextlib.contextmanager
def opened(place: Location) -> Iterator[str]:
    """`commit.opened`, noted."""
    with commit.opened(place) as folder:
        token = _open.set((*_open.get(), folder.removesuffix(f"/{PENDING}")))
        try:
            yield folder
        finally:
            _open.reset(token)


def is_being_loaded(target: Location, algorithm: Algorithm) -> bool:
    folders = list(_open.get())
    is_built = "_ckpt_as_built" in vars(algorithm)
    if not is_built and (call := compat.calling_from_checkpoint()):
        folders.append(call["checkpoint_info"]["checkpoint_dir"])
    return target.is_local and os.path.realpath(target.path) in map(os.path.realpath, folders)
