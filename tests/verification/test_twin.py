"""The check runs none of the user's set-up code, and changes nothing of theirs."""

import collections
import csv
import itertools
import shutil
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import ray
from gymnasium.envs.classic_control import CartPoleEnv
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from tests.configs import STACKS, brief, learner_of, same, weights_of
from tests.scenarios.test_self_play import add_rival
from tests.verification.verdicts import assert_green

made = collections.Counter()
opened = {}
# In an iteration. The new stack adds a step to each episode.
MINIBATCHES = {"new": 3, "old": 2}


class Logging:
    """Opens its log anew whenever it is set up."""

    def open_log(self, name):
        made[name] += 1
        self.file = open(opened["folder"] / f"{name}.csv", "w")  # noqa: SIM115
        self.writer = csv.writer(self.file)

    def log(self):
        self.writer.writerow(["row"])
        self.file.flush()


class LoggingCallback(Logging, RLlibCallback):
    def __init__(self):
        self.open_log("callback")

    def on_train_result(self, **kwargs):
        self.log()


class LoggingLearner(Logging, PPOTorchLearner):
    def __init__(self, **kwargs):
        made["learner"] += 1
        super().__init__(**kwargs)

    def build(self):
        super().build()
        self.open_log("loss")

    def compute_loss_for_module(self, **kwargs):
        self.log()
        return super().compute_loss_for_module(**kwargs)


class LoggingPolicy(Logging, PPOTorchPolicy):
    def __init__(self, *args):
        super().__init__(*args)
        self.open_log("loss")

    def learn_on_batch(self, batch):
        self.log()
        return super().learn_on_batch(batch)


class LoggingPPO(PPO):
    def setup(self, config):
        made["algorithm"] += 1
        super().setup(config)
        self.spare_env = CountedEnv()


class CountedEnv(CartPoleEnv, gym.utils.EzPickle):
    def __init__(self, config=None):
        made["env"] += 1
        CartPoleEnv.__init__(self)
        gym.utils.EzPickle.__init__(self)


def with_both(stack, learner, policy, *features):
    config = brief("PPO", stack, *features).training(learner_class=learner)
    return config.multi_agent(policies={"default_policy": PolicySpec(policy)})


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("stock", [False, True])
def test_ten_checks_construct_nothing_and_touch_no_file(build, stack, stock, tmp_path):
    class Checking(LoggingCallback, rc.VerifyCallback):
        verify_every, on_mismatch = 1, "warn"

        def on_train_result(self, **kwargs):
            self.log()
            rc.VerifyCallback.on_train_result(self, **kwargs)

    opened["folder"] = tmp_path
    config = with_both(stack, LoggingLearner, LoggingPolicy).environment(CountedEnv)
    config.callbacks(Checking if stock else LoggingCallback).algo_class = LoggingPPO
    algorithm = build(config, stock=stock, verify_every=1)
    before = made.copy()
    for _ in range(10):
        check = algorithm.train()["checkpoint_check"]
        assert check["complete"] and (stock or (check["ok"] and not check["notes"]))
    assert made == before
    assert (tmp_path / "callback.csv").read_text() == "row\n" * 10
    assert (tmp_path / "loss.csv").read_text() == "row\n" * 10 * MINIBATCHES[stack]


def test_an_added_policy_constructs_no_callback(build, tmp_path):
    opened["folder"] = tmp_path
    add_rival(algorithm := build(brief("PPO", "old", "multi").callbacks(LoggingCallback), 1))
    before = made.copy()
    report = rc.verify(algorithm)
    assert report.ok and report.complete and made == before


class Scratch:
    """A helper whose pickling and whose end both have effects."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "scratch").mkdir()

    def __setstate__(self, state):
        self.__init__(state["folder"])

    def __del__(self):
        shutil.rmtree(self.folder / "scratch", ignore_errors=True)


class WritingLearner(PPOTorchLearner):
    def build(self):
        super().build()
        self.folder, self.file = Path(self.config.custom_folder), None
        self.scratch = Scratch(self.folder)

    def compute_loss_for_module(self, **kwargs):
        if not self.file:
            self.file = open(self.folder / "late.txt", "w", buffering=1)  # noqa: SIM115
        print("row", file=self.file)
        with (self.folder / "appended.txt").open("a") as file:
            print("row", file=file)
        return super().compute_loss_for_module(**kwargs)


def test_files_that_are_opened_late_get_no_rows_from_the_check(build, tmp_path):
    config = brief(custom_folder=str(tmp_path)).training(learner_class=WritingLearner)
    algorithm = build(config, verify_every=1)
    for _ in range(2):
        assert_green(algorithm.train())
    for name in ("late.txt", "appended.txt"):
        assert (tmp_path / name).read_text() == "row\n" * 2 * MINIBATCHES["new"]
    assert (tmp_path / "scratch").is_dir()


@ray.remote(num_cpus=0)
class Tally:
    count = 0

    def add(self, more):
        self.count += more
        return self.count


class ReportingLearner(PPOTorchLearner):
    def build(self):
        super().build()
        self.tally = Tally.options(name="tally").remote()

    def compute_loss_for_module(self, **kwargs):
        self.tally.add.remote(1)
        return super().compute_loss_for_module(**kwargs)


@pytest.mark.slow
def test_a_named_actor_is_neither_started_again_nor_called(build):
    algorithm = build(brief().training(learner_class=ReportingLearner), verify_every=1)
    assert_green(algorithm.train())
    assert ray.get(learner_of(algorithm).tally.add.remote(0)) == MINIBATCHES["new"]
    ray.kill(learner_of(algorithm).tally)


updates = 0
history = []
noise = {}


def next_update():
    global updates
    updates += 1
    return updates


class Counting:
    """Five ways to keep a warm-up counter outside the object."""

    steps = 0
    ticks: ClassVar = {}

    def weight(self):
        Counting.steps += 1
        type(self).mine = getattr(type(self), "mine", 0) + 1
        history.append(noise["generator"].random())
        counts = Counting.steps, self.mine, next_update(), next(self.ticks["all"]), sum(history)
        return sum(counts) / 100


class CountingLearner(Counting, PPOTorchLearner):
    def compute_loss_for_module(self, **kwargs):
        return super().compute_loss_for_module(**kwargs) * self.weight()


class CountingPolicy(Counting, PPOTorchPolicy):
    def loss(self, *args):
        return super().loss(*args) * self.weight()


@pytest.mark.parametrize("stack", STACKS)
def test_counters_on_classes_and_in_globals_do_not_advance(build, stack):
    global updates
    ends = []
    for every in (0, 1):
        Counting.steps, Counting.ticks, updates = 0, {"all": itertools.count()}, 0
        history[:], noise["generator"] = [], np.random.default_rng(0)
        algorithm = build(with_both(stack, CountingLearner, CountingPolicy), verify_every=every)
        results = [algorithm.train() for _ in range(2)]
        ends.append((weights_of(algorithm), (Counting.steps, updates, list(history))))
        del type(learner_of(algorithm)).mine
    assert_green(results[-1])
    assert same(ends[0][0], ends[1][0]) and ends[0][1] == ends[1][1]
