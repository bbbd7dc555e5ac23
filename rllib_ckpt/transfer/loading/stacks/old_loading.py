"""`load_algorithm` on the old API stack. `Loading` says what its members do."""

import copy
from typing import Any

import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import get_policy_class
from ray.rllib.offline.input_reader import InputReader
from ray.rllib.policy import Policy

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files.records import Record, fields_of, name_of, short_name
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.stacks import old_inference
from rllib_ckpt.reading.releases.view import Module, with_later_constants
from rllib_ckpt.serving.stacks.old_networks import how_to_register, unregistered, with_python_sizes
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.state.compare import compare
from rllib_ckpt.storage.names import DEFAULT_ID, KEY
from rllib_ckpt.transfer.loading import absent, saved_optimizers
from rllib_ckpt.transfer.loading.load_job import STATE_SETTINGS, Job, closure_of, records_in
from rllib_ckpt.transfer.loading.saved_optimizers import layout
from rllib_ckpt.transfer.loading.trust import users_code

IS_NEW = HAS_LEARNERS = False
OLD_CONNECTORS = """ClipRewardAgentConnector ObsPreprocessorConnector StateBufferConnector
    MeanStdObservationFilterAgentConnector ConcurrentMeanStdObservationFilterAgentConnector
    ViewRequirementAgentConnector ConvertToNumpyConnector NormalizeActionsConnector
    ClipActionsConnector ImmutableActionsConnector""".split()  # noqa: SIM905
_NOT_PER_POLICY = ("policies", "policy_mapping_fn", "policies_to_train", "evaluation_config")
_OWN_POLICY = "`policies={id: PolicySpec(MyPolicy)}` with that class written anew"


def saved_policies(job: Job, asked: list[str]) -> list[str]:
    # It may not have saved the weights of all.
    return list(job.worker.get("policy_ids", job.checkpoint.modules))


def upgrade(job: Job, saved: dict[str, Any], config: AlgorithmConfig) -> None:
    if not job.is_current:
        model = fields_of(saved.get("model"))
        saved["model"] = setting_names.without_deprecated(model, config.model)
        take_last_batch_size(job, saved)


def take_last_batch_size(job: Job, saved: dict[str, Any]) -> None:
    """Fills in the batch size of a checkpoint that has no config, from its last iteration."""
    checkpoint = job.checkpoint
    if checkpoint.saved_config:
        return
    size = checkpoint.counters.get("num_steps_trained_this_iter")
    is_plain = checkpoint.algorithm == "PPO" and old_inference.learner_stats(checkpoint, DEFAULT_ID)
    if size and is_plain and "train_batch_size" not in saved:
        saved["train_batch_size"] = size
        saved.setdefault("minibatch_size", min(size, 128))
        job.notes.append(f"train_batch_size={size} is the size of its last batch")
    job.notes.append("every other setting that you did not pass has today's default")


def complete_policies(job: Job, specs: dict[str, dict], config: AlgorithmConfig) -> None:
    checkpoint = job.checkpoint
    is_single = list(checkpoint.modules) == [DEFAULT_ID] and not job.policy_change.dropped
    for key, module in checkpoint.modules.items():
        is_theirs = key in job.specified
        records = [] if is_rllibs(module.cls) else records_in(module.cls)
        is_replaced = is_theirs or "algo_class" in job.overrides
        if records and not is_replaced:
            job.missing["policies"] = records
        elif not job.is_current:
            old = _old_spec(job, module, config) if not is_replaced else {}
            if not is_single:
                old |= _own_settings(job, module, config)
            if module.config.get("model", {}).get("lstm_use_prev_action"):
                old["action_space"] = with_python_sizes(copy.deepcopy(module.action_space))
            specs[key] = old | {k: v for k, v in specs.get(key, {}).items() if v and is_theirs}
        elif key in specs and key not in checkpoint.saved_config["policies"] and not is_theirs:
            # `add_policy` made it, which leaves the config as it was.
            cls = get_policy_class(module.cls) if isinstance(module.cls, str) else module.cls
            specs[key] = _own_settings(job, module, config)
            specs[key]["policy_class"] = None if is_replaced else cls


