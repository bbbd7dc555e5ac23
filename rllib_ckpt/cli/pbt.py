"""Population based training for `rllib-ckpt train`."""

import os
import signal
from types import FrameType
from typing import Any

from ray import tune
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.schedulers import PopulationBasedTraining

from rllib_ckpt.cli.loop import console, line, say
from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.catalog import experiments
from rllib_ckpt.reading.releases import results
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.runs import limits
from rllib_ckpt.runs.stopping import OTHER_SIGNALS, Stop
from rllib_ckpt.runs.tune import TuneCallback
from rllib_ckpt.storage.location import Location


class _AsCtrlC:
    """Passes a signal on to Tune's own handler of Ctrl-C, which saves the experiment's state."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.stop.note(number)
        if self.stop.is_urgent or signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            raise self.stop.exit()
        signal.raise_signal(signal.SIGINT)


class _Progress(tune.Callback):
    def on_step_begin(self, **info: Any) -> None:
        # Tune has taken SIGUSR1 by now, and would end with the exit code of a finished run.
        if isinstance(handler := signal.getsignal(signal.SIGTERM), _AsCtrlC):
            for number in OTHER_SIGNALS:
                signal.signal(number, handler)

    def on_trial_result(self, *, trial: Any, result: dict[str, Any], **info: Any) -> None:
        console.print(line(result, f"{trial.trial_id}  "))


class Budget(tune.Stopper):
    """A `Run`'s limits, for each trial. A metric that cannot appear ends them all."""

    def __init__(self, ends: results.Numbers, config: AlgorithmConfig) -> None:
        self.ends = ends
        self.error: UsageError | None = None
        self._watch = limits.Watch(dict.fromkeys(ends, ("stop", 0)), config)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._watch.see(numbers := results.numbers(result))
        is_last = bool(limits.reached(self.ends, numbers))
        self.error = self.error or self._watch.error(result[results.ITERATION], (), is_last)
        return is_last or self.error is not None

    def stop_all(self) -> bool:
        return False  # which would end the trials without a save


class Scheduler(PopulationBasedTraining):
    """Mends stock's PBT, which silently ends a trial that is exploited in the middle of a save."""

    def _exploit(self, tune_controller: Any, trial: Any, trial_to_clone: Any) -> None:
        trial.temporary_state.saving_to = None  # or Tune notes "stop after the next save"
        super()._exploit(tune_controller, trial, trial_to_clone)


def holds_run(folder: Location) -> bool:
    return tune.Tuner.can_restore(folder.path, folder.fs)


def train(
    config: AlgorithmConfig, run: dict[str, Any], folder: Location, resume: bool, stop: Stop
) -> None:
    if stop.number is not None:
        raise stop.exit()
    versions.require(versions.FOR_TOOLS)
    os.environ.setdefault("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")  # as for `require_attrs`
    is_started = resume and holds_run(folder)
    if resume and not is_started:
        say(f"Starting afresh, as {folder} holds no PBT run.")
    elif is_started and (damage := experiments.damage(folder)):
        raise CheckpointError(f"{folder} cannot be resumed:", *map(str, damage))
    tuner = _tuner(config, run, folder, is_started)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _AsCtrlC(stop))
    trials = tuner.fit()
    if stop.number is not None:
        say(f"Stopped. The trials' last checkpoints stand in {folder}")
        raise stop.exit()
    if errors := trials.errors:
        cause = getattr(errors[0], "cause", errors[0])
        raise CheckpointError(*f"A trial failed: {cause}".split("\n"))
    if missing := getattr(tuner._local_tuner.get_run_config().stop, "error", None):
        raise UsageError(*missing.args, f"The trials are saved in {folder}")
    say(f"The trials are in {folder}")


def _tuner(config: AlgorithmConfig, run: dict[str, Any], folder: Location, is_started: bool) -> Any:
    pbt, ends = run["pbt"], {results.ITERATION: run["iterations"], **run["stop"]}
    if is_started:
        tuner: Any = tune.Tuner.restore(
            folder.path, config.algo_class, resume_errored=True, storage_filesystem=folder.fs
        )
        stored = tuner._local_tuner.get_run_config().stop
        if (first := dict(getattr(stored, "ends", stored))) != ends:
            raise UsageError(
                "Tune cannot move the end of a PBT run. Give "
                f"--iterations {first.pop(results.ITERATION)}, and `stop: {first}`."
            )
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
            metric=results.RETURN,
            mode="max",
            scheduler=scheduler,
            num_samples=pbt["trials"],
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=folder.name,
            storage_path=folder.parent.path,
            storage_filesystem=folder.fs,
            stop=Budget(ends, config),
            checkpoint_config=tune.CheckpointConfig(
                checkpoint_frequency=run["checkpoint_every"], checkpoint_at_end=True
            ),
            callbacks=[_Progress(), TuneCallback()],
            verbose=0,
        ),
    )
