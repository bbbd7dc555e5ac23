"""The old API stack's RolloutWorkers. All of this runs in a worker's process."""

from collections.abc import Callable
from typing import Any

from ray.rllib.evaluation.collectors.agent_collector import AgentCollector

from rllib_ckpt import schema
from rllib_ckpt.errors import Misfit
from rllib_ckpt.rllib import fitting, mapping
from rllib_ckpt.rllib.checkpointer import Digests, Trainable
from rllib_ckpt.rllib.networks import refill
from rllib_ckpt.rllib.policy import WHERE, PolicyMixin
from rllib_ckpt.rllib.ray_types import EnvRunner, PolicySpec, StateDict
from rllib_ckpt.rllib.user_state import baseline, changes, scopes
from rllib_ckpt.rllib.worker import SamplerOutputs
from rllib_ckpt.state import findings, renaming
from rllib_ckpt.state.bytecode import ForeignFunction
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.origins import is_a, is_stock
from rllib_ckpt.state.tree import preserved
from rllib_ckpt.storage.names import KEY

_LOOP_FIELDS = ("_active_episodes", "_batch_builders")
_CONNECTOR_FIELDS = ("_states", "agent_collectors")


def start(runner: EnvRunner) -> None:
    """Does nothing: `WorkerMixin` has done it."""


def has_mapping(runner: EnvRunner) -> bool:
    return runner.config.is_multi_agent or len(runner.policy_map) > 1


def capture(
    runner: EnvRunner, digests: Digests | None
) -> tuple[schema.RunnerStateOfStack, schema.RunnerOfStack]:
    state: schema.RunnerStateOfStack = {
        "timestep": runner.global_vars["timestep"],
        "grad_updates": dict(runner.global_vars["num_grad_updates_per_policy"]),
    }
    if _is_central(runner):
        return state, {"policies": {}}
    policies = {}
    for policy_id, policy in runner.policy_map.items():
        policies[policy_id] = acting_part(whole := policy.get_state())
        if digests is not None and policy_id not in digests:  # the central worker lacks it
            policies[policy_id] |= {key: whole[key] for key in ("policy_spec", "weights")}
    return state, {"policies": policies}


def check(runner: EnvRunner, saved: schema.Runner) -> None:
    """Does nothing: the policies are built like the central ones, which `old.prepare` checks."""


def review(runner: EnvRunner, saved: schema.Runner) -> list[Finding]:
    """Finds nothing: the central worker's policies stand for those of the others."""
    return []


def restore(
    runner: EnvRunner, saved: schema.Runner, state: schema.RunnerState, moved: bool
) -> None:
    runner.global_vars["timestep"] = state["timestep"]
    runner.global_vars["num_grad_updates_per_policy"].update(state["grad_updates"])
    runner.weights_seq_no = None
    changes.put(scopes.of_runner(runner), state.get("changes"), moved)
    if _is_central(runner):
        return
    for policy_id, acting in saved["policies"].items():
        if "policy_spec" in acting:
            set_policies(runner, {policy_id: acting}, removed=[])
        elif policy_id in runner.policy_map:
            policy = runner.policy_map[policy_id]
            policy.set_state({**acting, "weights": policy.get_weights()})


def vector_of(runner: EnvRunner) -> Any:
    return runner.async_env


def sub_envs(runner: EnvRunner) -> list[Any]:
    return [] if runner.async_env is None else list(runner.async_env.get_sub_environments())


def env_maker(runner: EnvRunner) -> object:
    return runner.env_creator


def plays_at_build(runner: EnvRunner) -> bool:
    return False


def explorers(runner: EnvRunner) -> list[object]:
    policies = runner.policy_map
    return [getattr(policies[i], "exploration", None) for i in sorted(policies.keys())]


def episode_holders(runner: EnvRunner) -> list[tuple[object, tuple[str, ...]]]:
    if (sampler := runner.sampler) is None:
        return []
    found: list[tuple[object, tuple[str, ...]]] = [
        (runner, ("env",)),
        (sampler._env_runner_obj, _LOOP_FIELDS),
        (AgentCollector, ("_next_unroll_id",)),
    ]
    if isinstance(sampler._env_runner, SamplerOutputs):
        found.append((sampler._env_runner, ("waiting",)))
    for policy_id in sorted(runner.policy_map.keys()):
        for connector in runner.policy_map[policy_id].agent_connectors.connectors:
            if names := tuple(name for name in _CONNECTOR_FIELDS if hasattr(connector, name)):
                found.append((connector, names))
    return found


