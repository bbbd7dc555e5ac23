"""`env=None` and `input_=None`: an Algorithm that does without its env, or without its data.

It can still act and be exported. The stand-ins are pickled by value and raise none of our errors,
so that an export opens without this package. Each of the `stacks` puts them into its config.
"""

import glob
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import gymnasium
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.utils import force_list
from ray.tune.registry import registry_contains_input

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import fields_of, name_of
from rllib_ckpt.state.origins import is_ours
from rllib_ckpt.transfer.loading.load_job import Job, records_in

ADVICE = (
    "Pass `input_=...` (--set input_=PATH) with the place of the data, or `input_=None` "
    "(--set input_=null) for an Algorithm without data, which can do all but train."
)
Spaces = tuple[Any, Any]  # of observations and of actions


def forget_stand_ins(job: Job) -> None:
    """Turns the stand-ins that an earlier load has left in the config back into its overrides."""
    checkpoint = job.checkpoint
    for key, setting in [("env", "env"), ("input_", "input_"), ("offline_data_class", "input_")]:
        name = name_of(checkpoint.saved_config.get(key))
        # Their module has changed over time. The env that a migration makes is a real one.
        if is_ours(name) and (key != "env" or name.endswith(".NoEnv")):
            job.overrides.setdefault(setting, None)
            checkpoint.config[key] = job.overrides.get(key)


def first_known(config: AlgorithmConfig, given: Spaces, saved: Spaces) -> Spaces:
    """Returns for each space the `given` one, or else the `saved` one, or else the config's."""
    found = []
    for choices in zip(given, saved, (config.observation_space, config.action_space), strict=True):
        known = [space for space in choices if space is not None and not records_in(space)]
        if not known:
            raise UsageError(
                "env=None needs the env's spaces, which the checkpoint does not hold. Pass "
                "`observation_space=...` and `action_space=...`, or `env=...`."
            )
        found.append(known[0])
    return found[0], found[1]


def stop_sampling(job: Job, config: AlgorithmConfig, needs_env: bool) -> None:
    """Turns off what would sample the env. `needs_env` is whether the runners learn from one."""
    job.notes.append("it has the saved spaces and no environment")
    idle: dict[str, object] = {"num_env_runners": 0} if needs_env else {}
    evaluation = fields_of(config.evaluation_config)
    evaluates_in_env = evaluation.get("input_") == "sampler" or (
        needs_env and "input_" not in evaluation
    )
    if evaluates_in_env and not evaluation.get("env"):
        idle |= {"evaluation_interval": None, "evaluation_num_env_runners": 0}
    for key, value in idle.items():
        if key not in job.overrides and config[key] != value:
            job.notes.append(f"as there is no environment, changed {key}: {config[key]} -> {value}")
            config[key] = value


def env_stand_in(observations: Any, actions: Any, is_multi_agent: bool) -> type:
    """Returns an env class that has these spaces and cannot be reset."""
    base: Any = MultiAgentEnv if is_multi_agent else gymnasium.Env

    class NoEnv(base):
        def __init__(self, config: object = None) -> None:
            super().__init__()
            if is_multi_agent and isinstance(observations, Mapping):
                self.observation_spaces, self.action_spaces = dict(observations), dict(actions)
                self.agents = self.possible_agents = list(observations)
            else:
                self.observation_space, self.action_space = observations, actions

        def reset(self, *, seed: int | None = None, options: object = None) -> NoReturn:
            raise RuntimeError(
                "This algorithm was loaded with env=None, so it cannot sample. "
                "Pass `env=...` to `load_algorithm`."
            )

    return NoEnv


def require_data(config: AlgorithmConfig, is_reader: Callable[[str], bool] | None = None) -> None:
    """Refuses data that is gone. Only what lies on this machine can be looked for unread.

    Args:
        is_reader: Tells any further text that names a reader of data, and so is no path.
    """
    sources = {"input_": paths_in(config.input_, config.input_config)}
    if config.evaluation_interval or getattr(config, "offline_evaluation_interval", None):
        evaluation = fields_of(config.evaluation_config)
        details = evaluation.get("input_config", config.input_config)
        sources["evaluation_config's input_"] = paths_in(evaluation.get("input_"), details)
    for setting, paths in sources.items():
        for path in paths:
            if "://" in path or config.input_filesystem or path == "sampler":
                continue
            if registry_contains_input(path) or (is_reader and is_reader(path)):
                continue
            path = os.path.expanduser(path)
            found = [path] if os.path.exists(path) else glob.glob(path)
            if not any(os.path.isfile(each) or os.listdir(each) for each in found):
                raise UsageError(f"The run's {setting} is {path!r}, and there is no data. {ADVICE}")


def paths_in(source: Any, details: object) -> list[str]:
    """Returns the paths and names in an `input_`, whose `input_config` is `details`."""
    if source == "dataset":
        source = fields_of(details).get("paths")
    listed = list(source) if isinstance(source, dict) else force_list(source)  # a dict mixes them
    return [each for each in listed if isinstance(each, str)]


def stop_reading(job: Job, config: AlgorithmConfig, idle: dict[str, Any]) -> None:
    """Turns off what would read data, with the stack's own `idle` settings."""
    if job.checkpoint.saved_config.get("input_", "sampler") == "sampler":
        raise UsageError("input_=None is for an offline run, and this one samples its env.")
    idle = {"offline_evaluation_interval": None, "num_offline_eval_runners": 0, **idle}
    for key in idle.keys() & vars(config).keys() - job.overrides.keys():
        config[key] = idle[key]
    job.notes.append("it has no data, so it cannot train or evaluate on data")


def data_stand_in(base: Any) -> type:
    """Returns a subclass of a reader of offline data that has none."""

    class NoData(base):
        def __init__(self, *unused: object) -> None:
            pass

        def next(self, *unused: object, **also_unused: object) -> NoReturn:
            raise RuntimeError(
                "This algorithm was loaded with input_=None, so it cannot train. "
                "Pass `input_=...` to `load_algorithm`."
            )

        sample = next  # as the new stack calls it

    return NoData
