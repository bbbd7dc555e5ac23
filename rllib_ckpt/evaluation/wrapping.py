"""Giving Gymnasium's normalising wrappers their statistics, and what else needs only the env."""

import contextlib
import random
from collections.abc import Collection, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.envs import nesting, normalizers
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.state.tree import PLAIN, preserved

OR_FRESH = "pass fresh_env=True (--fresh-env) to play the env as it is built"
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
OF_POLICY = (gym.ObservationWrapper, gym.ActionWrapper)


class _RewardTap(gym.Wrapper):
    """Reads the reward below `NormalizeReward`, where it means the same for every checkpoint."""

    reward = 0.0

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.reward = float(outcome[1])
        return outcome


class Wrapping:
    """The saved statistics of normalising wrappers, matched with those of `env`.

    Attributes:
        missing: The saved normalisers that the env lacks, which the policy has to apply itself.
        unknown: The env's own that have no statistics, neither saved ones nor any from before.
        tap: Where to read the reward, if the env's own is normalised.
    """

    def __init__(self, statistics: list[schema.Normalizer], env: Env) -> None:
        self.env = env
        self._pairs: list[tuple[Env, schema.Normalizer]] = []
        self.missing: list[schema.Normalizer] = []
        self.unknown: list[Env] = []
        for wrapper, saved in normalizers.paired(env, statistics):
            if saved and wrapper is not None:
                self._pairs.append((wrapper, saved))
            elif saved:
                self.missing.append(saved)
            elif (
                isinstance(wrapper, gym.wrappers.NormalizeObservation) and wrapper.obs_rms.count < 1
            ):
                self.unknown.append(wrapper)
        scaling = [e for e in nesting.layers(env) if isinstance(e, gym.wrappers.NormalizeReward)]
        self._scaling = scaling[-1] if scaling else None
        self.tap = _RewardTap(scaling[-1].env) if scaling else None

    def keep_statistics(self, stack: contextlib.ExitStack) -> None:
        """Has the stack undo what the env's own statistics learn from resets between episodes."""
        for wrapper, saved in self._pairs:
            stack.enter_context(normalizers.kept(wrapper, saved["of"]))

    @contextlib.contextmanager
    def episode(self) -> Iterator[None]:
        """Starts an episode from the saved state, so that it depends on none before it."""
        with contextlib.ExitStack() as stack:
            for wrapper, saved in self._pairs:
                stack.enter_context(normalizers.frozen(wrapper, saved))
            if self._scaling:
                stack.enter_context(preserved(self._scaling, env=self.tap))
            yield

    def require_statistics(self, source: object, is_fresh: bool) -> None:
        inside = (n for each in self.missing if each["of"] == "observation" for n in each["inside"])
        present = _class_names(self.env)
        if lacking := [name for name in inside if name not in present]:
            raise UsageError(
                f"The statistics in {source} are of what {lacking[0]} gives, and this env "
                "has no such wrapper. Give as env (--env) one that is wrapped as in the run."
            )
        if self.unknown and not is_fresh:
            raise UsageError(
                f"The env has {type(self.unknown[0]).__name__}, and {source} holds no "
                "statistics for it. Give as env=... an env whose wrapper has those of the run, or "
                "pass fresh_env=True (--fresh-env) to let it gather new ones."
            )


def require_wrappers(source: object, needed: Collection[str], env: Env) -> None:
    if lacking := set(needed) - _class_names(env):
        raise UsageError(
            f"The run of {source} had {', '.join(sorted(lacking))} around "
            f"its env, and this env has not. Wrap it alike, or {OR_FRESH}."
        )


def is_of_task(owner: object, saved: object, after_reset: object, built: object) -> bool:
    """Tells whether an attribute is a number or text of the task that the run changed for good."""
    is_plain = all(type(each) in PLAIN for each in (saved, after_reset, built))
    return is_plain and saved == after_reset != built and not isinstance(owner, OF_POLICY)


def _class_names(env: Env) -> set[str]:
    return {type(each).__name__ for each in nesting.nested(env).values()}