def _own_settings(job: Job, module: Module, config: AlgorithmConfig) -> dict[str, Any]:
    """Returns the spaces of one among several policies, and where its config differs."""
    shared = job.checkpoint.config
    special = {
        key: value
        for key, value in setting_names.without_deprecated(module.config, vars(config)).items()
        if key in vars(config) and key not in _NOT_PER_POLICY and not records_in(value)
        if compare(shared.get(key), value)
    }
    if "model" in special:
        special["model"] = setting_names.without_deprecated(special["model"], config.model)
    spaces = {"observation_space": module.observation_space, "action_space": module.action_space}
    return {"config": special, **{key: s for key, s in spaces.items() if not records_in(s)}}


def _old_spec(job: Job, module: Module, config: AlgorithmConfig) -> dict[str, Any]:
    """Returns the user's class, or RLlib's with the optimizer that the saved state belongs to."""
    if isinstance(module.cls, type) and not is_rllibs(module.cls):
        return {"policy_class": module.cls}
    if not is_rllibs(config.algo_class):
        return {}
    base = config.algo_class.get_default_policy_class(config)
    if changed := changes_to_template(module.cls):
        what = f"the code of {short_name(module.cls)} ({', '.join(changed)}) cannot run here"
        job.refuse_lost([(what, _OWN_POLICY)])
    states = list(module.optimizers.values())
    # RLlib's own policies all use Adam, but for IMPALA's, which go by the config.
    if not states or hasattr(config, "opt_type"):
        return {}
    if (cls := saved_optimizers.saved_optimizer(job, states, torch.optim.Adam)) is torch.optim.Adam:
        return {}
    arguments = saved_optimizers.all_arguments(job, cls, states[0], _OWN_POLICY)
    job.notes.append(f"its optimizer is {name_of(cls)}")
    return {"policy_class": _with_optimizer(base, cls, arguments)}


def changes_to_template(cls: object) -> list[str]:
    """Names the user's code in a class that `with_updates` made, but for its `optimizer_fn`."""
    if not isinstance(cls, Record) or "policy_template" not in cls.name:
        return []
    held = closure_of(cls.fields.get("optimizer"))
    makers = [each for each in held if each is not cls and not is_rllibs(each)]
    return list(dict.fromkeys(users_code(cls, but=makers)))


def _with_optimizer(base: type, cls: type, arguments: dict[str, Any]) -> type:
    def optimizer(self: Any) -> Any:
        return cls(self.model.parameters(), **{**arguments, "lr": self.config["lr"]})

    return type(f"{cls.__name__}{base.__name__}", (base,), {"optimizer": optimizer})


def _require_registered(config: AlgorithmConfig) -> None:
    specs = config.policies.values() if isinstance(config.policies, dict) else [None]
    for spec in specs:
        own = spec[-1] if isinstance(spec, tuple | list) else getattr(spec, "config", None)
        given = own.get("model") if isinstance(own, dict | AlgorithmConfig) else None
        for key, name in unregistered(config.model | fields_of(given)).items():
            raise UsageError(
                f"The run's {key} {name!r} is not registered in this process. "
                f"{how_to_register(key, name)}"
            )


def complete(job: Job, config: AlgorithmConfig) -> None:
    _require_registered(config)
    if job.is_without_data:
        idle: dict[str, Any] = {}
        if fields_of(config.evaluation_config).get("input_") != "sampler":
            idle |= {"evaluation_interval": None, "evaluation_num_env_runners": 0}
            idle |= {"off_policy_estimation_methods": {}, "evaluation_parallel_to_training": False}
        absent.stop_reading(job, config, idle)
        reader = absent.data_stand_in(InputReader)
        config.input_, config.input_config = lambda context: reader(), {}
    else:
        absent.require_data(config, is_reader=_is_class_path)
    if job.is_without_env:
        _use_saved_spaces(job, config)


def _is_class_path(text: str) -> bool:
    is_dotted_name = "." in text and text.replace("-", "").replace(".", "_").isidentifier()
    return is_dotted_name and not text.endswith((".json", ".zip"))


def _use_saved_spaces(job: Job, config: AlgorithmConfig) -> None:
    modules = job.checkpoint.modules
    # A policy without saved spaces, such as a fresh one, has those that all others share.
    known = [(module.observation_space, module.action_space) for module in modules.values()]
    shared = known[0] if known and all(each == known[0] for each in known) else (None, None)
    for policy_id, spec in config.policies.items():
        module = modules.get(policy_id)
        saved = (module.observation_space, module.action_space) if module else shared
        given = spec.observation_space, spec.action_space
        spec.observation_space, spec.action_space = absent.first_known(config, given, saved)
    if not config.is_multi_agent:
        spec = config.policies[DEFAULT_ID]
        config.observation_space, config.action_space = spec.observation_space, spec.action_space
    absent.stop_sampling(job, config, needs_env=config.input_ == "sampler")


