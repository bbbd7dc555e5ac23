"""Recent raw observations, played to a runner's own `sample` in place of an env.

So the whole way to the env-ready action is RLlib's real one, whatever connectors lie on it.
"""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ckpt.rllib.ray_types import RLlibCallback

Spaces = dict[str, Any]  # as a runner's `get_spaces` gives them
Step = tuple[Any, Any]  # an observation and its info

STEPS = 8
# Of those, the first are played exploring and then trained on, and the rest greedily.
EXPLORED = 5
AS_ONE_FRAGMENT = {"rollout_fragment_length": EXPLORED}  # V-trace cuts a batch by this setting
NOT_OUTPUTS = ("eps_id", "unroll_id", "infos", "weights_seq_no")


def env_of(spaces: Spaces, steps: list[Step], explore: bool, is_multi_agent: bool) -> "_Playback":
    """Returns an env that shows the steps, or else samples of its space, and keeps its actions."""
    return (_MultiAgentPlayback if is_multi_agent else _Playback)(spaces, steps, explore)


class _Playback(gym.Env):
    observation_space: Any
    action_space: Any

    def __init__(self, spaces: Spaces, steps: list[Step], explore: bool) -> None:
        self.observation_space, self.action_space = copy.deepcopy(spaces["__env_single__"])
        self.observation_space.seed(0)
        self.steps = steps or [(self.observation_space.sample(), {}) for _ in range(STEPS)]
        self.length = EXPLORED if explore else STEPS - EXPLORED
        if not explore:
            self.steps = self.steps[EXPLORED:] + self.steps[:EXPLORED]
        self.metadata, self.actions, self.t = {}, list[Any](), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.t = 0
        return copy.deepcopy(self.steps[0][0]), copy.copy(self.steps[0][1])

    def step(self, action: Any) -> Any:
        self.actions.append(copy.deepcopy(action))
        self.t += 1
        obs, info = self.steps[self.t % len(self.steps)]
        ended = self.t >= self.length
        return copy.deepcopy(obs), float(np.sin(self.t)), False, ended, copy.copy(info)


class _MultiAgentPlayback(_Playback, MultiAgentEnv):
    def __init__(self, spaces: Spaces, steps: list[Step], explore: bool) -> None:
        _Playback.__init__(self, spaces, steps, explore)
        self.observation_spaces = dict(self.observation_space.items())
        self.action_spaces = dict(self.action_space.items())
        self.agents = self.possible_agents = list(self.observation_spaces)
        self._agent_ids = set(self.agents)

    def step(self, action: Any) -> Any:
        obs, reward, _, ended, info = super().step(action)
        if ended:  # each agent that acted gets a last observation
            obs = copy.deepcopy({a: o for step, _ in self.steps for a, o in step.items()})
        flags = {"__all__": False}, {"__all__": ended}
        return obs, dict.fromkeys(obs, reward), *flags, {a: info.get(a, {}) for a in obs}


class Quiet(RLlibCallback):
    """Replaces the user's callbacks, and the episode's random id, which a mapping may hash."""

    def on_episode_created(self, *, episode: Any, **kwargs: Any) -> None:
        if hasattr(episode, "id_"):
            episode.id_ = "playback"
