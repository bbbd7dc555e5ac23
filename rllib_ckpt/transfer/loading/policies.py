"""The `policies` of the config.

With `policies=...`, some of the saved ones are dropped, and new ones start fresh.
"""

import copy
from collections.abc import Collection
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.policy.policy import PolicySpec

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.stacks.old_layouts import spec_fields
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import PolicyChange
from rllib_ckpt.rllib.stacks import dropping
from rllib_ckpt.serving.seating import agents_mapped_by
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.loading.load_job import (
    Job,
    records_in,
    trained_by,
)
from rllib_ckpt.transfer.loading.stacks import stack_for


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
    checkpoint.config["policies"] = {
        i: _saved_spec(job, i) if spec is None else spec for i, spec in asked.items()
    }
    if dropped:
        job.notes.append(f"dropped the policies {list(dropped)}")
    if fresh:
        job.notes.append(f"the policies {list(fresh)} start fresh")
    if dropped or fresh:
        _choose_trained(job, list(asked))


def _saved_spec(job: Job, policy_id: str) -> dict[str, Any]:
    """Returns the saved spec of a policy that is given by its id alone."""
    spec = spec_fields(fields_of(job.checkpoint.saved_config.get("policies")).get(policy_id))
    return {name: value for name, value in spec.items() if not records_in(value)}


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


def policy_specs(job: Job, saved: dict[str, Any], config: AlgorithmConfig) -> dict[str, PolicySpec]:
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