def outside(runner: EnvRunner) -> dict[str, object]:
    found = {"runner": runner, "loop": getattr(runner.sampler, "_env_runner_obj", None)}
    for name in ("config", "policy_map", "callbacks", "make_sub_env_fn", "async_env"):
        found[name] = getattr(runner, name)
    for policy_id, policy in runner.policy_map.items():
        parts = [policy, policy.config, policy.view_requirements, getattr(policy, "model", None)]
        parts += policy.agent_connectors.connectors
        found.update({f"{policy_id}/{position}": part for position, part in enumerate(parts)})
    return found


def restart_episodes(runner: EnvRunner) -> None:
    _drop_episodes(runner)
    vector = runner.async_env
    if is_a(vector, "VectorEnvWrapper"):
        vector._init_env_state(None)
        vector.first_reset_done = False
    elif is_a(vector, "MultiAgentEnvWrapper"):
        vector._init_env_state(None)
        vector.terminateds, vector.truncateds = set(), set()


def _drop_episodes(runner: EnvRunner) -> None:
    for holder, names in episode_holders(runner):
        for name in set(names) & {*_LOOP_FIELDS, *_CONNECTOR_FIELDS}:
            getattr(holder, name).clear()


def acting_part(policy_state: StateDict) -> StateDict:
    """Returns a policy's state without networks and optimizers: filter, exploration, counters."""
    left_out = ("weights", "policy_spec", fitting.OPTIMIZERS)
    state = {key: value for key, value in policy_state.items() if key not in left_out}
    if KEY in state:
        extras = schema.parse(schema.PolicyExtras, state[KEY], WHERE)
        kept = {name: value for name, value in extras["kept"].items() if name != "target_model"}
        state[KEY] = {**extras, "kept": kept, "gradients": {}}
    return copy_of(state)


def set_policies(worker: EnvRunner, policies: dict[str, StateDict], removed: list[str]) -> None:
    for policy_id in (i for i in removed if i in worker.policy_map):
        _drop_episodes(worker)
        worker.remove_policy(policy_id=policy_id)
        worker.filters.pop(policy_id, None)
        worker.policy_dict.pop(policy_id, None)
    for policy_id, state in policies.items():
        if policy_id not in worker.policy_map and "policy_spec" in state:
            _add_policy(worker, policy_id, PolicySpec.deserialize(state["policy_spec"]))
            added, names = worker.policy_map[policy_id], renaming.current()
            if names and isinstance(added, PolicyMixin):  # the review came before it was built
                fitted = fitting.policy_state(added, policy_id, state, names)
                if lines := findings.refusal(fitted.findings, names.renamed, names.start_fresh):
                    raise Misfit(*lines)
                state = fitted.state
        if policy_id in worker.policy_map:
            policy = worker.policy_map[policy_id]
            with preserved(policy, _ckpt_has_weights=policy_id in refill.left_alone(worker)):
                policy.set_state(state)


def trainable(runner: EnvRunner) -> Trainable:
    return runner.is_policy_to_train


def set_trainable(runner: EnvRunner, which: Trainable) -> None:
    if isinstance(which, ForeignFunction) and is_stock(which.name):
        which = which.variables.get("pols", which)  # the worker wraps a list of ids in a function
    if not mapping.can_run(runner, which, "policies_to_train"):
        return
    runner.is_policy_to_train = None
    if which is not None:
        runner.set_is_policy_to_train(which)


def record_baselines(worker: EnvRunner) -> None:
    for policy in worker.policy_map.values():
        if isinstance(policy, PolicyMixin):
            baseline.record(scopes.of_policy(policy))


def set_mapping(worker: EnvRunner, function: Callable[..., str] | None) -> None:
    if mapping.can_run(worker, function, "policy_mapping_fn"):
        worker.set_policy_mapping_fn(function)


def set_weights(worker: EnvRunner, weights: StateDict) -> None:
    if not _is_central(worker):
        worker.set_weights({i: each for i, each in weights.items() if i in worker.policy_map})


def _is_central(worker: EnvRunner) -> bool:
    """Tells whether this is the worker that learns, whose policies RLlib's slot holds."""
    return worker.worker_index == 0 and not worker.config.in_evaluation


def _add_policy(worker: EnvRunner, policy_id: str, spec: PolicySpec) -> None:
    # Only its own overrides: the rest of its config is this worker's.
    mine = worker.config.to_dict()
    plain = (bool, int, float, str, list, dict)
    skipped = {"policies", "callbacks", "worker_index", "in_evaluation", "evaluation_config"}
    skipped |= {key for key in mine if "gpu" in key}
    config = {
        key: value
        for key, value in spec.config.items()
        if key in mine and key not in skipped and isinstance(value, plain) and mine[key] != value
    }
    space = getattr(spec.observation_space, "original_space", spec.observation_space)
    worker.add_policy(
        policy_id,
        spec.policy_class,
        observation_space=space,
        action_space=spec.action_space,
        config=config,
    )
