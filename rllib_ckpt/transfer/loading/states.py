"""The state that today's `set_state` takes, from a checkpoint that `restore` cannot read."""

import itertools
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.policy import Policy

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import fields_of, short_name
from rllib_ckpt.reading.releases import eras, new_stack
from rllib_ckpt.reading.releases.view import Module, with_later_constants
from rllib_ckpt.rllib import metrics
from rllib_ckpt.rllib.buffers import buffer_files, buffer_saving
from rllib_ckpt.rllib.checkpointer import FromStock
from rllib_ckpt.storage.names import KEY, is_state_file
from rllib_ckpt.transfer.loading.job import STATE_SETTINGS, Job, is_rllibs, records_in, trained_by
from rllib_ckpt.transfer.warm.live_filters import fill

OLD_CONNECTORS = """ClipRewardAgentConnector ObsPreprocessorConnector StateBufferConnector
    MeanStdObservationFilterAgentConnector ConcurrentMeanStdObservationFilterAgentConnector
    ViewRequirementAgentConnector ConvertToNumpyConnector NormalizeActionsConnector
    ClipActionsConnector ImmutableActionsConnector""".split()  # noqa: SIM905
_RATE = re.compile(r"(\w+_)?lr(_schedule)?|optimization")


def can_restore(job: Job) -> bool:
    """Whether plain pickle reads every state here, and no override is lost to one of them."""
    folder = job.checkpoint.folder
    states = [folder[name] for name in folder.names if is_state_file(name)]
    is_plain = folder.findings.devices <= {"cpu"} and "msgpack" not in folder.findings.formats
    is_ours = job.checkpoint.extras is not None  # ours know which settings have changed
    clashes = any(_RATE.fullmatch(key) or key in STATE_SETTINGS.values() for key in job.overrides)
    is_plain &= job.is_safe_to_unpickle
    return job.is_current and is_plain and (is_ours or not clashes) and not records_in(states)


def _without_settings(job: Job, state: dict[str, Any]) -> dict[str, Any]:
    """Less those settings that the config now has a better value for."""
    kept = {key: value for key, value in state.items() if key not in STATE_SETTINGS}
    for key in state.keys() & STATE_SETTINGS.keys():
        value, setting = state[key], STATE_SETTINGS[key]
        if key == "is_policy_to_train" and isinstance(ids := trained_by(value), list):
            value = ids
        if value is None or setting in job.overrides:
            continue
        if not (records := records_in(value)):
            kept[key] = value
        elif not is_rllibs(value):  # the run may have replaced the config's, as a league does
            job.missing[setting] = records
    job.refuse_missing()
    return kept


def check_optimizer(saved: dict, optimizer_shapes: list[list[tuple]], name: str) -> None:
    """`optimizer_shapes` are those of the live parameters, by group."""
    counts = [len(group["params"]) for group in saved["param_groups"]]
    live_counts = list(map(len, optimizer_shapes))
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    misfits = [
        index
        for index, shape in zip(indices, itertools.chain(*optimizer_shapes), strict=False)
        for value in saved["state"].get(index, {}).values()
        if np.ndim(value) == len(shape) > 0 and 1 not in value.shape and value.shape != shape
    ]
    if counts != live_counts or misfits:
        raise CheckpointError(
            f"The saved optimizer {name} is for other parameters than the model has: "
            f"{counts} tensors against {live_counts}, {len(misfits)} of another shape. "
            "Pass the model settings that it was trained with."
        )


def _optimizer(job: Job, saved: dict, live: dict, shapes: list, name: str) -> dict:
    """With the hyperparameters that torch has gained since, once the state is known to fit."""
    check_optimizer(saved, shapes, name)
    has_new_rate = any(_RATE.fullmatch(key) for key in job.overrides)
    groups = [
        new | old | ({"lr": new["lr"]} if has_new_rate else {})
        for old, new in zip(saved["param_groups"], live["param_groups"], strict=True)
    ]
    return {**saved, "param_groups": groups}


def parameter_shapes(optimizer: torch.optim.Optimizer) -> list[list[tuple]]:
    return [[tuple(p.shape) for p in group["params"]] for group in optimizer.param_groups]


def todays_state(job: Job, algorithm: Algorithm, with_buffers: bool) -> dict[str, Any]:
    folder = job.checkpoint.folder
    if job.checkpoint.stack == "new":
        state = _new_stack_state(job, algorithm)
    else:
        state = _old_stack_state(job, algorithm)
    if job.checkpoint.extras:  # we keep replay buffers in files of their own
        files = {name: f"{name}.pkl" for name in buffer_saving.of(algorithm)}
        stored = {
            name: buffer_files.in_memory(buffer_files.unread(folder[file], folder.source))
            for name, file in files.items()
            if with_buffers and file in folder.names
        }
        state[KEY] = {**state[KEY], "buffers": stored}
    return state


