"""Save a live Algorithm, restore it into a twin, and compare the two."""

import contextlib
import copy
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator

from rllib_ckpt.errors import UsageError, logger
from rllib_ckpt.rllib import adopting, building, save
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.components import buffers, in_flight
from rllib_ckpt.rllib.copying import as_built, hiding
from rllib_ckpt.rllib.copying.copies import freeze, thaw
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.parts import connectors
from rllib_ckpt.rllib.ray_internals import draining, names, remote
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.stacks import old
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.finding import FAILED_CHECK
from rllib_ckpt.storage.location import locate
from rllib_ckpt.verification import (
    drawn,
    env_trial,
    garbage,
    obstacles,
    overrides,
    rebuilding,
    steps,
    unchanged,
)
from rllib_ckpt.verification.behaviour import Trial
from rllib_ckpt.verification.buffers import judge as judge_buffer
from rllib_ckpt.verification.isolation import Isolation
from rllib_ckpt.verification.judge import judge, quiet
from rllib_ckpt.verification.on_cpu import on_cpu
from rllib_ckpt.verification.report import Report
from rllib_ckpt.verification.twin import Live, Side, scrambled, twin_of

# Each finds one more frozen module that plays in the check's episode, or that a loss reads.
_ATTEMPTS = 10


def preview(algorithm: Algorithm) -> Report:
    """A check that another is about to follow. It keeps no files and leaves the env to that."""
    return check(algorithm, with_buffers=False, is_preview=True)


def check(
    algorithm: Algorithm, with_buffers: bool, saved: str | None = None, is_preview: bool = False
) -> Report:
    """`saved` is a checkpoint of the Algorithm as it is now, to check in place of a new one. The
    replay buffer is checked only `with_buffers`, and the env then or in the first check. With
    neither argument, frozen modules that have not changed since they passed are left out.

    What goes wrong in the check itself is in the report, and is not raised.
    """
    if algorithm.config.framework_str != "torch":
        raise UsageError("rllib_ckpt supports torch only. TensorFlow is not supported.")
    started = time.perf_counter()
    report = Report(f"{type(algorithm).__name__} at iteration {algorithm.iteration}")
    may_leave_out = saved is None and not with_buffers
    building.finish(algorithm)
    if checkpointer := getattr(algorithm, "_ckpt", None):
        checkpointer.writer.join()
    elif adopting.is_enabled(algorithm):
        report.not_checked("the guarantees of `enable`", f"{adopting.NOT_ADOPTED}.")
    with_envs = checkpointer is not None and options_of(algorithm.config).exact_resume
    with_envs = with_envs and (with_buffers or not checkpointer_of(algorithm).has_tried_envs)
    if with_buffers and buffers.of(algorithm) and not buffers.are_stored(algorithm.config):
        report.skipped.append(f"the replay buffer, as {buffers.SETTING} is off")
        with_buffers = False
    with garbage.collected(), contextlib.ExitStack() as stack:
        folder = saved
        try:
            stack.enter_context(rngs_preserved())
            stack.enter_context(quiet())
            names.require(names.FOR_CHECKS)
            remote.require_learners(algorithm.learner_group)
            draining.drain(algorithm)
            if not (may_leave_out and _passes_without_unchanged(algorithm, report)):
                if folder is None:
                    folder = stack.enter_context(_scratch_folder())
                    stack.enter_context(overrides.attributes_preserved(algorithm))
                _check_all(algorithm, folder, saved is not None, with_buffers, report)
            if with_envs and not is_preview:
                _try_envs(algorithm, report)
        except Exception as error:
            report.not_checked("the checkpoint", obstacles.explained(error))
        report.seconds = time.perf_counter() - started  # for the report that is kept
        if folder and not report.ok and not is_preview:
            _keep(algorithm, folder, report)
    report.seconds = time.perf_counter() - started
    return report


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory("", "rllib_ckpt", ignore_cleanup_errors=True) as scratch:
        yield os.path.join(scratch, "checkpoint")


