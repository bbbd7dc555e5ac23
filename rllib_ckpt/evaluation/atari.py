"""The wrappers that the old API stack puts around an Atari env, and its way to score a game."""

from typing import Any

import gymnasium as gym
from ray.rllib.env.wrappers.atari_wrappers import (
    EpisodicLifeEnv,
    get_wrapper_by_cls,
    is_atari,
    wrap_deepmind,
)

from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import Env, layers


def wrapped(checkpoint: Checkpoint, env: Env, env_config: dict[str, Any]) -> Env:
    """`env` itself unless a RolloutWorker would have wrapped it."""
    is_deepmind = checkpoint.config.get("preprocessor_pref", "deepmind") == "deepmind"
    if checkpoint.stack != "old" or not is_deepmind or not is_atari(env):
        return env
    if get_wrapper_by_cls(env, EpisodicLifeEnv):  # the caller's own
        return env
    model = next(iter(checkpoint.modules.values())).config.get("model") or {}
    release = tuple(map(int, (checkpoint.ray_version or "0").split(".")[:2]))
    # Before Ray 2.3 the id told whether the env skips frames itself.
    by_id = release < (2, 3) and "NoFrameskip" in getattr(env.spec, "id", "")
    skips = by_id or env_config.get("frameskip") == 1
    return WholeGames(env, model.get("dim", 84), model.get("framestack", True) is True, skips)


def end_game(env: Env) -> None:
    """Or the next reset would go on with the game under way, and ignore its seed."""
    for layer in layers(env):
        if isinstance(layer, EpisodicLifeEnv):
            layer.was_real_terminated = True


class WholeGames(gym.Wrapper):
    """For the policy each life is an episode. RLlib reports the score of the whole game."""

    has_new_life = False

    def __init__(self, env: Env, dim: int, framestack: bool, noframeskip: bool) -> None:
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
    """Also counts the steps that the wrappers above take in a reset."""

    earned, is_over = 0.0, False

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if not self.is_over:
            self.earned += float(outcome[1])
            self.is_over = outcome[2] or outcome[3]
        return outcome
