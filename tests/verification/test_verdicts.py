"""Same, different, and not checked: only evidence that the checkpoint is wrong raises."""

import itertools
import json
import resource
import sys
import tempfile
import threading
import time

import pandas
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2

import rllib_ckpt as rc
from rllib_ckpt.cli.loop import line
from rllib_ckpt.rllib.pickling import copies
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.testing import assert_round_trip
from tests.configs import STACKS, brief, tiny
from tests.verification.verdicts import assert_green


def assert_goes_on_unchecked(algorithm, said, *words):
    for _ in range(2):
        check = (result := algorithm.train())["checkpoint_check"]
        assert check["ok"] and not check["complete"]
    (warning,) = said()
    assert all(word in " ".join(warning.split()) for word in words), warning
    assert words[0] in check["first_skipped"] and "NOT COMPLETE" in str(line(result))


@pytest.mark.parametrize("stack", STACKS)
def test_a_missing_temp_folder(build, stack, said, tmp_path, monkeypatch):
    algorithm = build(brief("PPO", stack), verify_every=1)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
        assert_goes_on_unchecked(algorithm, said, "No such file", "gone", "TMPDIR", "NOT CHECKED")
        with pytest.raises(AssertionError, match="Nothing could be compared"):
            assert_round_trip(algorithm)
    assert_green(algorithm.train())


