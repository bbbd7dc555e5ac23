"""Saving replay buffers, whole: the data, its priorities and the sampler's generator.

Their attributes are taken directly. Stock's `get_state` is slow, and leaves out the generator.

On disk the data lies in segments, and all else in one file that lists them. Whether a segment ends
with an item depends only on that item's size and on its number in the buffer. So new and evicted
items move no other cut, and a resumed run cuts as the saved one did. Only one segment is in memory
at a time, beside the buffer itself.
"""

import functools
import itertools
import pickle
from collections import defaultdict, deque
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_ckpt import credentials, schema
from rllib_ckpt.errors import explained
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ordering import OrderedEpisode
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, ReplayBuffer
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import baseline, data, scopes, three_way
from rllib_ckpt.state import columns
from rllib_ckpt.state.attributes import declared, excluded, is_trainable
from rllib_ckpt.state.compare import HashingFile
from rllib_ckpt.state.origins import is_a, is_stock
from rllib_ckpt.state.tree import PLAIN, Path, attributes, leaves
from rllib_ckpt.storage.commit import Draft
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.storage.segments import SegmentWriter

SETTING = "store_buffer_in_checkpoints"
# Where an Algorithm holds its buffer. The second is DreamerV3's.
NAMES = ("local_replay_buffer", "replay_buffer")

# The attributes that are not saved: those that stem from the config, metrics, timers, and ours.
_UNSAVED = ("capacity", "batch_size_B", "batch_length_T", "_alpha", "storage_unit")
_UNSAVED_STARTS = ("underlying_", "prioritized_replay_", "replay_", "metrics", "_metrics", "_ckpt")
_SAMPLED = 100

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

Segments = list[list[Any]]  # a buffer's episodes, or one policy's batches


def of(algorithm: Algorithm) -> dict[str, ReplayBuffer]:
    """Returns the buffers in use, by attribute."""
    if not stack_of(algorithm.config).uses_buffer(algorithm.config):
        return {}
    found = {name: getattr(algorithm, name, None) for name in NAMES}
    return {name: b for name, b in found.items() if is_a(b, "ReplayBufferInterface")}


def are_stored(config: AlgorithmConfig) -> bool:
    """Tells whether a save takes the buffers.

    RLlib's own setting counts only on stock, since its default cannot be told from a choice.
    """
    return options_of(config).save_buffer if hasattr(config, KEY) else bool(config.get(SETTING))


def stored(algorithm: Algorithm) -> dict[str, ReplayBuffer]:
    return of(algorithm) if are_stored(algorithm.config) else {}


def capture(algorithm: Algorithm) -> dict[str, schema.Buffer]:
    """Returns each buffer in one piece, for a copy in memory."""
    return {name: encode(buffer, contents(buffer)) for name, buffer in stored(algorithm).items()}


def are_small(algorithm: Algorithm) -> bool:
    """Tells whether all are too small for a segment. The size of a user's class is unknown."""
    return not any(
        scopes.is_users(buffer) or _take_out(buffer, contents(buffer))
        for buffer in stored(algorithm).values()
    )


def write(algorithm: Algorithm, draft: Draft) -> None:
    # Only a durable draft becomes the checkpoint itself. Any other is copied, or thrown away.
    is_linked = draft.durable and algorithm._storage is None
    writer = SegmentWriter(draft, checkpointer_of(algorithm).linkable if is_linked else None)
    for name, buffer in stored(algorithm).items():
        fields = contents(buffer)
        lists = _take_out(buffer, fields)
        saved = encode(buffer, fields)
        if lists:
            saved["lists"] = [_write_list(writer, name, *e) for e in lists.items()]
        pickler.write(draft, f"{name}.pkl", saved)


def record_baselines(algorithm: Algorithm) -> None:
    for buffer in stored(algorithm).values():
        owners = {"buffer": buffer} if scopes.is_users(buffer) else {}
        baseline.record(scopes.of_parts(buffer, algorithm.config, owners, links=dict))


def unpickled(saved: schema.Pickled | schema.Buffer) -> schema.Buffer:
    found = pickler.loads(saved) if isinstance(saved, bytes) else saved
    return schema.parse(schema.Buffer, found, "The replay buffer")


def seed(algorithm: Algorithm) -> None:
    """Seeds the sampler. Stock does not, so that no two runs with one seed agree."""
    for buffer in of(algorithm).values():
        if algorithm.config.seed is not None and hasattr(buffer, "rng"):
            buffer.rng = np.random.default_rng(algorithm.config.seed)


def empty_like(algorithm: Algorithm, name: str) -> ReplayBuffer:
    if name == "local_replay_buffer":
        return algorithm._create_local_replay_buffer_if_necessary(algorithm.config)
    like = getattr(algorithm, name)
    shape = {"batch_size_B": like.batch_size_B, "batch_length_T": like.batch_length_T}
    return type(like)(capacity=like.capacity, **shape)


