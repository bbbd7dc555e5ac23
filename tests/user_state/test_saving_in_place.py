"""What refers to a saved attribute, and what a saved flag stands for, hold after a restore."""

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2

import rllib_ckpt as rc
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.testing import assert_resumes_exactly
from tests.configs import STACKS, brief, learner_of
from tests.user_state.test_saving_unasked import callback_of, restored_from

FIRST_LEVEL = {"visits": 0}


class Entangled(RLlibCallback):
    def __init__(self):
        self.history = {"scores": []}
        self.note = self.history["scores"].append
        self.rng = np.random.default_rng(0)
        self.draw = self.rng.random
        self.level = None
        self.levels = [{"visits": 0}, {"visits": 0}]
        self.constants = [FIRST_LEVEL]
        self.phase = self.warming

    def warming(self):
        self.level, self.phase = self.levels[1], self.running
        self.constants[0] = {"visits": 7}

    def running(self):
        self.level["visits"] += 1

    def on_train_result(self, **kwargs):
        self.note(self.draw())
        self.phase()

    def values(self):
        return self.history, self.levels, self.constants, self.phase.__name__


@pytest.mark.parametrize("iterations", [1, 2])
def test_aliases_and_bound_methods_go_on_working(build, iterations, tmp_path, said):
    config = brief().callbacks(Entangled)
    saved = build(config, iterations, verify_every=1)
    restored = restored_from(build, saved, config, tmp_path)
    saved.train()
    restored.train()
    assert callback_of(restored).values() == callback_of(saved).values()
    assert callback_of(restored).levels[1] == {"visits": iterations}
    assert FIRST_LEVEL == {"visits": 0} and said() == []


def test_they_outlast_a_rollback_to_the_build(build, tmp_path):
    (algorithm := build(brief().callbacks(Entangled))).save(tmp_path)
    algorithm.train()
    first = list(callback_of(algorithm).history["scores"])
    algorithm.train()
    algorithm.restore(tmp_path)
    algorithm.train()
    assert callback_of(algorithm).history["scores"] == first


class Scoring(ConnectorV2):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.net = torch.nn.Linear(2, 1)

    def __call__(self, *, batch, **kwargs):
        return batch


class Teaching(PPOTorchLearner):
    optimizer = None

    def net(self):
        return next(c.net for c in connectors.flat(self._learner_connector) if hasattr(c, "net"))

    def after_gradient_based_update(self, **kwargs):
        super().after_gradient_based_update(**kwargs)
        self.optimizer = self.optimizer or torch.optim.Adam(self.net().parameters(), 0.1)
        self.optimizer.zero_grad()
        self.net()(torch.ones(2)).square().backward()
        self.optimizer.step()


def test_an_optimizer_goes_on_training_another_objects_net(build, tmp_path):
    config = brief().training(learner_class=Teaching, learner_connector=lambda *_: Scoring())
    restored = restored_from(build, saved := build(config, 1), config, tmp_path)
    saved.train()
    restored.train()
    assert learner_of(restored).net().weight.equal(learner_of(saved).net().weight)


def first_parameter(algorithm):
    holder = learner_of(algorithm)
    network = holder.model if hasattr(holder, "model") else holder.module["default_policy"]
    return next(network.parameters())


class Freezing(RLlibCallback):
    has_frozen = False

    def on_train_result(self, *, algorithm, **kwargs):
        if not self.has_frozen:
            self.has_frozen, first_parameter(algorithm).requires_grad = True, False


@pytest.mark.parametrize("stack", STACKS)
def test_what_was_frozen_in_training_is_frozen_again(build, stack, tmp_path):
    config = brief("PPO", stack).callbacks(Freezing)
    (algorithm := build(config)).save(tmp_path / "before")
    algorithm.train()
    restored = restored_from(build, algorithm, config, tmp_path / "after")
    assert not first_parameter(restored).requires_grad
    restored.restore(tmp_path / "before")
    assert first_parameter(restored).requires_grad


class Odd(RLlibCallback):
    def __init__(self):
        self.column, self.repeated = torch.zeros(1, 3)[:, 0], torch.ones(1).expand(4)
        self.root = {"children": []}

    def on_train_result(self, **kwargs):
        self.column = torch.arange(6.0).reshape(2, 3)[:, 1]
        self.root["children"].append({"parent": self.root})


def test_a_view_and_a_tree_with_parents_come_back(build, tmp_path):
    config = brief().callbacks(Odd)
    found = callback_of(restored_from(build, build(config, 1, verify_every=1), config, tmp_path))
    assert found.column.tolist() == [1, 4] and found.root["children"][0]["parent"] is found.root


class Hashing(ConnectorV2):
    def __init__(self, seed):
        super().__init__()
        self.planes, self.counts = self.generator(seed).normal(size=(6, 4)), {}

    def generator(self, seed):
        return np.random.default_rng(seed)

    def __call__(self, *, episodes, batch, **kwargs):
        for episode in episodes:
            for step in range(len(episode)):
                key = tuple((self.planes @ episode.get_observations(step) > 0).tolist())
                self.counts[key] = self.counts.get(key, 0) + 1
                episode.rewards[step] += self.counts[key] ** -0.5
        return batch


class Unseeded(Hashing):
    def generator(self, seed):
        return np.random.default_rng()


def test_a_projection_that_no_seed_reaches_is_not_green(build):
    report = rc.verify(build(brief().training(learner_connector=lambda *_: Unseeded(0)), 1))
    assert not report.complete and "Unseeded/planes" in report.skipped[0]
    seeded = brief().training(learner_connector=lambda *_: Hashing(0))
    assert rc.verify(build(seeded, 1)).complete
    assert_resumes_exactly(rc.enable(seeded, exact_resume=True), before=1, after=1)