def _check_all(
    algorithm: Algorithm, folder: str, is_saved: bool, with_buffers: bool, report: Report
) -> None:
    passed, used = unchanged.passed_in(algorithm), list[str]()
    passed.fingerprints = {}
    if not (is_saved or _saves(algorithm, folder, with_buffers, report, used)):
        return
    if _compare(algorithm, folder, with_buffers, report, used) and report.complete:
        with _or_else_all():
            passed.fingerprints = unchanged.frozen_members(algorithm)


def _passes_without_unchanged(algorithm: Algorithm, report: Report) -> bool:
    """It adds to `report` only if so. Any other verdict is for a check of everything to give."""
    passed = unchanged.passed_in(algorithm)
    if not passed.fingerprints:
        return False
    with _or_else_all():
        frozen, needed = unchanged.frozen_members(algorithm), passed.needed
        for attempt in range(_ATTEMPTS):
            if not (without := passed.unchanged(frozen) - needed):
                break
            try:
                found = _check_without(algorithm, without, frozen)
            except hiding.Needed as error:
                # What the last check needed is asked for again if this one needs it too.
                needed = error.ids | needed if attempt else error.ids
                garbage.collect_newest()
                continue
            if found is None:
                break
            passed.fingerprints, passed.needed = frozen, needed
            report.checked, report.unchanged = found.checked, tuple(sorted(without))
            report.notes += found.notes
            report.skipped += found.skipped
            return True
    garbage.collect_newest()
    return False


@contextlib.contextmanager
def _or_else_all() -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.debug("The check cannot leave out frozen modules, and compares all.", exc_info=True)


def _check_without(
    algorithm: Algorithm, without: frozenset[str], frozen: Collection[str]
) -> Report | None:
    """None unless it is green, and the sides are the same."""
    report, used = Report(""), list[str]()
    with _scratch_folder() as folder, hiding.hidden(algorithm, without):
        if not _saves(algorithm, folder, False, report, used):
            return None
        is_same = _compare(algorithm, folder, False, report, used, without, frozen)
    return report if is_same and report.complete else None


def _saves(
    algorithm: Algorithm, folder: str, with_buffers: bool, report: Report, used: list[str]
) -> bool:
    pipelines = [getattr(algorithm, name, None) for name in connectors.PIPELINES]
    pipelines += connectors.pipelines_of(algorithm.env_runner).values()
    learner = getattr(algorithm.learner_group, "_learner", None)
    pipelines.append(getattr(learner, "_learner_connector", None))
    arguments = [each.get_ctor_args_and_kwargs() for each in pipelines if each is not None]
    made_from = type(algorithm), algorithm.config, arguments
    with overrides.files_preserved(algorithm, os.path.dirname(folder)):
        return steps.saves(report, lambda: _save(algorithm, folder, with_buffers), made_from, used)


def _save(algorithm: Algorithm, folder: str, with_buffers: bool) -> None:
    hidden = {} if with_buffers else buffers.of(algorithm)
    with contextlib.ExitStack() as stack:
        for name, buffer in hidden.items():
            stack.callback(setattr, algorithm, name, buffer)
            setattr(algorithm, name, None)
        if hasattr(algorithm, "_ckpt"):
            save.with_overrides(algorithm, locate(folder), durable=False, purpose="check")
            return
        # Stock's save flushes the old stack's filters.
        for each in getattr(algorithm.env_runner, "filters", {}).values():
            stack.callback(vars(each).update, copy.copy(vars(each)))
        os.mkdir(folder)
        algorithm.save_checkpoint(folder)


