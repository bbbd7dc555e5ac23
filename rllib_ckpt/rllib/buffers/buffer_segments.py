"""A replay buffer on disk: its data in segments, and all else in one file that lists them.

Whether a segment ends with an item depends only on that item's size and on its number in the
buffer. So new and evicted items move no other cut, and a resumed run cuts as the saved one did.
Only one segment is in memory at a time, beside the buffer itself.
"""

import functools
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_ckpt import schema
from rllib_ckpt.errors import explained
from rllib_ckpt.rllib.ordering import OrderedEpisode
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_types import ReplayBuffer
from rllib_ckpt.state import columns
from rllib_ckpt.state.origins import is_stock
from rllib_ckpt.state.tree import Path, leaves
from rllib_ckpt.storage.files import HashingFile
from rllib_ckpt.storage.reader import Source
from rllib_ckpt.storage.segments import Segment, SegmentWriter
from rllib_ckpt.systems import IS_POSIX, resource

# A full buffer has about this many segments, as far as their mean size stays within these bytes.
_SEGMENTS = 96
_SMALLEST, _LARGEST = 1 << 19, 1 << 24
_WORTH_A_FILE = 1 << 16
_STEP_BYTES = 100  # besides the observation
# Its multiples spread more evenly between whole numbers than those of any other number.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# Sampling notes in a stored batch which keys it has read. That must not change the segment.
_VOLATILE = frozenset({"accessed_keys"})
# The fields in which a buffer keeps its data, and the classes of their items.
_LISTS = {
    "episodes": (SingleAgentEpisode, MultiAgentEpisode),
    "_storage": (SampleBatch, MultiAgentBatch),
}
# RLlib's classes that are stored field by field, besides its episodes and segment trees.
_BY_FIELD = ("InfiniteLookbackBuffer", "SampleBatch", "MultiAgentBatch")

Items = list[Any] | deque[Any]
Segments = list[list[Any]]  # a buffer's episodes, or one policy's batches


def take_out(
    buffer: ReplayBuffer, fields: schema.Attributes, path: Path = ()
) -> dict[Path, Segments]:
    """Cuts the lists among the buffer's `fields` into segments, and leaves empty ones there."""
    found = {}
    for name, kinds in _LISTS.items():
        items = fields.get(name)
        if type(items) not in (list, deque) or not items:
            continue
        if all(issubclass(kind, kinds) for kind in set(map(type, items))):
            steps, sizes = _measure(items)
            if sizes.sum() >= _WORTH_A_FILE:
                row, cuts = list(items), pairwise([0, *_ends(buffer, steps, sizes)])
                found[(*path, name)] = [row[start:end] for start, end in cuts]
                fields[name] = deque(maxlen=items.maxlen) if isinstance(items, deque) else []
    for policy_id, each in fields.get("replay_buffers", {}).items():
        inner = buffer.replay_buffers[policy_id]
        found |= take_out(inner, each, (*path, "replay_buffers", policy_id))
    return found


def _measure(items: Items) -> tuple[np.ndarray, np.ndarray]:
    """Returns the steps of each item, and about how many bytes it takes."""
    steps = np.fromiter(map(len, items), np.float64, len(items))
    if isinstance(first := items[0], SampleBatch | MultiAgentBatch):
        sizes = steps * first.size_bytes() / max(len(first), 1)
    else:
        sizes = np.fromiter(map(_observed_bytes, items), np.float64, len(items))
    return steps, sizes + steps * _STEP_BYTES


def _ends(buffer: ReplayBuffer, steps: np.ndarray, sizes: np.ndarray) -> list[int]:
    share_of_segment = np.clip(
        steps * _SEGMENTS / buffer.capacity, sizes / _LARGEST, sizes / _SMALLEST
    )
    numbers = np.arange(len(steps)) + getattr(buffer, "_num_episodes_evicted", 0) + 1
    is_last = numbers * _GOLDEN_RATIO % 1 < share_of_segment
    is_last[-1] = True
    return (np.flatnonzero(is_last) + 1).tolist()


def _observed_bytes(episode: SingleAgentEpisode | MultiAgentEpisode) -> int:
    if isinstance(episode, MultiAgentEpisode):
        return sum(map(_observed_bytes, episode.agent_episodes.values()))
    data = episode.observations.data
    if isinstance(data, list) and data:  # one observation for each step
        return len(data) * _array_bytes(data[0])
    return _array_bytes(data)


def _array_bytes(nested: object) -> int:
    return sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(nested))


@functools.cache
def treatment(kind: type) -> str | None:
    """Tells `columns` how to store the objects of a class."""
    if issubclass(kind, gym.Space):  # every episode holds deep copies of the same spaces
        return "shared"
    is_known = kind.__name__ in _BY_FIELD or kind.__name__.endswith(("Episode", "SegmentTree"))
    return "fields" if (is_known and is_stock(kind)) or kind is OrderedEpisode else None


def write_list(writer: SegmentWriter, name: str, path: Path, parts: Segments) -> schema.BufferList:
    """Writes or links each segment, and returns the list of their files."""

    def add(items: list[Any]) -> schema.BufferSegment:
        data, volatile = columns.encode_apart(items, treatment, _VOLATILE)
        with explained(f"Cannot write {name}"):
            file = writer.add(name, _fingerprint(data), lambda to: pickler.Pickler(to).dump(data))
        return {"data": file, "volatile": volatile}

    segments = [add(items) for items in parts]
    damaged = writer.drop_damaged()
    for position, items in enumerate(parts):
        if segments[position]["data"] in damaged:
            segments[position] = add(items)
    return {"path": path, "segments": segments}


def _fingerprint(data: object) -> str:
    """Returns the digest by which a save knows what it has written before. Checkpoints store it.

    The checksum of a pickle would not do: it also records which equal texts and dtypes are one
    object, which a restore changes.
    """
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
    """Tells whether it can neither refer to itself nor share anything large, as infos can."""
    if isinstance(obj, np.ndarray):
        return not obj.dtype.hasobject
    if isinstance(obj, defaultdict):
        return all(isinstance(value, InfiniteLookbackBuffer) for value in obj.values())
    return isinstance(obj, np.generic | np.dtype | gym.Space | InfiniteLookbackBuffer)


def unread(saved: schema.Buffer, source: Source, lost: Container[str] = ()) -> schema.Buffer:
    """Returns a buffer from its own file, whose segments are read once they are asked for."""
    return _with_data(saved, lambda name: None if name in lost else Segment(source, name))


def has_gaps(saved: schema.Buffer) -> bool:
    return any(each["data"] is None for part in saved.get("lists", []) for each in part["segments"])


def in_memory(saved: schema.Buffer) -> schema.Buffer:
    """Returns a buffer that no longer needs its checkpoint."""
    return _with_data(saved, _loaded)


def items_of(saved: schema.BufferList) -> Iterator[Any]:
    for segment in saved["segments"]:
        if segment["data"] is not None:
            yield from columns.decode(_loaded(segment["data"]), segment["volatile"])


def files_of(lists: list[schema.BufferList]) -> list[Segment]:
    """Returns the segments that are still to be read."""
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
