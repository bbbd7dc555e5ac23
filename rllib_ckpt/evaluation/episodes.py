"""Playing one episode, in a single-agent or a multi-agent env."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import tree
import xxhash

from rllib_ckpt.evaluation.envs import multi_agent_layer
from rllib_ckpt.evaluation.players import Players, number
from rllib_ckpt.evaluation.wrapping import Wrapping
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.serving.observations import ByAgent, Step
from rllib_ckpt.state.rng import rngs_preserved

_ALL = "__all__"


class Request(NamedTuple):
    """The arguments of `evaluate` that say what is played. `renders` is for a video."""

    env: Any
    env_config: dict[str, Any]
    fresh_env: bool
    opponent: Any
    side: Any
    config: Any
    policy_id: str | None
    device: Any
    trusted: bool
    renders: bool


class Stage(NamedTuple):
    """All that is ready to play episodes, for a checkpoint or an exported file."""

    env: Env  # as it was made
    players: Players
    begin_episode: Callable[[], None]
    source: dict[str, Any]  # as `Policy.source`
    task: dict[str, Any]


@dataclasses.dataclass
class Episode:
    returns: dict[Hashable, float]  # by agent, which is None in a single-agent env
    length: int = 0
    lineup: dict[Hashable, str | None] = dataclasses.field(default_factory=dict)
    side: tuple[Hashable, ...] | None = None  # the agents that faced the opponent
    actions: list[ByAgent] = dataclasses.field(default_factory=list)  # if they were asked for
    course: bytes = b""  # with several agents, a digest of all that they saw and did

    @property
    def total(self) -> float:
        return float(sum(r for a, r in self.returns.items() if not self.side or a in self.side))

    @property
    def lead(self) -> float:
        """The lead of the side's best agent over the opponent's best."""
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
    keeps_actions: bool = False,
) -> Episode:
    """Plays an episode, and calls `show` for each state. The process's generators stay the same."""
    env, is_multi = wrapping.env, multi_agent_layer(wrapping.env) is not None
    episode = Episode(collections.defaultdict(float))
    players.begin_episode(seed)
    course = xxhash.xxh3_64()
    with rngs_preserved(seed), wrapping.episode():
        first, info = env.reset(seed=seed)
        step = (
            Step(copy.deepcopy(first), {}, {}, {}, info)
            if is_multi
            else Step({None: first}, {}, {}, {}, {None: info})
        )
        show()
        while not _is_over(step) and episode.length != max_steps:
            actions = players.act_all(step, explore)
            if keeps_actions:
                episode.actions.append(copy.deepcopy(actions))
            if is_multi:
                for leaf in tree.flatten([*step.observations.values(), *actions.values()]):
                    course.update(np.asarray(leaf).tobytes())
            step = _step(env, actions)
            for agent, reward in step.rewards.items():
                episode.returns[agent] += wrapping.tap.reward if wrapping.tap else number(reward)
            players.observe(actions, step, explore)
            episode.length += 1
            show()
    episode.lineup, episode.side, episode.course = players.lineup, players.side, course.digest()
    return episode


def rewards_of(wrapping: Wrapping, seed: int, actions: list[ByAgent]) -> list[ByAgent]:
    """Returns the rewards of the same actions once more, as far as the episode goes."""
    found = []
    with rngs_preserved(seed), wrapping.episode():
        wrapping.env.reset(seed=seed)
        for each in copy.deepcopy(actions):
            step = _step(wrapping.env, each)
            found.append({**step.rewards, _ALL: _is_over(step)})
            if _is_over(step):
                break
    return found


def _step(env: Env, actions: ByAgent) -> Step:
    """Steps and copies: a connector may write into an observation, and an env reuse its dicts."""
    if None in actions:
        obs, reward, terminated, truncated, info = env.step(actions[None])
        return Step(
            {None: obs}, {None: reward}, {_ALL: terminated}, {_ALL: truncated}, {None: info}
        )
    observations, *rest = env.step(actions)
    return Step(copy.deepcopy(observations), *map(dict, rest))


def _is_over(step: Step) -> bool:
    return bool(step.terminateds.get(_ALL) or step.truncateds.get(_ALL))
