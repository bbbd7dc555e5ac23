"""`load_algorithm` on the new API stack. `Loading` says what its members do."""

import copy
import dataclasses
import posixpath
from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule, MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.offline.offline_data import OfflineData

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files.records import fields_of, short_name
from rllib_ckpt.reading.releases.stacks import new_layouts
from rllib_ckpt.reading.releases.view import Module, with_later_constants
from rllib_ckpt.rllib.checkpointer import FromStock
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.sac_catalogs import JointCriticCatalog
from rllib_ckpt.serving.stacks.new_networks import has_joint_critic
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.state.compare import compare
from rllib_ckpt.storage.names import DEFAULT_ID, KEY, is_state_file
from rllib_ckpt.transfer.loading import absent, saved_optimizers
from rllib_ckpt.transfer.loading.load_job import Job

IS_NEW = HAS_LEARNERS = True
_NOWHERE = "no data"  # the new stack tells an offline run by its having an `input_`


def saved_policies(job: Job, asked: list[str]) -> list[str]:
    # A module that is no policy, such as a shared encoder or a curiosity model, always stays.
    checkpoint = job.checkpoint
    policies = checkpoint.saved_config.get("policies") or checkpoint.modules
    saved = list(dict.fromkeys([*policies, *(m for m in checkpoint.modules if m in asked)]))
    if saved == [DEFAULT_ID] and set(asked) > {DEFAULT_ID} and "env" not in job.overrides:
        raise UsageError(f"policies={asked} needs a multi-agent env. Pass `env=...`.")
    return saved


def upgrade(job: Job, saved: dict[str, Any], config: AlgorithmConfig) -> None:
    if not job.is_current:
        saved.pop("model", None)
        saved["exploration_config"] = {}
    if is_outdated(job) and "_rl_module_spec" not in job.overrides:
        saved["_rl_module_spec"] = _module_spec(job, saved.get("_rl_module_spec"))


def is_outdated(job: Job) -> bool:
    """Tells whether the installed RLlib needs our help to build what was saved."""
    return not job.is_current or any(map(_needs_joint_critic, job.checkpoint.modules.values()))


def _needs_joint_critic(module: Module) -> bool:
    catalog = module.kwargs.get("catalog_class")
    return has_joint_critic(module) and (catalog is None or is_rllibs(catalog))


def _module_spec(job: Job, saved: Any) -> Any:
    """Returns a spec of the modules as they were built, since a model config's defaults change."""
    specs = {}
    is_single = list(job.checkpoint.modules) == [DEFAULT_ID]
    for key, module in job.checkpoint.modules.items():
        if module.filter is not None:
            raise CheckpointError(
                "The checkpoint joins an RLModule with the old stack's observation filter, which "
                "today's RLlib cannot do. `rllib_ckpt.load` gives its weights and statistics."
            )
        model = fields_of(module.kwargs.get("model_config"))
        catalog = module.kwargs.get("catalog_class")
        catalog = None if catalog is None or is_rllibs(catalog) else catalog
        specs[key] = RLModuleSpec(
            None if is_rllibs(module.cls) else module.cls,
            observation_space=None if is_single else module.observation_space,
            action_space=None if is_single else module.action_space,
            learner_only=bool(module.kwargs.get("learner_only")),
            model_config={**model, **fields_of(job.overrides.get("_model_config"))},
            catalog_class=JointCriticCatalog if _needs_joint_critic(module) else catalog,
        )
    if is_single:
        return specs[DEFAULT_ID]
    container = fields_of(saved).get("multi_rl_module_class", MultiRLModule)
    container = MultiRLModule if is_rllibs(container) else container
    return MultiRLModuleSpec(multi_rl_module_class=container, rl_module_specs=specs)


def complete_policies(job: Job, specs: dict[str, dict], config: AlgorithmConfig) -> None:
    """Adds nothing: a module's class and settings are in its `RLModuleSpec`."""


def complete(job: Job, config: AlgorithmConfig) -> None:
    settle_input(job, config)
    _complete_modules(job, config)
    if job.is_without_env:
        use_saved_spaces(job, config)


def settle_input(job: Job, config: AlgorithmConfig) -> None:
    """Refuses offline data that is gone, or does without it if that was asked for."""
    if job.is_without_data:
        absent.stop_reading(job, config, {})
        config.input_, config.offline_data_class = _NOWHERE, absent.data_stand_in(OfflineData)
    else:
        absent.require_data(config)


