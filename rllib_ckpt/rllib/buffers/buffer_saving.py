"""Saving replay buffers, whole: the data, its priorities and the sampler's generator.

Their attributes are taken directly. Stock's `get_state` is slow, and leaves out the generator.
"""

import itertools
from collections import defaultdict, deque

import numpy as np

from rllib_ckpt import credentials, schema
from rllib_ckpt.rllib.buffers import buffer_segments
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, ReplayBuffer
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import baseline, data, ownership, scopes, three_way
from rllib_ckpt.state import columns
from rllib_ckpt.state.attributes import declared, excluded, is_trainable
from rllib_ckpt.state.tree import PLAIN, attributes
from rllib_ckpt.storage.commit import Draft
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.storage.segments import SegmentWriter

SETTING = "store_buffer_in_checkpoints"
# Where an Algorithm holds its buffer. The second is DreamerV3's.
NAMES = ("local_replay_buffer", "replay_buffer")

# RLlib's attributes that are not saved: those that stem from the config, metrics and timers.
_UNSAVED = ("capacity", "batch_size_B", "batch_length_T", "_alpha", "storage_unit")
_UNSAVED_PREFIXES = ("underlying_", "prioritized_replay_", "replay_", "metrics", "_metrics")
_SAMPLED = 100


def of(algorithm: Algorithm) -> dict[str, ReplayBuffer]:
    """Returns the buffers in use, by attribute."""
    if not stack_of(algorithm.config).uses_buffer(algorithm.config):
        return {}
    found = {name: getattr(algorithm, name, None) for name in NAMES}
    return {name: b for name, b in found.items() if compat.is_a(b, "ReplayBufferInterface")}


def are_stored(config: AlgorithmConfig) -> bool:
    """Asks RLlib's own setting only on stock, since its default cannot be told from a choice."""
    return options_of(config).save_buffer if hasattr(config, KEY) else bool(config.get(SETTING))


def stored(algorithm: Algorithm) -> dict[str, ReplayBuffer]:
    return of(algorithm) if are_stored(algorithm.config) else {}


def capture(algorithm: Algorithm) -> dict[str, schema.Buffer]:
    """Returns each buffer in one piece, for a copy in memory."""
    return {name: encode(buffer, contents(buffer)) for name, buffer in stored(algorithm).items()}


def are_small(algorithm: Algorithm) -> bool:
    """Tells whether all are too small for a segment. The size of a user's class is unknown."""
    return not any(
        ownership.is_users(buffer) or buffer_segments.take_out(buffer, contents(buffer))
        for buffer in stored(algorithm).values()
    )


def write(algorithm: Algorithm, draft: Draft) -> None:
    # Only a durable draft becomes the checkpoint itself. Any other is copied, or thrown away.
    is_linked = draft.durable and algorithm._storage is None
    writer = SegmentWriter(draft, checkpointer_of(algorithm).linkable if is_linked else None)
    for name, buffer in stored(algorithm).items():
        fields = contents(buffer)
        lists = buffer_segments.take_out(buffer, fields)
        saved = encode(buffer, fields)
        if lists:
            saved["lists"] = [buffer_segments.write_list(writer, name, *e) for e in lists.items()]
        pickler.write(draft, f"{name}.pkl", saved)


def record_baselines(algorithm: Algorithm) -> None:
    for buffer in stored(algorithm).values():
        owners = {"buffer": buffer} if ownership.is_users(buffer) else {}
        baseline.record(scopes.of_parts(buffer, algorithm.config, owners))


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
    users = ownership.own_values(buffer) if ownership.is_users(buffer) else {}
    fields, left_out = {}, _left_out(buffer, users) if users else ()
    for name, value in attributes(buffer).items():
        is_saved = name not in left_out if name in users else _is_rllibs_state(name, value)
        if name == "replay_buffers":
            fields[name] = {policy_id: contents(each) for policy_id, each in value.items()}
        elif is_saved:
            fields[name] = dict(value) if isinstance(value, defaultdict) else value
    return fields


def _is_rllibs_state(name: str, value: object) -> bool:
    is_unsaved = name in _UNSAVED or name.startswith(_UNSAVED_PREFIXES) or name.endswith("_timer")
    return not (is_unsaved or name.startswith("_ckpt") or callable(value))


def encode(buffer: ReplayBuffer, fields: schema.Attributes) -> schema.Buffer:
    saved: schema.Buffer = {
        "format_version": schema.FORMAT_VERSION,
        "class": type(buffer).__name__,
        "capacity": buffer.capacity,
        "ray": versions.RAY,
        "columns": columns.encode(fields, buffer_segments.treatment),
    }
    if build := baseline.of(buffer).build_of("buffer"):
        own = {
            name: value for name, value in ownership.own_values(buffer).items() if name in fields
        }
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
