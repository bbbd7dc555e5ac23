"""Tune experiments with a damaged checkpoint, or with damage to Tune's own files."""

import os
import shutil
from pathlib import Path

import pytest
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from tests.cli.test_train import run
from tests.configs import tiny
from tests.scenarios.test_tuning import assert_ends_as_uninterrupted

slow = pytest.mark.slow


class Vandal(RLlibCallback):
    """Damages the newest checkpoint in iteration 3, and fails the trial."""

    def on_train_result(self, *, algorithm, **kwargs):
        mark = Path(algorithm.config.custom_mark)
        if algorithm.iteration == 3 and not mark.exists():
            mark.touch()
            newest = Path(algorithm._storage.trial_fs_path, "checkpoint_000001")
            if mark.name == "deleted":
                shutil.rmtree(newest)
            else:
                os.truncate(max(newest.rglob("*_state.pkl")), 100)
            raise RuntimeError("crash")


class Heard(tune.Callback):
    """`result.json` may lack some: a retry puts back the copy that Tune last synced."""

    def __init__(self):
        self.iterations = []

    def on_trial_result(self, result, **info):
        self.iterations.append(result["training_iteration"])


def tuner_of(trainable, config, folder, iterations, **options):
    stop, every = {"training_iteration": iterations}, tune.CheckpointConfig(checkpoint_frequency=1)
    where = tune.RunConfig(
        "e", str(folder), stop=stop, checkpoint_config=every, verbose=0, **options
    )
    return tune.Tuner(trainable, param_space=config, run_config=where)


@pytest.mark.ray_version
@pytest.mark.parametrize(
    "stack, by_name, damage",
    [
        ("new", False, "cut"),
        ("old", True, "cut"),
        pytest.param("old", False, "deleted", marks=slow),
        pytest.param("new", True, "cut", marks=slow),
    ],
)
def test_a_trial_goes_on_from_its_newest_good_one(build, tmp_path, said, stack, by_name, damage):
    config = tiny("PPO", stack, custom_mark=str(tmp_path / damage)).callbacks(Vandal)
    config = rc.enable(config, verify_every=0, exact_resume=True)
    callbacks = [rc.TuneCallback(), heard := Heard()]
    options = {"failure_config": tune.FailureConfig(1), "callbacks": callbacks}
    trainable = "PPO" if by_name else config.algo_class
    (result,) = tuner_of(trainable, config, tmp_path, 4, **options).fit()
    assert result.error is None
    assert heard.iterations == [1, 2, 2, 3, 4]
    assert sum("checkpoint_000000, at iteration 1" in message for message in said()) == 1
    assert_ends_as_uninterrupted(build, config, result.path, 4)


@pytest.mark.ray_version
def test_verify_reports_tunes_own_files_with_advice_that_works(cluster, tmp_path):
    config, folder = rc.enable(tiny(), verify_every=0), tmp_path / "e"
    tuner_of(config.algo_class, config, tmp_path, 1).fit()
    assert rc.verify(folder).ok

    def restores():
        (result,) = tune.Tuner.restore(str(folder), config.algo_class, param_space=config).fit()
        return result.metrics["training_iteration"] == 1 and rc.verify(folder).ok

    for size in (100, 0):
        os.truncate(folder / "tuner.pkl", size)
        code, text = run("verify", tmp_path)
        assert code == 1 and "e/tuner.pkl: expected" in text and "same Tuner again" in text
    assert "load_algorithm`)" in " ".join(text.split()) and "Newest good checkpoint" in text
    assert rc.verify(next(folder.glob("PPO*"))).ok
    tuner_of(config.algo_class, config, tmp_path, 1)
    assert restores()

    for pattern in ("experiment_state-{}.json", "basic-variant-state-{}.json"):
        whole = max(folder.glob(pattern.format("*"))).read_bytes()
        (cut := folder / pattern.format("2999")).write_bytes(whole[: len(whole) // 2])
        (difference,) = rc.verify(folder).differences
        assert difference.path == cut.name and "delete it" in difference.detail
        cut.unlink()
    for state in folder.glob("experiment_state-*"):
        state.write_text("")
    (difference,) = rc.verify(folder).differences
    assert "delete" not in difference.detail and "load_algorithm" in difference.detail

    text = run("inspect", folder)[1]
    assert len(text.splitlines()) <= 25 and "of Ray's" in text, text
    assert len(rc.inspect(folder)["imports"]) > 100
