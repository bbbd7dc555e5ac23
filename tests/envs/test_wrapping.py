"""Users' wrappers and multi-task envs, which reach into the simulators that they hold."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from ray import tune

import rllib_ckpt as rc
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.testing import assert_resumes_exactly
from tests.configs import STACKS, tiny
from tests.envs.test_proving import Lives
from tests.simulators.envs import Native
from tests.user_state.test_saving_unasked import restored_from


def short(name):
    return gym.make(name, max_episode_steps=20)


def config_of(make, stack="new"):
    tune.register_env("wrapped", lambda _: make())
    return tiny("PPO", stack).environment("wrapped", disable_env_checking=True)


def env_of(algorithm):
    return runner_envs.sub_envs(algorithm.env_runner)[0]


class Randomizing(gym.Wrapper):
    def __init__(self):
        super().__init__(short("Hopper-v5"))
        self.model, self.data = self.unwrapped.model, self.unwrapped.data
        self.masses = self.model.body_mass
        self.first = self.masses.copy()

    def reset(self, **kwargs):
        self.masses[:] = self.first * np.random.uniform(0.5, 1.5)
        return super().reset(**kwargs)


def of_a_script():
    class Local(gym.Wrapper):  # which is pickled by value
        pass

    return Local(short("LunarLander-v3"))


class Tasks(gym.Env):
    observation_space, action_space = Native.observation_space, Native.action_space

    def __init__(self):
        self.current, self.tasks = None, [Native(), Native()]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.current = self.choose()
        return self.current.reset(seed=int(self.np_random.integers(99)))

    def choose(self):
        return self.tasks[self.np_random.integers(2)]

    def step(self, action):
        return self.current.step(action)


class Remaking(Tasks):
    def choose(self):
        return Native()


class Prices(CartPoleEnv):
    def reset(self, **kwargs):
        self.window = (np.sin(step) for step in range(10**6))
        return super().reset(**kwargs)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, next(self.window), *rest


def sticky():
    return gym.wrappers.StickyAction(Native(), 0.3)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("make", [Randomizing, of_a_script, Tasks, Remaking, Prices, sticky])
def test_it_resumes_exactly(cluster, make, stack, said):
    pytest.importorskip({Randomizing: "mujoco", of_a_script: "Box2D"}.get(make, "gymnasium"))
    config = rc.enable(config_of(make, stack), exact_resume=True)
    assert_resumes_exactly(config, before=1, after=1)
    assert said() == []


def test_a_wrapper_still_holds_the_simulators_own_model(build, tmp_path):
    pytest.importorskip("mujoco")
    config = config_of(Randomizing)
    env = env_of(restored_from(build, build(config, 1), config, tmp_path))
    assert env.get_wrapper_attr("model") is env.unwrapped.model
    assert env.get_wrapper_attr("data") is env.unwrapped.data
    assert np.shares_memory(env.get_wrapper_attr("masses"), env.unwrapped.model.body_mass)


@pytest.mark.parametrize("stack", STACKS)
def test_a_flag_of_the_episode_under_way_does_not_keep_a_new_env_from_its_reset(
    build, stack, tmp_path
):
    config = config_of(Lives, stack)
    restored = restored_from(build, saved := build(config, 1), config, tmp_path)
    assert not env_of(saved).get_wrapper_attr("is_over")
    assert restored.train()["training_iteration"] == 2


class Nearer(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.wrappers.NormalizeObservation(CartPoleEnv()))
        self.base = self.unwrapped


def test_a_shortcut_to_the_innermost_env_hides_no_wrapper(build, tmp_path):
    config = config_of(Nearer)
    restored = restored_from(build, build(config, 1), config, tmp_path)
    assert env_of(restored).get_wrapper_attr("obs_rms").count > 60


def lengthen(*, algorithm, **kwargs):
    env_of(algorithm).unwrapped.length = 2.0


@pytest.mark.parametrize("exact", [False, True])
def test_what_a_curriculum_set_in_a_librarys_env_comes_back(build, exact, tmp_path, said):
    config = tiny().callbacks(on_train_result=lengthen)
    saved = build(config, 1, exact_resume=exact)
    assert rc.verify(saved).notes == []
    restored = restored_from(build, saved, config, tmp_path, exact_resume=exact)
    assert env_of(restored).unwrapped.length == 2.0 and said() == []