def _compare(
    algorithm: Algorithm,
    folder: str,
    with_buffers: bool,
    report: Report,
    used: list[str],
    without: Collection[str] = (),
    frozen: Collection[str] = (),
) -> bool:
    """`without` are those of the `frozen` modules that are hidden. Returns what `judge` does."""
    left_out = algorithm._ckpt.left_out if hasattr(algorithm, "_ckpt") else []
    for name, index in left_out:
        runner = f"EnvRunner {index} of evaluation" if name == "eval" else f"EnvRunner {index}"
        report.not_checked(runner, "it is down or does not answer, so its own state is not saved.")
    built = as_built.of(algorithm)
    live = Live(algorithm, _samplers(built, left_out))
    if without:
        unchanged.require_unreferenced(algorithm, live.index)
    is_copy = built is not None
    built = built or rebuilding.rebuilt(live, live.view())
    isolation = Isolation([type(algorithm), *live.code, *built.algorithm.code])
    trial = Trial(live.copy, isolation, live)
    expected = trial.run_copy()  # before the twin is made, so that only one of them takes memory
    original, twin = live.view(), twin_of(live, built, with_buffers, without, frozen)
    as_new = drawn.redrawn(twin, built) if is_copy else contextlib.nullcontext()
    with as_new, scrambled(twin, original), isolation.entered(), on_cpu():
        restored = steps.restores(report, lambda: twin.algorithm.restore(folder), used, folder)
    if not restored:
        return False
    _lend_unsaved_policies(original, twin, report)
    is_same = judge(original, twin, expected, trial, report)
    if with_buffers:
        for name, buffer in buffers.of(algorithm).items():
            judge_buffer(name, buffer, getattr(twin.algorithm, name), report)
        if buffers.of(algorithm):
            report.checked.append("replay buffer")
    return is_same


def _samplers(built: as_built.AsBuilt | None, left_out: list[tuple[str, int]]) -> list[int] | None:
    """The remote runners of which there is both a twin and a saved state. None for any."""
    if built is None or built.learner is None:
        return None
    missing = {index for _, index in left_out}
    return [index for index in built.runners if index and index not in missing]


def _try_envs(algorithm: Algorithm, report: Report) -> None:
    """One env of one runner stands for all."""
    checkpointer_of(algorithm).has_tried_envs = True
    if (group := algorithm.env_runner_group) is None:
        return
    index = min(group.healthy_worker_ids(), default=0)
    verdict = remote.on_runners(group, env_trial.of_runner, only=[index]).get(index)
    if verdict and verdict.fault:
        remote.on_runners(group, functools.partial(in_flight.note_fault, fault=verdict.fault))
        in_flight.warn(algorithm, [verdict.fault], loses_envs=True)
        report.notes.append(Difference("env", "the same steps after a restore", verdict.fault))
    elif verdict and verdict.obstacle:
        report.not_checked("whether the env resumes exactly", f"{verdict.obstacle}.")
    elif verdict:
        report.checked.append("env")


def _lend_unsaved_policies(live: Side, twin: Side, report: Report) -> None:
    for policy_id, policy in live.policies().items():
        if old.is_left_out(live.runner, policy_id):
            twin.runner.policy_map[policy_id] = thaw(freeze(policy))
            report.skipped.append(f"{policy_id}, as checkpoint_trainable_policies_only is on")


def _keep(algorithm: Algorithm, folder: str, report: Report) -> None:
    """Only the last failure stays, so that a run that goes on cannot fill the disk."""
    storage = algorithm._storage
    lasting = (
        storage is not None and locate(storage.trial_fs_path, storage.storage_filesystem).is_local
    )
    report.kept = os.path.join(storage.trial_fs_path if lasting else algorithm.logdir, FAILED_CHECK)
    try:
        shutil.rmtree(report.kept, ignore_errors=True)
        os.makedirs(folder, exist_ok=True)  # a failed save may have left none
        shutil.copytree(folder, report.kept)
        with open(os.path.join(report.kept, "report.json"), "w", encoding="utf-8") as file:
            file.write(report.to_json())
    except OSError as error:
        report.skipped.append(f"keeping the checkpoint in {report.kept}: {error}")
        report.kept = None
