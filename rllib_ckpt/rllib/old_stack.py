"""An Algorithm's policies and workers on the old API stack: collecting and restoring them."""

import functools
import logging
from typing import Any

import ray
from ray.rllib.policy.policy import PolicySpec

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.rllib import exact, layout, probe, remote, runners
from rllib_ckpt.rllib.policy import OPTIMIZERS
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.convert import copy_of, sharing_memory
from rllib_ckpt.state.weights import Leftovers, non_finite
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.reader import Source

logger = logging.getLogger("rllib_ckpt")

COMPONENTS = ("worker", "eval_policy_mapping_fn")


def collect(algorithm: Any, digest: bool | None, exactly: bool) -> dict[str, Any]:
    """The policies' share of our key. `digest` None records no probe."""
    found: dict[str, Any] = {"probes": {}, "non_finite": []}
    for policy_id, policy in algorithm.env_runner.policy_map.items() if digest is not None else ():
        if is_left_out(algorithm.env_runner, policy_id):
            continue
        model = getattr(policy, "model", None)
        if recorded := probe.record(model, getattr(policy, "_ckpt_batch", None), bool(digest)):
            found["probes"][policy_id] = recorded
        found["non_finite"] += [f"{policy_id}/{name}" for name in non_finite(model)]
    return found


def is_left_out(worker: Any, policy_id: str) -> bool:
    trains = worker.is_policy_to_train
    return bool(
        worker.config.checkpoint_trainable_policies_only and trains and not trains(policy_id)
    )


def write(algorithm: Any, sink: Sink, state: dict[str, Any]) -> None:
    layout.write_policies(sink, state)


def read(algorithm: Any, source: Source, selection: dict[str, Any]) -> dict[str, Any]:
    return layout.read_policies(source, selection.get("policy_ids"))


def hold(algorithm: Any) -> dict[str, Any]:
    """What undoes a restore. That replaces the optimizers' tensors, so they need no copy."""
    with sharing_memory():
        worker = algorithm.env_runner.get_state()
    for policy_id, state in worker["policy_states"].items():
        shared = {key: state.pop(key) for key in (OPTIMIZERS, "policy_spec") if key in state}
        worker["policy_states"][policy_id] = {**copy_of(state), **shared}
    return {"worker": worker}


def release(algorithm: Any) -> None:
    """What `hold` took is all in the state that it returned."""


def apply(algorithm: Any, state: dict[str, Any], own: dict[str, Any], changed: set[str]) -> None:
    """`own` is empty for a part of a state, such as one policy's."""
    if not (saved := state.get("worker")):
        return
    central = algorithm.env_runner
    live, wanted = set(central.policy_map.keys()), set(saved.get("policy_ids", ()))
    for policy_id in () if own else saved["policy_states"].keys() - live:
        raise CheckpointError(printable(f"There is no policy {policy_id!r}, only {sorted(live)}."))
    for policy_id in live - wanted if own else ():
        configured = policy_id in algorithm._ckpt.given["policies"]
        if configured and ("policies" in changed or "stock" in own):
            raise CheckpointError(
                f"The checkpoint has no policies/{policy_id}. To load only some policies, use "
                "`restore_from_path(path, component=...)`."
            )
    extra = sorted(live - wanted) if own else []
    # The workers that only act need no optimizers, and no config but an added policy's.
    acting = {}
    for policy_id, policy in saved["policy_states"].items():
        keys = ["weights", "policy_spec"] if policy_id not in live else ["weights"]
        acting[policy_id] = {**runners.acting_part(policy), **{key: policy[key] for key in keys}}
    for name, group in runners.groups(algorithm).items():
        states, count = own.get("runners", {}).get(name, {}), group.num_remote_env_runners()
        common: dict[str, Any] = {"extra": extra, "changed": changed}
        if own and "policies_to_train" not in changed:
            common["trainable"] = [saved.get("is_policy_to_train")]
        if own and "policy_mapping_fn" not in changed and (name not in own.get("runners", {})):
            mapping = saved.get("policy_mapping_fn") if name == "train" else None
            common["mapping"] = mapping or state.get("eval_policy_mapping_fn")
        local = saved["policy_states"] if name == "train" else acting
        ref = ray.put(acting) if count else None

        def job(
            index: int, s: Any = states, n: int = count, c: Any = common, p: Any = (local, ref)
        ) -> Any:
            share = runners.share_of(s, index, n)
            share = share and runners.without_flight(share)
            return functools.partial(_set_worker, policies=p[bool(index)], own=share, **c)

        remote.on_runners(group, job, setting_up=True)


def set_weights(algorithm: Any, weights: dict[str, Any]) -> None:
    central = algorithm.env_runner
    known = {i: each for i, each in weights.items() if i in central.policy_map}
    if weights and not known:
        names = sorted(central.policy_map.keys())
        raise CheckpointError(
            printable(f"There is no policy {next(iter(weights))!r}, only {names}.")
        )
    if unknown := tuple(i for i in weights if i not in known):
        logger.warning("%s", Leftovers((), unknown).message("the given policies"))
    remote.drain(algorithm)
    central.set_weights(known)
    job = functools.partial(_set_weights, weights=ray.put(central.get_weights(list(known))))
    for group in runners.groups(algorithm).values():
        remote.on_runners(group, lambda _: job)


def replay(algorithm: Any, probes: dict[str, Any]) -> list[Difference]:
    found = []
    for policy_id, policy in algorithm.env_runner.policy_map.items():
        if recorded := probes.get(policy_id):
            found += probe.replay(policy.model, recorded, policy_id)
    return found


def land(algorithm: Any, own: dict[str, Any]) -> list[str]:
    """The policies learn in the Algorithm's process, whose generators it restores itself."""
    return []


def _set_weights(worker: Any, weights: ray.ObjectRef) -> None:
    if not runners.is_central(worker):
        given = ray.get(weights).items()
        worker.set_weights({i: each for i, each in given if i in worker.policy_map})


def _set_worker(
    worker: Any,
    policies: Any,
    own: dict[str, Any] | None,
    extra: list[str],
    changed: set[str],
    trainable: list[Any] | None = None,
    mapping: Any = None,
) -> None:
    policies = remote.fetched(policies)
    for policy_id in (i for i in extra if i in worker.policy_map):
        exact.restart_episodes(worker)
        worker.remove_policy(policy_id=policy_id)
        worker.filters.pop(policy_id, None)
        worker.policy_dict.pop(policy_id, None)
    for policy_id, state in policies.items():
        if policy_id not in worker.policy_map and "policy_spec" in state:
            _add_policy(worker, policy_id, state["policy_spec"])
        if policy_id in worker.policy_map:
            worker.policy_map[policy_id].set_state(state)
    if trainable is not None:
        worker.is_policy_to_train = trainable[0]
    worker.set_policy_mapping_fn(mapping)
    runners.set_own(worker, own, changed)


def _add_policy(worker: Any, policy_id: str, saved: dict[str, Any]) -> None:
    spec = PolicySpec.deserialize(saved)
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