def contents(buffer: ReplayBuffer) -> schema.Attributes:
    """Returns the attributes that are saved. They are the live ones."""
    users = scopes.own_values(buffer) if scopes.is_users(buffer) else {}
    fields, left_out = {}, _left_out(buffer, users) if users else ()
    for name, value in attributes(buffer).items():
        is_unsaved = name in _UNSAVED or name.startswith(_UNSAVED_STARTS)
        is_state = not (is_unsaved or name.endswith("_timer") or callable(value))
        is_saved = name not in left_out if name in users else is_state
        if name == "replay_buffers":
            fields[name] = {policy_id: contents(each) for policy_id, each in value.items()}
        elif is_saved:
            fields[name] = dict(value) if isinstance(value, defaultdict) else value
    return fields


def encode(buffer: ReplayBuffer, fields: schema.Attributes) -> schema.Buffer:
    saved: schema.Buffer = {
        "format_version": schema.FORMAT_VERSION,
        "class": type(buffer).__name__,
        "capacity": buffer.capacity,
        "ray": versions.RAY,
        "columns": columns.encode(fields, _treatment),
    }
    if build := baseline.of(buffer).build_of("buffer"):
        own = {k: v for k, v in scopes.own_values(buffer).items() if k in fields}
        saved["built"] = three_way.record(build, own, ())
    if versions.COUNTS_ARE_METRICS and hasattr(buffer, "metrics"):
        saved["metrics"] = buffer.metrics.get_state()
    return saved


def _left_out(buffer: ReplayBuffer, users: schema.Attributes) -> set[str]:
    """Returns the user's attributes that are not saved. Size is no bar, as one may be its data."""
    built = baseline.of(buffer).starts.get("buffer")
    code = {name for name, value in users.items() if callable(value) and not is_trainable(value)}
    handles = {n for n, v in users.items() if type(v) not in PLAIN and not _pickles(v)} - code
    known = credentials.known()
    secrets = {name for name, value in users.items() if credentials.is_secret(name, value, known)}
    left_out = {*code, *handles, *secrets, *excluded(buffer)}
    if built is not None and any(n not in built or built[n].value is None for n in handles):
        left_out |= {name for name, value in users.items() if isinstance(value, bool)}
    return left_out - set(declared(buffer))


def _pickles(value: object) -> bool:
    """Tells whether a value pickles. A long sequence is judged by its first items."""
    if isinstance(value, list | deque):
        value = list(itertools.islice(value, _SAMPLED))
    return data.pickles(value, {})


# The segments


def _take_out(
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
        found |= _take_out(inner, each, (*path, "replay_buffers", policy_id))
    return found


def _measure(items: list[Any] | deque[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the steps of each item, and about how many bytes it takes."""
    steps = np.fromiter(map(len, items), np.float64, len(items))
    if isinstance(first := items[0], SampleBatch | MultiAgentBatch):
        sizes = steps * first.size_bytes() / max(len(first), 1)
    else:
        sizes = np.fromiter(map(_observed_bytes, items), np.float64, len(items))
    return steps, sizes + steps * _STEP_BYTES


def _ends(buffer: ReplayBuffer, steps: np.ndarray, sizes: np.ndarray) -> list[int]:
    """Returns the position after the last item of each segment."""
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
    held = episode.observations.data
    is_by_step = isinstance(held, list) and held  # one observation for each step
    copies, sample = (len(held), held[0]) if is_by_step else (1, held)
    return copies * sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(sample))


@functools.cache
def _treatment(kind: type) -> str | None:
    """Tells `columns` how to store the objects of a class."""
    if issubclass(kind, gym.Space):  # every episode holds deep copies of the same spaces
        return "shared"
    is_known = kind.__name__ in _BY_FIELD or kind.__name__.endswith(("Episode", "SegmentTree"))
    return "fields" if (is_known and is_stock(kind)) or kind is OrderedEpisode else None


def _write_list(writer: SegmentWriter, name: str, path: Path, parts: Segments) -> schema.BufferList:
    """Writes or links each segment, and returns the list of their files."""

    def add(items: list[Any]) -> schema.BufferSegment:
        packed, volatile = columns.encode_apart(items, _treatment, _VOLATILE)
        with explained(f"Cannot write {name}"):
            fingerprint = _fingerprint(packed)
            file = writer.add(name, fingerprint, lambda to: pickler.Pickler(to).dump(packed))
        return {"data": file, "volatile": volatile}

    segments = [add(items) for items in parts]
    damaged = writer.drop_damaged()
    for position, items in enumerate(parts):
        if segments[position]["data"] in damaged:
            segments[position] = add(items)
    return {"path": path, "segments": segments}


def _fingerprint(packed: object) -> str:
    """Returns the digest by which a save knows what it has written before. Checkpoints store it.

    The checksum of a pickle would not do: it also records which equal texts and dtypes are one
    object, which a restore changes.
    """
    digest = HashingFile()
    (by_value := _ByValue(digest)).dump(packed)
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
