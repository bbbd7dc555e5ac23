"""Population based training for `rllib-ckpt train`."""

import os
import signal
import threading
from typing import Any

from ray import tune
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.schedulers import PopulationBasedTraining

from rllib_ckpt.api.tune import TuneCallback
from rllib_ckpt.cli.loop import console, line, say, taken
from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.storage.location import Location

_RETURN = "env_runners/episode_return_mean"


class _Progress(tune.Callback):
    def on_trial_result(self, *, trial: Any, result: dict[str, Any], **info: Any) -> None:
        console.print(line(result, f"{trial.trial_id}  "))


class Scheduler(PopulationBasedTraining):
    """Stock's ends a trial early, without an error, if it is exploited in the middle of a save."""

    def _exploit(self, tune_controller: Any, trial: Any, trial_to_clone: Any) -> None:
        trial.temporary_state.saving_to = None  # or Tune notes "stop after the next save"
        super()._exploit(tune_controller, trial, trial_to_clone)


def starting_point(folder: Location, resume: bool) -> Location | None:
    started = tune.Tuner.can_restore(folder.path, folder.fs)
    if started and not resume:
        raise taken(folder)
    if resume and not started:
        raise UsageError(f"{folder} holds no PBT run to resume.")
    return folder if resume else None


def train(
    config: AlgorithmConfig,
    run: dict[str, Any],
    folder: Location,
    start: Location | None,
    stop: threading.Event,
) -> None:
    if stop.is_set():
        return
    names.require(names.FOR_TOOLS)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Tune saves its state on Ctrl-C
    os.environ.setdefault("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")  # as for `require_attrs`
    results = _tuner(config, run, folder, start).fit()
    if errors := results.errors:
        cause = getattr(errors[0], "cause", errors[0])
        raise CheckpointError(*f"A trial failed: {cause}".split("\n"))
    say(f"The trials are in {folder}")


def _tuner(
    config: AlgorithmConfig, run: dict[str, Any], folder: Location, start: Location | None
) -> Any:
    pbt = run["pbt"]
    if start is not None:
        tuner: Any = tune.Tuner.restore(
            folder.path, config.algo_class, resume_errored=True, storage_filesystem=folder.fs
        )
        last = tuner._local_tuner.get_run_config().stop["training_iteration"]
        if last != run["iterations"]:
            raise UsageError(f"Tune cannot move the end of a PBT run. Give --iterations {last}.")
        return tuner
    space = config.to_dict()
    space.update({key: tune.choice(values) for key, values in pbt["mutations"].items()})
    scheduler = Scheduler(
        time_attr="training_iteration",
        perturbation_interval=pbt["perturbation_interval"],
        hyperparam_mutations=pbt["mutations"],
        quantile_fraction=0.5,
        require_attrs=False,  # there is no return until an episode has ended
        synch=True,
    )
    return tune.Tuner(
        config.algo_class,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric=_RETURN,
            mode="max",
            scheduler=scheduler,
            num_samples=pbt["trials"],
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=folder.name,
            storage_path=folder.parent.path,
            storage_filesystem=folder.fs,
            stop={"training_iteration": run["iterations"]},
            checkpoint_config=tune.CheckpointConfig(
                checkpoint_frequency=run["checkpoint_every"], checkpoint_at_end=True
            ),
            callbacks=[_Progress(), TuneCallback()],
            verbose=0,
        ),
    )
