"""Atari, as the old API stack wraps it and scores a game.

An env that comes with `EpisodicLifeEnv`, as on the new stack, is played as it is: a life at a time.
"""

from typing import Any

import gymnasium as gym

from rllib_ckpt.rllib.envs.nesting import Env, layers
from rllib_ckpt.state.origins import is_a


def with_atari_wrappers(env: Env, how: dict[str, Any] | None, env_config: dict[str, Any]) -> Env:
    """Returns `env` as a RolloutWorker would have wrapped it, which for most is not at all."""
    is_wrapped = any(is_a(layer, "EpisodicLifeEnv") for layer in layers(env))  # by the caller
    if (
        not how
        or is_wrapped
        or "AtariEnv<ALE" not in str(env)
        or len(env.observation_space.shape) < 3
    ):
        return env
    by_id = how["skips_by_id"] and "NoFrameskip" in getattr(env.spec, "id", "")
    return WholeGames(env, how["dim"], how["framestack"], by_id or env_config.get("frameskip") == 1)


def end_game(env: Env) -> None:
    """Ends an Atari game, or the next reset would go on with it, and ignore its seed."""
    for layer in layers(env):
        if is_a(layer, "EpisodicLifeEnv"):
            layer.was_real_terminated = True


class WholeGames(gym.Wrapper):
    """Scores the whole game, as RLlib reports it, while for the policy each life is an episode."""

    has_new_life = False

    def __init__(self, env: Env, dim: int, framestack: bool, noframeskip: bool) -> None:
        from ray.rllib.env.wrappers.atari_wrappers import wrap_deepmind

        self._score = _Score(env)
        super().__init__(wrap_deepmind(self._score, dim, framestack, noframeskip))

    def reset(self, **kwargs: Any) -> Any:
        end_game(self.env)
        self._score.earned, self._score.is_over, self.has_new_life = 0.0, False, False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        obs, _, terminated, truncated, info = self.env.step(action)
        self.has_new_life = terminated and not self._score.is_over
        if self.has_new_life:
            obs, info = self.env.reset()
        reward, self._score.earned = self._score.earned, 0.0
        return obs, reward, self._score.is_over and not truncated, truncated, info


class _Score(gym.Wrapper):
    """Counts the score, also of the steps that the wrappers above take in a reset."""

    earned, is_over = 0.0, False

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if not self.is_over:
            self.earned += float(outcome[1])
            self.is_over = outcome[2] or outcome[3]
        return outcome
