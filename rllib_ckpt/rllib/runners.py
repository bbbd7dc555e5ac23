"""What each runner has of its own, besides the weights: stock saves the local runner's only."""

import functools
import logging
from typing import Any

from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import force_list

from rllib_ckpt.errors import printable
from rllib_ckpt.rllib import compat, connectors, envs, exact, modules, pickling, remote, settings
from rllib_ckpt.rllib.policy import OPTIMIZERS
from rllib_ckpt.state import attributes
from rllib_ckpt.state.convert import copy_of, pack
from rllib_ckpt.state.placement import CPU, has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.weights import load_weights
from rllib_ckpt.storage.names import KEY

logger = logging.getLogger("rllib_ckpt")

States = dict[int, dict[str, Any]]  # by worker index
# The Learner's modules, each with the digests of its weights if it is not trained.
Held = dict[str, dict[str, bytes]]

PIPELINES = {
    "env_to_module_connector": "_env_to_module",
    "module_to_env_connector": "_module_to_env",
}
# An exact resume puts back the very envs and episodes, which these settings shaped.
SHAPING = {"env", "env_config", "num_env_runners", "num_envs_per_env_runner", "policies"}


def groups(algorithm: Any) -> dict[str, Any]:
    found = {"train": algorithm.env_runner_group, "eval": algorithm.eval_env_runner_group}
    return {name: group for name, group in found.items() if group is not None}


def get_all(algorithm: Any, exactly: bool, held: Held | None) -> dict[str, States]:
    states = {}
    for name, group in groups(algorithm).items():
        # Evaluation gets all of the Learner's weights each time.
        get = functools.partial(_get, exactly=exactly, held=held if name == "train" else None)
        states[name] = remote.on_runners(group, remote.same_for_all(get))
    return states


def only_local(algorithm: Any, saved: dict[str, States]) -> dict[str, States]:
    """For the check's twin, whose one runner stands for the one with the same worker index."""
    indices = {
        name: group.local_env_runner.worker_index or 0 for name, group in groups(algorithm).items()
    }
    return {name: {0: saved[name][i]} for name, i in indices.items() if i in saved.get(name, {})}


def without_flight(state: dict[str, Any]) -> dict[str, Any]:
    """The envs and episodes are large, and go in at the very end of a restore."""
    return {key: value for key, value in state.items() if key != "exact"}


def share_of(saved: States, index: int, remote_count: int) -> dict[str, Any] | None:
    """The saved state for a runner, also when their number has changed."""
    samplers = [i for i in saved if i] or list(saved)
    if index in saved and (index or remote_count or samplers == [0]):
        return saved[index]
    if not samplers or (index == 0 and remote_count):
        return None
    return saved[samplers[(index - 1) % len(samplers) if index else 0]]


def set_own(runner: Any, saved: dict[str, Any] | None, changed: set[str]) -> None:
    if saved is None:
        return
    (packed, kinds), device = saved["state"], _device(runner)
    state, moved = unpack_placed(packed, kinds, device), has_moved(kinds, device)
    put_callbacks(callbacks_of(runner), state["callbacks"], moved)
    if "env_config" in state and "env_config" not in changed:
        envs.set_config(runner, state["env_config"])
    for position, env in enumerate(envs.sub_envs(runner) if state["envs"] else []):
        values = state["envs"][position % len(state["envs"])]
        for layer in envs.layers(env):
            attributes.put(layer, values.get(type(layer).__name__, {}), moved)
        for name in (
            () if position else values.keys() - {type(x).__name__ for x in envs.layers(env)}
        ):
            _warn_unclaimed("env", name)
    if "mapping" in state and "policy_mapping_fn" not in changed:
        set_mapping(runner, state["mapping"])
    if compat.is_new_stack(runner.config):
        runner.set_state({"num_env_steps_sampled_lifetime": state["steps"]})
        for name, pipeline in _pipelines(runner).items():
            connectors.set_pipeline(pipeline, state[name], name, moved)
        _set_unshared(runner, saved.get("unshared", {}))
        for module_id, module in modules.by_id(getattr(runner, "module", None)).items():
            attributes.put(module, state["modules"].get(module_id, {}), moved)
        return
    runner.global_vars["timestep"] = state["timestep"]
    runner.global_vars["num_grad_updates_per_policy"].update(state["grad_updates"])
    runner.weights_seq_no = None
    for policy_id, own in {} if is_central(runner) else saved["policies"].items():
        if policy_id in runner.policy_map:
            policy = runner.policy_map[policy_id]
            policy.set_state({**own, "weights": policy.get_weights()})


def land_all(algorithm: Any, saved: dict[str, States], changed: set[str]) -> list[str]:
    """Put back envs and episodes. Returns the reasons why the result is not exact."""
    reasons = [f"{setting} has changed" for setting in sorted(SHAPING & changed)]
    for name, group in groups(algorithm).items():
        states = {} if reasons else saved.get(name, {})

        def job(index: int, states: States = states) -> Any:
            state = states.get(index, {}).get("exact")
            return functools.partial(land, state=state, expected=bool(states))

        reasons += filter(None, remote.on_runners(group, job, setting_up=True).values())
    return reasons


def callbacks_of(holder: Any) -> list[Any]:
    found = force_list(getattr(holder, "_callbacks", None) or getattr(holder, "callbacks", None))
    return [one for each in found for one in getattr(each, "_callback_list", [each])]


