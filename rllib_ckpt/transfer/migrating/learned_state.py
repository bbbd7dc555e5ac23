"""Giving a new-stack Algorithm what an old-stack checkpoint has learned."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.view import Module
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.learner import between_updates, follow_schedules
from rllib_ckpt.rllib.networks import learned_attributes
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, Learner, Policy
from rllib_ckpt.rllib.runners.own_state import restore_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.serving.stacks.old_networks import learned_by_policy
from rllib_ckpt.state import optimizers
from rllib_ckpt.state.convert import copy_of, to_torch
from rllib_ckpt.transfer.loading import saved_optimizers, trust
from rllib_ckpt.transfer.loading.load_job import Job
from rllib_ckpt.transfer.loading.stacks.new_loading import as_lifetime_metrics
from rllib_ckpt.transfer.migrating import models
from rllib_ckpt.transfer.migrating.models import Cast
from rllib_ckpt.transfer.migrating.refusals import refusal
from rllib_ckpt.transfer.warm import transplant
from rllib_ckpt.transfer.warm.warm_stacks import old_positions

_TEMPERATURE = "log_alpha"  # a weight on the old stack, and the Learner's on the new
_SAMPLED, _TRAINED = "num_env_steps_sampled", "num_env_steps_trained"


class _Optimized(NamedTuple):
    """One parameter's part of an optimizer's state."""

    moments: dict[str, Any]
    group: dict[str, Any]


def carry(
    job: Job,
    algorithm: Algorithm,
    cast: Cast,
    policies: dict[str, Policy],
    filter_by_agent: dict[Hashable, str],
) -> None:
    """Gives the Algorithm the weights, filters, counters, env state and optimizer state."""
    modules, builds = job.checkpoint.modules, transplant.builds(algorithm)
    input_orders = {}
    for i in policies:
        seen = [each for agent, each in cast.played.items() if i in cast.playing.get(agent, ())]
        example = seen[0][0][0] if seen else None
        input_orders[i] = old_positions(modules[i].observation_space, example)
    filters = {
        agent: saved.reordered(input_orders[i])
        for agent, i in filter_by_agent.items()
        if (saved := modules[i].filter)
    }
    networks, moments, coefficients = transplant.Transplant({}, filters), {}, {}
    for policy_id, policy in policies.items():
        shapes = builds[policy_id].shapes
        found = roles.matches(shapes, models.shapes_of(policy), input_orders[policy_id])
        for name, shape in shapes.items():
            if name not in found or found[name].shape != shape:
                what = f"layers that do not give {name} {list(shape)}"
                raise refusal(f"Policy {policy_id}", what)
        learned = learned_by_policy(modules[policy_id])
        networks.weights[policy_id] = _converted(policy.model.state_dict(), found)
        if "target_model" in learned:
            networks.target_weights[policy_id] = _converted(learned["target_model"], found)
        moments[policy_id] = _optimized(policy_id, modules[policy_id], policy, found)
        coefficients[policy_id] = _coefficients(job, policy_id, learned)
    transplant.apply(algorithm, networks)
    _set_counters(job, algorithm)
    _carry_envs(job, algorithm)
    counters = job.checkpoint.counters
    put = partial(_put, moments=moments, coefficients=coefficients, counters=counters)
    remote.on_learners(algorithm.learner_group, put)


def not_carried(job: Job, algorithm: Algorithm, policies: dict[str, Policy]) -> list[str]:
    """Describes for the log what starts afresh."""
    modules, lost = [job.checkpoint.modules[i] for i in policies], []
    if algorithm.local_replay_buffer is not None:
        lost.append("the replay buffer (it starts empty)")
    if not any(module.optimizers for module in modules):
        lost.append("optimizer state, as none of torch's was saved")
    has_targets = any(hasattr(policy, "target_model") for policy in policies.values())
    if has_targets and not all("target_model" in learned_by_policy(each) for each in modules):
        lost.append("target networks, as none of torch's were saved (they start as copies)")
    if algorithm.config.get("use_kl_loss") and any(job.saved_kl(i) is None for i in policies):
        lost.append("the KL coefficient, which was not saved (it is the config's)")
    if job.checkpoint.extras:
        lost.append("the attributes of classes that were written for the old stack")
    return [*lost, "random number generators and episodes under way"]


def _carry_envs(job: Job, algorithm: Algorithm) -> None:
    """Carries what the envs and their wrappers have learned, such as statistics of observations."""
    extras, sampling = job.checkpoint.extras, job.checkpoint.runners()
    if not extras or job.is_without_env or not sampling:
        return
    for name, group in remote.runner_groups(algorithm).items():
        theirs = sampling if name == "train" else extras["runners"].get(name, {}).values()
        shares: list[Any] = []
        for runner in [each for each in theirs if "wrappers" in each]:
            packed, kinds = runner["state"]
            state = {"envs": packed["envs"]}, kinds
            shares.append({"wrappers": runner["wrappers"], "state": state})
        trust.require_known_code_in(job, shares, "the state of its envs", has_settings=False)
        answers = remote.on_runners(group, partial(_put_envs, shares=shares)) if shares else {}
        if problem := next(filter(None, answers.values()), None):
            raise CheckpointError(problem)


def _put_envs(runner: EnvRunner, shares: list[schema.Runner]) -> str | None:
    return restore_envs(runner, shares[max(runner.worker_index - 1, 0) % len(shares)])[-1]


def _converted(weights: dict[str, Any], found: dict[str, roles.Match]) -> transplant.Weights:
    return {name: match.convert(to_torch(weights[match.source])) for name, match in found.items()}


def _optimized(
    policy_id: str, module: Module, policy: Policy, found: dict[str, roles.Match]
) -> dict[str, _Optimized]:
    """Returns each parameter's optimizer state, by its new name.

    A saved optimizer knows its parameters by position. The rebuilt policy's tells the names.
    """
    names = {id(parameter): name for name, parameter in policy.model.named_parameters()}
    found = found | {_TEMPERATURE: roles.Match(_TEMPERATURE, (1,))}
    optimized = {}
    for saved, live in zip(module.optimizers.values(), policy._optimizers, strict=False):
        parameters = [each for group in live.param_groups for each in group["params"]]
        saved_optimizers.check_optimizer(saved, saved_optimizers.layout(live), policy_id)
        places = [(group, index) for group in saved["param_groups"] for index in group["params"]]
        for parameter, (group, index) in zip(parameters, places, strict=True):
            moments = to_torch(saved["state"].get(index, {}))
            shaped = [k for k, v in moments.items() if getattr(v, "shape", None) == parameter.shape]
            for name, match in found.items():
                if match.source == names.get(id(parameter)):
                    converted = {
                        key: match.convert(value) if key in shaped else value
                        for key, value in moments.items()
                    }
                    optimized[name] = _Optimized(converted, group)
    return optimized


def _coefficients(job: Job, policy_id: str, learned: dict[str, Any]) -> dict[str, float]:
    module = job.checkpoint.modules[policy_id]
    # The Learner's attribute (a dict by module), the setting that starts it, and the saved value.
    rows = [
        ("curr_kl_coeffs_per_module", "kl_coeff", job.saved_kl(policy_id)),
        ("curr_log_alpha", "initial_alpha", module.weights.get(_TEMPERATURE)),
        (
            "moving_avg_sqd_adv_norms_per_module",
            "moving_average_sqd_adv_norm_start",
            learned.get("_moving_average_sqd_adv_norm"),
        ),
    ]
    return {
        attribute: np.asarray(value).item()
        for attribute, setting, value in rows
        if value is not None and setting not in job.overrides
    }


def _set_counters(job: Job, algorithm: Algorithm) -> None:
    counters, config = job.checkpoint.counters, algorithm.config
    sampled = counters.get(_SAMPLED, 0)
    sums: dict[tuple[str, ...], int] = {}
    sums["learners", "__all_modules__", f"{_TRAINED}_lifetime"] = counters.get(_TRAINED, 0)
    if not config.is_online:
        sums[f"{_SAMPLED}_lifetime",] = sampled
    else:
        sums["env_runners", f"{_SAMPLED}_lifetime"] = sampled
    if config.is_online and not config.is_multi_agent:
        sums["env_runners", "num_agent_steps_sampled_lifetime", "default_agent"] = sampled
    state = {
        "metrics_logger": {"stats": as_lifetime_metrics(sums)},
        "training_iteration": job.checkpoint.iteration or 0,
        "env_runner": {f"{_SAMPLED}_lifetime": sampled},
    }
    algorithm.set_state(state)


def _put(
    learner: Learner, moments: dict[str, dict], coefficients: dict[str, dict], counters: dict
) -> None:
    """Puts each module's optimizer state and coefficients into a Learner, in its process."""
    optimized: dict[int, _Optimized] = {}  # by the parameter's id
    with between_updates(learner):
        for module_id, by_name in moments.items():
            parameters = dict(stack_of(learner).networks(learner)[module_id].named_parameters())
            if hasattr(learner, "curr_log_alpha"):
                parameters[_TEMPERATURE] = learner.curr_log_alpha[module_id]
            optimized |= {id(parameters[name]): state for name, state in by_name.items()}
            for attribute, value in coefficients[module_id].items():
                if hasattr(learner, attribute):
                    getattr(learner, attribute)[module_id].data.fill_(value)
            target_updated = counters.get("last_target_update_ts", 0)
            if hasattr(learner, "last_update_ts_by_mid"):
                learner.last_update_ts_by_mid[module_id] = target_updated
            elif "last_update_ts_by_mid" in learned_attributes.in_metrics(learner):
                versions.set_target_updates(learner, {module_id: target_updated})
        for name, optimizer in learner._named_optimizers.items():
            _load(optimizer, name, optimized)
        follow_schedules(learner, counters.get(_SAMPLED, 0))


def _load(optimizer: torch.optim.Optimizer, name: str, optimized: dict[int, _Optimized]) -> None:
    state = optimizer.state_dict()
    for group, live in zip(state["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(group["params"], live["params"], strict=True):
            if (saved := optimized.get(id(parameter))) is None:
                continue
            group |= {k: copy_of(v) for k, v in saved.group.items() if k not in ("params", "lr")}
            if saved.moments:
                state["state"][index] = copy_of(saved.moments)
    optimizers.retype(optimizer, state)
    optimizers.load_optimizer(optimizer, state, name)
