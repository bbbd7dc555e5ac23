"""Comparing a migrated Algorithm with `load_policy` on the old checkpoint, on the same episodes."""

import collections
import copy
from collections.abc import Hashable
from typing import Any

import numpy as np
import tree
from gymnasium import Space
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_ckpt.errors import explained
from rllib_ckpt.evaluation.env_state import Wrapping
from rllib_ckpt.evaluation.episodes import Players, play
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.actor import DISTRIBUTION_INPUTS, PROBABILITIES
from rllib_ckpt.serving.export.program import largest_gap, sample
from rllib_ckpt.serving.opening import viewed
from rllib_ckpt.serving.policy import Policy, build_actor
from rllib_ckpt.transfer.migrating.agents import Cast, Episode
from rllib_ckpt.transfer.migrating.refusals import KEEP_THE_WEIGHTS

EPISODES, MAX_STEPS = 2, 1000
_RANDOM_STEPS = 32
_UNLIKE = "The migrated policy does not act like the old one."


class _Witnesses(Players):
    def __init__(self, checkpoint: Checkpoint, wrapping: Wrapping, cast: Cast) -> None:
        super().__init__(checkpoint, wrapping, None, "cpu")
        self._cast = cast
        self.seen: dict[tuple[Hashable, int], Episode] = collections.defaultdict(list)

    def act(self, agent: Hashable, obs: Any, explore: bool, reward: float) -> Any:
        self.seen[agent, self._seed].append(copy.deepcopy(obs))
        return super().act(agent, obs, explore, reward)

    def _mapped(self, agent: Hashable) -> str:
        """Returns who plays the agent. A fresh module has no old policy, so another stands in."""
        if agent not in self._cast.playing:  # the env has not declared it
            self._cast.playing[agent] = modules_playing(self._cast.mapping, agent)
        saved = self._cast.playing[agent] & self.checkpoint.modules.keys()
        return min(saved or self.checkpoint.modules)


def record_episodes(checkpoint: Checkpoint, env: Env, cast: Cast) -> None:
    """Lets the old policies play, and keeps what each agent saw in `cast.played`."""
    wrapping = Wrapping(checkpoint, env)
    witnesses = _Witnesses(checkpoint, wrapping, cast)
    with explained("The old policy cannot play its env"):
        for seed in range(EPISODES):
            play(wrapping, witnesses, seed, False, MAX_STEPS, show=lambda: None)
    for (agent, _), episode in witnesses.seen.items():
        cast.played.setdefault(agent, []).append(episode)


def prove(old: Checkpoint, algorithm: Algorithm, cast: Cast) -> str:
    """Compares the two and returns a line about it. The new side is read from a save."""
    worst, steps = 0.0, 0
    compared: set[str] = set()
    with viewed(algorithm) as new:
        for policy_id in [i for i, module in old.modules.items() if module.weights]:
            before = Policy(build_actor(old, policy_id, None, "cpu"))
            for agent in _agents(old, cast, policy_id):
                after = Policy(build_actor(new, policy_id, agent, "cpu"))
                real = cast.played.get(agent, [])
                drawn = _drawn(before.observation_space, real[0][0] if real else None)
                for episode in [*real, drawn]:
                    gaps = _compare(policy_id, before, after, episode, old.algorithm == "DQN")
                    worst, steps = max(worst, *gaps.values()), steps + len(episode)
                    compared |= gaps.keys()
    origin = "whole episodes and random observations" if cast.played else "random observations"
    return (
        f"Compared with the old policy on {steps:,} steps of {origin} "
        f"({', '.join(sorted(compared))}): largest difference {worst:.1e}."
    )


def _drawn(space: Space, like: Any) -> Episode:
    """Draws from all of the space, where clipping shows. Dicts are ordered `like` the env's."""
    rng = np.random.default_rng(0)
    batch = tree.map_structure(lambda leaf: sample(leaf, _RANDOM_STEPS, rng), ops.leaves(space))
    if like is None:
        return unbatch(batch)
    return [tree.unflatten_as(like, tree.flatten(obs)) for obs in unbatch(batch)]


def _agents(old: Checkpoint, cast: Cast, policy_id: str) -> list[Hashable]:
    """Returns the agents that the policy plays, or else one that a policy like it plays."""
    mine = old.modules[policy_id]
    if own := [agent for agent, playing in cast.playing.items() if policy_id in playing]:
        return own
    alike = {
        i
        for i, other in old.modules.items()
        if (other.observation_space, other.action_space)
        == (mine.observation_space, mine.action_space)
        if not mine.filter or (other.filter and mine.filter.is_like(other.filter))
    }
    agents = [agent for agent, playing in cast.playing.items() if playing & alike]
    return (agents or list(cast.playing))[:1]


def _compare(
    policy_id: str, before: Policy, after: Policy, episode: Episode, is_dqn: bool
) -> dict[str, float]:
    """Returns the largest difference in the actions, and in each detail that both give."""
    before.reset()
    after.reset()
    gaps: dict[str, float] = {}
    for step, obs in enumerate(episode):
        expected, found = _outputs(before, obs, is_dqn), _outputs(after, obs, is_dqn)
        for name in sorted(expected.keys() & found.keys()):
            failure = f"{_UNLIKE} {policy_id}, {name} at step {step}"
            gap = largest_gap(expected[name], found[name], failure, KEEP_THE_WEIGHTS)
            gaps[name] = max(gaps.get(name, 0.0), gap)
    return gaps


def _outputs(policy: Policy, obs: object, is_dqn: bool) -> dict[str, np.ndarray]:
    action, details = policy.act(obs, details=True)
    details.pop(PROBABILITIES, None)  # they follow from the distribution inputs
    if is_dqn:  # whose inputs are its Q-values, which an exploration may have scaled
        del details[DISTRIBUTION_INPUTS]
    actions = np.concatenate([np.ravel(part) for part in tree.flatten(action)])
    return {"actions": actions, **{name: np.asarray(value) for name, value in details.items()}}