def _complete_modules(job: Job, config: AlgorithmConfig) -> None:
    """Adds what a saved `MultiRLModuleSpec` lacks to build the modules that a run has added."""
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
    """Returns `spec` with the defaults that its module was built with.

    `add_module` builds from the spec alone, and a new build fills it in from the config.
    """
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
    """Returns a fresh module's spec: the network that the others share, or else the config's."""
    networks = [(s.module_class, s.catalog_class, fields_of(s.model_config)) for s in specs]
    if not networks or any(compare(networks[0], other) for other in networks[1:]):
        return RLModuleSpec()
    cls, catalog, model = networks[0]
    return RLModuleSpec(cls, catalog_class=catalog, model_config=copy.deepcopy(model))


def use_saved_spaces(job: Job, config: AlgorithmConfig) -> None:
    """Puts the saved spaces in the env's place."""
    # They go by agent, for several. A module's own are those after the connectors.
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
    spaces = absent.first_known(config, (config.observation_space, config.action_space), saved)
    if not config.is_multi_agent:
        config.observation_space, config.action_space = spaces
    runner = config.env_runner_cls or SingleAgentEnvRunner
    # RLlib's own runners always make an env.
    if needs_env := issubclass(runner, SingleAgentEnvRunner | MultiAgentEnvRunner):
        config.env = absent.env_stand_in(*spaces, config.is_multi_agent)
        config.disable_env_checking = True  # the check plays a step
    absent.stop_sampling(job, config, needs_env)


def has_spaces(job: Job, config: AlgorithmConfig) -> bool:
    return config.observation_space is not None


def state(job: Job, algorithm: Algorithm) -> dict[str, Any]:
    tree = _saved_tree(job) if job.is_current else _upgraded_tree(job, algorithm)
    learner = tree["learner_group"]["learner"]
    if KEY not in learner:
        live = next(iter(algorithm.learner_group.foreach_learner(_optimizers_of))).get()
        learner["optimizer"] = {}
        for key, module in job.checkpoint.modules.items():
            for name, saved in module.optimizers.items():
                if name in live:  # else the restore names it
                    saved = saved_optimizers.fitted_state(job, saved, live[name], name)
                learner["optimizer"][name] = {"module_id": key, "state": saved}
    return tree


def _optimizers_of(learner: Any) -> dict[str, saved_optimizers.Layout]:
    return {name: saved_optimizers.layout(each) for name, each in learner._named_optimizers.items()}


def _saved_tree(job: Job) -> dict[str, Any]:
    """Returns the files as the one dict that `get_state` gave."""
    folder = job.checkpoint.folder
    tree: dict[str, Any] = {}
    for name in filter(is_state_file, folder.names):
        level = tree
        for part in filter(None, posixpath.dirname(name).split("/")):
            level = level.setdefault(part, {})
        level.update(job.without_settings(folder[name]))
    return tree


def _upgraded_tree(job: Job, algorithm: Algorithm) -> dict[str, Any]:
    """Returns what an earlier release has saved, in the form of today's `get_state`."""
    checkpoint = job.checkpoint
    live = algorithm.learner_group.get_weights()
    weights = {
        key: with_later_constants(module.weights, live.get(key, {}))
        for key, module in checkpoint.modules.items()
    }
    steps = checkpoint.counters.get("num_env_steps_sampled", 0)
    runner: dict[str, Any] = {"num_env_steps_sampled_lifetime": steps}
    # Only the counters go on. Other metrics start afresh.
    sums = {
        key: new_layouts.lifetime_sum(metric)
        for key, metric in new_layouts.metrics(checkpoint.state).items()
        if key[0] in ("env_runners", "learners") and metric.get("reduce") == "sum"
        if any(str(part).endswith("_lifetime") for part in key)
    }
    if steps:
        sums["env_runners", "num_env_steps_sampled_lifetime"] = steps
    for name in ("env_to_module", "module_to_env"):
        if pipeline := getattr(checkpoint, name):
            states = {short_name(c.cls): c.state for c in pipeline.connectors if c.state}
            runner[f"{name}_connector"] = states
    return {
        # This makes the restore strict about connectors, where the release saved them.
        **({KEY: FromStock()} if checkpoint.env_to_module else {}),
        "learner_group": {"learner": {"rl_module": weights}},
        **({"env_runner": runner} if algorithm.config.is_online else {}),
        "metrics_logger": {"stats": as_lifetime_metrics(sums)},
        "training_iteration": checkpoint.iteration or 0,
    }


def as_lifetime_metrics(sums: Mapping[tuple[str, ...], float]) -> dict[str, Any]:
    return {"--".join(map(str, key)): versions.counter_state(total) for key, total in sums.items()}


def not_held(job: Job, algorithm: Algorithm) -> list[str]:
    if job.checkpoint.algorithm in ("PPO", "APPO") and algorithm.config.use_kl_loss:
        return ["KL coefficient (it is the config's)"]
    if job.checkpoint.algorithm in ("SAC", "CQL", "TQC"):
        return ["temperature (it is the config's)"]
    return []
