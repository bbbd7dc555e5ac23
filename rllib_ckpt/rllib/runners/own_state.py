"""What each runner has of its own, besides the weights: stock saves the local runner's only.

In order: a runner's set-up, its save and its restore, then the runners that miss a restore, the
aggregator actors, and the objects that the parts of one process share.
"""

import dataclasses
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from rllib_ckpt import schema
from rllib_ckpt.rllib import mapping, ordering, remote
from rllib_ckpt.rllib.checkpointer import (
    Commit,
    Digests,
    Owed,
    RestorePlan,
    SaveRequest,
    checkpointer_of,
)
from rllib_ckpt.rllib.envs import snapshot, wrappers
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, EnvRunnerGroup
from rllib_ckpt.rllib.runners import in_flight, runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import algorithm_attributes, baseline, changes, scopes, sharing
from rllib_ckpt.rllib.user_state.sharing import Session
from rllib_ckpt.state import findings
from rllib_ckpt.state.convert import CPU, has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.findings import Finding

States = dict[str, dict[int, schema.Runner]]


def start(runner: EnvRunner) -> str | None:
    """Sets a new runner up. Returns why it cannot resume exactly, if it is to and cannot."""
    if vars(runner).get("_ckpt_prepared"):
        return None
    runner._ckpt_prepared = True
    stack_of(runner).runners.start(runner)
    runner_envs.refuse_unreachable_state(runner)
    if runner.config.seed is not None:
        runner_envs.seed_spaces(runner, runner.config.seed)
    limit = None
    if options_of(runner.config).exact_resume:
        sort_sets(runner)
        if (limit := in_flight.limit_of_runner(runner)) is None:
            runner_envs.on_each(runner, snapshot.watch)
    if isinstance(getattr(runner, "_callbacks", None), list):  # a RolloutWorker has just one
        runner._callbacks.insert(0, runner_envs.NewEnvs())
    record_baseline(runner)
    return limit


def record_baseline(runner: EnvRunner) -> None:
    baseline.record(scopes.of_runner(runner))
    runner_envs.record_wrappers(runner)


def sort_sets(holder: Algorithm | EnvRunner) -> None:
    """Sorts the callbacks' sets of module ids, from which a league draws its opponents."""
    for callback in scopes.callbacks_of(holder) if holder.config.is_multi_agent else ():
        for name, value in vars(callback).items():
            if type(value) is set and all(isinstance(item, str) for item in value):
                vars(callback)[name] = ordering.SortedSet(value)


def capture(algorithm: Algorithm, request: SaveRequest, digests: Digests | None) -> States:
    checkpointer, states = checkpointer_of(algorithm), {}
    checkpointer.left_out = []
    learned: Digests = {}
    if request.exact and not compat.is_asynchronous(algorithm):
        stack = stack_of(algorithm)
        learned = stack.on_first_learner(algorithm, stack.trained_digests)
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
    """Restores the envs. This comes late, as the episodes that it may end cannot come back."""
    results = _with_shares(algorithm, plan, restore_envs)
    # Each runner says the same, with its own numbers.
    for messages in zip(*(said for _, *said in results), strict=True):
        if message := next(filter(None, messages), None):
            checkpointer_of(algorithm).warn_once(message)
    if doubts := {at: text for each, *_ in results for at, text in each.items()}:
        checkpointer_of(algorithm).warn_once(
            f"From the checkpoint, and kept by the env's `reset`: {'; '.join(doubts.values())}."
        )


def restore_envs(
    runner: EnvRunner, saved: schema.Runner
) -> tuple[dict[wrappers.Place, str], str, str | None]:
    """Restores one runner's envs and wrappers. Returns its doubts, and what else is to be said."""

    def put_listed() -> None:
        (packed, kinds), device = saved["state"], _device(runner)
        state = unpack_placed({"envs": packed["envs"]}, kinds, device)
        runner_envs.put_attributes(runner, state["envs"], has_moved(kinds, device))

    with _restoring(runner, is_last=True):
        found = runner_envs.review(runner, saved) if _makes_envs_anew(saved) else []
        message = runner_envs.restore_wrappers(runner, saved.get("wrappers", []), put_listed)
    doubts = runner_envs.doubts_of(runner) if saved.get("wrappers") else {}
    return doubts, findings.summary(found), message


