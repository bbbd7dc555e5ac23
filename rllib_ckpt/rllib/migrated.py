"""What a run from the old API stack needs on the new one, and RLlib lacks.

Checkpoints refer to these by name. An export for stock RLlib carries them by value, so this module
imports nothing of ours.
"""

import inspect
import types
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.connectors.connector_v2 import ConnectorV2


class FloatObservations(ConnectorV2):
    """Turns integer pixels into floats, as the old stack's CNN did. The new one fails on them."""

    def recompute_output_observation_space(
        self, input_observation_space: Space, input_action_space: Space
    ) -> Space:
        space: Any = input_observation_space
        if isinstance(space, spaces.Dict):  # by agent
            return spaces.Dict({agent: _as_floats(each) for agent, each in space.items()})
        return _as_floats(space)

    def __call__(self, *, batch: Any, episodes: list[Any], **kwargs: Any) -> Any:
        for episode in self.single_agent_episode_iterator(episodes):
            floats = np.asarray(episode.get_observations(-1), np.float32)
            episode.set_observations(at_indices=-1, new_data=floats)
            episode.observation_space = self.observation_space
        return batch


class ClipRewards(ConnectorV2):
    """Clips the Learner's rewards. As on the old stack, the episodes and their returns stay."""

    def __init__(self, *args: Any, limit: float | None = None, **kwargs: Any) -> None:
        # Without a `limit`, each reward becomes its sign.
        super().__init__(*args, **kwargs)
        self.limit = limit

    def __call__(self, *, batch: Any, episodes: list[Any], **kwargs: Any) -> Any:
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            raw = np.asarray(episode.get_rewards(slice(0, len(episode))))
            rewards = np.sign(raw) if self.limit is None else raw.clip(-self.limit, self.limit)
            self.add_n_batch_items(batch, "rewards", rewards, len(episode), episode)
        return batch


def map_to(module_id: str, *unused: object, **also_unused: object) -> str:
    """Serves as a `policy_mapping_fn`, once it is given the one module that plays all agents."""
    return module_id


def map_as_on_old_stack(
    function: Callable[..., str], agent_id: Hashable, episode: Any = None, **unused: object
) -> str:
    """Calls a `policy_mapping_fn` with the arguments that the old stack gave it."""
    number = zlib.crc32(str(getattr(episode, "id_", "")).encode())
    old_episode = types.SimpleNamespace(episode_id=number, env_id=0, user_data={})
    try:
        inspect.signature(function).bind(agent_id, old_episode, worker=None)
    except TypeError:  # as before Ray 1.5
        return function(agent_id)
    return function(agent_id, old_episode, worker=None)


def _as_floats(space: Any) -> spaces.Box:
    return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
