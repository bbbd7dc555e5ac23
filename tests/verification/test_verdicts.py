"""Same, different, and not checked: only evidence that the checkpoint is wrong raises."""

import json
import resource
import tempfile

import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from rllib_ckpt.cli.loop import line
from rllib_ckpt.rllib import compat, copies
from rllib_ckpt.testing import assert_round_trip
from tests.configs import STACKS, tiny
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
    algorithm = build(tiny("PPO", stack), verify_every=1)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
        assert_goes_on_unchecked(algorithm, said, "No such file", "gone", "TMPDIR", "NOT CHECKED")
        with pytest.raises(AssertionError, match="Nothing could be compared"):
            assert_round_trip(algorithm)
    assert_green(algorithm.train())


def test_a_full_temp_folder(build):
    algorithm, before = build(tiny(), 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
    try:
        report = rc.verify(algorithm)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert report.ok and not report.checked and "File too large" in report.skipped[0]
    assert json.loads(report.to_json())["complete"] is False


def test_too_little_memory(build, said, monkeypatch):
    algorithm = build(tiny(), verify_every=1)
    monkeypatch.setattr(copies, "_ALWAYS_FITS", 1000)
    monkeypatch.setattr(compat, "free_memory", lambda: 10_000)
    assert_goes_on_unchecked(algorithm, said, "too little memory", "verify_every=0")


class Greedy(PPOTorchLearner):
    def set_state(self, state):
        if "rllib_ckpt" in state:
            torch.empty(1 << 60, dtype=torch.uint8)
        super().set_state(state)


def test_an_allocation_that_fails_in_the_twin(build, said):
    algorithm = build(tiny().training(learner_class=Greedy), verify_every=1)
    assert_goes_on_unchecked(algorithm, said, "the restore", "too little memory")


class Generating(PPOTorchLearner):
    def build(self):
        super().build()
        self.weights = (0.9**step for step in range(1000))

    def compute_loss_for_module(self, **kwargs):
        return super().compute_loss_for_module(**kwargs) * next(self.weights)


def test_an_object_that_cannot_be_copied(build, said):
    algorithm = build(tiny().training(learner_class=Generating), verify_every=1)
    assert_goes_on_unchecked(algorithm, said, "learner/weights", "generator cannot be copied")
    with pytest.warns(UserWarning, match="NOT COMPLETE"):
        assert_round_trip(algorithm)


def test_a_run_that_stock_cannot_save_either(build, said, tmp_path):
    class Printing(RLlibCallback):
        def on_algorithm_init(self, **kwargs):
            Printing.log = open(tmp_path / "log", "w")  # noqa: SIM115

    algorithm = build(tiny().callbacks(Printing), verify_every=1)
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
    (config := tiny()).algo_class = ReadingItsEnv
    assert_goes_on_unchecked(build(config, verify_every=1), said, "the restore", "needs the env")
    (config := tiny()).algo_class = ReadingTooMuch
    with pytest.raises(rc.CheckpointError, match=r"(?s)restore: expected no error.*never_written"):
        build(config, 1, verify_every=1)


class CountingVisits(PPOTorchLearner):
    def build(self):
        super().build()
        self.visits = {}

    def compute_loss_for_module(self, *, batch, **kwargs):
        self.visits[batch["obs"].numpy().tobytes() * 10] = "x\n" * 1000
        return super().compute_loss_for_module(batch=batch, **kwargs) / len(self.visits)


def test_each_line_of_a_report_is_short(build):
    algorithm = build(tiny().training(learner_class=CountingVisits), 1)
    report = rc.verify(algorithm)
    assert report.differences[0].path.startswith("learner/visits/")
    assert len(report.differences[0].path) > 5000 and len(str(report.differences[0])) < 400
    assert max(map(len, str(report).splitlines())) <= 200
