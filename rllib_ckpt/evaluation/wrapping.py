"""Giving Gymnasium's normalising wrappers their statistics, for as long as an env is played in."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from rllib_ckpt import schema
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs import nesting
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.envs.normalizers import KINDS
from rllib_ckpt.serving.normalizing import pooled_normalizers


class RewardTap(gym.Wrapper):
    """Below `NormalizeReward`, where a reward means the same for every checkpoint."""

    reward = 0.0

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.reward = float(outcome[1])
        return outcome


class Wrapping:
    """The saved state of wrappers, matched with those of `env`.

    Attributes:
        missing: The saved normalisers that the env lacks, which the policy has to apply itself.
        unknown: The env's own that have no statistics, neither saved ones nor any from before.
        tap: Where to read the reward, if the env's own is normalised.
    """

    def __init__(
        self, checkpoint: Checkpoint, env: Env, saved: list[schema.Normalizer] | None = None
    ) -> None:
        self.env, saved = env, pooled_normalizers(checkpoint) if saved is None else saved
        self.unknown: list[Env] = []
        inside_out = list(reversed(nesting.nested(env).values()))
        self._pairs: list[tuple[Env, schema.Normalizer]] = []
        self.missing: list[schema.Normalizer] = []
        for of, (kind, _) in KINDS.items():
            present: list[Env] = [each for each in inside_out if isinstance(each, kind)]
            stated = [each for each in saved if each["of"] == of]
            self._pairs += zip(present, stated, strict=False)
            self.missing += stated[len(present) :]
            if of == "observation":
                self.unknown = [each for each in present[len(stated) :] if each.obs_rms.count < 1]
        scaling = [e for e in nesting.layers(env) if isinstance(e, gym.wrappers.NormalizeReward)]
        self._scaling = scaling[-1] if scaling else None
        self.tap = RewardTap(scaling[-1].env) if scaling else None

    @contextlib.contextmanager
    def episode(self) -> Iterator[None]:
        """Each starts from the saved state, so that none depends on those before it."""
        with contextlib.ExitStack() as stack:
            for wrapper, saved in self._pairs:
                running = RunningMeanStd(shape=np.shape(saved["mean"]))
                running.mean, running.var = saved["mean"], saved["variance"]
                stack.enter_context(_replaced(wrapper, KINDS[saved["of"]][1], running))
                stack.enter_context(_replaced(wrapper, "update_running_mean", False))
            if self._scaling:
                stack.enter_context(_replaced(self._scaling, "env", self.tap))
            yield


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
