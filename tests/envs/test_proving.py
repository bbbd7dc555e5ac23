"""Envs of users' own: each comes back exactly, or the run says that it does not, and goes on."""

import contextlib
import mmap
import multiprocessing
import os
import random
import resource
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import rllib_ckpt as rc
from rllib_ckpt.rllib.envs import snapshot
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.testing import assert_resumes_exactly
from tests.configs import STACKS, same, tiny, weights_of
from tests.simulators.envs import Native


class GlobalNoise(Native):
    def noise(self):
        return np.random.normal() + random.random()


class OwnState(Native):
    def get_state(self):
        return self.engine.position

    def set_state(self, state):
        self.engine.position = state


class Listed(Native):
    checkpoint_attributes = ("position",)

    @property
    def position(self):
        return self.engine.position

    @position.setter
    def position(self, value):
        self.engine.position = value


class Locked(CartPoleEnv):
    def __init__(self, config=None):
        super().__init__()
        self.lock = threading.Lock()


class ArgumentsOnly(CartPoleEnv, gym.utils.EzPickle):
    def __init__(self, config=None):
        super().__init__()
        gym.utils.EzPickle.__init__(self, config)


class Deep(Native):
    """Its simulators are in a list in a dict."""

    def __init__(self, config=None):
        self.held = {"all": [ArgumentsOnly(), Native()]}

    def reset(self, *, seed=None, options=None):
        first, second = (env.reset(seed=seed)[0] for env in self.held["all"])
        return first[:2] + second, {}

    def step(self, action):
        first, second = (env.step(action) for env in self.held["all"])
        return first[0][:2] + second[0], second[1], first[2], second[3], {}


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    "env", [Native, GlobalNoise, OwnState, Listed, Locked, ArgumentsOnly, Deep]
)
def test_it_resumes_exactly(cluster, env, stack, said):
    config = tiny("PPO", stack, num_envs_per_env_runner=2).environment(env)
    assert_resumes_exactly(rc.enable(config, exact_resume=True), before=1, after=1)
    assert said() == []


class Clocked(Native):
    def noise(self):
        return time.perf_counter() % 1


class Forgetful(OwnState):
    def get_state(self):
        return round(self.engine.position)


def steps_of(algorithm):
    (env,) = runner_envs.sub_envs(algorithm.env_runner)
    return env.unwrapped.steps


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("env", [Clocked, Forgetful])
def test_the_first_check_tells_of_an_env_that_will_not_resume(build, env, stack, said):
    config = tiny("PPO", stack).environment(env)
    unseen = weights_of(build(config, 1, exact_resume=True))
    algorithm = build(config, exact_resume=True, verify_every=10)
    check = algorithm.train()["checkpoint_check"]
    assert check["ok"] and check["notes"] == 1
    assert "not be bit-identical" in said()[0] and env.__name__ in said()[0]
    assert same(weights_of(algorithm), unseen) == (env is Forgetful)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_an_env_that_comes_back_different_starts_anew(build, stack, tmp_path, said):
    config = tiny("PPO", stack).environment(Clocked)
    (saved := build(config, 1, exact_resume=True)).save(tmp_path)
    assert said() == [] and steps_of(saved) > 0
    (restored := build(config, exact_resume=True)).restore(tmp_path)
    (message,) = said()
    assert "Clocked differs" in message and "Episodes start anew" in message
    assert same(weights_of(restored), weights_of(saved))
    restored.train()
    assert steps_of(restored) == steps_of(saved)  # each has played one iteration since a reset


class Endless(Native):
    length = None


@pytest.mark.parametrize("stack", STACKS)
def test_the_recording_of_an_endless_episode_is_bounded(build, stack, tmp_path, said, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_STEPS", 100)
    config = tiny("PPO", stack).environment(Endless)
    (saved := build(config, 1, exact_resume=True)).save(tmp_path)
    assert said() == []
    one_iteration = steps_of(saved)
    saved.train()
    saved.save(tmp_path)
    assert "outgrown the 100 steps" in said()[0]
    env = runner_envs.sub_envs(saved.env_runner)[0].unwrapped
    assert snapshot.recorder_of(env).recording is None
    (restored := build(config, exact_resume=True)).restore(tmp_path)
    assert restored.train()["training_iteration"] == 3 and steps_of(restored) == one_iteration


class Logging(Native):
    def step(self, action):
        with open(os.environ["STEP_LOG"], "a") as log:
            log.write("x")
        return super().step(action)


def test_a_trial_that_would_have_side_effects_is_skipped(build, tmp_path, monkeypatch):
    monkeypatch.setenv("STEP_LOG", str(tmp_path / "log"))
    report = rc.verify(build(tiny().environment(Logging), 1, exact_resume=True))
    assert report.ok and "env" not in report.checked and "side effects" in report.skipped[0]
    assert not report.complete
    assert len(Path(tmp_path, "log").read_text()) == 64


class Lives(gym.Wrapper):
    """As in RLlib's Atari wrappers, a reset in the middle of a game only takes a step."""

    def __init__(self, config=None):
        super().__init__(Native())
        self.unwrapped.length, self.is_over = 100, True

    def reset(self, **kwargs):
        if not self.is_over:
            return self.step(0)[0], {}
        self.is_over = False
        return super().reset(**kwargs)

    def step(self, action):
        result = super().step(action)
        self.is_over = result[3]
        return result


class StartedEarly(Lives):
    def __init__(self, config=None):
        super().__init__()
        self.reset(seed=0)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_the_reset_that_seeds_an_env_is_recorded(cluster, stack, said):
    config = tiny("PPO", stack).environment(Lives)
    assert_resumes_exactly(rc.enable(config, exact_resume=True), before=1, after=1)
    assert said() == []


@pytest.mark.parametrize("stack", STACKS)
def test_only_an_episode_that_began_unrecorded_is_lost(build, stack, tmp_path, said):
    config = tiny("PPO", stack).environment(StartedEarly)
    algorithm = build(config, 1, exact_resume=True)
    assert "began before RLlib was given the env" in rc.verify(algorithm).skipped[0]
    algorithm.save(tmp_path)
    assert "began before RLlib was given the env" in said()[0]
    algorithm.train()
    algorithm.save(tmp_path)
    (restored := build(config, exact_resume=True)).restore(tmp_path)
    assert steps_of(restored) == steps_of(algorithm) > 0


shared = {}


class Visited(Native):
    def step(self, action):
        for counter in shared.values():
            counter[0] += 1
        return super().step(action)


def test_the_trial_changes_no_shared_memory_and_minds_no_open_files(build, tmp_path, monkeypatch):
    monkeypatch.setitem(shared, "file", np.memmap(tmp_path / "visits", np.int64, "w+", shape=1))
    monkeypatch.setitem(shared, "anonymous", np.frombuffer(mmap.mmap(-1, 8), np.int64))
    monkeypatch.setitem(shared, "array", multiprocessing.RawArray("q", 1))
    algorithm = build(tiny().environment(Visited), 1, exact_resume=True)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), limits[1]))
        for _ in range(2000):
            stack.enter_context(open(os.devnull))
        assert "env" in rc.verify(algorithm).checked
    monkeypatch.setitem(shared, "large", np.frombuffer(mmap.mmap(-1, 80 << 20), np.int64))
    assert "shares" in rc.verify(algorithm).skipped[0]
    assert [counter[0] for counter in shared.values()] == [64, 64, 64, 0]
