"""One new-stack module for each old policy, in the config."""

from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule

from rllib_ckpt.api.migrating import agents, models
from rllib_ckpt.api.migrating.agents import Cast
from rllib_ckpt.api.migrating.connectors import as_seen
from rllib_ckpt.api.migrating.refusals import refusal
from rllib_ckpt.api.migrating.translating import Settings
from rllib_ckpt.api.resuming.job import Job
from rllib_ckpt.reading.records import fields_of, name_of
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, Policy, PolicySpec


def set_modules(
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
        specs[module_id].observation_space = as_seen(job, module.observation_space)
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
