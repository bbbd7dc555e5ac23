"""CartPole behind the kinds of observations and actions that the two API stacks treat apart."""

from collections import OrderedDict

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(*shape):
    return spaces.Box(-10, 10, shape, np.float32)


class Pixels(gym.ObservationWrapper):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
        self.mixing = np.random.default_rng(0).normal(size=(8, 8, 3, 4))

    def observation(self, obs):
        return (4 + 4 * np.tanh(self.mixing @ obs * 5)).astype(np.uint8)


class Grid(gym.ObservationWrapper):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = box(2, 2)

    def observation(self, obs):
        return obs.reshape(2, 2).clip(-10, 10)


class Unsorted(gym.ObservationWrapper):
    """The old stack flattens it in the env's order, and the new stack in that of the keys."""

    sizes = 3, 1

    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        parts = [("z", box(self.sizes[0])), ("side", spaces.Discrete(2)), ("a", box(self.sizes[1]))]
        self.observation_space = spaces.Dict(OrderedDict(parts))

    def observation(self, obs):
        first, second = np.split(obs.clip(-10, 10), self.sizes[:1])
        return OrderedDict(z=first, side=int(obs[0] > 0), a=second)


class UnsortedAlike(Unsorted):
    """Its space alone does not tell the order."""

    sizes = 2, 2


class MixedActions(gym.ActionWrapper):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        self.action_space = spaces.Tuple([spaces.Discrete(2), box(2)])

    def action(self, action):
        return action[0]


class ThreeActions(gym.ActionWrapper):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        self.action_space = spaces.Discrete(3)

    def action(self, action):
        return action % 2
