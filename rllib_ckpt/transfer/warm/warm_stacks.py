"""What differs between RLlib's two API stacks in a warm start, beyond `rllib/stacks/`.

The old stack has a filter for each policy, and the new one for each agent. The old preprocessor can
flatten a Dict observation in another order than the new connector.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import ray
from gymnasium import Space, spaces

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.mapping import key_order, modules_playing
from rllib_ckpt.rllib.networks import probe
from rllib_ckpt.rllib.ray_internals.compat import is_new_stack
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, Learner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.schema import Probe
from rllib_ckpt.serving.key_order import KeyOrder, outline
from rllib_ckpt.serving.observations import order_fits
from rllib_ckpt.serving.saved_networks import acting_ids
from rllib_ckpt.serving.stacks.old_networks import is_preprocessed
from rllib_ckpt.state.rng import rngs_preserved

Place = tuple[Any, ...]  # the keys and indices that lead to a leaf
Side = tuple[Checkpoint, str, Algorithm | None]  # with a module's id, and the live run if any
_UNPADDED = "The old stack does not pad its last convolution: end that filter with 'valid'."


def seating(config: AlgorithmConfig, view: Callable[[], Checkpoint]) -> dict[Hashable, set[str]]:
    """Returns the modules that may play each agent, where the agents have their own filters.

    The `view` is given as a function, since making it takes time and may fail.
    """
    if not (is_new_stack(config) and config.is_multi_agent and (pipeline := view().env_to_module)):
        return {}
    functions = config.policy_mapping_fn, (config.evaluation_config or {}).get("policy_mapping_fn")
    records, found = (view().seats("train"), view().seats("eval")), {}
    for agent in fields_of(getattr(pipeline.observation_space, "spaces", None)):
        asked = [modules_playing(function, agent) for function in functions]
        playing = set[str]().union(*asked, *(each.get(str(agent), ()) for each in records))
        found[agent] = playing or set(acting_ids(view()))
    return found


def filters_before(
    config: AlgorithmConfig, module_id: str, keys: Collection[Hashable], seats: list[Hashable]
) -> dict[Hashable, Hashable]:
    """Returns the `keys` of the filters behind which a module acts, each with its agent."""
    if not is_new_stack(config):
        return {module_id: None} if module_id in keys else {}
    return {agent: agent for agent in keys if not seats or agent in seats}


def how_to_add_a_filter(config: AlgorithmConfig) -> str:
    if not is_new_stack(config):
        return "Give it observation_filter='MeanStdFilter'"
    arguments = "multi_agent=True" if config.is_multi_agent else ""
    return f"Give it env_to_module_connector=lambda *_: MeanStdFilter({arguments})"


def advice_on_misfits(config: AlgorithmConfig, source_names: Iterable[str]) -> list[str]:
    has_old_convolutions = any(name.startswith("_convs.") for name in source_names)
    return [_UNPADDED] if has_old_convolutions and is_new_stack(config) else []


def probe_of(config: AlgorithmConfig, network: Callable[[], Any]) -> Probe | None:
    """Probes a source that is a lone RLModule, if the target's networks take its inputs."""
    return probe.record(network(), None) if is_new_stack(config) else None


def send_to_learners(
    algorithm: Algorithm, function: Callable[[Learner, Any], None], value: object
) -> int | None:
    """Runs `function` on each Learner, and returns the number of their last update."""
    if (group := algorithm.learner_group) is None:  # the old stack's central worker learns
        return None
    shared = value if group.is_local else ray.put(value)

    def job(learner: Learner) -> int:
        function(learner, remote.fetched(shared))
        return learner._weights_seq_no

    return remote.on_learners(group, job)[0]


# The order of a Dict's keys


def is_across_stacks(config: AlgorithmConfig, saved: Checkpoint) -> bool:
    return is_new_stack(config) != (saved.stack == "new")


def with_key_order(
    checkpoint: Checkpoint, module_id: str, algorithm: Algorithm | None
) -> Checkpoint:
    """Returns a checkpoint that tells the order of a Dict's keys, if the env can show it."""
    if algorithm is None or checkpoint.stack == "new":  # whose connectors sort the keys
        return checkpoint
    try:
        _example(checkpoint, module_id)
    except UsageError:
        keys = sorted(key_order(outline(checkpoint.modules[module_id].observation_space)))
        obs = _first_observation(algorithm)
        by_agent = obs.values() if isinstance(obs, dict) else ()
        for order in map(key_order, [obs, *by_agent]):
            if sorted(order) == keys:
                config = checkpoint.config | {"key_order": order}
                return dataclasses.replace(checkpoint, config=config)
    return checkpoint


def input_positions(
    target: Algorithm, view: Callable[[], Checkpoint], target_id: str, source: Side
) -> np.ndarray | None:
    """Returns the source's position of each of the target's inputs. None if it is the same."""
    if not is_across_stacks(target.config, source[0]):
        return None
    is_from_old = is_new_stack(target.config)
    checkpoint, policy_id, algorithm = source if is_from_old else (view(), target_id, target)
    checkpoint = with_key_order(checkpoint, policy_id, algorithm)
    space = checkpoint.modules[policy_id].observation_space
    positions = old_positions(space, _example(checkpoint, policy_id))
    return positions if is_from_old or positions is None else np.argsort(positions)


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
