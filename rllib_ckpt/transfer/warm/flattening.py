"""The two API stacks can flatten a Dict observation in different orders."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.sampled import key_order
from rllib_ckpt.serving.key_order import KeyOrder, order_fits
from rllib_ckpt.serving.old_networks import is_preprocessed
from rllib_ckpt.state.rng import rngs_preserved

Place = tuple[Any, ...]  # the keys and indices that lead to a leaf


def old_positions(space: Any, example: Any = None) -> np.ndarray | None:
    """For each value that `FlattenObservations` gives, its position on the old stack.

    None if they are the same. The old stack goes by the order of an OrderedDict, which only an
    `example` from the env shows for certain.
    """
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return None
    positions, start = {}, 0
    for place, leaf in _leaves_in_old_order(space, example):
        size = spaces.flatdim(leaf)
        positions[place], start = np.arange(start, start + size), start + size
    if list(positions) == sorted(positions):
        return None
    return np.concatenate([positions[place] for place in sorted(positions)])


def positions_in(checkpoint: Checkpoint, policy_id: str) -> np.ndarray | None:
    """`old_positions` of a saved policy. Raises if the order of its keys is unknown."""
    space = checkpoint.modules[policy_id].observation_space
    return old_positions(space, _example(checkpoint, policy_id))


def with_key_order(
    checkpoint: Checkpoint, policy_id: str, algorithm: Algorithm | None
) -> Checkpoint:
    """If it does not tell a policy's order of keys, a copy with that of the `algorithm`'s env."""
    if algorithm is None or checkpoint.stack == "new":
        return checkpoint
    try:
        _example(checkpoint, policy_id)
    except UsageError:
        keys = sorted(key_order(_outline(checkpoint.modules[policy_id].observation_space)))
        obs = _first_observation(algorithm)
        by_agent = obs.values() if isinstance(obs, dict) else ()
        for order in map(key_order, [obs, *by_agent]):
            if sorted(order) == keys:
                return dataclasses.replace(
                    checkpoint, config=checkpoint.config | {"key_order": order}
                )
    return checkpoint


def _example(checkpoint: Checkpoint, policy_id: str) -> Any:
    saved = checkpoint.modules[policy_id]
    if not is_preprocessed(saved):
        return None
    order = KeyOrder(checkpoint, policy_id, saved.observation_space, from_env=False)
    return order.applied(_outline(saved.observation_space))


def _outline(space: Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _outline(part) for key, part in space.items()}
    return tuple(map(_outline, space)) if isinstance(space, spaces.Tuple) else None


def _first_observation(algorithm: Algorithm) -> Any:
    """Of a new env, since a reset would change one of the run's."""
    worker = algorithm.env_runner
    with explained("Cannot ask the env for the order of its observations' keys"), rngs_preserved():
        env = worker.env_creator(worker.env_context)
        try:
            return env.reset()[0]
        finally:
            runner_envs.close([env])


def _leaves_in_old_order(
    space: Space, example: Any, place: Place = ()
) -> Iterator[tuple[Place, Space]]:
    keys: list[Any]
    if isinstance(space, spaces.Tuple):
        keys = list(range(len(space)))
    elif not isinstance(space, spaces.Dict):
        yield place, space
        return
    elif isinstance(example, OrderedDict):
        keys = list(example)
    else:
        keys = sorted(space.spaces)
        keys = keys if order_fits(space, keys) else list(space.spaces)
    for key in keys:
        part = None if example is None else example[key]
        yield from _leaves_in_old_order(space[key], part, (*place, key))
