"""PolicyMixin and LearnerMixin, alone."""

import copy
import subprocess
import sys
from collections import deque, namedtuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.policy.policy import Policy

import rllib_ckpt as rc
from rllib_ckpt.state.compare import compare
from tests.configs import STACKS, tiny

pytestmark = pytest.mark.ray_version

ENV = gym.make("CartPole-v1")
Window = namedtuple("Window", "mean label")


class MyPolicy(rc.PolicyMixin, PPOTorchPolicy):
    pass


class MyLearner(rc.LearnerMixin, PPOTorchLearner):
    pass


def make(stack):
    """The owner, its network and its optimizer, after one step."""
    if stack == "new":
        owner = tiny().training(learner_class=MyLearner).build_learner(env=ENV)
        network, optimizer = owner.module["default_policy"], owner.get_optimizer()
    else:
        owner = MyPolicy(ENV.observation_space, ENV.action_space, tiny("PPO", "old").to_dict())
        network, optimizer = owner.model, owner._optimizers[0]
    for parameter in network.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return owner, network, optimizer


def weights_in(state):
    return state["weights"] if "weights" in state else state["rl_module"]["default_policy"]


@pytest.mark.parametrize("stack", STACKS)
def test_every_kind_of_leaf_comes_back(stack):
    (a, net_a, opt_a), (b, net_b, opt_b) = make(stack), make(stack)
    buffers = {
        "wide": torch.tensor([1 + 1e-12], dtype=torch.float64),
        "brain": torch.tensor([1.5], dtype=torch.bfloat16),
        "count": torch.tensor(2**40 + 1),
    }
    for name, value in buffers.items():
        net_a.register_buffer(name, value)
        net_b.register_buffer(name, torch.zeros_like(value))
    first = opt_a.param_groups[0]["params"][0]
    opt_a.state[first].update(
        buffers,
        mode="warm",
        history=deque([torch.ones(2)], maxlen=4),
        window=Window(torch.tensor(0.5), "x"),
        array=np.arange(3),
        nothing=[None, 1],
    )
    opt_a.state["global"] = {"k": 3, 0: torch.tensor(1.0)}
    opt_a.param_groups[0].update(scale=torch.tensor([2.0]), fake=[None])
    b.set_state(a.get_state())
    assert compare(opt_a.state_dict(), opt_b.state_dict()) == []
    assert compare(dict(net_a.state_dict()), dict(net_b.state_dict())) == []


@pytest.mark.parametrize("stack", STACKS)
def test_a_state_is_neither_aliased_nor_changed(stack):
    owner, _, optimizer = make(stack)
    state = owner.get_state()
    before = copy.deepcopy(state)
    optimizer.step()
    owner.set_state(state)
    optimizer.step()
    assert compare(before, state) == []


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen"])
def test_weights_load_strictly(stack, fault):
    (a, *_), (b, network, _) = make(stack), make(stack)
    state, before = a.get_state(), copy.deepcopy(network.state_dict())
    weights = weights_in(state)
    key = "stranger" if fault == "extra" else list(weights)[-1]
    if fault == "missing":
        del weights[key]
    else:
        weights[key] = np.zeros((5, 7), np.float32)
    with pytest.raises(rc.CheckpointError, match=key):
        b.set_state(state)
    assert compare(before, network.state_dict()) == []


def test_a_learner_restores_from_a_path_strictly(tmp_path):
    (a, net_a, _), (b, net_b, _) = make("new"), make("new")
    a.curr_kl_coeffs_per_module["default_policy"].fill_(0.0125)
    a.save_to_path(tmp_path)
    b.restore_from_path(tmp_path)
    assert compare(net_a.state_dict(), net_b.state_dict()) == []
    assert b.curr_kl_coeffs_per_module["default_policy"] == torch.tensor(0.0125)
    (tmp_path / "rl_module/default_policy/module_state.pkl").unlink()
    with pytest.raises(rc.CheckpointError, match="default_policy"):
        b.restore_from_path(tmp_path)


def test_a_policy_comes_back_with_its_mixin(tmp_path):
    make("old")[0].export_checkpoint(str(tmp_path))
    assert type(Policy.from_checkpoint(str(tmp_path))) is MyPolicy


def test_importing_the_package_loads_neither_ray_nor_torch():
    code = "import sys, rllib_ckpt; sys.exit('ray' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