def _old_stack_state(job: Job, algorithm: Algorithm) -> dict[str, Any]:
    checkpoint, runner = job.checkpoint, algorithm.env_runner
    saved = checkpoint.state if job.is_current else {}
    worker = fields_of(checkpoint.state.get("worker"))
    policies = {}
    for key, module in checkpoint.modules.items():
        policies[key] = _policy_state(job, key, module, runner.policy_map.get(key))
    mapping = _without_settings(job, {k: v for k, v in worker.items() if k in STATE_SETTINGS})
    counters = algorithm._counters.copy()
    counters.update(checkpoint.counters)
    return {
        **_without_settings(job, saved),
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
    state = _without_settings(job, module.state)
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
        state["connector_configs"] = _connectors(job, key, module, policy)
        state.setdefault("global_timestep", job.checkpoint.counters.get("num_env_steps_sampled", 0))
        last_used = eras.learner_stats(job.checkpoint, key).get("cur_kl_coeff")
        if last_used is not None and "kl_coeff" not in job.overrides:
            state.setdefault("current_kl_coeff", float(last_used))
    if len(module.optimizers) == len(policy._optimizers):
        state["_optimizer_variables"] = [
            _optimizer(job, saved, live.state_dict(), parameter_shapes(live), f"{key}/{name}")
            for (name, saved), live in zip(
                module.optimizers.items(), policy._optimizers, strict=True
            )
        ]
    return state


def _connectors(job: Job, key: str, module: Module, policy: Policy) -> dict[str, Any]:
    """Today's connectors for the config, with the saved filter in them."""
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
        fill(filters[0], module.filter, is_new_stack=False)
    return {"agent": agent.to_state(), "action": action.to_state()}


def _new_stack_state(job: Job, algorithm: Algorithm) -> dict[str, Any]:
    checkpoint = job.checkpoint
    state = _saved_tree(job) if job.is_current else _upgraded_tree(job, algorithm)
    learner = state["learner_group"]["learner"]
    if not job.is_current:
        state["metrics_logger"] = {"stats": _lifetime_metrics(job)}
        learner.pop("metrics_logger", None)
    if KEY not in learner:
        live = next(iter(algorithm.learner_group.foreach_learner(_optimizers_of))).get()
        learner["optimizer"] = {}
        for key, module in checkpoint.modules.items():
            for name, saved in module.optimizers.items():
                if name in live:  # else the restore names it
                    saved = _optimizer(job, saved, live[name][0], live[name][1], name)
                learner["optimizer"][name] = {"module_id": key, "state": saved}
    return state


def _optimizers_of(learner: Any) -> dict[str, tuple[dict, list]]:
    return {
        name: ({"param_groups": each.state_dict()["param_groups"]}, parameter_shapes(each))
        for name, each in learner._named_optimizers.items()
    }


def _saved_tree(job: Job) -> dict[str, Any]:
    """The files as the one dict that `get_state` gave."""
    folder = job.checkpoint.folder
    state: dict[str, Any] = {}
    for name in filter(is_state_file, folder.names):
        level = state
        for part in filter(None, posixpath.dirname(name).split("/")):
            level = level.setdefault(part, {})
        level.update(_without_settings(job, folder[name]))
    return state


def _upgraded_tree(job: Job, algorithm: Algorithm) -> dict[str, Any]:
    checkpoint = job.checkpoint
    live = algorithm.learner_group.get_weights()
    weights = {
        key: with_later_constants(module.weights, live.get(key, {}))
        for key, module in checkpoint.modules.items()
    }
    steps = checkpoint.counters.get("num_env_steps_sampled", 0)
    runner: dict[str, Any] = {"num_env_steps_sampled_lifetime": steps}
    for name in ("env_to_module", "module_to_env"):
        if pipeline := getattr(checkpoint, name):
            states = {short_name(c.cls): c.state for c in pipeline.connectors if c.state}
            runner[f"{name}_connector"] = states
    return {
        # This makes the restore strict about connectors, where the release saved them.
        **({KEY: FromStock()} if checkpoint.env_to_module else {}),
        "learner_group": {"learner": {"rl_module": weights}},
        **({"env_runner": runner} if algorithm.config.is_online else {}),
        "training_iteration": checkpoint.iteration or 0,
    }


def _lifetime_metrics(job: Job) -> dict[str, Any]:
    """The counters. Other metrics start afresh."""
    sums = {
        key: new_stack.lifetime_sum(metric)
        for key, metric in new_stack.metrics(job.checkpoint.state).items()
        if key[0] in ("env_runners", "learners") and metric.get("reduce") == "sum"
        if any(str(part).endswith("_lifetime") for part in key)
    }
    if steps := job.checkpoint.counters.get("num_env_steps_sampled"):
        sums["env_runners", "num_env_steps_sampled_lifetime"] = steps
    return as_lifetime_metrics(sums)


def as_lifetime_metrics(sums: Mapping[tuple[str, ...], float]) -> dict[str, Any]:
    return {"--".join(map(str, key)): metrics.counter(total) for key, total in sums.items()}


def not_held(job: Job, algorithm: Algorithm) -> list[str]:
    """What stock RLlib did not save, or saved in a form that is not read."""
    checkpoint, modules = job.checkpoint, job.checkpoint.modules.values()
    if checkpoint.extras:
        return []
    lost = [] if any(module.optimizers for module in modules) else ["optimizer state"]
    has_buffer = job.is_current and "local_replay_buffer" in checkpoint.state
    if algorithm.local_replay_buffer is not None and not has_buffer:
        lost.append("replay buffer (it starts empty)")
    if checkpoint.stack == "old":
        policy = algorithm.get_policy(next(iter(checkpoint.modules or algorithm.config.policies)))
        if hasattr(policy, "target_model"):
            lost.append("target networks (they start as copies of the online ones)")
        if hasattr(policy, "kl_coeff") and not all("current_kl_coeff" in m.state for m in modules):
            lost.append("KL coefficient (it is the last one reported, or else the config's)")
    elif checkpoint.algorithm in ("PPO", "APPO") and algorithm.config.use_kl_loss:
        lost.append("KL coefficient (it is the config's)")
    elif checkpoint.algorithm in ("SAC", "CQL", "TQC"):
        lost.append("temperature (it is the config's)")
    return [*lost, "random number generators and episodes under way"]
