"""The new-stack `AlgorithmConfig` for an old-stack checkpoint."""

import functools

import numpy as np
import torch
from gymnasium import Space, spaces
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from ray.tune.registry import get_trainable_cls

from rllib_ckpt.api.migrating import agents, models, translating
from rllib_ckpt.api.migrating.agents import Cast
from rllib_ckpt.api.migrating.refusals import refusal
from rllib_ckpt.api.migrating.translating import OFFLINE, Settings
from rllib_ckpt.api.resuming import policies as old_policies
from rllib_ckpt.api.resuming.config import check_overrides, make_connectors, take_last_batch_size
from rllib_ckpt.api.resuming.job import Job
from rllib_ckpt.api.resuming.no_env import use_saved_spaces
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading import settings
from rllib_ckpt.reading.records import fields_of, has_users_class, name_of, short_name
from rllib_ckpt.rllib import classes
from rllib_ckpt.rllib.migrated import FloatObservations
from rllib_ckpt.rllib.optimizing import LearnerWithOptimizer
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, Policy, PolicySpec
from rllib_ckpt.serving import classes as code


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
    _set_modules(job, config, cast, policies, by_module)
    _set_connectors(job, config, cast)
    if checkpoint.algorithm in ("DQN", "SAC"):
        config.replay_buffer_config = translating.replay_buffer(old, config, bool(cast.mapping))
    if checkpoint.algorithm in OFFLINE:
        _set_input(job, config, old, policies)
    _apply_overrides(job, config)
    if any("optimizer" in each for each in (shared, *by_module.values())):
        config.optimizer = config.optimizer or {"class": "torch.optim:Adam"}
        base = classes.fitted(config.learner_class)
        config["_learner_class"] = classes.combined(base.__name__, LearnerWithOptimizer, base)
    if config.env is None and config.is_online:
        use_saved_spaces(job, config)
    job.notes += translating.left_behind(old, job.overrides, checkpoint)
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
    replaced = [each.cls for each in checkpoint.modules.values() if each.weights]
    replaced += [] if "algo_class" in job.overrides else [checkpoint.algorithm_class]
    if names := dict.fromkeys(short_name(each) for each in replaced if has_users_class(each)):
        job.notes.append(f"RLlib's own {stock.__name__} takes the place of {', '.join(names)}")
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
    if not states:
        return own
    cls = old_policies.saved_optimizer(job, states, type(policy._optimizers[0]))
    if cls is not torch.optim.Adam:
        arguments = old_policies.optimizer_arguments(cls, states[0])
        arguments.pop("lr", None)
        own["optimizer"] = {"class": f"{cls.__module__}:{cls.__qualname__}", **arguments}
    return own


def _environment(job: Job, config: AlgorithmConfig, cast: Cast, old: Settings) -> Settings:
    """The training env has been made once by now, which refuses one that needs trust."""
    checkpoint, evaluation = job.checkpoint, fields_of(old.get("evaluation_config"))
    for_evaluation = translating.plain(evaluation, config)
    if evaluation.get("env") not in (None, old.get("env")):
        if not checkpoint.folder.trusted:
            raise code.refusal(str(evaluation["env"]), "evaluation env", checkpoint)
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
        "evaluation_config": fields_of(config.evaluation_config) | for_evaluation or None,
    }


def _set_modules(
    job: Job,
    config: AlgorithmConfig,
    cast: Cast,
    policies: dict[str, Policy],
    by_module: dict[str, Settings],
) -> None:
    specs = {i: models.module_spec(i, policy) for i, policy in policies.items()}
    for spec in specs.values():
        spec.model_config |= fields_of(job.overrides.get("_model_config"))
    if cast.mapping is None:
        [spec] = specs.values()
        config.rl_module(model_config=spec.model_config)
        if spec.catalog_class:
            config.rl_module(rl_module_spec=RLModuleSpec(catalog_class=spec.catalog_class))
        return
    like_the_first = next(iter(specs.values()))
    for module_id in job.policy_change.fresh:
        specs[module_id] = RLModuleSpec(**vars(like_the_first))
    for module_id, module in job.checkpoint.modules.items():
        if module_id not in policies:
            specs[module_id] = _scripted(module_id, module.cls)
        specs[module_id].observation_space = _as_seen(job, module.observation_space)
        specs[module_id].action_space = module.action_space
    trained = agents.trained_ids(job, cast)
    if trained is None and len(policies) < len(job.checkpoint.modules):
        trained = [*policies, *job.policy_change.fresh]
    config.multi_agent(
        policies={
            i: PolicySpec(None, specs[i].observation_space, specs[i].action_space)
            for i in cast.module_ids
        },
        policy_mapping_fn=cast.mapping,
        policies_to_train=trained,
    )
    config.rl_module(
        rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs),
        algorithm_config_overrides_per_module={i: own for i, own in by_module.items() if own},
    )


