"""The new-stack `AlgorithmConfig` for an old-stack checkpoint.

This is the second pass over a saved config. The first, `reading/releases/setting_names.py`, has
given it today's names. Numbers and plain words are carried over. Text that RLlib would import, and
any object, is carried only by a rule of its own, so that an untrusted checkpoint runs no code.

The run goes on from the same policy, but not with the same updates, as the two stacks' losses and
batches differ. The new stack's SAC cannot train any discrete policy that gives an action a
probability of exactly 0.
"""

import fnmatch
import glob
import os
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.tune.registry import get_trainable_cls

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib import classes
from rllib_ckpt.rllib.old_input import OldStackPreLearner
from rllib_ckpt.rllib.optimizing import LearnerWithOptimizer
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, Policy
from rllib_ckpt.serving import stock_classes as code
from rllib_ckpt.transfer.loading import absent, saved_optimizers, trust
from rllib_ckpt.transfer.loading.config import check_overrides
from rllib_ckpt.transfer.loading.load_job import Job
from rllib_ckpt.transfer.loading.stacks import SWITCHES, new_loading, old_loading
from rllib_ckpt.transfer.migrating import models
from rllib_ckpt.transfer.migrating.models import Cast
from rllib_ckpt.transfer.migrating.refusals import OFFLINE, Settings

# The new stack refuses these, or a rule below replaces them.
_OLD_ONLY = setting_names.OLD_STACK | {
    *("hiddens", "observation_filter", "replay_buffer_config", "input_", "render_env"),
    *("num_gpus", "simple_optimizer", "num_multi_gpu_tower_stacks", "minibatch_buffer_size"),
    *("replay_proportion", "framework_str", *SWITCHES),
}
# A saved config has these too, but the old stack has not read them, or has meant another thing.
_NOT_CARRIED = (
    *("_*", "num_*learner", "num_*learners", "*output*", "input_*", "torch_compile*"),
    *("*_fn", "*_cls", "*_class", "*_space", "env", "policies_to_train"),
    *("learner_queue_size", "grad_clip_by", "worker_index", "in_evaluation"),
)
_REPORTING = ("off_policy_estimation_methods", "logger_config")
_RESOURCES = ("custom_resources_per_env_runner", "custom_resources_for_main_process")
# Overrides that the steps before the last have taken up.
_APPLIED = {"policies", "policy_mapping_fn", "_model_config", "algo_class", "env"}


def build_config(job: Job, cast: Cast, policies: dict[str, Policy]) -> AlgorithmConfig:
    """Returns the new config. `policies` are the old ones that have a network."""
    checkpoint, config = job.checkpoint, _default_config(job)
    check_overrides(job, config)
    old = dict(checkpoint.config)
    if cast.mapping is None:
        old |= checkpoint.modules[cast.module_ids[0]].config
    old_loading.take_last_batch_size(job, old)
    by_module = {i: _of_module(job, config, i, policy) for i, policy in policies.items()}
    shared = _translated(old, config, checkpoint)
    if cast.mapping is None:
        shared |= by_module.pop(cast.module_ids[0])
    for key, value in (shared | _environment(job, config, cast, old)).items():
        config[key] = value
    models.set_modules(job, config, cast, policies)
    if overridden := {i: own for i, own in by_module.items() if own}:
        config.rl_module(algorithm_config_overrides_per_module=overridden)
    models.set_connectors(job, config, cast)
    if checkpoint.algorithm in ("DQN", "SAC"):
        config.replay_buffer_config = _replay_buffer(old, config, bool(cast.mapping))
    if checkpoint.algorithm in OFFLINE:
        _set_input(job, config, old, policies)
    # Overrides for the old stack are in the checkpoint's config, and so have been translated.
    done = _OLD_ONLY | _APPLIED
    given = {k: v for k, v in job.overrides.items() if k not in done and k in vars(config)}
    for key, value in setting_names.merge({key: config[key] for key in given}, given).items():
        config[key] = value
    models.set_clipping(job, config)
    if checkpoint.algorithm in OFFLINE and job.is_without_data:
        new_loading.settle_input(job, config)
    if any("optimizer" in each for each in (shared, *by_module.values())):
        config.optimizer = config.optimizer or {"class": "torch.optim:Adam"}
        base = classes.fitted(config.learner_class)
        config["_learner_class"] = classes.combined(base.__name__, LearnerWithOptimizer, base)
    if config.env is None and config.is_online:
        new_loading.use_saved_spaces(job, config)
    _note_changes(job, old)
    return config


