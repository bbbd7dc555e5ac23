"""A replay buffer on disk: its data in segments, and all else in one file that lists them.

Only one segment is in memory at a time, beside the buffer itself.
"""

import functools
import pickle
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from rllib_ckpt import schema
from rllib_ckpt.errors import explained
from rllib_ckpt.rllib.buffers.buffer_lists import ItemList
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.state import columns
from rllib_ckpt.storage.files import HashingFile, Writable
from rllib_ckpt.storage.reader import Source
from rllib_ckpt.storage.segments import Segment, SegmentWriter
from rllib_ckpt.systems import IS_POSIX, resource

# Sampling notes in a stored batch which keys it has read. That must not change the segment.
_VOLATILE = frozenset({"accessed_keys"})


def write_list(
    writer: SegmentWriter, name: str, found: ItemList, treatment: columns.Treatment
) -> schema.BufferList:
    def add(items: list[Any]) -> schema.BufferSegment:
        data, volatile = columns.encode_apart(items, treatment, _VOLATILE)
        with explained(f"Cannot write {name}"):
            file = writer.add(name, _fingerprint(data), functools.partial(_dump, data))
        return {"data": file, "volatile": volatile}

    parts = found.segments()
    segments = [add(items) for items in parts]
    damaged = writer.drop_damaged()
    for position, items in enumerate(parts):
        if segments[position]["data"] in damaged:
            segments[position] = add(items)
    return {"path": found.path, "segments": segments}


def unread(saved: schema.Buffer, source: Source, lost: Container[str] = ()) -> schema.Buffer:
    """From the buffer's own file. Each segment is read when its items are asked for."""
    return _with_data(saved, lambda name: None if name in lost else Segment(source, name))


def has_gaps(saved: schema.Buffer) -> bool:
    return any(each["data"] is None for part in saved.get("lists", []) for each in part["segments"])


def in_memory(saved: schema.Buffer) -> schema.Buffer:
    """One that no longer needs its checkpoint."""
    return _with_data(saved, _loaded)


def items_of(saved: schema.BufferList) -> Iterator[Any]:
    for segment in saved["segments"]:
        if segment["data"] is not None:
            yield from columns.decode(_loaded(segment["data"]), segment["volatile"])


def files_of(lists: list[schema.BufferList]) -> list[Segment]:
    """Those that are still to be read."""
    found = [each["data"] for part in lists for each in part["segments"]]
    return [data for data in found if isinstance(data, Segment)]


def can_hold_open(files: list[Segment]) -> bool:
    if not IS_POSIX or resource is None:  # on Windows, that would keep them from being deleted
        return False
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return len(files) < limit // 2 and all(file.source.place.is_local for file in files)


def _with_data(saved: schema.Buffer, change: Callable[[Any], Any]) -> schema.Buffer:
    lists: list[schema.BufferList] = []
    for part in saved.get("lists", []):
        segments = [each.copy() for each in part["segments"]]
        for segment in segments:
            segment["data"] = change(segment["data"])
        lists.append({**part, "segments": segments})
    return {**saved, "lists": lists}


def _loaded(data: Segment | columns.Column) -> columns.Column:
    if not isinstance(data, Segment):
        return data
    with data.open() as (file, arrays), explained(f"Cannot read {data.name} in {data.source}"):
        return pickler.Unpickler(file, buffers=arrays).load()


def _dump(data: columns.Column, stream: Writable) -> None:
    pickler.Pickler(stream).dump(data)


def _fingerprint(data: object) -> str:
    """By which a save knows what it has written before. The checksum of a pickle would not do: it
    also records which equal texts and dtypes are one object, which a restore changes."""
    digest = HashingFile()
    (by_value := _ByValue(digest)).dump(data)
    pickler.Pickler(digest).dump([obj for _, obj in by_value.others.values()])
    return digest.hash.hexdigest()


class _ByValue(pickle.Pickler):
    """Writes a value each time that it meets it, and a number in the place of any other object."""

    def __init__(self, file: HashingFile) -> None:
        super().__init__(file, protocol=5)
        self.fast = True
        self.others: dict[int, tuple[int, object]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if obj is int or _is_flat(obj):
            return NotImplemented
        number, _ = self.others.setdefault(id(obj), (len(self.others), obj))
        return int, (number,)


def _is_flat(obj: object) -> bool:
    """Whether it can neither refer to itself nor share anything large, as the user's infos can."""
    if isinstance(obj, np.ndarray):
        return not obj.dtype.hasobject
    if isinstance(obj, defaultdict):
        return all(isinstance(value, InfiniteLookbackBuffer) for value in obj.values())
    return isinstance(obj, np.generic | np.dtype | gym.Space | InfiniteLookbackBuffer)
