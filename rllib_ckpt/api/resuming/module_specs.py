"""What a saved `MultiRLModuleSpec` lacks to build the modules that were added to a run."""

import copy
import dataclasses

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ckpt.api.resuming.job import Job
from rllib_ckpt.reading.records import fields_of
from rllib_ckpt.state.compare import compare


def complete_module_specs(job: Job, config: AlgorithmConfig) -> None:
    multi = config["_rl_module_spec"]
    if not isinstance(multi, MultiRLModuleSpec) or not isinstance(multi.rl_module_specs, dict):
        return
    specs = dict(multi.rl_module_specs)
    if job.is_current and "_rl_module_spec" not in job.overrides:
        specs = {key: _as_built(job, config, key, spec) for key, spec in specs.items()}
    staying = [spec for key, spec in specs.items() if key in config.policies]
    for module_id in job.policy_change.fresh:
        specs.setdefault(module_id, _like(staying))
    config["_rl_module_spec"] = multi = copy.copy(multi)
    multi.rl_module_specs = specs


def _as_built(job: Job, config: AlgorithmConfig, key: str, spec: RLModuleSpec) -> RLModuleSpec:
    """`add_module` builds from the spec alone, and a new build fills it in from the config."""
    if (module := job.checkpoint.modules.get(key)) is None or "model_config" not in module.kwargs:
        return spec
    built = fields_of(module.kwargs["model_config"])
    given = fields_of(job.overrides.get("_model_config"))
    unset = config.model_config.keys() - built.keys() - given.keys()
    defaults = {name: value for name, value in vars(DefaultModelConfig()).items() if name in unset}
    if not defaults:
        return spec
    return dataclasses.replace(spec, model_config=defaults | fields_of(spec.model_config))


def _like(specs: list[RLModuleSpec]) -> RLModuleSpec:
    """A fresh module has the network that the others share, or else the config's."""
    networks = [(s.module_class, s.catalog_class, fields_of(s.model_config)) for s in specs]
    if not networks or any(compare(networks[0], other) for other in networks[1:]):
        return RLModuleSpec()
    cls, catalog, model = networks[0]
    return RLModuleSpec(cls, catalog_class=catalog, model_config=copy.deepcopy(model))
