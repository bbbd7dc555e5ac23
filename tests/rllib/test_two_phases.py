"""A restore that can be refused beforehand touches nothing, and a save changes nothing."""

import functools

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import copy_of
from tests.configs import STACKS, brief, learner_of, optimizer_of, same, weights_of


def wider(config, stack):
    model = {"fcnet_hiddens": [9], "head_fcnet_hiddens": [8]}
    if stack == "new":
        return config.rl_module(model_config=model)
    return config.training(model={"fcnet_hiddens": [9]})


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("fault", ["shape", "filter", "modules"])
def test_a_misfit_is_refused_before_any_write(build, stack, fault, tmp_path):
    saved = {
        "shape": wider(brief("PPO", stack), stack),
        "filter": brief("PPO", stack, "filter"),
        "modules": brief("PPO", stack, "multi"),
    }
    build(saved[fault]).save(tmp_path)
    algorithm = build(brief("PPO", stack), 1)
    parameters = optimizer_of(algorithm).param_groups[0]["params"]
    writes, state = [each._version for each in parameters], optimizer_of(algorithm).state
    with pytest.raises(rc.CheckpointError):
        algorithm.restore(tmp_path)
    assert [each._version for each in parameters] == writes
    assert optimizer_of(algorithm).state is state and algorithm.iteration == 1


class Renaming(rc.LearnerMixin, PPOTorchLearner):
    def set_state(self, state):
        if "earlier" in state.get("rl_module", {}):
            state = {**state, "rl_module": {"default_policy": state["rl_module"]["earlier"]}}
        super().set_state(state)


def test_the_users_set_state_may_convert_what_would_be_refused(build):
    algorithm = build(brief().training(learner_class=Renaming))
    weights = algorithm.learner_group.get_weights()["default_policy"]
    algorithm.set_weights({"earlier": {key: value * 0 for key, value in weights.items()}})
    assert not any(value.any() for value in weights_of(algorithm).values())


def zeroed(state):
    for leaf in tree.flatten(state):
        if isinstance(leaf, np.ndarray) or hasattr(leaf, "zero_"):
            leaf *= 0


class Zeroing:
    """As an override that quantizes or strips the state in place."""

    is_on = False

    def get_state(self, *args, **kwargs):
        state = super().get_state(*args, **kwargs)
        if self.is_on:
            zeroed([state.get(key) for key in ("rl_module", "optimizer", "weights")])
            zeroed([each["state"] for each in state.get("_optimizer_variables", ())])
        return state


class ZeroingModule(DefaultPPOTorchRLModule):
    def get_state(self, *args, **kwargs):
        state = super().get_state(*args, **kwargs)
        zeroed(state if Zeroing.is_on else [])
        return state


class ZeroingAlgorithm(PPO):
    @functools.wraps(PPO.__getstate__)
    def __getstate__(self):
        state = super().__getstate__()
        zeroed(state["worker"]["policy_states"]["default_policy"]["weights"])
        return state


def with_policy(*bases):
    policies = {"default_policy": PolicySpec(type("Mine", bases, {}))}
    return brief("PPO", "old").multi_agent(policies=policies)


OVERRIDES = {
    "learner, before the mixin": lambda: brief().training(
        learner_class=type("Mine", (Zeroing, rc.LearnerMixin, PPOTorchLearner), {})
    ),
    "learner": lambda: brief().training(learner_class=type("Mine", (Zeroing, PPOTorchLearner), {})),
    "module": lambda: brief().rl_module(rl_module_spec=RLModuleSpec(ZeroingModule)),
    "policy, before the mixin": lambda: with_policy(Zeroing, rc.PolicyMixin, PPOTorchPolicy),
    "policy": lambda: with_policy(Zeroing, PPOTorchPolicy),
    "algorithm": lambda: brief("PPO", "old", algo_class=ZeroingAlgorithm),
}


@pytest.mark.parametrize("where", OVERRIDES)
def test_the_users_get_state_cannot_reach_the_live_tensors(build, where, tmp_path, monkeypatch):
    algorithm = build(OVERRIDES[where](), 1)
    weights, optimizer = weights_of(algorithm), copy_of(optimizer_of(algorithm).state_dict())
    monkeypatch.setattr(Zeroing, "is_on", True)
    algorithm.save(tmp_path)
    learner_of(algorithm).get_state()
    assert same(weights_of(algorithm), weights)
    assert compare(optimizer, optimizer_of(algorithm).state_dict()) == []


@pytest.mark.parametrize("where", ["learner, before the mixin", "module", "policy"])
def test_nor_can_it_spoil_the_undo(build, where, tmp_path, monkeypatch):
    (algorithm := build(OVERRIDES[where]())).save(tmp_path)
    algorithm.train()
    weights, optimizer = weights_of(algorithm), copy_of(optimizer_of(algorithm).state_dict())
    monkeypatch.setattr(Zeroing, "is_on", True)
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: x)  # which the probe notices
    with pytest.raises(rc.CheckpointError, match="other outputs"):
        algorithm.restore(tmp_path)
    assert same(weights_of(algorithm), weights)
    assert compare(optimizer, optimizer_of(algorithm).state_dict()) == []


class Regrowing(PPO):
    def set_state(self, state):
        super().set_state(state)
        if "v1" not in self.config.policies:
            self.add_module("v1", RLModuleSpec.from_module(self.get_module("p0")))


def test_a_set_state_behind_the_mixin_may_add_modules(build, tmp_path):
    config = brief(
        "PPO", "new", "multi", algo_class=type("Mine", (rc.AlgorithmMixin, Regrowing), {})
    )
    saved, restored = build(config), build(config)
    saved.add_module("v1", RLModuleSpec.from_module(saved.get_module("p0")))
    saved.save(tmp_path)
    restored.restore(tmp_path)
    assert same(weights_of(restored), weights_of(saved))