def _default_config(job: Job) -> AlgorithmConfig:
    checkpoint = job.checkpoint
    stock = ALGORITHMS[checkpoint.algorithm]()[0]
    cls = job.overrides.get("algo_class", stock)
    cls = get_trainable_cls(cls) if isinstance(cls, str) else cls
    if not issubclass(cls, stock):
        raise UsageError(
            f"algo_class={cls.__name__} cannot resume a checkpoint of {checkpoint.algorithm}. To "
            "start from its weights, call `rllib_ckpt.warm_start(algorithm, path)`."
        )
    config = cls.get_default_config()
    config.algo_class, config.exploration_config = cls, {}
    return config.api_stack(True, True)


def _translated(old: Settings, defaults: AlgorithmConfig, checkpoint: Checkpoint) -> Settings:
    """Returns the settings of the algorithm, or of one policy, as the new stack means them."""
    new, algorithm = _plain(old, defaults), checkpoint.algorithm
    new |= {key: old[key] for key in _RESOURCES + trust.ENVIRONMENT_VARIABLES if old.get(key)}
    new["grad_clip_by"] = "global_norm"  # the only way of the old stack's torch policies
    for key in ("lr", "entropy_coeff"):
        if old.get(f"{key}_schedule") and key in vars(defaults):
            new[key] = _schedule(old[f"{key}_schedule"], _env_steps_per_step(checkpoint))
    gpus = old.get("num_gpus") or 0
    new["num_learners"] = int(gpus) if gpus > 1 else 0
    new["num_gpus_per_learner"] = min(gpus, 1)
    if size := old.get("_train_batch_size_per_learner") or old.get("train_batch_size"):
        new["_train_batch_size_per_learner"] = size // max(new["num_learners"], 1)
    if isinstance(new.get("minibatch_size"), int):  # which was of all GPUs together
        new["minibatch_size"] //= max(new["num_learners"], 1)
    if algorithm == "DQN":
        exploration = fields_of(old.get("exploration_config"))
        first = exploration.get("initial_epsilon", 1.0)
        last = exploration.get("final_epsilon", 0.02)
        start = exploration.get("warmup_timesteps", 0)
        end = start + max(exploration.get("epsilon_timesteps", 10000), 1)
        warm_up = [[0, first]] if start else []
        new["epsilon"] = _schedule([*warm_up, [start, first], [end, last]])
    elif algorithm == "SAC":
        rates = defaults.optimization | fields_of(old.get("optimization"))
        new["lr"], new["alpha_lr"] = None, rates["entropy_learning_rate"]
        new |= {f"{part}_lr": rates[f"{part}_learning_rate"] for part in ("actor", "critic")}
    elif algorithm == "APPO":  # it counted other things
        new.pop("target_network_update_freq", None)
    return new


def _plain(old: Settings, defaults: AlgorithmConfig) -> Settings:
    """Returns the settings that mean the same on both stacks."""
    return {
        key: value
        for key, value in old.items()
        if key in vars(defaults) and key not in _OLD_ONLY
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in _NOT_CARRIED)
        if _is_plain(value) and not any(map(setting_names.is_deprecated, (value, defaults[key])))
        if value is not None or not key.startswith("min_")  # which None no longer turns off
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return value.isidentifier()
    return value is None or isinstance(value, int | float)


def _env_steps_per_step(checkpoint: Checkpoint) -> float:
    """Returns the factor for a schedule's steps.

    The new stack's schedules count env steps. The old stack's count agent steps, but in DQN.
    """
    by_env, by_agent = (checkpoint.counters.get(f"num_{n}_steps_sampled") for n in ("env", "agent"))
    return by_env / by_agent if by_env and by_agent and checkpoint.algorithm != "DQN" else 1.0


def _schedule(points: list[Any], scale: float = 1.0) -> list[list[float]]:
    """Returns a schedule that begins at step 0 and has an end, as the new stack's must."""
    schedule = [[round(step * scale), float(value)] for step, value in points]
    if schedule[0][0] > 0:  # before its first point, the old stack's has its last value
        schedule = [[0, schedule[-1][1]], [schedule[0][0] - 1, schedule[-1][1]], *schedule]
    return schedule if len(schedule) > 1 else [*schedule, [1, schedule[0][1]]]


def _replay_buffer(old: Settings, defaults: AlgorithmConfig, is_multi_agent: bool) -> Settings:
    saved = defaults.replay_buffer_config | fields_of(old.get("replay_buffer_config"))
    prefix = "MultiAgent" if is_multi_agent else ""
    if "Prioritized" not in setting_names.type_in(saved):
        return {"type": f"{prefix}EpisodeReplayBuffer", "capacity": int(saved["capacity"])}
    return {
        "type": f"{prefix}PrioritizedEpisodeReplayBuffer",
        "capacity": int(saved["capacity"]),
        "alpha": saved.get("prioritized_replay_alpha", saved["alpha"]),
        "beta": saved.get("prioritized_replay_beta", saved["beta"]),
    }


