"""A runner that misses a restore is out of service, and gets its state when it is back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_ckpt.rllib import compat, exact, new_stack, remote, runners
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.preparing import prepare_runner
from rllib_ckpt.rllib.snapshot import Owed


def retire_silent(algorithm: Algorithm) -> None:
    """Or RLlib would wait for them in `add_module`, and later sample with their stale weights."""
    for group in runners.groups(algorithm).values():
        for index in set(group.healthy_worker_ids()) - set(remote.answering(group)):
            group._worker_manager.set_actor_state(index, healthy=False)


def note_owed(algorithm: Algorithm, own: dict[str, Any], changed: set[str]) -> None:
    """`own` is our key, and empty for a part of a state, after which the weights are owed."""
    owed, saved = algorithm._ckpt.owed, own.get("runners", {})
    for name, group in runners.groups(algorithm).items():
        manager = group._worker_manager
        for index in manager.actor_ids():
            if manager.is_actor_healthy(index) and not remote.is_silent(group, index):
                if own:
                    owed.pop((name, index), None)
                continue
            manager.set_actor_state(index, healthy=False)
            if own or (name, index) not in owed:
                share = runners.share_of(saved.get(name, {}), index, manager.num_actors())
                owed[name, index] = Owed(share, changed, algorithm.iteration)


def bring_back(
    algorithm: Algorithm, group: EnvRunnerGroup, stock: Callable[[], list[int]]
) -> list[int]:
    """Around `stock`, which is RLlib's `restore_env_runners`, before each training step."""
    name = next((n for n, each in runners.groups(algorithm).items() if each is group), None)
    owed = algorithm._ckpt.owed
    if name is None:
        return stock()
    manager = group._worker_manager
    down = set(manager.actor_ids()) - set(manager.healthy_actor_ids())
    # Stock would wait for a hung one before each step.
    hung = down and all(remote.is_silent(group, index) for index in down)
    restored = [] if hung else stock()
    for index in manager.healthy_actor_ids():
        if (name, index) in owed and _deliver(algorithm, group, index, owed[name, index]):
            del owed[name, index]
    return restored


def _deliver(algorithm: Algorithm, group: EnvRunnerGroup, index: int, owed: Owed) -> bool:
    weights = mapping = None
    if algorithm.iteration != owed.iteration:  # a league may have grown since
        owed = dataclasses.replace(owed, changed={*owed.changed, "policy_mapping_fn"})
    if compat.is_new_stack(algorithm.config):  # the old stack's were set by stock
        weights = new_stack.acting_weights(algorithm)
        if algorithm.config.is_multi_agent:
            mapping = runners.get_mapping(algorithm.config.policy_mapping_fn)
    job = functools.partial(_set_runner, owed=owed, weights=weights, mapping=mapping)
    limits = remote.on_runners(group, lambda _: job, only=[index], setting_up=True)
    if index in limits and owed.share and options_of(algorithm.config).exact_resume:
        reason = limits[index]
        if algorithm.iteration != owed.iteration:
            reason = f"EnvRunner {index} was down at the restore"
        if reason:
            exact.warn(reason, algorithm._ckpt.said)
    return index in limits


def _set_runner(runner: EnvRunner, owed: Owed, weights: Any, mapping: Any) -> str | None:
    """Returns why the runner does not resume exactly, if it is to and does not."""
    prepare_runner(runner)
    new_stack.set_acting_weights(runner, weights)
    if mapping:
        runners.set_mapping(runner, mapping)
    runners.set_own(runner, owed.share, owed.changed)
    if not owed.share or not options_of(runner.config).exact_resume:
        return None
    state = None if runners.SHAPING & owed.changed else owed.share.get("exact")
    return runners.land(runner, state, expected=False)