def _scripted(policy_id: str, cls: object) -> RLModuleSpec:
    name = cls if isinstance(cls, str) else name_of(cls)
    if not name.startswith("ray.") or not name.endswith(".RandomPolicy"):
        raise refusal(f"Policy {policy_id}", f"the class {name}, without a network")
    return RLModuleSpec(RandomRLModule)


def _is_float_vector(space: Space) -> bool:
    is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
    return is_vector and np.issubdtype(space.dtype, np.floating)


def _is_image(space: Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3


def _needs_flattening(job: Job) -> bool:
    """A default module takes a vector of floats or an image."""
    found = [module.observation_space for module in job.checkpoint.modules.values()]
    return not all(_is_float_vector(space) or _is_image(space) for space in found)


def _as_seen(job: Job, space: Space) -> Space:
    """By a module, after the connectors."""
    if _needs_flattening(job):
        return spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float32)
    return spaces.Box(-np.inf, np.inf, space.shape, np.float32)


def _set_connectors(job: Job, config: AlgorithmConfig, cast: Cast) -> None:
    modules, many = job.checkpoint.modules.values(), {"multi_agent": cast.mapping is not None}
    shaping: list[tuple] = []
    if _needs_flattening(job):
        if any(_is_image(module.observation_space) for module in modules):
            raise refusal("The run", "policies that take images beside others that take no Box")
        flatten = getattr(FlattenObservations, "func", FlattenObservations)
        shaping = [(flatten, (), many)]
    elif any(module.observation_space.dtype.kind != "f" for module in modules):
        shaping = [(FloatObservations, (), {})]
    filtering: list[tuple] = []
    asked, has_filter = job.overrides.get("observation_filter"), any(m.filter for m in modules)
    if asked and has_filter == (asked == "NoFilter"):
        raise UsageError("The weights were trained with the saved observation_filter, so leave it.")
    if saved := next((module.filter for module in modules if module.filter), None):
        options = {"de_mean_to_zero": saved.demean, "de_std_to_one": saved.destd}
        filtering = [(MeanStdFilter, (), many | options | {"clip_by_value": saved.clip or np.inf})]
    # The old filter came after the preprocessor, which leaves a Box as it is.
    are_boxes = all(isinstance(module.observation_space, spaces.Box) for module in modules)
    if recipes := filtering + shaping if are_boxes else shaping + filtering:
        config.env_runners(env_to_module_connector=functools.partial(make_connectors, recipes))


def _set_input(
    job: Job, config: AlgorithmConfig, old: Settings, policies: dict[str, Policy]
) -> None:
    module = job.checkpoint.modules[next(iter(policies))]
    config.observation_space = _as_seen(job, module.observation_space)
    config.action_space = module.action_space
    config.dataset_num_iters_per_learner = config.dataset_num_iters_per_learner or 1
    if "input_read_method" in job.overrides:  # data in one of the new stack's formats
        config.input_ = old["input_"]
    elif source := translating.offline_input(old):
        _update(config, source)
    else:
        job.notes.append(
            f"there are no JSON files at input_={old.get('input_')!r}, so it cannot train until "
            "you pass `input_=...`"
        )


def _apply_overrides(job: Job, config: AlgorithmConfig) -> None:
    """Those for the old stack are in the checkpoint's config, and so have been translated."""
    done = {
        *translating.OLD_ONLY,
        "policies",
        "policy_mapping_fn",
        "_model_config",
        "algo_class",
        "env",
    }
    given = {k: v for k, v in job.overrides.items() if k not in done and k in vars(config)}
    _update(config, settings.merge({key: config[key] for key in given}, given))
