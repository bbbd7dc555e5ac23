"""What each runner has of its own, besides the weights: stock saves the local runner's only."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from rllib_ckpt import schema
from rllib_ckpt.rllib import mapping, remote, sampled
from rllib_ckpt.rllib.checkpointer import (
    Commit,
    Digests,
    RestorePlan,
    SaveRequest,
    checkpointer_of,
)
from rllib_ckpt.rllib.envs import set_up
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.runners import homes, in_flight, runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import algorithm_attributes, changes, scopes
from rllib_ckpt.state import findings
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.placement import CPU, has_moved, pack_placed, unpack_placed

States = dict[str, dict[int, schema.Runner]]


def capture(algorithm: Algorithm, request: SaveRequest, digests: Digests | None) -> States:
    checkpointer, states = checkpointer_of(algorithm), {}
    checkpointer.left_out = []
    learned: Digests = {}
    if request.exact and not compat.is_asynchronous(algorithm):
        learned = stack_of(algorithm).trained_digests(algorithm)
    for name, group in remote.runner_groups(algorithm).items():
        if name == "train":
            job = partial(_capture, exact=request.exact, digests=digests, learned=learned)
        else:  # it gets all of the Learner's weights each time, so only other modules are its own
            known: Digests | None = None if digests is None else {key: {} for key in digests}
            job = partial(_capture, exact=request.exact, digests=known, learned={})
        states[name] = found = remote.on_runners(group, job)
        if request.exact:
            limits = [each["exact"]["limit"] for each in found.values()]
            in_flight.warn(algorithm, limits, loses_envs=True)
        for index in sorted(set(group._worker_manager.actor_ids()) - found.keys()):
            checkpointer.left_out.append((name, index))
            # One that has been down since a restore keeps the state that is waiting for it.
            if (owed := checkpointer.owed.get((name, index))) and owed.share:
                found[index] = _without_in_flight(owed.share)
    return states


def prepare(algorithm: Algorithm, plan: RestorePlan) -> Commit:
    _with_shares(algorithm, plan, _check)
    return partial(_with_shares, algorithm, plan, partial(restore, changed=set(plan.changed)))


def review(algorithm: Algorithm, plan: RestorePlan) -> list[Finding]:
    return [each for found in _with_shares(algorithm, plan, _review) for each in found]


def restore_wrappers(algorithm: Algorithm, plan: RestorePlan) -> None:
    """Among the last steps, since the episodes that it may end cannot be brought back."""
    # Each runner says the same, with its own numbers.
    for messages in zip(*_with_shares(algorithm, plan, restore_envs), strict=True):
        if message := next(filter(None, messages), None):
            checkpointer_of(algorithm).warn_once(message)


def restore_envs(runner: EnvRunner, saved: schema.Runner) -> list[str | None]:
    """Returns what is still to be said."""

    def put_listed() -> None:
        (packed, kinds), device = saved["state"], _device(runner)
        state = unpack_placed({"envs": packed["envs"]}, kinds, device)
        runner_envs.put_attributes(runner, state["envs"], has_moved(kinds, device))

    with homes.restoring_runner(runner, is_last=True):
        found = runner_envs.review(runner, saved) if _makes_envs_anew(saved) else []
        message = runner_envs.restore_wrappers(runner, saved.get("wrappers", []), put_listed)
    return [findings.summary(found), message]


def restore(runner: EnvRunner, saved: schema.Runner, changed: Collection[str]) -> None:
    (packed, kinds), device = saved["state"], _device(runner)
    state: schema.RunnerState = unpack_placed(packed, kinds, device)
    stack, moved = stack_of(runner).runners, has_moved(kinds, device)
    if "env_config" in changed and "env_config_built" not in state:  # nothing tells what differs
        state.pop("env_config", None)
        state.pop("env_config_edits", None)
    with homes.restoring_runner(runner, is_last=False):
        stack.restore(runner, saved, state, moved)
    algorithm_attributes.put_callbacks(runner, state["callbacks"], moved)
    changes.mend(scopes.of_runner(runner), state.get("changes"))
    if "policy_mapping_fn" not in changed:
        mapping.restore(runner, state.get("mapping"))
    sampled.restore(runner, saved, with_seats="policy_mapping_fn" not in changed)
    if "trainable" in state and "policies_to_train" not in changed:
        stack.set_trainable(runner, pickler.loads(state["trainable"]))
    runner_envs.note_left_out(runner, saved)
    runner_envs.put_attributes(runner, state["envs"], moved)


def only_local(algorithm: Algorithm, saved: States) -> States:
    """For the check's twin, whose one runner stands for the one with the same worker index."""
    groups = remote.runner_groups(algorithm)
    indices = {name: group.local_env_runner.worker_index or 0 for name, group in groups.items()}
    return {name: {0: saved[name][i]} for name, i in indices.items() if i in saved.get(name, {})}


