"""A saved state with policies or modules left out or renamed. The given state stays as it is."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.rllib import fitting
from rllib_ckpt.rllib.checkpointer import PolicyChange, RestorePlan
from rllib_ckpt.rllib.ray_types import Algorithm, StateDict
from rllib_ckpt.state.origins import is_a
from rllib_ckpt.storage.names import KEY


def from_plan(algorithm: Algorithm, plan: RestorePlan) -> RestorePlan:
    """Applies the plan's change to all but the Learner's state, which may be elsewhere."""
    change, state, extras = plan.policy_change, dict(plan.state), plan.extras
    networks = _within(plan.networks, change, "probes", "specs")
    if "module_ids" in networks:
        networks["module_ids"] = _ids(networks["module_ids"], change)
    if "metrics_logger" in state:
        state["metrics_logger"] = _from_metrics(state["metrics_logger"], change)
    if worker := state.get("worker"):
        state["worker"] = {
            **worker,
            "policy_ids": _ids(worker["policy_ids"], change),
            "policy_states": _from_policies(worker["policy_states"], change),
        }
    if extras:
        extras = extras.copy()
        extras["runners"] = {
            name: {index: _from_runner(each, change) for index, each in group.items()}
            for name, group in extras["runners"].items()
        }
    if loses_buffer(algorithm, change):
        state.pop("local_replay_buffer", None)
        if extras:
            extras["buffers"] = {}
    return dataclasses.replace(plan, state=state, extras=extras, networks=networks)


def from_learner(saved: StateDict, change: PolicyChange) -> StateDict:
    state = _within(saved, change, "rl_module")
    if "optimizer" in state:
        state["optimizer"] = _from_optimizers(state["optimizer"], change)
    if "metrics_logger" in state:
        state["metrics_logger"] = _from_metrics(state["metrics_logger"], change)
    if state.get(KEY):
        state[KEY] = _from_extras(state[KEY], change)
    return fitting.with_kinds(saved, state)


def from_rank(state: schema.RankState, change: PolicyChange) -> schema.RankState:
    return schema.RankState(
        own=_from_extras(state["own"], change),
        metrics=_from_metrics(state["metrics"], change),
        optimizers=_from_optimizers(state["optimizers"], change),
    )


def loses_buffer(algorithm: Algorithm, change: PolicyChange) -> bool:
    if is_a(algorithm.local_replay_buffer, "MultiAgentEpisodeReplayBuffer"):
        return bool(change.dropped)
    return bool(change.dropped or change.renamed) and not keeps_buffer(algorithm)


def keeps_buffer(algorithm: Algorithm) -> bool:
    """Tells whether the buffer holds each policy's data apart. An episode holds all agents'."""
    buffer = algorithm.local_replay_buffer
    if not is_a(buffer, "MultiAgentReplayBuffer"):
        return False
    return "independent" in str(buffer.replay_mode).lower()


def from_buffer(algorithm: Algorithm, change: PolicyChange) -> None:
    """Applies the change to the live buffer, once filled. A fresh policy keeps its data."""
    buffer, change = algorithm.local_replay_buffer, dataclasses.replace(change, fresh=())
    for name, by_id in vars(buffer).items():
        if isinstance(by_id, dict) and (name == "replay_buffers" or "module" in name):
            kept = _by_id(by_id, change)
            by_id.clear()
            by_id.update(kept)
    for episode in getattr(buffer, "episodes", ()) if change.renamed else ():
        mapped = episode._agent_to_module_mapping
        mapped.update({agent: change.new_id(old) for agent, old in mapped.items()})
        for each in episode.agent_episodes.values():
            each.module_id = change.new_id(each.module_id)


def _ids(saved: Iterable[str], change: PolicyChange) -> list[str]:
    return list(_by_id(dict.fromkeys(saved), change))


def _by_id(saved: dict[str, Any], change: PolicyChange) -> dict[str, Any]:
    return {new: value for old, value in saved.items() if (new := change.new_id(old)) is not None}


def _within(holder: Any, change: PolicyChange, *keys: str) -> Any:
    """Applies the change to the dicts by id that `holder` has under `keys`."""
    return {**holder, **{key: _by_id(holder[key], change) for key in keys if key in holder}}


def _prefixed(saved: dict[str, Any], ids: Collection[str], change: PolicyChange) -> dict[str, Any]:
    """Applies the change to optimizers' names, which begin with one of the modules' `ids`."""
    found = {}
    for name, value in saved.items():
        old = max((i for i in ids if name.startswith(f"{i}_")), key=len, default="")
        if (new := change.new_id(old)) is not None:
            found[new + name.removeprefix(old)] = value
    return found


def _from_optimizers(saved: StateDict, change: PolicyChange) -> StateDict:
    return {
        new + name.removeprefix(entry["module_id"]): {**entry, "module_id": new}
        for name, entry in saved.items()
        if (new := change.new_id(entry["module_id"]))
    }


def _from_policies(saved: dict[str, StateDict], change: PolicyChange) -> dict[str, StateDict]:
    states = _by_id(saved, change)
    for policy_id in states.keys() & change.renamed.values():
        if spec := states[policy_id].get("policy_spec"):
            spec = {**spec, "config": {**spec["config"], "__policy_id": policy_id}}
            states[policy_id] = {**states[policy_id], "policy_spec": spec}
    return states


def _from_extras(saved: schema.LearnerExtras, change: PolicyChange) -> schema.LearnerExtras:
    def parameter(name: str | None) -> str | None:
        owner, slash, rest = (name or "").partition("/")
        return f"{change.renamed.get(owner, owner)}/{rest}" if slash else name

    ids = saved["modules"]
    extras = _from_changes(_within(saved, change, "modules", "settings"), change)
    extras["kept"] = kept = {
        name: _by_id(value, change) if type(value) is dict else value
        for name, value in extras["kept"].items()
    }
    schedulers = kept["_lr_schedulers"].items()
    kept["_lr_schedulers"] = {m: _prefixed(each, ids, change) for m, each in schedulers}
    extras["scheduled"] = _ids(extras["scheduled"], change)
    extras["optimizers"] = starts = _prefixed(extras["optimizers"], ids, change)
    for name, start in starts.items():
        if groups := start.get("parameters"):
            starts[name] = {**start, "parameters": [list(map(parameter, each)) for each in groups]}
    return extras


def _from_changes(holder: Any, change: PolicyChange) -> Any:
    def new_path(owner: str, path: str) -> str | None:
        new = change.new_id(owner)
        return f"{new}/{path}" if new and path else new

    return fitting.with_networks_named(holder, new_path)


def _from_runner(saved: schema.Runner, change: PolicyChange) -> schema.Runner:
    packed, kinds = saved["state"]
    state = _from_changes(_within(packed, change, "modules", "grad_updates"), change)
    saved = _within(saved, change, "unshared", "inference_only")
    saved["state"] = state, fitting.moved_kinds(kinds, packed, state)
    if "policies" in saved:
        saved["policies"] = _from_policies(saved["policies"], change)
    return saved


def _from_metrics(state: StateDict, change: PolicyChange) -> StateDict:
    stats = {}
    for key, value in state["stats"].items():
        # A Learner's keys begin with the module's id. An agent may have the same name as a module.
        parts = key.split("--")
        names = [
            change.new_id(name) if parent == "learners" or "module" in parent else name
            for parent, name in zip(["learners", *parts], parts, strict=False)
        ]
        if None not in names:
            stats["--".join(map(str, names))] = value
    return {**state, "stats": stats}
