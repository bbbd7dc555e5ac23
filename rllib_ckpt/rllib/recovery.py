"""A runner that misses a restore is out of service, and gets its state when it is back."""

import dataclasses
from collections.abc import Callable
from functools import partial

from rllib_ckpt.rllib import ordering, remote
from rllib_ckpt.rllib.checkpointer import Owed, RestorePlan, checkpointer_of
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.preparing import prepare_runner
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, EnvRunnerGroup
from rllib_ckpt.rllib.runners import in_flight, own_state
from rllib_ckpt.rllib.stacks import stack_of


def note_owed(algorithm: Algorithm, plan: RestorePlan) -> None:
    """After a partial state, such a runner is owed the weights, and still what it was before."""
    owed, is_whole = checkpointer_of(algorithm).owed, plan.origin != "partial"
    for name, group in remote.runner_groups(algorithm).items():
        manager = group._worker_manager
        for index in manager.actor_ids():
            if is_whole:
                owed.pop((name, index), None)
            if not manager.is_actor_healthy(index) or remote.is_silent(group, index):
                manager.set_actor_state(index, healthy=False)
                share = plan.share(name, index, manager.num_actors())
                due = Owed(share, frozenset(plan.changed), algorithm.iteration, plan.renaming)
                owed.setdefault((name, index), due)


def bring_back(
    algorithm: Algorithm, group: EnvRunnerGroup, stock: Callable[[], list[int]]
) -> list[int]:
    """Around `stock`, which is RLlib's `restore_env_runners`, before each training step."""
    name = next((n for n, each in remote.runner_groups(algorithm).items() if each is group), None)
    if name is None:
        return stock()
    owed, manager = checkpointer_of(algorithm).owed, group._worker_manager
    down = set(manager.actor_ids()) - set(manager.healthy_actor_ids())
    # Stock would wait for a hung one before each step.
    hung = down and all(remote.is_silent(group, index) for index in down)
    restored = [] if hung else stock()
    if restored:
        remote.set_up(group, dict.fromkeys(restored, _prepare_late))
    for index in manager.healthy_actor_ids():
        if (name, index) in owed and _deliver(algorithm, group, index, owed[name, index]):
            del owed[name, index]
    return restored


def _deliver(algorithm: Algorithm, group: EnvRunnerGroup, index: int, owed: Owed) -> bool:
    is_late = algorithm.iteration != owed.iteration
    if is_late:  # a league may have grown since
        owed = dataclasses.replace(owed, changed=owed.changed | {"policy_mapping_fn"})
    job = partial(_set_runner, owed=owed, catch_up=stack_of(algorithm).catch_up(algorithm))
    with owed.renaming.in_force():
        limits = remote.set_up(group, {index: job})
    if index in limits and owed.share and options_of(algorithm.config).exact_resume:
        reason = f"EnvRunner {index} was down at the restore" if is_late else limits[index]
        in_flight.warn(algorithm, [reason], loses_envs=not is_late)
    return index in limits


def _prepare_late(runner: EnvRunner) -> None:
    """A restarted runner must not draw the episode ids that it has already used."""
    prepare_runner(runner)
    ordering.set_episode_ids(runner, None)


def _set_runner(runner: EnvRunner, owed: Owed, catch_up: Callable[[EnvRunner], None]) -> str | None:
    """Returns why the runner does not resume exactly, if it is to and does not."""
    _prepare_late(runner)
    catch_up(runner)
    if not owed.share:
        return None
    own_state.restore(runner, owed.share, owed.changed)
    own_state.restore_envs(runner, owed.share)
    if not options_of(runner.config).exact_resume:
        return None
    saved = (
        None
        if in_flight.shaping(runner.config.in_evaluation) & owed.changed
        else owed.share.get("exact")
    )
    return in_flight.restore_in_flight(runner, saved)
