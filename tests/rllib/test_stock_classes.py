"""An enabled config that is given to a class without our mixin, and Tune's registry."""

import json
from pathlib import Path

import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO
from ray.tune.experiment import Experiment
from ray.tune.registry import get_trainable_cls

import rllib_ckpt as rc
from tests.configs import STACKS, same, tiny, weights_of
from tests.rllib.test_enabling import MyLearner, MyPPO
from tests.scenarios.test_tuning import Mishap, assert_ends_as_uninterrupted, summary_in
from tests.verification.verdicts import assert_green


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("cls", [PPO, MyPPO])
def test_a_stock_class_gets_the_guarantees(build, stack, cls, tmp_path, said):
    config = rc.enable(tiny("PPO", stack, "filter"), exact_resume=True)
    saved, resumed = cls(config=config.to_dict()), cls(config=config)
    assert_green(saved.train())
    saved.save(tmp_path)
    assert (tmp_path / "rllib_ckpt.json").exists() and rc.verify(tmp_path).ok
    saved.train()
    resumed.restore(tmp_path)
    assert_green(resumed.train())
    assert same(weights_of(resumed), weights_of(saved))
    rebuilt = Algorithm.from_checkpoint(str(tmp_path))
    assert isinstance(rebuilt, cls) and isinstance(rebuilt, rc.AlgorithmMixin)
    assert all("note: algorithm/note" in warning for warning in said())
    assert bool(said()) == (cls is MyPPO)
    build(config).restore(tmp_path)
    for algorithm in (saved, resumed, rebuilt):
        algorithm.stop()


def test_a_dict_that_lost_our_learner_is_refused(cluster):
    with pytest.raises(rc.CheckpointError, match=r"MyLearner lacks our mixin.*Call `enable` last"):
        PPO(config=rc.enable(tiny()).to_dict() | {"_learner_class": MyLearner})


@pytest.mark.slow
@pytest.mark.parametrize("stack, trainable", [("new", "PPO"), ("old", MyPPO)])
def test_tune_with_a_stock_class(build, stack, trainable, tmp_path):
    config = tiny("PPO", stack, custom_mark=str(tmp_path / "crash")).callbacks(Mishap)
    config = rc.enable(config, exact_resume=True)
    run = tune.RunConfig(
        name="experiment",
        storage_path=str(tmp_path),
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=1),
        callbacks=[rc.TuneCallback()],
        verbose=0,
    )
    (result,) = tune.Tuner(trainable, param_space=config, run_config=run).fit()
    assert result.error is None and (tmp_path / "crash").exists()
    assert_ends_as_uninterrupted(build, config, result.path, 4)
    summary = summary_in(tmp_path)
    (trial,) = summary["trials"].values()
    assert [c["iteration"] for c in trial["checks"] if c["kind"] == "saved"] == [1, 2, 3, 4]
    assert summary["ok"] and summary["complete"] and rc.verify(result.path).ok
    files = json.loads(Path(result.checkpoint.path, "rllib_ckpt.json").read_text())["files"]
    assert ("note.txt" in files) == (trainable is MyPPO)


@pytest.mark.ray_version
def test_tunes_registry_keeps_stocks_class(cluster):
    class Mine(rc.PPO):
        pass

    name = Experiment.register_if_needed(rc.enable(tiny()).algo_class)
    assert get_trainable_cls("PPO") is PPO and get_trainable_cls(name) is rc.PPO
    assert Experiment.get_trainable_name(Mine) == "Mine"


@pytest.mark.ray_version
def test_an_experiment_under_the_bare_name_still_restores(cluster, tmp_path):
    run = tune.RunConfig(name="experiment", storage_path=str(tmp_path))
    tune.Tuner("PPO", param_space=rc.enable(tiny()), run_config=run)
    tune.Tuner.restore(str(tmp_path / "experiment"), rc.PPO)
    with pytest.raises(ValueError, match="Invalid `trainable`"):
        tune.Tuner.restore(str(tmp_path / "experiment"), rc.DQN)
