"""A warm start on the old API stack, which has a filter for each policy.

Its preprocessor can flatten a Dict observation in another order than the new stack's connector.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, Learner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.sampled import key_order
from rllib_ckpt.schema import Probe
from rllib_ckpt.serving.observations import KeyOrder, order_fits, outline
from rllib_ckpt.serving.stacks.old_networks import is_preprocessed
from rllib_ckpt.state.rng import rngs_preserved

Place = tuple[Any, ...]  # the keys and indices that lead to a leaf


def seating(config: AlgorithmConfig, view: Callable[[], Checkpoint]) -> dict[Hashable, set[str]]:
    return {}


def filters_before(
    module_id: str, keys: Collection[Hashable], seats: list[Hashable]
) -> dict[Hashable, Hashable]:
    return {module_id: None} if module_id in keys else {}


def how_to_add_a_filter(config: AlgorithmConfig) -> str:
    return "Give it observation_filter='MeanStdFilter'"


def advice_on_misfits(source_names: Iterable[str]) -> list[str]:
    return []


def probe_of(network: Callable[[], Any]) -> Probe | None:
    return None


def send_to_learners(
    algorithm: Algorithm, function: Callable[[Learner, Any], None], value: object
) -> int | None:
    return None  # its central worker learns


def with_key_order(
    checkpoint: Checkpoint, module_id: str, algorithm: Algorithm | None
) -> Checkpoint:
    if algorithm is None:
        return checkpoint
    try:
        _example(checkpoint, module_id)
    except UsageError:
        keys = sorted(key_order(outline(checkpoint.modules[module_id].observation_space)))
        obs = _first_observation(algorithm)
        by_agent = obs.values() if isinstance(obs, dict) else ()
        for order in map(key_order, [obs, *by_agent]):
            if sorted(order) == keys:
                return dataclasses.replace(
                    checkpoint, config=checkpoint.config | {"key_order": order}
                )
    return checkpoint


def input_positions(
    view: Callable[[], Checkpoint], module_id: str, algorithm: Algorithm | None
) -> np.ndarray | None:
    checkpoint = with_key_order(view(), module_id, algorithm)
    space = checkpoint.modules[module_id].observation_space
    return old_positions(space, _example(checkpoint, module_id))


def old_positions(space: Any, example: Any = None) -> np.ndarray | None:
    """Returns the position on the old stack of each value that `FlattenObservations` gives.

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


def _example(checkpoint: Checkpoint, module_id: str) -> Any:
    """Returns the outline of an observation as the policy saw it. Raises if that is unknown."""
    saved = checkpoint.modules[module_id]
    if not is_preprocessed(saved):
        return None
    order = KeyOrder(checkpoint, module_id, saved.observation_space, from_env=False)
    return order.applied(outline(saved.observation_space))


def _first_observation(algorithm: Algorithm) -> Any:
    """Resets a new env, since a reset would change one of the run's."""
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