def has_spaces(job: Job, config: AlgorithmConfig) -> bool:
    by_policy = all(spec.observation_space is not None for spec in config.policies.values())
    return config.observation_space is not None or (job.is_current and by_policy)


def state(job: Job, algorithm: Algorithm) -> dict[str, Any]:
    checkpoint, worker, runner = job.checkpoint, job.worker, algorithm.env_runner
    saved = checkpoint.state if job.is_current else {}
    policies = {}
    for key, module in checkpoint.modules.items():
        policies[key] = _policy_state(job, key, module, runner.policy_map.get(key))
    mapping = job.without_settings({k: v for k, v in worker.items() if k in STATE_SETTINGS})
    counters = algorithm._counters.copy()
    counters.update(checkpoint.counters)
    return {
        **job.without_settings(saved),
        "algorithm_class": type(algorithm),
        "config": algorithm.config.get_state(),
        "worker": {
            "policy_mapping_fn": runner.policy_mapping_fn,
            "is_policy_to_train": runner.is_policy_to_train,
            **mapping,
            "policy_ids": list(dict.fromkeys([*runner.policy_map, *policies])),
            "policy_states": policies,
            "filters": worker["filters"] if job.is_current else runner.get_filters(),
        },
        "counters": counters,
        "training_iteration": checkpoint.iteration or 0,
    }


def _policy_state(job: Job, key: str, module: Module, policy: Policy) -> dict[str, Any]:
    state = job.without_settings(module.state)
    if job.is_current:
        if policy is not None:
            old = state["policy_spec"]["config"]
            kept = {name: value for name, value in old.items() if not records_in(value)}
            state["policy_spec"] = state["policy_spec"] | {
                "policy_class": type(policy),
                "config": {**policy.config, **kept},
            }
        if KEY in state or policy is None:
            return state
    else:
        state.pop("policy_spec", None)
        if job.checkpoint.was_tensorflow and module.weights:
            state["weights"] = with_later_constants(module.weights, policy.get_weights())
        state["connector_configs"] = _connectors(job, key, module, policy)
        state.setdefault("global_timestep", job.checkpoint.counters.get("num_env_steps_sampled", 0))
        if (kl := job.saved_kl(key)) is not None and "kl_coeff" not in job.overrides:
            state.setdefault("current_kl_coeff", float(kl))
    if len(module.optimizers) == len(policy._optimizers):
        pairs = zip(module.optimizers.items(), policy._optimizers, strict=True)
        state["_optimizer_variables"] = [
            saved_optimizers.fitted_state(job, saved, layout(live), f"{key}/{name}")
            for (name, saved), live in pairs
        ]
    return state


def _connectors(job: Job, key: str, module: Module, policy: Policy) -> dict[str, Any]:
    """Returns the state of today's connectors for the config, with the saved filter in them."""
    agent, action = policy.agent_connectors, policy.action_connectors
    names = {type(each).__name__ for each in agent.connectors + action.connectors}
    if others := [n for n in module.connectors if n not in names and n not in OLD_CONNECTORS]:
        advice = "`callbacks=...` whose `on_create_policy` adds them"
        job.refuse_lost([(f"policy {key} had the connectors {', '.join(others)}", advice)])
    filters = [each.filter for each in agent.connectors if hasattr(each, "filter")]
    if bool(filters) != (module.filter is not None):
        has, lacks = ("config", "checkpoint") if filters else ("checkpoint", "config")
        raise CheckpointError(
            f"Policy {key}: the {has} has an observation filter and the {lacks} none. "
            "The weights were trained on what the saved one gave, so leave it as it was."
        )
    if module.filter:
        module.filter.fill(filters[0])
    return {"agent": agent.to_state(), "action": action.to_state()}


def not_held(job: Job, algorithm: Algorithm) -> list[str]:
    modules, lost = job.checkpoint.modules, []
    policy = algorithm.get_policy(next(iter(modules or algorithm.config.policies)))
    if hasattr(policy, "target_model"):
        lost.append("target networks (they start as copies of the online ones)")
    has_saved_kl = all("current_kl_coeff" in module.state for module in modules.values())
    if hasattr(policy, "kl_coeff") and not has_saved_kl:
        lost.append("KL coefficient (it is the last one reported, or else the config's)")
    return lost
