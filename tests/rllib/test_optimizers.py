"""Every optimizer that survives torch's own round trip goes on bit-identically."""

import contextlib
import copy
import inspect
import io
import pickle
import warnings

import adabelief_pytorch
import gymnasium as gym
import pytest
import pytorch_optimizer
import schedulefree
import torch
from ray import cloudpickle
from ray.rllib.algorithms.dqn.dqn_torch_policy import DQNTorchPolicy
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner

import rllib_ckpt as rc
from rllib_ckpt.state.rng import rngs_preserved
from tests.configs import tiny

ENV = gym.make("CartPole-v1")
OPTIMIZERS = {
    f"{library.__name__}.{name}": cls
    for library in (torch.optim, pytorch_optimizer, adabelief_pytorch, schedulefree)
    for name, cls in vars(library).items()
    if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer)
}


class Holder:
    """A real Policy or Learner, into which one optimizer after the other is put."""

    def __init__(self, kind, base):
        if kind == "learner":
            config = tiny().training(learner_class=base)
            self.owner = config.build_learner(env=ENV)
            self.network = self.owner.module["default_policy"]
        else:
            config = tiny("PPO" if kind == "policy_v2" else "DQN", "old").to_dict()
            self.owner = base(ENV.observation_space, ENV.action_space, config)
            self.network = self.owner.model
        self.start = copy.deepcopy(self.network.state_dict())

    def use(self, cls, **options):
        self.network.load_state_dict(self.start)
        parameters = list(self.network.parameters())
        for parameter in parameters:
            parameter.grad = None
        with contextlib.redirect_stdout(io.StringIO()), rngs_preserved(0):
            self.optimizer = cls(parameters, **options)
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        if hasattr(self.owner, "_optimizers"):
            self.owner._optimizers = [self.optimizer]
        else:
            self.owner.register_optimizer(
                module_id="default_policy", optimizer=self.optimizer, params=parameters
            )

    def steps(self, first, count):
        for step in range(first, first + count):
            with rngs_preserved(step):
                for parameter in self.network.parameters():
                    parameter.grad = torch.randn_like(parameter)
                self.optimizer.step()
        return [parameter.detach().clone() for parameter in self.network.parameters()]


def goes_on_identically(a, b, cls, transfer):
    a.use(cls)
    a.steps(0, 7)
    b.use(cls)
    transfer(a, b)
    return all(map(torch.equal, a.steps(7, 7), b.steps(7, 7)))


def by_torch(a, b):
    b.network.load_state_dict(a.network.state_dict())
    b.optimizer.load_state_dict(pickle.loads(pickle.dumps(a.optimizer.state_dict())))


def by_rllib(a, b):
    b.owner.set_state(pickle.loads(cloudpickle.dumps(a.owner.get_state())))


def passes(*args):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return goes_on_identically(*args)
    except Exception:
        return False


BASES = {"learner": PPOTorchLearner, "policy_v2": PPOTorchPolicy, "policy": DQNTorchPolicy}


def holders(kind, mixed=True):
    mixin = rc.LearnerMixin if kind == "learner" else rc.PolicyMixin
    cls = type("Mixed", (mixin, BASES[kind]), {}) if mixed else BASES[kind]
    return Holder(kind, cls), Holder(kind, cls)


@pytest.mark.parametrize(
    "kind", ["learner", "policy_v2", pytest.param("policy", marks=pytest.mark.slow)]
)
def test_every_optimizer_goes_on_bit_identically(kind):
    pair = holders(kind)
    failing = {name: cls for name, cls in OPTIMIZERS.items() if not passes(*pair, cls, by_rllib)}
    assert [name for name, cls in failing.items() if passes(*pair, cls, by_torch)] == []
    assert len(OPTIMIZERS) - len(failing) >= 125


@pytest.mark.parametrize("kind", BASES)
@pytest.mark.parametrize(
    "cls", [torch.optim.Adam, torch.optim.NAdam, torch.optim.ASGD, adabelief_pytorch.AdaBelief]
)
def test_a_stock_state_gets_its_types_back(kind, cls):
    assert goes_on_identically(holders(kind, mixed=False)[0], holders(kind)[0], cls, by_rllib)


def test_stock_fails_where_the_mixin_does_not():
    stock = holders("policy_v2", mixed=False)
    assert passes(*stock, torch.optim.SGD, by_rllib)  # or any error would count as stock's failure
    assert not passes(*stock, adabelief_pytorch.AdaBelief, by_rllib)
