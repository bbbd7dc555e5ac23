"""Replay buffers, whole: the data, its priorities and the sampler's generator.

Their attributes are taken directly. Stock's `get_state` is slow, and leaves out the generator.
"""

import functools
import logging
import re
from collections import defaultdict
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib import compat
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ordering import OrderedEpisode
from rllib_ckpt.state import columns
from rllib_ckpt.state.tree import attributes, leaves

logger = logging.getLogger("rllib_ckpt")

SETTING = "store_buffer_in_checkpoints"
# Where an Algorithm holds its buffer. The second is DreamerV3's.
NAMES = ("local_replay_buffer", "replay_buffer")

_FROM_CONFIG = re.compile(
    r"capacity|batch_(size_B|length_T)|_alpha|storage_unit|_?metrics.*|.*_timer|underlying_.*"
    r"|prioritized_replay_.*|replay_(?!buffers).*"
)
_BY_FIELD = re.compile(r".*Episode|InfiniteLookbackBuffer|(Sample|MultiAgent)Batch|.*SegmentTree")


def of(algorithm: Any) -> dict[str, Any]:
    """The buffers in use, by attribute. Offline algorithms inherit one that stays empty."""
    if compat.is_new_stack(algorithm.config) and algorithm.config.is_offline:
        return {}
    found = {name: getattr(algorithm, name, None) for name in NAMES}
    return {name: b for name, b in found.items() if compat.is_a(b, "ReplayBufferInterface")}


def are_stored(config: Any) -> bool:
    return bool(getattr(config, SETTING, False)) or options_of(config).exact_resume


def seed(algorithm: Any) -> None:
    """Stock leaves this generator unseeded, so that no two runs with one seed agree."""
    for buffer in of(algorithm).values():
        if algorithm.config.seed is not None and hasattr(buffer, "rng"):
            buffer.rng = np.random.default_rng(algorithm.config.seed)


def encode(buffer: Any) -> dict[str, Any]:
    data = columns.encode(contents(buffer), _treatment)
    saved = {"class": type(buffer).__name__, "capacity": buffer.capacity, "ray": compat.RAY}
    if compat.COUNTS_ARE_METRICS and hasattr(buffer, "metrics"):
        saved["metrics"] = buffer.metrics.get_state()
    return {**saved, "columns": data}


def decode(algorithm: Any, name: str, saved: dict[str, Any]) -> dict[str, Any]:
    """Does all that can fail, and changes nothing."""
    fields, live = columns.decode(saved["columns"]), getattr(algorithm, name)
    if ("episodes" in fields) != hasattr(live, "episodes"):
        raise CheckpointError(f"A saved {saved['class']} cannot fill a {type(live).__name__}.")
    for episode in fields.get("episodes", ()) if saved["ray"] != compat.RAY else ():
        _renew(episode)
    if (saved["class"], saved["capacity"]) != (type(live).__name__, live.capacity):
        logger.warning(
            "The replay buffer's class or capacity has changed. Its data is added anew, without "
            "priorities."
        )
        _add_again(other := empty_like(algorithm, name), fields)
        fields = {key: value for key, value in contents(other).items() if key != "rng"}
    return {**saved, "columns": fields}


def install(buffer: Any, decoded: dict[str, Any]) -> None:
    _fill(buffer, decoded["columns"])
    if "metrics" in decoded and compat.COUNTS_ARE_METRICS:
        buffer.metrics.set_state(decoded["metrics"])


def empty_like(algorithm: Any, name: str) -> Any:
    if name == "local_replay_buffer":
        return algorithm._create_local_replay_buffer_if_necessary(algorithm.config)
    like = getattr(algorithm, name)
    shape = {"batch_size_B": like.batch_size_B, "batch_length_T": like.batch_length_T}
    return type(like)(capacity=like.capacity, **shape)


def contents(buffer: Any) -> dict[str, Any]:
    fields = {}
    for name, value in attributes(buffer).items():
        if name == "replay_buffers":
            fields[name] = {policy_id: contents(each) for policy_id, each in value.items()}
        elif not _FROM_CONFIG.fullmatch(name) and not callable(value):
            fields[name] = dict(value) if isinstance(value, defaultdict) else value
    return fields


def comparable(buffer: Any) -> dict[str, Any]:
    """By column, where a million values compare at once."""
    return {name: columns.encode(value, _treatment) for name, value in contents(buffer).items()}


def _renew(episode: Any) -> None:
    """What a lookback buffer derives from its space has had several names."""
    singles = getattr(episode, "agent_episodes", {None: episode}).values()
    for _, value in leaves([attributes(each) for each in (episode, *singles)]):
        if compat.is_a(value, "InfiniteLookbackBuffer"):
            vars(value).pop("space_struct", None)
            value.space = value.space


def _fill(buffer: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        live = getattr(buffer, name, None)
        if not isinstance(live, defaultdict):
            setattr(buffer, name, value)
            continue
        live.clear()
        if name == "replay_buffers":
            for policy_id, each in value.items():
                _fill(live[policy_id], each)
        else:
            live.update(value)


def _add_again(buffer: Any, fields: dict[str, Any]) -> None:
    for episode in fields.get("episodes", ()):
        buffer.add(episode)
    items, oldest = fields.get("_storage", []), fields.get("_next_idx", 0)
    for item in items[oldest:] + items[:oldest]:
        buffer._add_single_batch(item)
    for policy_id, each in fields.get("replay_buffers", {}).items():
        _add_again(buffer.replay_buffers[policy_id], each)
        buffer._num_added = fields["_num_added"]


@functools.cache
def _treatment(kind: type) -> str | None:
    if issubclass(kind, gym.Space):  # every episode holds deep copies of the same spaces
        return "shared"
    known = compat.is_stock(kind) and _BY_FIELD.fullmatch(kind.__name__)
    return "fields" if known or kind is OrderedEpisode else None
