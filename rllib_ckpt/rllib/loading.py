"""A checkpoint for a restore: whole, in a local folder, and not saved to meanwhile.

A callback may save whenever an Algorithm is built. During `from_checkpoint`, that save would wait
for our own lock, or replace the checkpoint by untrained weights before it is read.
"""

import contextlib
import os
from collections.abc import Iterator

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.storage import finding, reader
from rllib_ckpt.storage.location import Location


@contextlib.contextmanager
def source_at(place: Location, buffers: bool) -> Iterator[reader.Source]:
    """`buffers` says whether the reader has a use for the replay buffers."""
    for outer in reader.being_read.get():
        # RLlib's calls hand the folder of a download on to each other.
        if place.is_local and outer.place == place:
            yield reader.Source(place, outer.origin)
            return

    def choose() -> Location:
        if (home := newest.find(place, buffers)).info().is_file:
            raise UsageError(f"{place} is not an RLlib checkpoint, nor a file in one.")
        return finding.around(home) or home

    with newest.held(choose, reader.opened) as source, reader.on_disk(source, buffers) as local:
        yield local


@contextlib.contextmanager
def opened(place: Location, buffers: bool = True) -> Iterator[str]:
    with source_at(place, buffers) as source:
        yield source.folder


def is_being_loaded(target: Location, algorithm: Algorithm) -> bool:
    folders = [each.origin.path for each in reader.being_read.get() if each.origin.is_local]
    is_built = "_ckpt_as_built" in vars(algorithm)
    if not is_built and (call := compat.calling_from_checkpoint()):
        folders.append(call["checkpoint_info"]["checkpoint_dir"])
    return target.is_local and os.path.realpath(target.path) in map(os.path.realpath, folders)
