"""A restore checks, and then commits. It ends with all of the old state or all of the new.

1. Begin (`transaction`): wait for the background writer and the learner thread.
2. Read (`_read`): every file is checksummed and unpickled, a Learner's in its own process. Large
   arrays that fit a live tensor stay in their files for now, and a frozen network that has its
   bytes already is left alone (`refill.py`).
3. Plan (`_plan`): parse our extras, and find whose state it is and which settings have changed.
   Then fit the state to what the script builds now, or refuse it (`review.py`).
4. Check (`apply`): each component does all that can fail, and changes nothing. Up to here, Ctrl-C
   stops the restore. After this it waits for the end.
5. Commit (`apply`): networks, runners and attributes. Then replay the probe. The user's own
   `set_state` methods and the probe cannot be tried beforehand, so this step has an undo.
6. Finish (`_finish`): the optimizers' large arrays, buffers, envs and generators, which cannot be
   undone and do not fail.
7. Call `on_checkpoint_loaded`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial

from pyarrow.fs import FileSystem
from ray.rllib.callbacks.utils import make_callback

from rllib_ckpt import interrupts, schema
from rllib_ckpt.errors import CheckpointError, Misfit, logger, printable
from rllib_ckpt.rllib import configs, layout, preparing, remote, review, save, settings
from rllib_ckpt.rllib.buffers import buffer_restoring, buffer_saving
from rllib_ckpt.rllib.checkpointer import (
    Commit,
    FromStock,
    Restored,
    RestorePlan,
    RestoreRequest,
    SaveRequest,
    Transaction,
    checkpointer_of,
)
from rllib_ckpt.rllib.networks import refill
from rllib_ckpt.rllib.networks.probe import ProbeError
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_internals.compat import all_policies_loaded
from rllib_ckpt.rllib.ray_types import Algorithm, StateDict
from rllib_ckpt.rllib.runners import in_flight, own_state
from rllib_ckpt.rllib.stacks import dropping, stack_of, stack_that_wrote
from rllib_ckpt.rllib.user_state import algorithm_attributes
from rllib_ckpt.state import findings, origins
from rllib_ckpt.state.convert import copy_of, is_sharing, sharing_memory
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.renaming import Renaming
from rllib_ckpt.state.rng import get_rngs, rngs_preserved, set_rngs
from rllib_ckpt.storage.location import CheckpointPath
from rllib_ckpt.storage.names import ALGORITHM_STATE, KEY
from rllib_ckpt.storage.reader import Source

_SETTERS = ("set_state", "__setstate__")
_OVERRIDABLE = ("load_checkpoint", "restore_from_path", *_SETTERS)
# Stock's `restore` resets these before it reads a file.
_TUNE_FIELDS = (
    *algorithm_attributes.PROGRESS,
    "_iteration",
    "_time_since_restore",
    "_timesteps_since_restore",
    "_iterations_since_restore",
)


@contextlib.contextmanager
def transaction(
    algorithm: Algorithm, request: RestoreRequest | None = None
) -> Iterator[Transaction]:
    """Leaves the Algorithm as it was if the block raises. The outermost of nested ones decides."""
    checkpointer = checkpointer_of(algorithm)
    if isinstance(asked := checkpointer.activity, Transaction):
        yield asked
        return
    if isinstance(asked, RestoreRequest):
        request = asked
    under_way = Transaction(request or RestoreRequest())
    preparing.finish_build(algorithm)
    with interrupts.held():
        with remote.as_checkpoint_error("Restoring"), all_policies_loaded(algorithm.env_runner):
            checkpointer.writer.wait()
            remote.drain(algorithm)
            for group in remote.runner_groups(algorithm).values():
                remote.retire_silent(group)
            with _released(algorithm), own_state.restoring_together(algorithm):
                with _undone_on_failure(algorithm, under_way), checkpointer.doing(under_way):
                    if origins.is_overridden(algorithm, *_OVERRIDABLE):  # which may act first
                        _hold(algorithm, under_way)
                    yield under_way
                _finish(under_way.last_steps)
            stack_of(algorithm).recount(algorithm, buffer_saving.of(algorithm).values())
        if under_way.has_read_checkpoint and under_way.request.purpose == "resume":
            functions = algorithm.config.callbacks_on_checkpoint_loaded
            kwargs = {"algorithm": algorithm}
            make_callback("on_checkpoint_loaded", algorithm.callbacks, functions, kwargs=kwargs)


def from_path(
    algorithm: Algorithm,
    path: CheckpointPath,
    filesystem: FileSystem | None = None,
    component: str | None = None,
) -> None:
    stack, with_buffers = stack_of(algorithm), uses_buffers(algorithm) and not component
    with (
        transaction(algorithm) as under_way,
        layout.reading(path, filesystem, component, buffers=with_buffers) as (source, prefix),
    ):
        if component:
            state = stack.as_component(component.strip("/"), layout.read_tree(source, prefix))
            with sharing_memory():
                algorithm.set_state(state)
            return
        options, request = options_of(algorithm.config), under_way.request
        is_edited = request.policy_change or options.renamed or options.start_fresh
        is_seen = origins.is_overridden(algorithm, "restore", "remove_module", *_OVERRIDABLE)
        in_place = not is_edited and not is_seen
        state = _read(algorithm, source, request, in_place)
        under_way.has_read_checkpoint = True
        with sharing_memory():
            algorithm.set_state(state)
        if in_place and refill.large_files(source):
            stack.on_learners(algorithm, refill.require_unchanged)
            fill = partial(stack.on_learners, algorithm, refill.fill_optimizers)
            under_way.last_steps.insert(0, fill)
        under_way.last_steps.append(partial(_recall, algorithm, source))


def uses_buffers(algorithm: Algorithm) -> bool:
    """Tells whether a restore reads a saved replay buffer, and so minds damage inside it."""
    return bool(buffer_saving.stored(algorithm))


def preview(algorithm: Algorithm, path: CheckpointPath) -> tuple[list[Finding], list[str]]:
    """Does steps 2 to 4. Returns what a restore would do, and the lines of its error, if any."""
    preparing.finish_build(algorithm)
    checkpointer_of(algorithm).writer.wait()
    with (
        remote.as_checkpoint_error("Previewing"),
        all_policies_loaded(algorithm.env_runner),
        own_state.restoring_together(algorithm),
        rngs_preserved(),
        _released(algorithm),
        layout.reading(path, None, buffers=uses_buffers(algorithm)) as (source, _),
    ):
        state = _read(algorithm, source, request := RestoreRequest(), in_place=False)
        plan, found = _plan(algorithm, state, request)
        with plan.renaming.in_force():
            plan, found = review.of_state(algorithm, plan, found)
            if refusal := review.refusal(algorithm, found):
                return found, refusal
            try:
                stack_of(algorithm).prepare(algorithm, plan)
                own_state.prepare(algorithm, plan)
            except CheckpointError as error:
                return found, [str(line) for line in error.args]
    return found, []


def apply(algorithm: Algorithm, state: StateDict) -> None:
    """Does steps 3 to 5, as the body of `set_state`."""
    with transaction(algorithm) as under_way:
        plan, found = _plan(algorithm, state, under_way.request)
        with plan.renaming.in_force():
            steps = _check_and_commit(algorithm, plan, found, under_way)
        under_way.last_steps += [plan.renaming.in_force()(step) for step in steps]
        # Stock's counters say that the buffer was filled long ago.
        if KEY not in state and state.keys() & {"metrics_logger", "counters"}:
            under_way.last_steps.append(partial(buffer_restoring.refill_if_empty, algorithm))


def _check_and_commit(
    algorithm: Algorithm, plan: RestorePlan, found: list[Finding], under_way: Transaction
) -> list[Commit]:
    """Returns the last steps."""
    stack, commits = stack_of(algorithm), list[Commit]()
    set_stock = partial(stack.set_rest, algorithm, _for_stock(algorithm, plan.state))
    if origins.is_overridden(algorithm, *_SETTERS):  # which may add modules, so it goes first
        set_stock()
    else:
        commits.append(set_stock)
    if is_resume := plan.origin != "partial" and plan.purpose == "resume":
        plan, found = review.of_state(algorithm, plan, found)
        if refusal := review.refusal(algorithm, found):
            raise Misfit(*refusal)
    put_callbacks, put_attributes = algorithm_attributes.prepare(algorithm, plan)
    commits += [
        put_callbacks,  # early, since the mapping function may be a callback's method
        *stack.prepare(algorithm, plan),
        own_state.prepare(algorithm, plan),
        own_state.prepare_aggregators(algorithm, plan),
        put_attributes,
    ]
    steps = buffer_restoring.prepare(algorithm, plan)
    has_buffers, has_networks = bool(steps), stack.NETWORKS in plan.state
    interrupts.stop_if_asked(last_chance=True)
    _hold(algorithm, under_way)

    for commit in commits:
        commit()
    if has_networks and plan.purpose == "resume":  # a check compares more
        _replay_probe(algorithm, plan)

    if has_buffers and plan.policy_change:
        steps.append(partial(dropping.from_buffer, algorithm, plan.policy_change))
    if is_resume:
        steps += [
            partial(_conclude, algorithm, plan, found, has_buffers),
            partial(own_state.restore_wrappers, algorithm, plan),
            partial(in_flight.restore, algorithm, plan, has_buffers),
        ]
    if has_networks:
        steps.append(partial(own_state.note_owed, algorithm, plan))
    return steps


def _read(
    algorithm: Algorithm, source: Source, request: RestoreRequest, in_place: bool
) -> StateDict:
    stack, theirs = stack_of(algorithm), stack_that_wrote(source)
    if ALGORITHM_STATE in source.names and theirs is not stack:
        raise CheckpointError(
            f"{source} is from the {theirs.NAME} API stack, and this config uses the "
            f"{stack.NAME} one. Set `config.api_stack` to match."
        )
    state = stack.read(algorithm, source, request, in_place)
    if state.get(KEY):
        found = buffer_restoring.read(algorithm, source, request.lost_segments)
        state[KEY] = {**state[KEY], "buffers": found}
        if non_finite := source.facts.get("non_finite"):  # a background save notes it only there
            state[KEY]["non_finite"] = non_finite
    elif source.entries is None:
        state[KEY] = stack.from_stock(algorithm, source, state)
    # A Learner checks its own files, and `buffer_restoring` those that it reads.
    others = layout.LEARNER_FOLDER, *request.lost_segments
    source.check_unread(lambda name: not name.startswith(others), buffers=False)
    return state


def _plan(
    algorithm: Algorithm, state: StateDict, request: RestoreRequest
) -> tuple[RestorePlan, list[Finding]]:
    """Returns a plan whose state has the modules or policies under the ids that they have now.

    This is the one place that tells whose state it is.
    """
    if isinstance(told := state.get(KEY), FromStock):
        changed = _changed(algorithm, told.settings, request)
        plan = RestorePlan("stock", request.purpose, state, None, told.networks, changed)
    elif extras := schema.algorithm_extras(told):
        if request.purpose == "check":
            extras = {**extras, "runners": own_state.only_local(algorithm, extras["runners"])}
        changed = _changed(algorithm, extras["settings"], request)
        plan = RestorePlan("ours", request.purpose, state, extras, extras, changed)
    else:
        is_whole = state.get("worker", {}).get("policy_ids")  # only the old stack's lists them
        plan = RestorePlan("stock" if is_whole else "partial", request.purpose, state, None, {}, {})
    change, overridden, found = request.policy_change, set(request.overridden), list[Finding]()
    if plan.origin != "partial" and plan.purpose == "resume":
        plan = dataclasses.replace(plan, renaming=_renaming(algorithm, plan.extras))
        if not change:
            change, found = review.of_members(algorithm, plan)
            if change.dropped or change.renamed:
                overridden |= {"policies", "policy_mapping_fn", "policies_to_train"}
    initial = checkpointer_of(algorithm).initial_settings
    changed = {key: (initial[key], initial[key]) for key in overridden} | plan.changed
    plan = dataclasses.replace(plan, changed=changed, policy_change=change)
    return dropping.from_plan(algorithm, plan) if change else plan, found


def _changed(
    algorithm: Algorithm, saved: schema.SavedSettings | None, request: RestoreRequest
) -> dict[str, tuple[object, object]]:
    if saved is None or request.has_saved_config:
        return {}
    changed = settings.changed(saved, checkpointer_of(algorithm).initial_settings)
    # Where the first weights came from no longer matters.
    return {
        key: (then, now)
        for key, (then, now) in changed.items()
        if configs.seedless(then) != configs.seedless(now)
    }


def _renaming(algorithm: Algorithm, extras: schema.AlgorithmExtras | None) -> Renaming:
    """Returns the options' renaming, less what the saved run had already.

    The line stays in a script that resumes again.
    """
    options, applied = options_of(algorithm.config), extras.get("applied") if extras else None
    renamed, fresh = (applied["renamed"], applied["start_fresh"]) if applied else ({}, [])
    then = extras.get("folders", []) if extras else []
    folders = zip(then, save.log_folders(algorithm), strict=False)
    return Renaming(
        {old: new for old, new in options.renamed.items() if renamed.get(old) != new},
        tuple(glob for glob in options.start_fresh if glob not in fresh),
        tuple(glob for glob in options.start_fresh if glob in fresh),
        {old: new for old, new in folders if old != new},
    )


def _for_stock(algorithm: Algorithm, state: StateDict) -> StateDict:
    """Returns the keys that stock restores well: metrics, counters, and those of a subclass."""
    ours = (*stack_of(algorithm).COMPONENTS, "local_replay_buffer", KEY)
    rest = {key: value for key, value in state.items() if key not in ours}
    if not is_sharing():
        rest |= {key: copy_of(rest[key]) for key in rest.keys() & {"metrics_logger", "counters"}}
    if "metrics_logger" in rest:
        rest["metrics_logger"] = versions.readable_metrics(rest["metrics_logger"])
    return rest


def _replay_probe(algorithm: Algorithm, plan: RestorePlan) -> None:
    stack, probes = stack_of(algorithm), plan.networks.get("probes", {})
    job = partial(stack.replay, probes=probes)
    if probes and (differences := stack.on_first_learner(algorithm, job)):
        if not options_of(algorithm.config).accept_changed_outputs:
            raise ProbeError(differences)
        logger.warning("Accepting changed outputs: %s", differences[0])


def _finish(steps: list[Commit]) -> None:
    for position, step in enumerate(steps):
        try:
            step()
        except KeyboardInterrupt:  # one that was not held back. Only the way forward is left.
            for again in steps[position:]:
                again()
            raise


def _recall(algorithm: Algorithm, source: Source) -> None:
    """Notes what only a checkpoint on disk tells."""
    checkpointer, facts = checkpointer_of(algorithm), source.facts
    checkpointer.note_restore(Restored(algorithm.iteration, facts), algorithm._time_total)
    checkpointer.origins["resumed_from"] = {"path": str(source), "iteration": algorithm.iteration}
    checkpointer.origins.pop("warm_started_from", None)
    if "warm_started_from" in facts:
        checkpointer.origins["warm_started_from"] = facts["warm_started_from"]


def _conclude(
    algorithm: Algorithm, plan: RestorePlan, found: list[Finding], has_buffers: bool
) -> None:
    """Notes whose run this now is, and says in what it differs from the saved one."""
    checkpointer, extras = checkpointer_of(algorithm), plan.extras
    checkpointer.has_used_objects = False
    checkpointer.note_restore(Restored(algorithm.iteration), algorithm._time_total)
    checkpointer.replaceable = None
    if extras:  # a run built from a checkpoint's config is the run that began with the first one
        initial = extras["settings"]["given"]
        for key in (initial.keys() & settings.MULTI_AGENT) - plan.changed.keys():
            checkpointer.initial_settings[key] = initial[key]
    if summary := findings.summary(found):
        checkpointer.warn_once(summary)
    buffer_restoring.conclude(algorithm, plan, has_buffers)
    if plan.origin == "stock":
        checkpointer.warn_once(
            "Stock RLlib wrote this checkpoint. What it does not save, such as adaptive "
            "coefficients and temperatures, is not restored."
        )
    if non_finite := plan.networks.get("non_finite"):
        checkpointer.warn_once(f"The restored {non_finite[0]} holds NaN or Inf.")


def _hold(algorithm: Algorithm, transaction: Transaction) -> None:
    """Keeps a copy of the state, before the first change."""
    if transaction.undo or transaction.request.purpose != "resume":
        return
    checkpointer, stack = checkpointer_of(algorithm), stack_of(algorithm)
    with (
        checkpointer.doing(SaveRequest("undo")),
        sharing_memory(False),
        own_state.saving_together(algorithm),
    ):
        state = save.with_extras(algorithm, partial(stack.hold, algorithm))

    def undo() -> None:
        with (
            checkpointer.doing(Transaction(RestoreRequest("undo"))),
            own_state.restoring_together(algorithm),
        ):
            apply(algorithm, state)
        stack.recount(algorithm, buffer_saving.of(algorithm).values())

    transaction.undo = undo


@contextlib.contextmanager
def _undone_on_failure(algorithm: Algorithm, transaction: Transaction) -> Iterator[None]:
    fields, rngs = {name: getattr(algorithm, name) for name in _TUNE_FIELDS}, get_rngs()
    try:
        yield
    except BaseException:
        try:
            if transaction.undo:
                transaction.undo()
        except BaseException as error:
            logger.error("The failed restore could not be undone: %s", printable(repr(error)))
        finally:
            vars(algorithm).update(fields)
            set_rngs(rngs)
        raise
    finally:
        transaction.undo = None


@contextlib.contextmanager
def _released(algorithm: Algorithm) -> Iterator[None]:
    """Sees to it that after the block the Learners hold no copy and no file."""
    try:
        yield
    finally:
        with contextlib.suppress(CheckpointError):  # a dead Learner holds nothing
            stack_of(algorithm).release(algorithm)
