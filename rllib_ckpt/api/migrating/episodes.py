"""The observations on which the old and the new policy are compared."""

import collections
import copy
import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import tree
from gymnasium import Space
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_ckpt.api.evaluating.episodes import play
from rllib_ckpt.api.evaluating.players import Player, Players
from rllib_ckpt.api.evaluating.wrapping import Wrapping
from rllib_ckpt.api.mapping import modules_playing
from rllib_ckpt.api.migrating.agents import Cast
from rllib_ckpt.errors import explained
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.program import sample

Episode = list[Any]  # one agent's observations
EPISODES, MAX_STEPS = 2, 1000
_RANDOM_STEPS = 32


@dataclasses.dataclass
class _Witness:
    policy: Player
    seen: Episode

    def act(self, obs: Any, explore: bool, reward: float) -> Any:
        self.seen.append(copy.deepcopy(obs))
        return self.policy.act(obs, explore, reward=reward)


class _Witnesses(Players):
    def __init__(self, checkpoint: Checkpoint, wrapping: Wrapping, cast: Cast) -> None:
        super().__init__(checkpoint, wrapping, None, "cpu")
        self._cast = cast
        self.seen: dict[tuple[Hashable, int], Episode] = collections.defaultdict(list)

    def of(self, agent: Hashable) -> Any:
        return _Witness(super().of(agent), self.seen[agent, self._seed])

    def _mapped(self, agent: Hashable) -> str:
        """A fresh module has no old policy, so another plays in its place."""
        if agent not in self._cast.playing:  # the env has not declared it
            self._cast.playing[agent] = modules_playing(self._cast.mapping, agent)
        saved = self._cast.playing[agent] & self.checkpoint.modules.keys()
        return min(saved or self.checkpoint.modules)


def played(checkpoint: Checkpoint, env: Env, cast: Cast) -> dict[Hashable, list[Episode]]:
    """By agent, as the old policies play."""
    wrapping = Wrapping(checkpoint, env)
    witnesses = _Witnesses(checkpoint, wrapping, cast)
    with explained("The old policy cannot play its env"):
        for seed in range(EPISODES):
            play(wrapping, witnesses, seed, False, MAX_STEPS, show=lambda: None)
    by_agent = collections.defaultdict(list)
    for (agent, _), episode in witnesses.seen.items():
        by_agent[agent].append(episode)
    return dict(by_agent)


def drawn(space: Space, like: Any) -> Episode:
    """From all of the space, where clipping shows. Dicts are ordered `like` the env's."""
    rng = np.random.default_rng(0)
    batch = tree.map_structure(lambda leaf: sample(leaf, _RANDOM_STEPS, rng), ops.leaves(space))
    if like is None:
        return unbatch(batch)
    return [tree.unflatten_as(like, tree.flatten(obs)) for obs in unbatch(batch)]