def test_a_full_temp_folder(build):
    algorithm, before = build(brief(), 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
    try:
        report = rc.verify(algorithm)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert report.ok and not report.checked and "File too large" in report.skipped[0]
    assert json.loads(report.to_json())["complete"] is False


def test_too_little_memory(build, said, monkeypatch):
    algorithm = build(brief(), verify_every=1)
    monkeypatch.setattr(copies, "_ALWAYS_FITS", 1000)
    monkeypatch.setattr(compat, "free_memory", lambda: 10_000)
    assert_goes_on_unchecked(algorithm, said, "too little memory", "verify_every=0")


class Greedy(PPOTorchLearner):
    def set_state(self, state):
        if "rllib_ckpt" in state:
            torch.empty(1 << 60, dtype=torch.uint8)
        super().set_state(state)


def test_an_allocation_that_fails_in_the_twin(build, said):
    algorithm = build(brief().training(learner_class=Greedy), verify_every=1)
    assert_goes_on_unchecked(algorithm, said, "the restore", "too little memory")


class Generating(PPOTorchLearner):
    checkpoint_exclude = ("weights",)

    def build(self):
        super().build()
        self.weights = (0.9**step for step in range(1000))

    def compute_loss_for_module(self, **kwargs):
        return super().compute_loss_for_module(**kwargs) * next(self.weights)


def test_an_object_that_cannot_be_copied(build, said):
    algorithm = build(brief().training(learner_class=Generating), verify_every=1)
    assert_goes_on_unchecked(algorithm, said, "learner/weights", "generator cannot be copied")
    with pytest.raises(AssertionError, match="NOT COMPLETE"):
        assert_round_trip(algorithm)


def test_a_run_that_stock_cannot_save_either(build, said, tmp_path):
    class Printing(RLlibCallback):
        def on_algorithm_init(self, **kwargs):
            Printing.log = open(tmp_path / "log", "w")  # noqa: SIM115

    algorithm = build(brief().callbacks(Printing), verify_every=1)
    assert_goes_on_unchecked(algorithm, said, "cannot be saved", "does not pickle")
    Printing.log.close()


class ReadingItsEnv(rc.PPO):
    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        self.limit = int(self.env_runner.env.unwrapped.envs[0].spec.max_episode_steps)


class ReadingTooMuch(rc.PPO):
    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        open(f"{checkpoint_dir}/never_written.txt").close()


def test_a_restore_that_fails_is_evidence_unless_the_twin_lacks_something(build, said):
    (config := brief()).algo_class = ReadingItsEnv
    assert_goes_on_unchecked(build(config, verify_every=1), said, "the restore", "needs the env")
    (config := brief()).algo_class = ReadingTooMuch
    with pytest.raises(rc.CheckpointError, match=r"(?s)restore: expected no error.*never_written"):
        build(config, 1, verify_every=1)


class TellingEvaluation(rc.PPO):
    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        self.eval_env_runner_group.foreach_env_runner(lambda runner: setattr(runner, "level", 1))


def test_an_override_that_needs_more_than_the_check_has_is_no_alarm(build, said):
    (config := brief().evaluation(evaluation_interval=9)).algo_class = TellingEvaluation
    assert_goes_on_unchecked(build(config, verify_every=1), said, "the restore", "other runners")


class DefiningAHelper(rc.PPO):
    def load_checkpoint(self, checkpoint_dir):
        def never_called():
            self.env_runner_group.foreach_env_runner(print)

        super().load_checkpoint(checkpoint_dir)
        raise KeyError("never_written")


def test_an_inner_function_that_did_not_run_excuses_no_restore(build):
    (config := brief()).algo_class = DefiningAHelper
    with pytest.raises(rc.CheckpointError, match=r"(?s)restore: expected no error.*never_written"):
        build(config, 1, verify_every=1)


def test_a_connectors_argument_that_does_not_pickle(build, said):
    class Locking(ConnectorV2):
        def __init__(self, *, lock):
            super().__init__()

        def __call__(self, *, batch, **kwargs):
            return batch

    config = brief().env_runners(env_to_module_connector=lambda *_: Locking(lock=threading.Lock()))
    assert_goes_on_unchecked(build(config, verify_every=1), said, "cannot be saved")


def test_tables_and_proxies_are_compared(build):
    class Settings(dict):
        __getattr__ = dict.__getitem__

    if sys.version_info < (3, 11):  # whose pickle would look for this method among the items
        Settings.__getstate__ = lambda self: None

    class Proxy:
        def __init__(self):
            self.inner = {}

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Holding(RLlibCallback):
        def __init__(self):
            self.settings, self.proxy = Settings(a=1), Proxy()
            self.table = pandas.DataFrame({"return": [0.0, 0.0]})

    algorithm = build(brief().callbacks(Holding), 1, save_attributes="listed")
    report = rc.verify(algorithm)
    assert report.ok and report.complete and not report.notes, report
    algorithm.callbacks[-1].table.iloc[0] = 1.0
    assert [note.path for note in rc.verify(algorithm).notes] == [
        "algorithm/callbacks/Holding/table"
    ]


def test_code_that_tosses_a_coin_is_no_alarm(build, monkeypatch):
    """The twin's toss alone is heads, until the fourth run on a copy of the live side."""

    class Tossing(PPOTorchLearner):
        def compute_loss_for_module(self, **kwargs):
            return super().compute_loss_for_module(**kwargs) * time.thread_time_ns()

    with monkeypatch.context() as patch:
        patch.setattr(time, "thread_time_ns", lambda: 1)
        algorithm = build(brief().training(learner_class=Tossing), 1)
        patch.setattr(time, "thread_time_ns", itertools.cycle([1, 2, 1, 1, 1, 2]).__next__)
        report = rc.verify(algorithm)
    assert report.ok and "disagree" in report.skipped[0], report


class CountingVisits(PPOTorchLearner):
    def build(self):
        super().build()
        self.visits = {}

    def compute_loss_for_module(self, *, batch, **kwargs):
        self.visits[batch["obs"].numpy().tobytes() * 10] = "x\n" * 1000
        return super().compute_loss_for_module(batch=batch, **kwargs) / len(self.visits)


def test_each_line_of_a_report_is_short(build):
    algorithm = build(tiny().training(learner_class=CountingVisits), 1, save_attributes="listed")
    report = rc.verify(algorithm)
    assert report.differences[0].path.startswith("learner/visits/")
    assert len(report.differences[0].path) > 5000 and len(str(report.differences[0])) < 400
    assert max(map(len, str(report).splitlines())) <= 200