def restore(runner: EnvRunner, saved: schema.Runner, changed: Collection[str]) -> None:
    (packed, kinds), device = saved["state"], _device(runner)
    state: schema.RunnerState = unpack_placed(packed, kinds, device)
    stack, moved = stack_of(runner).runners, has_moved(kinds, device)
    if "env_config" in changed and "env_config_built" not in state:  # nothing tells what differs
        state.pop("env_config", None)
        state.pop("env_config_edits", None)
    with _restoring(runner, is_last=False):
        stack.restore(runner, saved, state, moved)
    algorithm_attributes.put_callbacks(runner, state["callbacks"], moved)
    changes.mend(scopes.of_runner(runner), state.get("changes"))
    if "policy_mapping_fn" not in changed:
        mapping.restore(runner, state.get("mapping"))
    mapping.restore_seen(runner, saved, with_seats="policy_mapping_fn" not in changed)
    if "trainable" in state and "policies_to_train" not in changed:
        stack.set_trainable(runner, pickler.loads(state["trainable"]))
    if scopes.saves_unlisted(runner.config):
        for of_env, _ in saved.get("wrappers", ()):
            changes.note_left_out(runner, changes.parsed(of_env))
    runner_envs.put_attributes(runner, state["envs"], moved)


def only_local(algorithm: Algorithm, saved: States) -> States:
    """Returns the states for the check's twin, whose one runner stands for one of the saved."""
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
    stack, place = stack_of(runner).runners, f"{_group_name(runner)} {runner.worker_index}"
    # A local runner's session is a part of its Algorithm's.
    with sharing.together(Session(place, False, lambda: _homes_in(runner))):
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
        mapping.capture_seen(runner, saved)
        if numbers := _connector_data(runner):
            saved["connector_data"] = numbers
        if exact:
            saved["exact"] = in_flight.capture(runner, learned)
    return saved


def _connector_data(runner: EnvRunner) -> dict[str, schema.Attributes]:
    """Returns the small data of the user's connectors.

    Readers need it, as they have neither the env nor the callbacks that the build has used on them.
    """
    found = {}
    if scopes.saves_unlisted(runner.config):
        for name, pipeline in connectors.pipelines_of(runner).items():
            for key, each in scopes.by_class(name, connectors.flat(pipeline)).items():
                data = wrappers.small_data(each).items()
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
    """Tells whether a curriculum has edited `env_config`. Only new envs show the script's edits."""
    return bool(saved["state"][0].get("env_config_edits"))


def _check(runner: EnvRunner, saved: schema.Runner) -> None:
    schema.parse(schema.RunnerState, saved["state"][0], "A runner's state")
    stack_of(runner).runners.check(runner, saved)


def _without_in_flight(saved: schema.Runner) -> schema.Runner:
    """Leaves out the envs and episodes, which are large and go in at the end of a restore."""
    saved = saved.copy()
    saved.pop("exact", None)
    return saved


def _device(runner: EnvRunner) -> torch.device:
    return getattr(runner, "_device", None) or CPU


# A runner that misses a restore is out of service, and gets its state when it is back.


def note_owed(algorithm: Algorithm, plan: RestorePlan) -> None:
    """Keeps the state of each runner that is down.

    After a partial state, such a runner is owed the weights, and still what it was before.
    """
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
    """Gives each runner that is back what it is owed, before each training step.

    `stock` is RLlib's `restore_env_runners`.
    """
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
        if (due := owed.get((name, index))) is None:
            continue
        if is_late := algorithm.iteration != due.iteration:  # a league may have grown since
            due = dataclasses.replace(due, changed=due.changed | {"policy_mapping_fn"})
        job = partial(_set_runner, owed=due, catch_up=stack_of(algorithm).catch_up(algorithm))
        with due.renaming.in_force():
            limits = remote.set_up(group, {index: job})
        if index not in limits:
            continue
        del owed[name, index]
        if due.share and options_of(algorithm.config).exact_resume:
            reason = f"EnvRunner {index} was down at the restore" if is_late else limits[index]
            in_flight.warn(algorithm, [reason], loses_envs=not is_late)
    return restored


