"""The lists in which RLlib's replay buffers keep their data, and where they are cut into segments.

Whether a segment ends with an item depends only on that item's size and on its number in the
buffer. So new and evicted items move no other cut, and a resumed run cuts as the saved one did.
"""

import dataclasses
import functools
from collections import deque
from itertools import pairwise
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_ckpt import schema
from rllib_ckpt.rllib.ray_types import ReplayBuffer
from rllib_ckpt.state.tree import Path, leaves

# A full buffer has about this many segments, as far as their mean size stays within these bytes.
_SEGMENTS = 96
_SMALLEST, _LARGEST = 1 << 19, 1 << 24
_WORTH_A_FILE = 1 << 16
_STEP_BYTES = 100  # besides the observation
# Its multiples spread more evenly between whole numbers than those of any other number.
_GOLDEN_RATIO = (5**0.5 - 1) / 2

Items = list[Any] | deque[Any]


@dataclasses.dataclass(frozen=True)
class ItemList:
    """A buffer's episodes, or one policy's batches."""

    path: Path  # in the buffer's fields
    items: Items
    ends: list[int]  # of its segments

    def segments(self) -> list[list[Any]]:
        items = list(self.items)
        return [items[start:end] for start, end in pairwise([0, *self.ends])]


def take_out(buffer: ReplayBuffer, fields: schema.Attributes, path: Path = ()) -> list[ItemList]:
    """The lists among the buffer's `fields`, where empty ones take their place."""
    found = []
    for name, kinds in (
        ("episodes", (SingleAgentEpisode, MultiAgentEpisode)),
        ("_storage", (SampleBatch, MultiAgentBatch)),
    ):
        items = fields.get(name)
        if type(items) not in (list, deque) or not items:
            continue
        if all(issubclass(kind, kinds) for kind in set(map(type, items))):
            steps, sizes = _measure(items)
            if sizes.sum() >= _WORTH_A_FILE:
                found.append(ItemList((*path, name), items, _ends(buffer, steps, sizes)))
                fields[name] = deque(maxlen=items.maxlen) if isinstance(items, deque) else []
    for policy_id, each in fields.get("replay_buffers", {}).items():
        inner = buffer.replay_buffers[policy_id]
        found += take_out(inner, each, (*path, "replay_buffers", policy_id))
    return found


def at(fields: schema.Attributes, path: Path) -> Items:
    return functools.reduce(lambda node, key: node[key], path, fields)  # type: ignore[return-value]


def free(buffer: ReplayBuffer, path: Path) -> None:
    """Let go of the data at `path`. The buffer is of no use until it is filled again."""
    if path[0] == "replay_buffers":
        buffer.replay_buffers.clear()
    else:
        setattr(buffer, path[0], [])


def _measure(items: Items) -> tuple[np.ndarray, np.ndarray]:
    """The steps of each, and about how many bytes it takes."""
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
