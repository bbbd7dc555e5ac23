"""Real Tune experiments: failures, a killed driver, PBT, and the checks of what trials wrote."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rllib_ckpt as rc
from rllib_ckpt.cli.pbt import Scheduler
from tests.configs import STACKS, optimizer_of, runner_weights, same, tiny, weights_of
from tests.pickled_names import assert_names_are_pinned
from tests.verification import faults
from tests.verification.test_verdicts import Generating

slow = pytest.mark.slow


def tuner(config, folder, iterations, tune_config=None, space=None, **run):
    run = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1), **run}
    return tune.Tuner(
        config.algo_class,
        param_space={**config.to_dict(), **space} if space else config,
        tune_config=tune_config,
        run_config=tune.RunConfig(
            name="experiment",
            storage_path=str(folder),
            stop={"training_iteration": iterations},
            verbose=0,
            **run,
        ),
    )


def summary_in(folder):
    return json.loads((folder / "experiment" / "checkpoint_checks.json").read_text())


def assert_ends_as_uninterrupted(build, config, folder, iterations):
    expected = weights_of(build(config.copy().callbacks(RLlibCallback), iterations))
    (restored := build(config)).restore(folder)
    assert restored.iteration == iterations and same(weights_of(restored), expected)


class Mishap(RLlibCallback):
    """Strikes once, after iteration 3 and before its checkpoint."""

    def on_train_result(self, *, algorithm, **kwargs):
        mark = Path(algorithm.config.custom_mark)
        if algorithm.iteration == 3 and not mark.exists():
            mark.write_text(str(os.getpid()))
            if mark.name == "crash":
                algorithm.save()  # one that Tune's driver does not hear of, as happens under PBT
                os._exit(1)
            time.sleep(600)


def with_mishap(stack, mark):
    config = tiny("DQN", stack, custom_mark=str(mark)).callbacks(Mishap)
    return rc.enable(config, verify_every=2, exact_resume=True)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", ["new", pytest.param("old", marks=slow)])
def test_max_failures_goes_on_exactly(build, stack, tmp_path, capsys):
    config = with_mishap(stack, tmp_path / "crash")
    run = {"failure_config": tune.FailureConfig(max_failures=1), "callbacks": [rc.TuneCallback()]}
    (result,) = tuner(config, tmp_path, 4, **run).fit()
    assert result.error is None and (tmp_path / "crash").exists()
    assert_ends_as_uninterrupted(build, config, result.path, 4)
    (trial,) = summary_in(tmp_path)["trials"].values()
    saved = [check["iteration"] for check in trial["checks"] if check["kind"] == "saved"]
    assert trial["ok"] and saved == [1, 2, 3, 4] and "Checkpoint checks" in capsys.readouterr().out
    assert "checkpoint_check/ok" in result.metrics_dataframe
    assert len(rc.verify(result.path).checkpoints) == 5  # none was written over
    assert_names_are_pinned(tmp_path)


def run_experiment(stack, folder):
    tuner(with_mishap(stack, Path(folder) / "hang"), folder, 5).fit()


@slow
@pytest.mark.parametrize("stack", STACKS)
def test_a_killed_experiment_ends_with_the_uninterrupted_weights(build, stack, tmp_path):
    code = "import ray, sys, tests.scenarios.test_tuning as t; "
    code += "ray.init('local', include_dashboard=False); "
    driver = psutil.Popen(
        [sys.executable, "-c", code + "t.run_experiment(*sys.argv[1:])", stack, tmp_path],
        env={**os.environ, "TUNE_GLOBAL_CHECKPOINT_S": "0"},
        stdout=subprocess.DEVNULL,
    )
    while driver.poll() is None and not (tmp_path / "hang").exists():
        time.sleep(0.2)
    for process in [driver, *driver.children(recursive=True)]:
        process.kill()
    assert driver.wait() == -signal.SIGKILL
    config = with_mishap(stack, tmp_path / "hang")
    (result,) = tune.Tuner.restore(str(tmp_path / "experiment"), config.algo_class).fit()
    assert result.metrics["iterations_since_restore"] < 5
    assert_ends_as_uninterrupted(build, config, result.path, 5)


class Witness(RLlibCallback):
    """Writes down what each iteration began and ended with."""

    def on_checkpoint_loaded(self, *, algorithm, **kwargs):
        groups = algorithm.env_runner_group, algorithm.eval_env_runner_group
        acting = [each for group in groups for each in group.foreach_env_runner(runner_weights)]
        self.loaded = {"weights": weights_of(algorithm), "acting": acting, "lrs": (lrs := [])}
        self.hook = register_optimizer_step_pre_hook(
            lambda optimizer, *_: lrs.append(optimizer.param_groups[0]["lr"])
        )

    def on_train_result(self, *, algorithm, result, **kwargs):
        result["score"] = -algorithm.config.gamma  # which is not mutated, so the donor is known
        seen = {"weights": weights_of(algorithm), "lr": algorithm.config.lr}
        if loaded := vars(self).pop("loaded", None):
            self.hook.remove()
        name = f"{algorithm._storage.trial_dir_name}-{algorithm.iteration}.pt"
        torch.save({**seen, "loaded": loaded}, Path(algorithm.config.custom_folder, name))


@pytest.mark.parametrize(
    "stack, reuse",
    [
        ("new", True),
        *(pytest.param(*c, marks=slow) for c in [("new", False), ("old", True), ("old", False)]),
    ],
)
def test_pbt_exploits_the_weights_and_explores_the_lr(cluster, stack, reuse, tmp_path):
    config = tiny("PPO", stack, "eval", custom_folder=str(tmp_path)).callbacks(Witness)
    scheduler = Scheduler(
        "training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {**config, "lr": 0.125},
        synch=True,
    )
    options = tune.TuneConfig(metric="score", mode="max", scheduler=scheduler, reuse_actors=reuse)
    options.trial_dirname_creator = lambda trial: trial.trial_id[-1]
    space = {"gamma": tune.grid_search([0.5, 0.9])}
    results = tuner(rc.enable(config, verify_every=0), tmp_path, 3, options, space).fit()
    assert not results.errors
    donor, own, exploiter = (torch.load(tmp_path / f"{name}.pt") for name in ("0-2", "1-2", "1-3"))
    loaded = exploiter["loaded"]
    assert same(loaded["weights"], donor["weights"]) and not same(own["weights"], donor["weights"])
    assert len(loaded["acting"]) == 2
    assert all(torch.equal(v, donor["weights"][k]) for w in loaded["acting"] for k, v in w.items())
    assert loaded["lrs"][0] == exploiter["lr"] == 0.125
    assert_names_are_pinned(tmp_path)


class ExploitedWhileSaving(tune.Trainable):
    """The better trial reports its second iteration while the other is saving its own."""

    def step(self):
        saving = Path(self.config["mark"])
        while self.config["score"] and self.iteration == 1 and not saving.exists():
            time.sleep(0.05)
        return {"score": self.config["score"]}

    def save_checkpoint(self, folder):
        if not self.config["score"] and self.iteration == 2:
            Path(self.config["mark"]).touch()
            time.sleep(3)
        return {"iteration": self.iteration}

    def load_checkpoint(self, state):
        pass


@slow
def test_a_trial_that_is_exploited_during_its_save_runs_to_the_end(cluster, tmp_path):
    scheduler = Scheduler("training_iteration", "score", "max", 2, 0, {"lr": [1]}, 0.5, synch=True)
    results = tune.Tuner(
        ExploitedWhileSaving,
        param_space={"score": tune.grid_search([0, 1]), "mark": str(tmp_path / "saving")},
        tune_config=tune.TuneConfig(scheduler=scheduler),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path),
            stop={"training_iteration": 4},
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
            verbose=0,
        ),
    ).fit()
    assert [result.metrics["training_iteration"] for result in results] == [4, 4]


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_a_reused_actor_is_a_new_algorithm(build, stack):
    """Whether Tune finds an actor to reuse depends on timing, so this makes its call."""
    algorithm, config = build(tiny("PPO", stack), 1), rc.enable(tiny("PPO", stack, lr=0.125))
    assert algorithm.reset(config.to_dict()) and algorithm.iteration == 0
    assert same(weights_of(algorithm), weights_of(build(config)))
    assert algorithm.train()["checkpoint_check"]["ok"]
    assert optimizer_of(algorithm).param_groups[0]["lr"] == 0.125


class LateLoss(faults.PenaltyLearner):
    """Sound at the first iteration, which is the only one that the periodic check sees."""

    def after_gradient_based_update(self, *, timesteps):
        super().after_gradient_based_update(timesteps=timesteps)
        self.penalty = 64 / timesteps["num_env_steps_sampled_lifetime"]


@pytest.mark.ray_version
def test_a_bad_checkpoint_fails_its_trial_and_a_good_one_stays(cluster, tmp_path):
    config = rc.enable(
        tiny().training(learner_class=LateLoss), verify_every=100, save_attributes="listed"
    )
    (result,) = tuner(config, tmp_path, 3, callbacks=[rc.TuneCallback()]).fit()
    assert "learner/penalty" in str(result.error)
    summary = summary_in(tmp_path)
    (trial,) = summary["trials"].values()
    assert not summary["ok"] and "learner/penalty" in trial["checks"][-1]["first_difference"]
    assert rc.verify(tmp_path).newest_good == [result.checkpoint.path]
    assert (Path(result.path) / "failed_check" / "report.json").exists()
    assert_names_are_pinned(tmp_path)


@slow
def test_a_check_that_is_not_complete_is_shown_and_ends_no_trial(cluster, tmp_path, capsys):
    config = rc.enable(tiny().training(learner_class=Generating))
    (result,) = tuner(config, tmp_path, 1, callbacks=[rc.TuneCallback()]).fit()
    summary = summary_in(tmp_path)
    assert result.error is None and summary["ok"] and not summary["complete"]
    assert "learner/weights" in capsys.readouterr().out.partition("Checkpoint checks")[2]


@slow
def test_a_summary_that_cannot_be_written_loses_no_checkpoint(cluster, tmp_path):
    (tmp_path / "experiment" / "checkpoint_checks.json").mkdir(parents=True)
    config = rc.enable(tiny(), background=True)
    (result,) = tuner(config, tmp_path, 2, callbacks=[rc.TuneCallback()]).fit()
    report = rc.verify(result.path)
    assert result.error is None and report.ok and len(report.checkpoints) == 2
