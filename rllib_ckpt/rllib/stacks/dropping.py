"""A saved state without some of its policies or modules. The given state stays as it is."""

import dataclasses
import itertools
from collections.abc import Collection
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.rllib.checkpointer import RestorePlan
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, StateDict
from rllib_ckpt.storage.names import KEY


def from_plan(algorithm: Algorithm, plan: RestorePlan) -> RestorePlan:
    """All but the Learner's state, which may be in another process."""
    dropped, state, extras = plan.policy_change.dropped, dict(plan.state), plan.extras
    networks = plan.networks.copy()
    if "module_ids" in networks:
        networks["module_ids"] = [m for m in networks["module_ids"] if m not in dropped]
    if "metrics_logger" in state:
        state["metrics_logger"] = _from_metrics(state["metrics_logger"], dropped)
    if worker := state.get("worker"):
        state["worker"] = {
            **worker,
            "policy_ids": [i for i in worker["policy_ids"] if i not in dropped],
            "policy_states": _without(worker["policy_states"], dropped),
        }
    if extras:
        extras = extras.copy()
        extras["runners"] = {
            name: {index: _from_runner(each, dropped) for index, each in group.items()}
            for name, group in extras["runners"].items()
        }
    if not keeps_buffer(algorithm):
        state.pop("local_replay_buffer", None)
        if extras:
            extras["buffers"] = {}
    return dataclasses.replace(plan, state=state, extras=extras, networks=networks)


def from_learner(state: StateDict, dropped: Collection[str]) -> StateDict:
    state = {**state, "rl_module": _without(state.get("rl_module", {}), dropped)}
    if "optimizer" in state:
        state["optimizer"] = _from_optimizers(state["optimizer"], dropped)
    if "metrics_logger" in state:
        state["metrics_logger"] = _from_metrics(state["metrics_logger"], dropped)
    if state.get(KEY):
        state[KEY] = _from_extras(state[KEY], dropped)
    return state


def from_rank(state: schema.RankState, dropped: Collection[str]) -> schema.RankState:
    return schema.RankState(
        own=_from_extras(state["own"], dropped),
        metrics=_from_metrics(state["metrics"], dropped),
        optimizers=_from_optimizers(state["optimizers"], dropped),
    )


def keeps_buffer(algorithm: Algorithm) -> bool:
    """Whether it holds each policy's data apart. An episode holds that of all of its agents."""
    buffer = algorithm.local_replay_buffer
    if not compat.is_a(buffer, "MultiAgentReplayBuffer"):
        return False
    return "independent" in str(buffer.replay_mode).lower()


def from_buffer(algorithm: Algorithm, dropped: Collection[str]) -> None:
    """From the live one, once it is filled."""
    if keeps_buffer(algorithm):
        for policy_id in dropped:
            algorithm.local_replay_buffer.replay_buffers.pop(policy_id, None)


def _without(by_id: dict[str, Any], dropped: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in by_id.items() if key not in dropped}


def _from_optimizers(saved: StateDict, dropped: Collection[str]) -> StateDict:
    return {name: entry for name, entry in saved.items() if entry["module_id"] not in dropped}


def _from_extras(extras: schema.LearnerExtras, dropped: Collection[str]) -> schema.LearnerExtras:
    extras = extras.copy()
    extras["kept"] = {
        name: _without(value, dropped) if type(value) is dict else value
        for name, value in extras["kept"].items()
    }
    extras["scheduled"] = [m for m in extras["scheduled"] if m not in dropped]
    return extras


def _from_runner(saved: schema.Runner, dropped: Collection[str]) -> schema.Runner:
    saved = saved.copy()
    if "unshared" in saved:
        saved["unshared"] = _without(saved["unshared"], dropped)
    return saved


def _from_metrics(state: StateDict, dropped: Collection[str]) -> StateDict:
    def is_of_dropped(key: str) -> bool:
        # A Learner's keys begin with the module's id. An agent may have the same name as a module.
        for parent, name in itertools.pairwise(["learners", *key.split("--")]):
            if name in dropped and (parent == "learners" or "module" in parent):
                return True
        return False

    return {**state, "stats": {k: v for k, v in state["stats"].items() if not is_of_dropped(k)}}
