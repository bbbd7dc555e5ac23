"""What the user's code does outside its objects happens once, in training, and not in a check."""

import contextlib
import ctypes
import logging
import os
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path
from shutil import rmtree

import pyarrow
import pytest
import ray
import torch
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner

import rllib_ckpt as rc
from rllib_ckpt.testing import assert_round_trip
from tests.configs import STACKS, brief, learner_of
from tests.verification.faults import PenaltyLearner
from tests.verification.test_twin import Tally
from tests.verification.verdicts import assert_green, assert_passed

log = logging.getLogger("the_users_own")


def count(calls=[]):  # noqa: B006
    calls.append(None)
    return len(calls)


class Busy(PPOTorchLearner):
    def build(self):
        super().build()
        self.snapshots = []

    def compute_loss_for_module(self, **kwargs):
        folder = Path(self.config.custom_folder)
        log.warning("update")
        torch.save(self.module["default_policy"].state_dict(), folder / "latest.pt")
        self.snapshots.append(folder / f"snapshot_{count()}")
        self.snapshots[-1].mkdir()
        if len(self.snapshots) > 2:
            rmtree(self.snapshots.pop(0))
        (folder / "draft").write_text(self.snapshots[-1].name)
        os.replace(folder / "draft", folder / "newest")
        with sqlite3.connect(folder / "rows.db") as database:
            database.execute("create table if not exists updates(x)")
            database.execute("insert into updates values (1)")
        return super().compute_loss_for_module(**kwargs)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.ray_version
def test_files_folders_databases_and_logs_stay_as_they_are(build, tmp_path, caplog):
    algorithm = build(brief(custom_folder=str(tmp_path)).training(learner_class=Busy), 1)
    before, calls, functions = contents(tmp_path), count(), (open, os.remove, shutil.rmtree)
    caplog.clear()
    report = rc.verify(algorithm)
    assert report.ok and report.complete, report
    assert contents(tmp_path) == before and count() == calls + 1
    assert "update" not in caplog.messages and functions == (open, os.remove, shutil.rmtree)


class Escaping(PPOTorchLearner):
    def compute_loss_for_module(self, **kwargs):
        with contextlib.suppress(OSError):
            ESCAPES[self.config.custom_escape](Path(self.config.custom_folder, "file"))
        return super().compute_loss_for_module(**kwargs)


ESCAPES = {
    "descriptor": lambda file: os.close(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)),
    "program": lambda file: subprocess.run(["touch", file], check=True),
    "native": lambda file: pyarrow.OSFile(str(file), "w").close(),
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_other_ways_to_a_file_are_refused(build, tmp_path, escape):
    if escape == "native" and ctypes.CDLL(None).syscall(444, None, 0, 1) < 1:
        pytest.skip("this kernel has no Landlock")
    config = brief(custom_folder=str(tmp_path), custom_escape=escape)
    algorithm = build(config.training(learner_class=Escaping), 1)
    (tmp_path / "file").unlink()
    assert_passed(rc.verify(algorithm))
    assert not list(tmp_path.iterdir())


class KeepingTwo(PPO):
    def setup(self, config):
        super().setup(config)
        self.archived = []

    def save_checkpoint(self, checkpoint_dir):
        self.archived.append(Path(self.config.custom_folder, f"archive_{self.iteration}"))
        super().save_checkpoint(checkpoint_dir)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "extra.txt").write_text("extra")
            shutil.copy(Path(folder, "extra.txt"), checkpoint_dir)
        self.archived[-1].write_text("saved")

    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(Path(checkpoint_dir, self.config.custom_file), folder)
            assert Path(folder, "extra.txt").read_text() == "extra"


@pytest.mark.parametrize("stack", STACKS)
def test_the_users_save_checkpoint_runs_and_is_checked_on_real_saves(build, stack, tmp_path, said):
    def trained(file):
        config = brief("PPO", stack, custom_folder=str(tmp_path), custom_file=file)
        config.algo_class = KeepingTwo
        algorithm = build(config, verify_every=1)
        assert_green(algorithm.train())
        return algorithm

    (algorithm := trained("extra.txt")).save(tmp_path / "good")
    assert_green(algorithm.train())
    assert list(tmp_path.glob("archive_*")) == algorithm.archived == [tmp_path / "archive_1"]
    assert said() == [] and "save_checkpoint" in rc.verify(algorithm).skipped[0]
    algorithm = trained("misspelt.txt")
    with pytest.raises(rc.CheckpointError, match=r"(?s)restore: expected no error.*misspelt"):
        algorithm.save(tmp_path / "bad")
    with pytest.raises(AssertionError, match="misspelt"):
        assert_round_trip(algorithm)


class SavingByHand(PPO):
    def save_checkpoint(self, checkpoint_dir):
        super().save_checkpoint(checkpoint_dir)
        Path(checkpoint_dir, "penalty").write_text(str(learner_of(self).penalty))

    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        learner_of(self).penalty = float(Path(checkpoint_dir, "penalty").read_text())


def test_what_only_a_real_save_holds_is_no_alarm(build, tmp_path):
    (config := brief().training(learner_class=PenaltyLearner)).algo_class = SavingByHand
    algorithm = build(config, verify_every=1, save_attributes="listed")
    check = algorithm.train()["checkpoint_check"]
    assert check["ok"] and "learner/penalty" in check["first_skipped"]
    algorithm.save(tmp_path)


class CountingSaves(PPO):
    checkpoint_attributes = ("saves",)

    def setup(self, config):
        super().setup(config)
        self.saves = []

    def get_state(self, *args, **kwargs):
        state = super().get_state(*args, **kwargs)
        self.saves.append(self.iteration)
        return state


def test_a_check_does_not_count_as_a_call_of_the_users_get_state(build):
    (config := brief()).algo_class = CountingSaves
    assert_green((algorithm := build(config, verify_every=1)).train())
    assert algorithm.saves == []


class Asking(PPOTorchLearner):
    def build(self):
        super().build()
        self.tally = Tally.options(name="asked").remote()

    def compute_loss_for_module(self, **kwargs):
        ray.get(ray.get_actor("asked").add.remote(1))
        return super().compute_loss_for_module(**kwargs)


@pytest.mark.slow
def test_an_actor_that_is_found_by_its_name_is_not_called(build):
    algorithm = build(brief().training(learner_class=Asking), 1)
    tally = learner_of(algorithm).tally
    before, report = ray.get(tally.add.remote(0)), rc.verify(algorithm)
    assert report.ok and "named actor" in report.skipped[0]
    assert ray.get(tally.add.remote(0)) == before
    ray.kill(tally)


class Announcing(PPO):
    def save(self, *args, **kwargs):
        log.warning("saving")
        return super().save(*args, **kwargs)


def test_an_override_with_no_reader_of_its_own_hides_no_fault(build):
    (config := brief().training(learner_class=PenaltyLearner)).algo_class = Announcing
    assert not rc.verify(build(config, 1, save_attributes="listed")).ok
