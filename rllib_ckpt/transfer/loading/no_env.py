"""`env=None`: an Algorithm with the saved spaces, to act, export or learn from other input."""

from collections.abc import Mapping
from typing import Any, NoReturn

import gymnasium
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.loading.job import Job, records_in

_Spaces = tuple[Any, Any]  # of observations and of actions


def use_saved_spaces(job: Job, config: AlgorithmConfig) -> None:
    if not compat.is_new_stack(config):
        _complete_policies(job, config)
        needs_env = config.input_ == "sampler"
    else:
        spaces = _of_env(job, config)
        if not config.is_multi_agent:
            config.observation_space, config.action_space = spaces
        runner = config.env_runner_cls or SingleAgentEnvRunner
        needs_env = issubclass(runner, SingleAgentEnvRunner | MultiAgentEnvRunner)
        if needs_env:
            config.env = _stand_in(*spaces, config.is_multi_agent)
            config.disable_env_checking = True  # the check plays a step
    job.notes.append("it has the saved spaces and no environment")
    _stop_sampling(job, config, needs_env)


def _stop_sampling(job: Job, config: AlgorithmConfig, needs_env: bool) -> None:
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


def _complete_policies(job: Job, config: AlgorithmConfig) -> None:
    modules = job.checkpoint.modules
    # A policy without saved spaces, such as a fresh one, has those that all others share.
    known = [(module.observation_space, module.action_space) for module in modules.values()]
    shared = known[0] if known and all(each == known[0] for each in known) else (None, None)
    for policy_id, spec in config.policies.items():
        module = modules.get(policy_id)
        saved = (module.observation_space, module.action_space) if module else shared
        given = spec.observation_space, spec.action_space
        spec.observation_space, spec.action_space = _first_known(config, given, saved)
    if not config.is_multi_agent:
        spec = config.policies[DEFAULT_ID]
        config.observation_space, config.action_space = spec.observation_space, spec.action_space


def _of_env(job: Job, config: AlgorithmConfig) -> _Spaces:
    """By agent, for several. A module's own are those after the connectors."""
    pipeline, modules = job.checkpoint.env_to_module, job.checkpoint.modules
    if pipeline is not None:
        saved = pipeline.observation_space, pipeline.action_space
    elif config.is_multi_agent:
        saved = (
            {key: module.observation_space for key, module in modules.items()},
            {key: module.action_space for key, module in modules.items()},
        )
    else:
        saved = modules[DEFAULT_ID].observation_space, modules[DEFAULT_ID].action_space
    return _first_known(config, (config.observation_space, config.action_space), saved)


def _first_known(config: AlgorithmConfig, given: _Spaces, saved: _Spaces) -> _Spaces:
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


def _stand_in(observations: Any, actions: Any, is_multi_agent: bool) -> type:
    """The new stack's runners always make an env. This class is pickled by value."""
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
            raise RuntimeError(  # not one of ours, since an export has to do without them
                "This algorithm was loaded with env=None, so it cannot sample. "
                "Pass `env=...` to `load_algorithm`."
            )

    return NoEnv
