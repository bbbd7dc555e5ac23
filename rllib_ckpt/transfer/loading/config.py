"""Today's `AlgorithmConfig` from the config in a checkpoint of any release.

With `policies=...`, some of the saved policies are dropped, and new ones start fresh.
"""

import copy
import dataclasses
import difflib
import functools
import re
from collections.abc import Collection
from typing import Any

import gymnasium
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.policy.policy import PolicySpec
from ray.tune.registry import ENV_CREATOR, _global_registry

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files.records import fields_of, name_of, short_name
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.stacks.new_layouts import DEFAULT_CONNECTORS
from rllib_ckpt.reading.releases.stacks.old_layouts import spec_fields
from rllib_ckpt.rllib import configs, remote
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import PolicyChange
from rllib_ckpt.rllib.preparing import envs_of, require_replaced_envs
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.stacks import dropping
from rllib_ckpt.serving.opening import agents_mapped_by
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.loading.load_job import Job, records_in, trained_by
from rllib_ckpt.transfer.loading.stacks import SWITCHES, stack_for

_DERIVED = {"class", "algo_class", "_is_frozen", "_per_module_overrides", "worker_index"}
# Classes that RLlib has moved, and that today's default succeeds.
_SUCCEEDED = re.compile(
    r"DefaultCallbacks|SimpleListCollector|WhatToCompile|Learner$|\.AlgorithmConfig\."
)


def build_config(job: Job) -> AlgorithmConfig:
    if "policies" in job.overrides:
        change_policies(job)
    saved = dict(job.checkpoint.config)
    # The user's own spec may seed a fresh module.
    saved |= {k: v for k, v in configs.without_seed_paths(saved).items() if k not in job.overrides}
    stack, algorithm = stack_for(job.checkpoint), _algorithm_class(job)
    config, cls = algorithm.get_default_config(), saved.get("class")
    if isinstance(cls, type) and issubclass(cls, type(config)) and not records_in(cls):
        config = cls()
    config.algo_class = algorithm
    config.api_stack(stack.IS_NEW, stack.IS_NEW)
    check_overrides(job, config)
    if not job.is_current:
        _upgrade(job, saved, config)
    _refresh(saved)
    if job.is_without_env and records_in(saved.get("env_config")):  # of the env's own classes
        del saved["env_config"]
    stack.upgrade(job, saved, config)
    _remake_connectors(job, saved)
    saved["policies"] = _policy_specs(job, saved, config)
    _take(job, saved, config)
    stack.complete(job, config)
    _check_env(job, config)
    return config


def _take(job: Job, saved: dict[str, Any], config: AlgorithmConfig) -> None:
    """Puts the `saved` settings over the defaults, and refuses any that could not be rebuilt."""
    for key, value in saved.items():
        default = vars(config).get(key)
        # `simple_optimizer` looks deprecated, and is worked out anew unless it was forced.
        is_forced = key in job.overrides or (key == "simple_optimizer" and value is True)
        if setting_names.is_deprecated(default) and not is_forced:
            continue
        if key in _DERIVED or key in SWITCHES or hasattr(type(config), key):
            continue
        if not (records := records_in(value)):
            config[key] = setting_names.merge({key: default}, {key: value})[key]
        elif not (is_rllibs(value) and _SUCCEEDED.search(name_of(value))):
            job.missing[key] = records
    job.refuse_missing()


def _algorithm_class(job: Job) -> Any:
    cls = job.overrides.get("algo_class", job.checkpoint.algorithm_class)
    if isinstance(cls, type) and not records_in(cls):
        return cls
    if cls is not None and not isinstance(cls, str) and not is_rllibs(cls):
        job.missing["algo_class"] = records_in(cls)
        if job.checkpoint.algorithm not in ALGORITHMS:  # else go on, to name all that is missing
            job.refuse_missing()
    name = cls if "algo_class" in job.overrides else job.checkpoint.algorithm
    if name not in ALGORITHMS:
        problem = f"is of {name}, which Ray {ray.__version__} does not have"
        raise CheckpointError(
            f"The checkpoint {problem if name else 'does not tell its algorithm'}. To train it "
            "with a class of your choice, pass `algo_class=...`."
        )
    return ALGORITHMS[name]()[0]


