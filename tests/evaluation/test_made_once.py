"""`--all` makes its env and networks once, and each checkpoint gets what it would get alone."""

import collections
import os
import shutil
import socket
from socket import socketpair

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
import tests.evaluation
from rllib_ckpt.serving import spares
from tests.configs import STACKS, brief, tiny
from tests.evaluation.test_evaluate import Centred, Normalized, command

WORLD = {}


@pytest.fixture
def made(monkeypatch):
    """How many of each class were made for `--all`."""
    counts, note = collections.Counter(), spares._Spare.__init__

    def counted(self, keeps, digest, made, closing):
        counts["network" if not hasattr(made, "step") else "env"] += 1
        note(self, keeps, digest, made, closing)

    monkeypatch.setattr(spares._Spare, "__init__", counted)
    return counts


def trained(config, folder, iterations=3):
    algorithm = rc.enable(config, verify_every=0).build_algo()
    list(rc.Run(folder, every=1).train(algorithm, iterations))
    algorithm.stop()
    return folder


def assert_as_alone(run, *flags, count=3):
    flags = "--episodes", 2, "--max-steps", 10, "--trusted", "--json", *flags
    ranked = command(run, "--all", *flags)["checkpoints"]
    assert len(ranked) == count
    for each in ranked:
        assert each["returns"] == command(each["checkpoint"], *flags)["returns"]


@pytest.fixture(scope="module")
def run(cluster, tmp_path_factory):
    return trained(brief("PPO", "new", "box", lr=0.05), tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("env", [Normalized, Centred])
def test_filters_statistics_and_wrappers_are_each_checkpoints(cluster, stack, env, tmp_path, made):
    trained(brief("PPO", stack, "box", "filter", "lstm", lr=0.05).environment(env), tmp_path)
    assert_as_alone(tmp_path)
    assert made == {"env": 1, "network": 1}
    assert_as_alone(tmp_path, "--explore")


@pytest.mark.parametrize("stack", STACKS)
def test_policies_that_play_at_once_have_a_network_each(cluster, stack, tmp_path, made):
    trained(tiny("PPO", stack, "multi", lr=0.05), tmp_path)
    assert_as_alone(tmp_path, "--explore")
    assert made == {"env": 1, "network": 2}


def test_another_config_gets_another_network(run, tmp_path, made):
    config = brief("PPO", "new", "box")
    config.rl_module(model_config={**config.model_config, "fcnet_activation": "relu"})
    trained(config, tmp_path / "relu", 1)
    shutil.copytree(run, tmp_path / "tanh")
    assert_as_alone(tmp_path, count=4)
    assert made["env"] == 1 and made["network"] in (2, 3)


class Tiring(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.checkpoint_exclude, self.calls = ("calls",), torch.zeros(())

    def _forward_inference(self, batch, **kwargs):
        self.calls += 1
        return self._forward({"obs": batch["obs"] * self.calls.clamp(max=9)})


def test_a_network_of_the_users_starts_as_built(cluster, tmp_path, made):
    config = brief("PPO", "new", "box").rl_module(rl_module_spec=RLModuleSpec(Tiring))
    assert_as_alone(trained(config, tmp_path), "--config", "accept_changed_outputs=true")
    assert made == {"env": 1, "network": 1}


class Ageing(PendulumEnv):
    def __init__(self):
        super().__init__()
        self.ages, self.total, self.luck = [], np.zeros(1), np.random.default_rng(0)

    def reset(self, **kwargs):
        self.ages.append(None)
        self.total += 1
        self.g += len(self.ages) + self.total[0] + self.luck.random()
        return super().reset(**kwargs)


class ByClass(PendulumEnv):
    def __init__(self):
        super().__init__()
        ByClass.age = 0

    def reset(self, **kwargs):
        self.g = ByClass.age = ByClass.age + 1
        return super().reset(**kwargs)


def grow():
    WORLD["age"] += 1
    return WORLD["age"]


class ByGlobal(PendulumEnv):
    def __init__(self):
        super().__init__()
        WORLD["age"] = 0

    def reset(self, **kwargs):
        self.g = grow()
        return super().reset(**kwargs)


class ByPackage(PendulumEnv):
    def __init__(self):
        super().__init__()
        tests.evaluation.AGE = 0

    def reset(self, **kwargs):
        self.g = tests.evaluation.AGE = tests.evaluation.AGE + 1
        return super().reset(**kwargs)


class Late(PendulumEnv):
    """Takes what it has to give back only at its first reset."""

    pair = ()

    def reset(self, **kwargs):
        self.pair = self.pair or socketpair()
        return super().reset(**kwargs)

    def close(self):
        for end in self.pair:
            end.close()


class ByFile(PendulumEnv):
    def __init__(self):
        super().__init__()
        open("../ages", "w").close()

    def reset(self, **kwargs):
        with open("../ages", "a") as file:
            self.g = file.tell() + file.write("+")
        return super().reset(**kwargs)


class Connected(gym.Wrapper):
    """Only one can be open at a time."""

    def __init__(self):
        super().__init__(PendulumEnv())
        os.mkdir("taken")
        self.pair = socket.socketpair()

    def close(self):
        os.rmdir("taken")
        for end in self.pair:
            end.close()


@pytest.mark.parametrize(
    "env, times",
    [(Ageing, 1), *((env, 3) for env in (ByClass, ByGlobal, ByPackage, ByFile, Connected, Late))],
)
def test_an_env_is_put_back_or_made_anew(run, env, times, made, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert_as_alone(run, "--env", f"{__name__}:{env.__name__}", "--fresh-env")
    assert made == {"env": times, "network": 1} and not os.listdir()
