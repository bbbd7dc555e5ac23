"""The new-stack `AlgorithmConfig` for an old-stack checkpoint."""

import numpy as np
import torch
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.tune.registry import get_trainable_cls

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import settings
from rllib_ckpt.rllib import classes
from rllib_ckpt.rllib.optimizing import LearnerWithOptimizer
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, Policy
from rllib_ckpt.serving import classes as code
from rllib_ckpt.transfer.loading import policies as old_policies
from rllib_ckpt.transfer.loading import trust
from rllib_ckpt.transfer.loading.config import check_overrides, take_last_batch_size
from rllib_ckpt.transfer.loading.job import Job
from rllib_ckpt.transfer.loading.no_data import ADVICE, settle_input
from rllib_ckpt.transfer.loading.no_env import use_saved_spaces
from rllib_ckpt.transfer.migrating import agents, translating
from rllib_ckpt.transfer.migrating.agents import Cast
from rllib_ckpt.transfer.migrating.models import as_seen, set_clipping, set_connectors, set_modules
from rllib_ckpt.transfer.migrating.translating import OFFLINE, Settings

# Overrides that the steps before the last have taken up.
_APPLIED = {"policies", "policy_mapping_fn", "_model_config", "algo_class", "env"}


def build_config(job: Job, cast: Cast, policies: dict[str, Policy]) -> AlgorithmConfig:
    """`policies` are the old ones that have a network."""
    checkpoint, config = job.checkpoint, _default_config(job)
    check_overrides(job, config)
    old = dict(checkpoint.config)
    if cast.mapping is None:
        old |= checkpoint.modules[cast.module_ids[0]].config
    take_last_batch_size(job, old)
    by_module = {i: _of_module(job, config, i, policy) for i, policy in policies.items()}
    shared = translating.translated(old, config, checkpoint)
    if cast.mapping is None:
        shared |= by_module.pop(cast.module_ids[0])
    _update(config, shared | _environment(job, config, cast, old))
    set_modules(job, config, cast, policies)
    if overridden := {i: own for i, own in by_module.items() if own}:
        config.rl_module(algorithm_config_overrides_per_module=overridden)
    set_connectors(job, config, cast)
    if checkpoint.algorithm in ("DQN", "SAC"):
        config.replay_buffer_config = translating.replay_buffer(old, config, bool(cast.mapping))
    if checkpoint.algorithm in OFFLINE:
        _set_input(job, config, old, policies)
    _apply_overrides(job, config)
    set_clipping(job, config)
    if checkpoint.algorithm in OFFLINE and job.is_without_data:
        settle_input(job, config)
    if any("optimizer" in each for each in (shared, *by_module.values())):
        config.optimizer = config.optimizer or {"class": "torch.optim:Adam"}
        base = classes.fitted(config.learner_class)
        config["_learner_class"] = classes.combined(base.__name__, LearnerWithOptimizer, base)
    if config.env is None and config.is_online:
        use_saved_spaces(job, config)
    job.notes += translating.remarks(old, checkpoint)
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


def _update(config: AlgorithmConfig, values: Settings) -> None:
    for key, value in values.items():
        config[key] = value


def _of_module(job: Job, config: AlgorithmConfig, policy_id: str, policy: Policy) -> Settings:
    """Where the policy's settings differ from the algorithm's, or show only in its state."""
    checkpoint = job.checkpoint
    module = checkpoint.modules[policy_id]
    shared = translating.translated(checkpoint.config, config, checkpoint)
    own = translating.translated(module.config, config, checkpoint)
    own = {key: value for key, value in own.items() if value != shared.get(key, value)}
    if "target_entropy" in module.weights:  # for discrete actions, "auto" has changed its meaning
        own["target_entropy"] = np.asarray(module.weights["target_entropy"]).item()
    states = list(module.optimizers.values())
    if not states or "class" in fields_of(job.overrides.get("optimizer")):
        return own | ({"optimizer": job.overrides["optimizer"]} if states else {})
    cls = old_policies.saved_optimizer(job, states, type(policy._optimizers[0]))
    if cls is not torch.optim.Adam:
        advice = '`optimizer={"class": "module:Class", ...}` with all its arguments'
        job.refuse_lost([(x, advice) for x in old_policies.unsaved_arguments(job, cls, states[0])])
        arguments = old_policies.optimizer_arguments(cls, states[0])
        arguments.pop("lr", None)
        own["optimizer"] = {"class": f"{cls.__module__}:{cls.__qualname__}", **arguments}
    return own


def _environment(job: Job, config: AlgorithmConfig, cast: Cast, old: Settings) -> Settings:
    """The training env has been made once by now, which refuses one that needs trust."""
    checkpoint, evaluation = job.checkpoint, fields_of(old.get("evaluation_config"))
    for each in (old, evaluation):
        trust.require_known_code_in(job, each.get("env_config"), "env_config", False)
    for_evaluation = translating.plain(evaluation, config)
    if evaluation.get("env") not in (None, old.get("env")):
        trust.require_known_code_in(job, {"env": evaluation["env"]}, "evaluation_config", True)
        for_evaluation["env"] = code.real(evaluation["env"], "evaluation env", checkpoint)
    if evaluation.get("env_config"):
        for_evaluation["env_config"] = code.real(evaluation["env_config"], "env_config", checkpoint)
    if cast.mapping and (mapping := evaluation.get("policy_mapping_fn")):
        for_evaluation["policy_mapping_fn"] = agents.adapted(job, mapping, list(cast.playing))
    handled = {*for_evaluation, "env", "env_config"}
    if lost := [key for key, value in evaluation.items() if value and key not in handled]:
        job.notes.append(f"evaluation_config is without {', '.join(map(str, lost))}")
    env = old.get("env")
    if cast.lacks_spaces:
        env = agents.with_spaces_by_agent(job, env, cast)
    return {
        "env": env,
        "env_config": code.real(dict(fields_of(old.get("env_config"))), "env_config", checkpoint),
        "evaluation_config": (fields_of(config.evaluation_config) | for_evaluation) or None,
    }


def _set_input(
    job: Job, config: AlgorithmConfig, old: Settings, policies: dict[str, Policy]
) -> None:
    module = job.checkpoint.modules[next(iter(policies))]
    config.observation_space = as_seen(job, module.observation_space)
    config.action_space = module.action_space
    config.dataset_num_iters_per_learner = config.dataset_num_iters_per_learner or 1
    if "input_read_method" in job.overrides:  # data in one of the new stack's formats
        config.input_ = old["input_"]
    elif source := translating.offline_input(old):
        _update(config, source)
    elif not job.is_without_data:
        raise UsageError(f"There are no JSON files at input_={old.get('input_')!r}. {ADVICE}")


def _apply_overrides(job: Job, config: AlgorithmConfig) -> None:
    """Those for the old stack are in the checkpoint's config, and so have been translated."""
    done = translating.OLD_ONLY | _APPLIED
    given = {k: v for k, v in job.overrides.items() if k not in done and k in vars(config)}
    _update(config, settings.merge({key: config[key] for key in given}, given))
