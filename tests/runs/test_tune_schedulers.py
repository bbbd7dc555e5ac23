"""A scheduler decides after `Tuner.restore` as it would have without the interruption."""

import pickle
import signal

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, MedianStoppingRule

import rllib_ckpt as rc

SCHEDULERS = {
    "asha": lambda: ASHAScheduler(max_t=8, grace_period=2, reduction_factor=2),
    "median": lambda: MedianStoppingRule(
        "training_iteration", grace_period=2, min_samples_required=1, min_time_slice=99
    ),
}


class Pays(tune.Trainable):
    """A scheduler sees only results, and an Algorithm takes ten times as long to give them."""

    def step(self):
        return {"env_runners": {"episode_return_mean": self.config["prize"]}}

    def save_checkpoint(self, checkpoint_dir):
        return {"prize": self.config["prize"]}

    def load_checkpoint(self, checkpoint):
        pass

    def reset_config(self, new_config):
        return True


class Interrupt(tune.Callback):
    """Once, when the weak trial has been told to stop and has not yet saved."""

    def __init__(self, mark):
        self.mark = mark

    def on_trial_result(self, *, trial, result, **info):
        if trial.config["prize"] == 1 and result["done"] and not self.mark.exists():
            self.mark.touch()
            signal.raise_signal(signal.SIGINT)


@pytest.mark.ray_version
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_weak_trial_is_still_cut(cluster, tmp_path, name, said):
    scheduler = SCHEDULERS[name]()
    first = tune.Tuner(
        Pays,
        param_space={"prize": tune.grid_search([9, 1, 2])},
        tune_config=tune.TuneConfig(
            metric="env_runners/episode_return_mean",
            mode="max",
            scheduler=scheduler,
            max_concurrent_trials=1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name="search",
            storage_path=str(tmp_path),
            stop={"training_iteration": 5},
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
            callbacks=[rc.TuneCallback(scheduler), Interrupt(tmp_path / "mark")],
        ),
    ).fit()
    assert len(first) == 2
    results = tune.Tuner.restore(str(tmp_path / "search"), Pays).fit()
    ends = {each.config["prize"]: each.metrics["training_iteration"] for each in results}
    assert ends == {9: 5, 1: 2, 2: 2} and not said()
    (state,) = sorted(tmp_path.glob("search/callback-states-*.pkl"))[-1:]
    told = pickle.loads(state.read_bytes())[0]["told"]["results"]
    if name == "median":  # the iteration that was not saved counts once in the mean
        assert sorted(map(len, told.values())) == [2, 2, 4]


def test_a_scheduler_whose_state_would_not_come_back_is_refused():
    with pytest.raises(rc.CheckpointError, match="HyperBandScheduler"):
        rc.TuneCallback(HyperBandScheduler())


def test_a_callback_that_was_pickled_with_only_its_checks_goes_on(said):
    callback = rc.TuneCallback.__new__(rc.TuneCallback)
    callback._checks = {}
    callback = pickle.loads(pickle.dumps(callback))
    callback.set_state(state := {"checks": {"a": []}})
    callback.on_step_begin(iteration=0, trials=[])
    callback.on_trial_result(trial=None, result={})
    assert callback.get_state() == state and not said()
