"""Playing one episode, in a single-agent or a multi-agent env."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tree
import xxhash

from rllib_ckpt.api.evaluating.envs import is_multi_agent
from rllib_ckpt.api.evaluating.players import Players
from rllib_ckpt.api.evaluating.wrapping import Wrapping
from rllib_ckpt.errors import explained
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.state.rng import rngs_preserved

_ALL = "__all__"
ByAgent = dict[Hashable, Any]


@dataclasses.dataclass
class Episode:
    returns: dict[Hashable, float]  # by agent, which is None in a single-agent env
    length: int = 0
    lineup: dict[Hashable, str | None] = dataclasses.field(default_factory=dict)
    side: tuple[Hashable, ...] | None = None  # the agents that faced the opponent
    course: bytes = b""  # with several agents, a digest of all that they saw and did

    @property
    def total(self) -> float:
        return float(sum(r for a, r in self.returns.items() if not self.side or a in self.side))

    @property
    def lead(self) -> float:
        """Of the side's best agent over the opponent's best."""
        side = self.side or ()
        returns = {**dict.fromkeys(self.lineup, 0.0), **self.returns}
        ours = max((r for agent, r in returns.items() if agent in side), default=0.0)
        return ours - max((r for agent, r in returns.items() if agent not in side), default=0.0)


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
    course = xxhash.xxh3_64()
    with rngs_preserved(seed), wrapping.episode():
        first, _ = env.reset(seed=seed)
        observations: ByAgent = first if is_multi else {None: first}
        earned: dict[Hashable, float] = {}  # by each agent since it has last acted
        is_over = False
        show()
        while not is_over and episode.length != max_steps:
            actions = {
                agent: _act(players, agent, obs, explore, earned.pop(agent, 0.0))
                for agent, obs in observations.items()
            }
            if is_multi:
                for leaf in tree.flatten([*observations.values(), *actions.values()]):
                    course.update(np.asarray(leaf).tobytes())
            observations, rewards, is_over = (_step_all if is_multi else _step_one)(env, actions)
            for agent, reward in rewards.items():
                earned[agent] = earned.get(agent, 0.0) + _number(reward)
                episode.returns[agent] += wrapping.tap.reward if wrapping.tap else _number(reward)
            episode.length += 1
            show()
    episode.lineup, episode.side, episode.course = players.lineup, players.side, course.digest()
    return episode


def _act(players: Players, agent: Hashable, obs: Any, explore: bool, reward: float) -> Any:
    player = players.of(agent)
    if agent is None:
        return player.act(obs, explore, reward=reward)
    # The agents' spaces may differ, and a network knows only its own.
    with explained(f"{players.lineup[agent] or 'The opponent'} cannot play agent {agent!r}"):
        return player.act(obs, explore, reward=reward)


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
