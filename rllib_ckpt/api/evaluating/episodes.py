"""Playing one episode, in a single-agent or a multi-agent env."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from rllib_ckpt.api.evaluating.envs import is_multi_agent
from rllib_ckpt.api.evaluating.players import Players
from rllib_ckpt.api.evaluating.wrapping import Wrapping
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.state.rng import rngs_preserved

_ALL = "__all__"
ByAgent = dict[Hashable, Any]


@dataclasses.dataclass
class Episode:
    returns: dict[Hashable, float]  # by agent, which is None in a single-agent env
    length: int = 0


def play(
    wrapping: Wrapping,
    players: Players,
    seed: int,
    explore: bool,
    max_steps: int | None,
    show: Callable[[], None],
) -> Episode:
    """`show` is called for each state of the env. The process's generators stay as they were."""
    env, is_multi = wrapping.env, is_multi_agent(wrapping.env)
    episode = Episode(collections.defaultdict(float))
    players.begin_episode(seed)
    with rngs_preserved(seed), wrapping.episode():
        first, _ = env.reset(seed=seed)
        observations: ByAgent = first if is_multi else {None: first}
        earned: dict[Hashable, float] = {}  # by each agent since it has last acted
        is_over = False
        show()
        while not is_over and episode.length != max_steps:
            actions = {
                agent: players.of(agent).act(obs, explore, reward=earned.pop(agent, 0.0))
                for agent, obs in observations.items()
            }
            observations, rewards, is_over = (_step_all if is_multi else _step_one)(env, actions)
            for agent, reward in rewards.items():
                earned[agent] = earned.get(agent, 0.0) + _number(reward)
                episode.returns[agent] += wrapping.tap.reward if wrapping.tap else _number(reward)
            episode.length += 1
            show()
    return episode


def _step_one(env: Env, actions: ByAgent) -> tuple[ByAgent, ByAgent, bool]:
    obs, reward, terminated, truncated, _ = env.step(actions[None])
    return {None: obs}, {None: reward}, bool(terminated or truncated)


def _step_all(env: Env, actions: ByAgent) -> tuple[ByAgent, ByAgent, bool]:
    observations, rewards, terminated, truncated, _ = env.step(actions)
    going = {
        agent: obs
        for agent, obs in observations.items()
        if not terminated.get(agent) and not truncated.get(agent)
    }
    return going, rewards, bool(terminated.get(_ALL) or truncated.get(_ALL))


def _number(reward: Any) -> float:
    return float(np.asarray(reward).item())