def _with_shares(algorithm: Algorithm, plan: RestorePlan, job: Callable[..., Any]) -> list[Any]:
    results: list[Any] = []
    for name, group in remote.runner_groups(algorithm).items():
        count, jobs = group.num_remote_env_runners(), {}
        for index in (0, *group.healthy_worker_ids()):
            if share := plan.share(name, index, count):
                jobs[index] = partial(job, saved=_without_in_flight(share))
        results += remote.set_up(group, jobs).values()
    return results


def _capture(
    runner: EnvRunner, exact: bool, digests: Digests | None, learned: Digests
) -> schema.Runner:
    stack = stack_of(runner).runners
    with homes.saving_runner(runner):
        state_of_stack, of_stack = stack.capture(runner, digests)
        state: schema.RunnerState = {
            **state_of_stack,
            "callbacks": algorithm_attributes.capture_callbacks(runner),
            "envs": runner_envs.capture_attributes(runner),
            "changes": changes.take(scopes.of_runner(runner)),
        }
        if stack.has_mapping(runner):
            state["mapping"] = mapping.capture(runner)
            state["trainable"] = pickler.dumps(stack.trainable(runner))
        saved: schema.Runner = {**of_stack, "state": pack_placed(state, _device(runner))}
        runner_envs.capture_wrappers(runner, saved)
        sampled.capture(runner, saved)
        if numbers := _connector_data(runner):
            saved["connector_data"] = numbers
        if exact:
            saved["exact"] = in_flight.capture(runner, learned)
    return saved


def _connector_data(runner: EnvRunner) -> dict[str, schema.Attributes]:
    """For readers, which have neither the env nor the callbacks that the build has used on them."""
    found = {}
    if scopes.saves_unlisted(runner.config):
        for name, pipeline in connectors.pipelines_of(runner).items():
            for key, each in scopes.by_class(name, connectors.flat(pipeline)).items():
                data = set_up.small_data(each).items()
                found[key] = {k: v for k, v in data if v is not None and not isinstance(v, str)}
    return {key: values for key, values in found.items() if values}


def _review(runner: EnvRunner, saved: schema.Runner) -> list[Finding]:
    state = schema.parse(schema.RunnerState, saved["state"][0], "A runner's state")
    found = changes.review(scopes.of_runner(runner), state.get("changes"))
    found += stack_of(runner).runners.review(runner, saved)
    found += algorithm_attributes.unclaimed(dict(state["callbacks"]), scopes.callbacks_of(runner))
    of_envs = runner_envs.review(runner, saved)
    if _makes_envs_anew(saved) or not runner_envs.are_as_built(runner):
        of_envs = [each for each in of_envs if each.refusal or each.outcome == "restored"]
    return found + of_envs


def _makes_envs_anew(saved: schema.Runner) -> bool:
    """For a curriculum's `env_config`. Only those envs show what the script has edited."""
    return bool(saved["state"][0].get("env_config_edits"))


def _check(runner: EnvRunner, saved: schema.Runner) -> None:
    schema.parse(schema.RunnerState, saved["state"][0], "A runner's state")
    stack_of(runner).runners.check(runner, saved)


def _without_in_flight(saved: schema.Runner) -> schema.Runner:
    """The envs and episodes are large, and go in at the very end of a restore."""
    saved = saved.copy()
    saved.pop("exact", None)
    return saved


def _device(runner: EnvRunner) -> torch.device:
    return getattr(runner, "_device", None) or CPU