def check_overrides(job: Job, config: AlgorithmConfig) -> None:
    """Refuses an override that is no setting, or that would switch the API stack."""
    for key in SWITCHES:
        if job.overrides.get(key, config[key]) != config[key]:
            raise UsageError(
                f"{key} is no override. To move an old-stack checkpoint to the new API stack, "
                'pass `api_stack="new"`. There is no way back.'
            )
    known = {*vars(config), *job.checkpoint.saved_config, *setting_names.DROPPED}
    if unknown := sorted(job.overrides.keys() - known):
        names = [*(name for name in known if not name.startswith("_")), *setting_names.RENAMED]
        close = difflib.get_close_matches(unknown[0], names, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UsageError(f"{unknown[0]} is no setting of {type(config).__name__}.{hint}")


def _upgrade(job: Job, saved: dict[str, Any], config: AlgorithmConfig) -> None:
    """Does to an earlier release's settings what needs today's defaults, which the reader lacks."""
    job.refuse_lost(without_effect(saved))
    for key in setting_names.DROPPED:
        saved.pop(key, None)
    for key in [key for key in saved if key not in job.overrides]:
        is_stale = key == "env_runner_cls" and is_rllibs(saved[key])
        is_unset = saved[key] is None and key.startswith(("min_", "policy_mapping_fn"))
        if is_stale or is_unset or (key not in vars(config) and records_in(saved[key])):
            del saved[key]
    for key in ("replay_buffer_config", "exploration_config"):
        if is_rllibs(fields_of(saved.get(key)).get("type")):  # whose module may have moved
            saved[key] = {**saved[key], "type": setting_names.type_in(saved[key])}
    if "replay_buffer_config" in saved and getattr(config, "replay_buffer_config", None):
        capacity = {"capacity": config.replay_buffer_config["capacity"]}
        saved["replay_buffer_config"] = capacity | saved["replay_buffer_config"]
    # Today's SAC has a default for it, which would hide the saved `train_batch_size`.
    saved.setdefault("_train_batch_size_per_learner", None)


def without_effect(saved: dict[str, Any]) -> list[tuple[str, str]]:
    """Describes the settings that shaped the run's episodes, and that RLlib now ignores."""
    gone = {key: row.env_must for key, row in setting_names.REMOVED.items() if row.env_must}
    used = {key: saved[key] for key in gone if setting_names.is_set(saved, key)}
    spec = gymnasium.registry.get(env) if isinstance(env := saved.get("env"), str) else None
    if spec and not saved.get("soft_horizon") and used.get("horizon") == spec.max_episode_steps:
        used.pop("horizon", None)
    return [
        (
            f"RLlib now ignores {key}={value}",
            f"`{key}=None` (--set {key}=null), with an env that {gone[key]}",
        )
        for key, value in used.items()
    ]


def _refresh(saved: dict[str, Any]) -> None:
    """Follows what has changed even between recent releases."""
    if versions.RAY < (2, 53):
        saved.pop(versions.METRIC_CLASSES, None)
    # An unpickled dataclass lacks the fields that were added since.
    queue = [saved.get("_model_config"), saved.get("_rl_module_spec")]
    for value in queue:
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                if field.default_factory is not dataclasses.MISSING:
                    vars(value).setdefault(field.name, field.default_factory())
            queue += [getattr(value, "model_config", None), getattr(value, "rl_module_specs", None)]
        elif isinstance(value, dict):
            queue += [each for each in value.values() if dataclasses.is_dataclass(each)]


def _remake_connectors(job: Job, saved: dict[str, Any]) -> None:
    """Replaces a function that cannot run here with one that makes the recorded connectors."""
    for name in ("env_to_module", "module_to_env"):
        pipeline, key = getattr(job.checkpoint, name), f"_{name}_connector"
        if pipeline and records_in(saved.get(key)):
            adds_defaults = saved.get(f"add_default_connectors_to_{name}_pipeline", True)
            recipes = [
                (each.cls, each.args, each.kwargs)
                for each in pipeline.connectors
                if not (adds_defaults and short_name(each.cls) in DEFAULT_CONNECTORS)
            ]
            saved[key] = functools.partial(make_connectors, recipes)


def make_connectors(recipes: list[tuple], *unused: Any, **also_unused: Any) -> list[Any]:
    """Makes a connector of each recipe. Checkpoints refer to this function by name."""
    return [cls(*args, **kwargs) for cls, args, kwargs in recipes]


def _check_env(job: Job, config: AlgorithmConfig) -> None:
    env = config.env
    has_spaces = stack_for(config).has_spaces(job, config)
    if env is None and config.input_ == "sampler" and not (has_spaces or job.is_without_env):
        raise UsageError("The checkpoint does not name its environment. Pass `env=...`.")
    saved = [each for setting, each in envs_of(config).items() if setting not in job.overrides]
    require_replaced_envs(job.checkpoint.folder.source.facts, saved)
    if not isinstance(env, str) or "." in env or ":" in env:  # these name their own module
        return
    try:
        if not _global_registry.contains(ENV_CREATOR, env):
            gymnasium.spec(env)
    except gymnasium.error.Error as error:
        raise CheckpointError(
            f"The environment {env!r} is not registered here: {error} "
            "Call `ray.tune.register_env` first, or pass `env=...`."
        ) from None


# The policies


def change_policies(job: Job) -> None:
    """Makes the job's checkpoint and config those of the policies that were asked for."""
    checkpoint, asked = job.checkpoint, job.overrides["policies"]
    if not isinstance(asked, dict | set | frozenset | list | tuple) or not asked:
        raise UsageError(f"policies takes a set of ids or a dict of PolicySpecs, not {asked!r}.")
    if not isinstance(asked, dict):
        asked = dict.fromkeys(asked if isinstance(asked, list | tuple) else sorted(asked, key=str))
    saved = stack_for(checkpoint).saved_policies(job, list(asked))
    dropped = tuple(i for i in saved if i not in asked)
    fresh = tuple(i for i in asked if i not in saved)
    if len(dropped) == len(saved):
        raise UsageError(
            f"policies={list(asked)} keeps none of the saved policies {saved}. To give their "
            "weights to policies of other names, build the new algorithm and call "
            "`rllib_ckpt.warm_start(algorithm, path)`."
        )
    job.policy_change = PolicyChange(dropped, fresh)
    checkpoint.modules = {i: each for i, each in checkpoint.modules.items() if i not in dropped}
    checkpoint.config = _without(checkpoint.config, dropped)
    checkpoint.config["policies"] = specs = dict(asked)
    for policy_id in [i for i in asked if asked[i] is None]:  # it is given by its id alone
        spec = spec_fields(fields_of(checkpoint.saved_config.get("policies")).get(policy_id))
        specs[policy_id] = {name: value for name, value in spec.items() if not records_in(value)}
    if dropped:
        job.notes.append(f"dropped the policies {list(dropped)}")
    if fresh:
        job.notes.append(f"the policies {list(fresh)} start fresh")
    if dropped or fresh:
        _choose_trained(job, list(asked))


def _without(config: dict[str, Any], dropped: Collection[str]) -> dict[str, Any]:
    """Returns a config or its evaluation overrides with no setting that names a dropped policy."""
    config = dict(config)
    for key in ("policies", "policies_to_train", "algorithm_config_overrides_per_module"):
        if isinstance(value := config.get(key), dict):
            config[key] = {i: each for i, each in value.items() if i not in dropped}
        elif isinstance(value, Collection):
            config[key] = [i for i in value if i not in dropped]
    spec = config.get("_rl_module_spec")
    if isinstance(spec, MultiRLModuleSpec) and isinstance(spec.rl_module_specs, dict):
        config["_rl_module_spec"] = spec = copy.copy(spec)
        spec.rl_module_specs = {m: s for m, s in spec.rl_module_specs.items() if m not in dropped}
    if isinstance(config.get("evaluation_config"), dict):
        config["evaluation_config"] = _without(config["evaluation_config"], dropped)
    return config


def _choose_trained(job: Job, asked: list[str]) -> None:
    """Sets `policies_to_train` to those that were trained and stay, and the fresh ones."""
    config, change = job.checkpoint.config, job.policy_change
    if "policies_to_train" in job.overrides:
        given = job.overrides["policies_to_train"]
        if isinstance(given, Collection) and (gone := [i for i in given if i in change.dropped]):
            raise UsageError(f"policies_to_train names {gone[0]!r}, which `policies` drops.")
        return
    trained = config.get("policies_to_train")
    # The old stack's worker has the current choice, and makes a function of a list.
    chosen = trained_by(job.worker.get("is_policy_to_train"))
    if isinstance(chosen, list):
        trained = [i for i in asked if i in chosen]
    elif chosen is not None and not records_in(chosen):
        trained = [i for i in asked if chosen(i, None)] if is_rllibs(chosen) else chosen
    if isinstance(trained, Collection):
        trained = list(dict.fromkeys([*trained, *change.fresh]))
        if not trained:
            raise UsageError(
                "`policies` drops every policy that was trained. Pass `policies_to_train=...`."
            )
        job.notes.append(f"it trains {trained}")
    config["policies_to_train"] = job.overrides["policies_to_train"] = trained


def _policy_specs(job: Job, saved: dict, config: AlgorithmConfig) -> dict[str, PolicySpec]:
    given = saved.get("policies") or dict.fromkeys(job.checkpoint.modules)
    given = given if isinstance(given, dict) else dict.fromkeys(given)
    specs = {key: dict(spec_fields(spec)) for key, spec in given.items()}
    if not job.is_current:
        for key in specs.keys() - job.specified:
            specs[key] = {"config": setting_names.modernise(specs[key].get("config"))}
    stack_for(config).complete_policies(job, specs, config)
    mapping = saved.get("policy_mapping_fn")
    is_unknown = mapping is None or (is_rllibs(mapping) and records_in(mapping))
    if list(specs) != [DEFAULT_ID] and is_unknown and not job.is_without_env:
        raise UsageError(
            f"The checkpoint has the policies {list(specs)}, "
            "and does not tell which agent uses which. Pass `policy_mapping_fn=...`."
        )
    names = vars(PolicySpec())
    return {key: PolicySpec(**{n: spec.get(n) for n in names}) for key, spec in specs.items()}


def check_dropped(job: Job, algorithm: Algorithm) -> None:
    """Raises if an agent is mapped to a dropped policy, once the restore has set the mapping."""
    for name, group in remote.runner_groups(algorithm).items():
        found = set().union(*remote.on_runners(group, agents_mapped_by).values())
        for agent, policy_id in sorted(found, key=str):
            if policy_id in job.policy_change.dropped:
                place = " in `evaluation_config`" if name == "eval" else ""
                raise UsageError(
                    f"The mapping function gives the agent {agent!r} the policy {policy_id!r}, "
                    f"which `policies` drops. Pass another `policy_mapping_fn`{place}."
                )
    if buffer_saving.stored(algorithm) and not dropping.keeps_buffer(algorithm):
        job.notes.append("the replay buffer starts empty, as its data involves a dropped policy")