def _prepare_late(runner: EnvRunner) -> None:
    """Sets a restarted runner up. It must not draw the episode ids that it has already used."""
    start(runner)
    ordering.set_episode_ids(runner, None)


def _set_runner(runner: EnvRunner, owed: Owed, catch_up: Callable[[EnvRunner], None]) -> str | None:
    """Returns why the runner does not resume exactly, if it is to and does not."""
    _prepare_late(runner)
    catch_up(runner)
    if not owed.share:
        return None
    restore(runner, owed.share, owed.changed)
    restore_envs(runner, owed.share)
    if not options_of(runner.config).exact_resume:
        return None
    is_reshaped = in_flight.shaping(runner.config.in_evaluation) & owed.changed
    return in_flight.restore_in_flight(runner, None if is_reshaped else owed.share.get("exact"))


# The aggregator actors of APPO and IMPALA hold the Learner's connectors in its place.


def prepare_aggregators(algorithm: Algorithm, plan: RestorePlan) -> Commit:
    """Checks the saved states. With more actors than were saved, they are handed out again."""
    saved = plan.extras.get("aggregators", []) if plan.extras else []
    remote.on_aggregators(algorithm, *(partial(_check_aggregator, saved=each) for each in saved))
    jobs = [partial(_restore_aggregator, saved=each) for each in saved]
    return partial(remote.on_aggregators, algorithm, *jobs)


def record_aggregator(actor: Any) -> None:
    baseline.record(scopes.of_aggregator(actor))


def capture_aggregator(actor: Any) -> schema.Packed:
    state = schema.Aggregator(
        connectors=connectors.capture(actor._learner_connector),
        changes=changes.take(scopes.of_aggregator(actor)),
    )
    return pack_placed(state)


def _check_aggregator(actor: Any, saved: schema.Packed) -> None:
    state = schema.parse(schema.Aggregator, saved[0], "An aggregator's state")
    connectors.match(actor._learner_connector, state["connectors"], "learner_connector")


def _restore_aggregator(actor: Any, saved: schema.Packed) -> None:
    state: schema.Aggregator = unpack_placed(*saved)
    moved = has_moved(saved[1])
    changes.put(scopes.of_aggregator(actor), state["changes"], moved)
    connectors.restore(actor._learner_connector, state["connectors"], "learner_connector", moved)
    changes.mend(scopes.of_aggregator(actor), state["changes"])


# The parts of a run that live in one process may share objects, so they make one session.


def saving_together(algorithm: Algorithm) -> AbstractContextManager[Session]:
    return sharing.together(Session("driver", False, lambda: _homes(algorithm)))


def restoring_together(algorithm: Algorithm) -> AbstractContextManager[Session]:
    return sharing.apart(Session("driver", True, lambda: _homes(algorithm)))


def _restoring(runner: EnvRunner, is_last: bool) -> AbstractContextManager[Session]:
    """Gives a runner's session, which lasts until the later job for its envs, which `is_last`."""
    begun = vars(runner).pop("_ckpt_session", None)
    session = begun if is_last and begun else Session("", True, lambda: _homes_in(runner))
    if not is_last:
        runner._ckpt_session = session
    return sharing.together(session)


def _homes(algorithm: Algorithm) -> dict[str, object]:
    found: dict[str, object] = {"algorithm": algorithm}
    learner = stack_of(algorithm).local_learner(algorithm)
    if learner is not None and learner is not algorithm.env_runner:
        found["learner"] = learner
    for group in remote.runner_groups(algorithm).values():
        if group.local_env_runner is not None:
            found |= _homes_in(group.local_env_runner)
    return found


def _homes_in(runner: EnvRunner) -> dict[str, object]:
    policies = scopes.loaded_policies(runner)
    found = {"": runner, **{f"/policies/{name}": each for name, each in policies.items()}}
    found |= {f"/envs/{index}": each for index, each in enumerate(runner_envs.local(runner))}
    return {_group_name(runner) + name: each for name, each in found.items()}


def _group_name(runner: EnvRunner) -> str:
    return "eval" if runner.config.in_evaluation else "train"
