"""Envs that are built a little differently in each process, though nothing was edited."""

import datetime
import random
import time

import gymnasium as gym
import numpy as np
import pytest

from tests.configs import STACKS, brief, same, weights_of

RUN = "run-1"  # as a script names its run


class Deaf(gym.Env):
    """Ignores its seed, so that Gymnasium draws one."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.position = 0.0

    def reset(self, *, seed=None, options=None):
        self.position = 0.0
        return np.float32([0]), {"run": RUN}

    def step(self, action):
        self.position += action * random.random()
        return np.float32([self.position]), 1.0, self.position > 50, False, {}


@pytest.mark.parametrize("stack", STACKS)
def test_the_seed_that_it_drew_is_no_edit(build, tmp_path, said, monkeypatch, stack):
    def config():
        return brief("PPO", stack).environment(Deaf, disable_env_checking=True)

    first = build(config(), 1, exact_resume=True)
    first.save(str(tmp_path))
    first.train()
    monkeypatch.setitem(globals(), "RUN", "run-2")
    second = build(config(), exact_resume=True)
    second.restore(str(tmp_path))
    second.train()
    assert not [each for each in said() if "_np_random_seed" in each]
    assert same(weights_of(second), weights_of(first))


class Logging(Deaf):
    def __init__(self, config=None):
        super().__init__()
        self.log = [self.entry()]

    def entry(self, start=None):
        return start, time.time()


@pytest.mark.parametrize("kind", [datetime.datetime.fromtimestamp, float])
def test_the_time_at_which_a_script_started_is_no_edit(build, tmp_path, said, monkeypatch, kind):
    clock = map(kind, [1799090399.123456, 1799090461.654321])

    def config():
        monkeypatch.setattr(Logging.entry, "__defaults__", (next(clock),))  # as `start=now()`
        return brief("PPO", "old").environment(Logging, disable_env_checking=True)

    first = build(config(), 1, exact_resume=True)
    first.save(str(tmp_path))
    first.train()
    second = build(config(), exact_resume=True)
    second.restore(str(tmp_path))
    second.train()
    assert not said()
    assert same(weights_of(second), weights_of(first))
