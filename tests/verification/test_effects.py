"""What the user's code does outside its objects happens once, in training, and not in a check."""

import logging
import os
import shutil
import sqlite3
import threading
from pathlib import Path
from shutil import rmtree

import pytest
import ray
import torch
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner

import rllib_ckpt as rc
from tests.configs import brief, learner_of
from tests.verification.test_twin import Tally
from tests.verification.verdicts import assert_green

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


class KeepingTwo(PPO):
    def setup(self, config):
        super().setup(config)
        self.archived = []

    def save_checkpoint(self, checkpoint_dir):
        super().save_checkpoint(checkpoint_dir)
        Path(checkpoint_dir, "extra.txt").write_text("extra")
        self.archived.append(Path(self.config.custom_folder, f"archive_{self.iteration}"))
        self.archived[-1].write_text("saved")
        if len(self.archived) > 2:
            self.archived.pop(0).unlink()

    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        assert Path(checkpoint_dir, "extra.txt").read_text() == "extra"


def test_a_checks_save_does_not_count_as_one_of_the_users(build, tmp_path):
    (config := brief(custom_folder=str(tmp_path))).algo_class = KeepingTwo
    algorithm = build(config, verify_every=1)
    algorithm.save(tmp_path / "checkpoint")
    for _ in range(3):
        assert_green(algorithm.train())
    assert list(tmp_path.glob("archive_*")) == algorithm.archived == [tmp_path / "archive_0"]


events = []


class Watching(PPOTorchLearner):
    def compute_loss_for_module(self, **kwargs):
        self.metrics.log_value("events", len(events))
        return super().compute_loss_for_module(**kwargs)


def test_what_another_thread_writes_to_a_global_is_not_lost(build):
    algorithm = build(brief().training(learner_class=Watching), 1)
    stop = threading.Event()

    def monitor():
        number = 0
        while not stop.wait(0.001):
            events.append(number)
            number += 1

    (thread := threading.Thread(target=monitor)).start()
    try:
        assert rc.verify(algorithm).complete
    finally:
        stop.set()
        thread.join()
    assert events and events == list(range(len(events)))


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
