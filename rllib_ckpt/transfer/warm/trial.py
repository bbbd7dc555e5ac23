"""Trying out a copy of a user's wrapper, to see which of its attributes an action can depend on."""

import contextlib
import copy
from typing import Any

import gymnasium as gym

from rllib_ckpt.rllib.envs import nesting
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.user_state import ownership
from rllib_ckpt.schema import Attributes
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.rng import rngs_preserved

_STEPS = 3


class _Echo(gym.Env):
    """It stands for what the wrapper wraps, and starts each episode alike."""

    def __init__(self, env: Env) -> None:
        spaces = copy.deepcopy((env.observation_space, env.action_space))
        self.observation_space, self.action_space = spaces
        self.first = self.obs = self.observation_space.sample()
        self.action = None

    def reset(self, **_: Any) -> Any:
        return copy.deepcopy(self.first), {}

    def step(self, action: Any) -> Any:
        self.obs, self.action = self.observation_space.sample(), action
        return copy.deepcopy(self.obs), 0.0, False, False, {}


def episodic_attributes(wrapper: Env) -> set[str] | None:
    """Those that steps change and a reset sets back, such as a stack of frames.

    None if no attribute matters, as it passes observations and actions on like a counter.
    """
    held = {id(each): each for each in vars(wrapper).values() if nesting.is_env(each)}
    if isinstance(wrapper, gym.RewardWrapper) or len(held) != 1:  # or an env made of others
        return None
    [(address, env)] = held.items()
    try:
        with rngs_preserved():
            inner = _Echo(env)
            copied = copy.deepcopy(wrapper, {address: inner})
            changed, start = compare(copied.reset()[0], inner.first), data_of(copied)
            for _ in range(_STEPS):
                action = inner.action_space.sample()
                changed += compare(copied.step(copy.deepcopy(action))[0], inner.obs)
                changed += compare(action, inner.action)
            end = data_of(copied)
            copied.reset()
    except Exception:  # it needs the real env
        return set()
    if not changed and not isinstance(wrapper, gym.ObservationWrapper | gym.ActionWrapper):
        return None
    again = data_of(copied)
    return {n for n, v in start.items() if compare(v, end.get(n)) and not compare(v, again.get(n))}


def data_of(owner: object) -> Attributes:
    """Copies of its own attributes, without envs, spaces, code and handles."""
    found = {}
    for name, value in ownership.own_values(owner).items():
        if not nesting.is_env(value) and not isinstance(value, gym.Space) and not callable(value):
            with contextlib.suppress(Exception):
                found[name] = pickler.loads(pickler.dumps(value))
    return found