def take_callbacks(callbacks: list[Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(type(c).__name__, attributes.take(c)) for c in callbacks if attributes.declared(c)]


def put_callbacks(
    callbacks: list[Any], saved: list[tuple[str, dict[str, Any]]], moved: bool
) -> None:
    waiting = list(callbacks)
    for name, values in saved:
        if match := next((c for c in waiting if type(c).__name__ == name), None):
            waiting = [c for c in waiting if c is not match]
            attributes.put(match, values, moved)
        else:
            _warn_unclaimed("callback", name)


def get_mapping(function: Any) -> dict[str, Any]:
    """In a pickle of its own, so that the state around it loads without the user's code."""
    return {
        "described": settings.describe(function, objects=True),
        "pickled": pickling.dumps(function),
    }


def set_mapping(holder: Any, saved: dict[str, Any]) -> None:
    """An equal function stays, since a copy would be cut off from the variables it reads."""
    if settings.describe(_mapping(holder), objects=True) == saved["described"]:
        return
    if hasattr(holder, "set_policy_mapping_fn"):
        holder.set_policy_mapping_fn(pickling.loads(saved["pickled"]))
    else:
        holder.config["policy_mapping_fn"] = pickling.loads(saved["pickled"])


def _warn_unclaimed(kind: str, name: str) -> None:
    logger.warning(
        "The saved attributes of the %s %s have no such class to go to.", kind, printable(name)
    )


def _mapping(holder: Any) -> Any:
    return getattr(holder, "policy_mapping_fn", holder.config.policy_mapping_fn)


def _get(runner: Any, exactly: bool, held: Held | None) -> dict[str, Any]:
    declaring = [
        [x for x in envs.layers(e) if attributes.declared(x)] for e in envs.sub_envs(runner)
    ]
    state: dict[str, Any] = {
        "callbacks": take_callbacks(callbacks_of(runner)),
        "envs": [{type(x).__name__: attributes.take(x) for x in env} for env in declaring if env],
    }
    found: dict[str, Any] = {}
    if runner.config.is_multi_agent or len(getattr(runner, "policy_map", ())) > 1:
        state["mapping"] = get_mapping(_mapping(runner))
    if compat.is_new_stack(runner.config):
        networks = modules.by_id(getattr(runner, "module", None))
        state["modules"] = {module_id: attributes.take(m) for module_id, m in networks.items()}
        if held is not None:
            found["inference_only"] = {i: m.inference_only for i, m in networks.items()}
            found["unshared"] = _get_unshared(networks, held)
        state["env_config"] = envs.get_config(runner)
        state["steps"] = compat.steps_sampled(runner)
        state.update({name: connectors.get_pipeline(p) for name, p in _pipelines(runner).items()})
    else:
        state["timestep"] = runner.global_vars["timestep"]
        state["grad_updates"] = dict(runner.global_vars["num_grad_updates_per_policy"])
        policies = {} if is_central(runner) else dict(runner.policy_map.items())
        found["policies"] = {i: acting_part(p.get_state()) for i, p in policies.items()}
    if exactly:
        found["exact"] = exact.get_runner(runner)
    return {**found, "state": pack_placed(state, _device(runner))}


def _get_unshared(networks: dict[str, Any], held: Held) -> dict[str, dict[str, Any]]:
    """The modules that a runner has to itself, or with other weights than the Learner's.

    No sync fills an untrained module, so a league's opponent may be on the runners alone.
    """
    found: dict[str, dict[str, Any]] = {}
    for module_id, module in networks.items():
        if module_id not in held:
            found[module_id] = {"spec": pickling.dumps(RLModuleSpec.from_module(module))}
        elif held[module_id] and _differ(held[module_id], modules.digests(module)):
            found[module_id] = {}
        if module_id in found:
            found[module_id]["weights"] = pack(dict(getattr(module, "state_dict", dict)()))[0]
    return found


def _differ(these: dict[str, bytes], those: dict[str, bytes]) -> bool:
    return any(these[key] != those[key] for key in these.keys() & those.keys())


def _set_unshared(runner: Any, saved: dict[str, dict[str, Any]]) -> None:
    for module_id, each in saved.items():
        if "spec" in each and module_id not in modules.by_id(runner.module):
            runner.module.add_module(module_id, pickling.loads(each["spec"]).build())
        if each["weights"] and module_id in (networks := modules.by_id(runner.module)):
            load_weights(networks[module_id], each["weights"])


def _device(runner: Any) -> Any:
    return getattr(runner, "_device", None) or CPU


def acting_part(policy_state: dict[str, Any]) -> dict[str, Any]:
    """A policy's state without its networks and optimizers: filter, exploration and counters."""
    state = {
        k: v for k, v in policy_state.items() if k not in ("weights", "policy_spec", OPTIMIZERS)
    }
    if KEY in state:
        kept = {k: v for k, v in state[KEY]["kept"].items() if k != "target_model"}
        state[KEY] = {**state[KEY], "kept": kept}
    return copy_of(state)


def land(runner: Any, state: dict[str, Any] | None, expected: bool) -> str | None:
    """Returns why the result is not exact, if it is not."""
    if state is not None:
        return exact.set_runner(runner, state)
    exact.restart_episodes(runner)
    return f"EnvRunner {runner.worker_index} was not saved" if expected else None


def _pipelines(runner: Any) -> dict[str, Any]:
    return {name: getattr(runner, field, None) for name, field in PIPELINES.items()}


def is_central(worker: Any) -> bool:
    """Whether this is the old stack's worker that learns, whose policies RLlib's slot holds."""
    return worker.worker_index == 0 and not worker.config.in_evaluation
