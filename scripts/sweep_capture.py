"""Run an example script up to the point where it would train, and take its config."""

import math
import sys
import types
from typing import Any
from unittest import mock

import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.registry import get_trainable_cls
from ray.tune.search.variant_generator import generate_variants
from sweep_catalog import Example, path_of


class _Captured(BaseException):
    """Ends the script, past any `except Exception` of its own."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self.config = config


def capture(example: Example) -> AlgorithmConfig:
    """The shrunk config that the script gives to `Tuner`, or builds. Ray has to be running."""
    real_tuner, real_build = tune.Tuner, AlgorithmConfig.build_algo
    runs = 0

    def stop_if_wanted(config: AlgorithmConfig) -> None:
        nonlocal runs
        runs += 1
        if runs > example.earlier_runs:
            raise _Captured(config)

    def tuner(trainable: Any, *, param_space: Any, **kwargs: Any) -> tune.Tuner:
        if isinstance(trainable, types.FunctionType):
            trainable(param_space)  # it builds an Algorithm itself
        config = _config_of(trainable, param_space)
        stop_if_wanted(config)
        kwargs["run_config"].stop = {"training_iteration": 1}
        return real_tuner(trainable, param_space=_shrunk(config, example), **kwargs)

    def build(config: AlgorithmConfig) -> Algorithm:
        stop_if_wanted(config)
        algorithm = real_build(_shrunk(config, example))
        # The script would train this one for minutes, until it reaches some return.
        result = algorithm.train()
        result["env_runners"]["episode_return_mean"] = math.inf
        algorithm.train = lambda: result
        return algorithm

    with (
        mock.patch.object(tune, "Tuner", tuner),
        mock.patch.object(AlgorithmConfig, "build_algo", build),
        mock.patch.object(ray, "init"),
        mock.patch.object(ray, "shutdown"),
    ):
        try:
            _run_as_main(example)
        except _Captured as captured:
            return _shrunk(captured.config, example)
    raise RuntimeError("The script ended without training an Algorithm.")


def _run_as_main(example: Example) -> None:
    # Unlike with runpy, the script stays `__main__` afterwards, as it does in its user's process.
    path = path_of(example.script)
    main = types.ModuleType("__main__")
    main.__file__ = str(path)
    sys.modules["__main__"] = main
    sys.argv = [str(path), *example.arguments]
    exec(compile(path.read_text(), path, "exec"), vars(main))


def _config_of(trainable: Any, param_space: Any) -> AlgorithmConfig:
    if isinstance(trainable, str):
        trainable = get_trainable_cls(trainable)
    if isinstance(param_space, AlgorithmConfig):
        config = param_space
    else:
        config = trainable.get_default_config().update_from_dict(param_space)
    config.algo_class = trainable
    chosen, _ = next(generate_variants(dict(vars(config)), random_state=0))
    for (setting, *keys), value in chosen.items():
        if keys:
            raise NotImplementedError(f"A search space is nested in {setting}.")
        setattr(config, setting, value)
    return config


def _shrunk(config: AlgorithmConfig, example: Example) -> AlgorithmConfig:
    config = config.copy(copy_frozen=False)
    actors = 1 if example.remote else 0
    limits = {
        "num_env_runners": actors,
        "evaluation_num_env_runners": actors,
        "num_learners": actors,
        "num_aggregator_actors_per_learner": actors,
        "num_gpus_per_learner": 0,
        "num_envs_per_env_runner": 2,
        "train_batch_size": example.batch,
        "_train_batch_size_per_learner": example.batch,
        "minibatch_size": example.batch // 2,
        "num_epochs": 1,
        "evaluation_duration": 1,
    }
    for setting, limit in limits.items():
        value = getattr(config, setting)
        if isinstance(value, int | float) and value > limit:
            setattr(config, setting, limit)
    if config.min_time_s_per_iteration:
        # An asynchronous iteration that is merely short could end before anything is learned.
        config.min_time_s_per_iteration = 0
        config.min_train_timesteps_per_iteration = example.batch
    if example.league:
        # Stock's `get_rewards`, which the callbacks call, fails on some games that were cut in two.
        config.batch_mode = "complete_episodes"
    if not config.evaluation_num_env_runners:
        config.evaluation_parallel_to_training = False
    return config