def _of_module(job: Job, config: AlgorithmConfig, policy_id: str, policy: Policy) -> Settings:
    """Returns the policy's own settings: those that differ, or show only in its state."""
    checkpoint = job.checkpoint
    module = checkpoint.modules[policy_id]
    shared = _translated(checkpoint.config, config, checkpoint)
    own = _translated(module.config, config, checkpoint)
    own = {key: value for key, value in own.items() if value != shared.get(key, value)}
    if "target_entropy" in module.weights:  # for discrete actions, "auto" has changed its meaning
        own["target_entropy"] = np.asarray(module.weights["target_entropy"]).item()
    states = list(module.optimizers.values())
    if not states or "class" in fields_of(job.overrides.get("optimizer")):
        return own | ({"optimizer": job.overrides["optimizer"]} if states else {})
    cls = saved_optimizers.saved_optimizer(job, states, type(policy._optimizers[0]))
    if cls is not torch.optim.Adam:
        advice = '`optimizer={"class": "module:Class", ...}` with all its arguments'
        arguments = saved_optimizers.all_arguments(job, cls, states[0], advice)
        arguments.pop("lr", None)
        own["optimizer"] = {"class": f"{cls.__module__}:{cls.__qualname__}", **arguments}
    return own


def _environment(job: Job, config: AlgorithmConfig, cast: Cast, old: Settings) -> Settings:
    """Returns the settings of the envs, and of the evaluation.

    The training env has been made once by now, which refuses one that needs trust.
    """
    checkpoint, evaluation = job.checkpoint, fields_of(old.get("evaluation_config"))
    for each in (old, evaluation):
        trust.require_known_code_in(job, each.get("env_config"), "env_config", False)
    for_evaluation = _plain(evaluation, config)
    if evaluation.get("env") not in (None, old.get("env")):
        trust.require_known_code_in(job, {"env": evaluation["env"]}, "evaluation_config", True)
        for_evaluation["env"] = code.real(evaluation["env"], "evaluation env", checkpoint)
    if evaluation.get("env_config"):
        for_evaluation["env_config"] = code.real(evaluation["env_config"], "env_config", checkpoint)
    if cast.mapping and (mapping := evaluation.get("policy_mapping_fn")):
        for_evaluation["policy_mapping_fn"] = models.adapted(job, mapping, list(cast.playing))
    handled = {*for_evaluation, "env", "env_config"}
    if lost := [key for key, value in evaluation.items() if value and key not in handled]:
        job.notes.append(f"evaluation_config is without {', '.join(map(str, lost))}")
    env = old.get("env")
    if cast.lacks_spaces:
        env = models.with_spaces_by_agent(job, env, cast)
    return {
        "env": env,
        "env_config": code.real(dict(fields_of(old.get("env_config"))), "env_config", checkpoint),
        "evaluation_config": (fields_of(config.evaluation_config) | for_evaluation) or None,
    }


def _set_input(
    job: Job, config: AlgorithmConfig, old: Settings, policies: dict[str, Policy]
) -> None:
    module = job.checkpoint.modules[next(iter(policies))]
    config.observation_space = models.as_seen(job, module.observation_space)
    config.action_space = module.action_space
    config.dataset_num_iters_per_learner = config.dataset_num_iters_per_learner or 1
    if "input_read_method" in job.overrides:  # data in one of the new stack's formats
        config.input_ = old["input_"]
        return
    source, details, files = old.get("input_"), fields_of(old.get("input_config")), []
    if source != "dataset" or details.get("format") == "json":
        for path in absent.paths_in(source, details):
            files += [path] if "://" in path else sorted(glob.glob(os.path.expanduser(path)))
    if files:
        config.input_, config.prelearner_class = files, OldStackPreLearner
        config.input_read_method, config.input_read_sample_batches = "read_text", True
    elif not job.is_without_data:
        raise UsageError(f"There are no JSON files at input_={source!r}. {absent.ADVICE}")


def _note_changes(job: Job, old: Settings) -> None:
    """Notes for the log what the translation has changed or left out."""
    scale = _env_steps_per_step(job.checkpoint)
    if scale != 1 and (old.get("lr_schedule") or old.get("entropy_coeff_schedule")):
        job.notes.append(
            f"its schedules now count env steps, so their steps were multiplied by {scale:.3g}"
        )
    if idle := [key for key in _REPORTING if setting_names.is_set(old, key)]:
        job.notes.append(f"it reports without {', '.join(idle)}")
