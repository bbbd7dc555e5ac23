"""Gradients that add up over several updates before a step."""

import pytest
import torch
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner

import rllib_ckpt as rc
from rllib_ckpt.rllib import pending_gradients
from tests.configs import STACKS, brief, learner_of, optimizer_of, same, weights_of
from tests.verification.verdicts import assert_passed


def step_at_times(calls, optimizer):
    """An iteration has two updates, so that the third is the first to step."""
    if calls % 5 == 0:
        optimizer.step()
        optimizer.zero_grad()


class AccumulatingLearner(PPOTorchLearner):
    calls = 0

    def compute_gradients(self, loss_per_module, **kwargs):
        sum(loss_per_module.values()).backward()
        return {}

    def apply_gradients(self, gradients):
        self.calls += 1
        step_at_times(self.calls, self.get_optimizer())


class AccumulatingPolicy(PPOTorchPolicy):
    calls = 0

    def compute_gradients(self, batch):
        self.loss(self.model, self.dist_class, self._lazy_tensor_dict(batch)).backward()
        return [], {"learner_stats": self.stats_fn(batch)}

    def apply_gradients(self, gradients):
        self.calls += 1
        step_at_times(self.calls, self._optimizers[0])


class WithAccumulatingPolicy(PPO):
    @classmethod
    def get_default_policy_class(cls, config):
        return AccumulatingPolicy


def accumulating(stack, **settings):
    config = brief("PPO", stack, **settings)
    if stack == "new":
        return config.training(learner_class=AccumulatingLearner)
    config.algo_class = WithAccumulatingPolicy
    return config


def gradients_of(optimizer):
    found = enumerate(optimizer.param_groups[0]["params"])
    return {position: each.grad.clone() for position, each in found if each.grad is not None}


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("way", ["restore", "background", "set_state"])
def test_they_come_back(build, stack, way, tmp_path):
    saved = build(accumulating(stack), 1, background=way == "background")
    expected, state = gradients_of(optimizer_of(saved)), saved.get_state()
    saved.save(tmp_path)
    saved.train()
    for algorithm in (saved, build(accumulating(stack))):
        algorithm.set_state(state) if way == "set_state" else algorithm.restore(tmp_path)
        assert expected and same(expected, gradients_of(optimizer_of(algorithm)))
        algorithm.train()
    assert_passed(rc.verify(saved))


@pytest.mark.parametrize("stack", STACKS)
def test_a_rollback_drops_later_ones(build, stack, tmp_path):
    (algorithm := build(accumulating(stack))).save(tmp_path)
    algorithm.train()
    algorithm.restore(tmp_path)
    assert gradients_of(optimizer_of(algorithm)) == {}


@pytest.mark.parametrize(
    "stack, learners", [("new", 0), ("old", 0), pytest.param("new", 2, marks=pytest.mark.slow)]
)
def test_the_run_resumes_exactly(build, stack, learners, tmp_path):
    config = accumulating(stack, num_learners=learners)
    (saved := build(config, 1, exact_resume=True)).save(tmp_path)
    before = weights_of(saved)
    saved.train(), saved.train()
    (resumed := build(config)).restore(tmp_path)
    resumed.train(), resumed.train()
    assert same(weights_of(saved), weights_of(resumed)) and not same(before, weights_of(saved))


@pytest.mark.parametrize("stack", STACKS)
def test_the_check_finds_them_lost(build, stack, monkeypatch):
    monkeypatch.setattr(pending_gradients, "take", lambda owner: {})
    report = rc.verify(build(accumulating(stack), 1))
    assert report.differences and all("gradients" in each.path for each in report.differences)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_spent_ones_take_no_room(build, name, stack):
    algorithm = build(brief(name, stack), 1)
    assert any(each.grad is not None for each in pending_gradients.spent(learner_of(algorithm)))
    assert learner_of(algorithm).get_state()["rllib_ckpt"]["gradients"] == {}


def test_an_optimizer_that_keeps_them(build):
    saved, resumed = build(brief()), build(brief())
    for algorithm in (saved, resumed):
        optimizer_of(algorithm).zero_grad = lambda set_to_none: None
    saved.train()
    resumed.set_state(saved.get_state())
    assert same(gradients_of(optimizer_of(saved)), gradients_of(optimizer_of(resumed)))


class WithPredictor(PPOTorchLearner):
    def build(self):
        super().build()
        self.predictor = torch.nn.Linear(4, 1)
        self.scale = torch.ones(1, requires_grad=True)
        self.own = {"aux": torch.optim.SGD([*self.predictor.parameters(), self.scale], lr=0.1)}
        self.calls = 0

    def compute_loss_for_module(self, *, batch, **kwargs):
        (self.predictor(batch["obs"]) * self.scale).square().mean().backward()
        self.calls += 1
        step_at_times(self.calls, self.own["aux"])
        return super().compute_loss_for_module(batch=batch, **kwargs)


def test_those_of_your_own_network_and_optimizer(build, tmp_path):
    config = brief().training(learner_class=WithPredictor)
    (saved := build(config, 1)).save(tmp_path)
    (resumed := build(config)).restore(tmp_path)
    expected, found = (gradients_of(learner_of(each).own["aux"]) for each in (saved, resumed))
    assert len(expected) == 3 and same(expected, found)
    assert_passed(rc.verify(saved))


def test_the_old_stack_resumes_exactly_with_a_layer_that_rests(build, tmp_path):
    saved, resumed = (build(brief("PPO", "old"), exact_resume=True) for _ in range(2))
    saved.train()
    saved.save(tmp_path)
    for algorithm in (saved, resumed):
        if algorithm is resumed:
            resumed.restore(tmp_path)
        algorithm.get_policy().model._value_branch.register_forward_hook(
            lambda layer, inputs, output: output.detach()
        )
        algorithm.train()
    assert same(weights_of(saved), weights_of(resumed))
