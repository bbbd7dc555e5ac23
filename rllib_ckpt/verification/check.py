"""The half of a check that runs in the training process: save the Algorithm, and take a snapshot.

`judge.py` is the other half.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
import time

from rllib_ckpt.errors import UsageError, logger
from rllib_ckpt.rllib import as_built, preparing, remote, save, stacks
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling.copies import freeze
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.runners import own_state
from rllib_ckpt.rllib.user_state import changes
from rllib_ckpt.state.origins import is_overridden
from rllib_ckpt.storage.finding import FAILED_CHECK
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.reader import Source
from rllib_ckpt.verification import env_trial, judge, obstacles, unchanged
from rllib_ckpt.verification.judge import FINITE, Finding, Request
from rllib_ckpt.verification.obstacles import NotChecked, attempt
from rllib_ckpt.verification.process import client
from rllib_ckpt.verification.report import Report
from rllib_ckpt.verification.stacks import Part, stack_of
from rllib_ckpt.verification.twin import BUILD_SECONDS, Snapshot

# Each finds one more frozen module that plays in the check's episode, or that a loss reads.
_ATTEMPTS = 10
_LEAST_SECONDS = 5.0
# The methods that only a real save calls, each with the one that reads what it wrote.
_OF_REAL_SAVES = {
    "save": "restore",
    "save_checkpoint": "load_checkpoint",
    "save_to_path": "restore_from_path",
}


def check(
    algorithm: Algorithm, with_buffers: bool, saved: str | None = None, is_preview: bool = False
) -> Report:
    """Saves the Algorithm, restores that into a twin, and compares the two.

    `saved` is a checkpoint of the Algorithm as it is now, to check in place of a new one. The
    replay buffer is checked only `with_buffers`, and the env then or in the first check. With
    neither argument, frozen modules that have not changed since they passed are left out. A preview
    is followed by another check, to which it leaves the env and the keeping of files.

    What goes wrong in the check itself is in the report, and is not raised.
    """
    if algorithm.config.framework_str != "torch":
        raise UsageError("rllib_ckpt supports torch only. TensorFlow is not supported.")
    started = time.perf_counter()
    report = Report(f"{type(algorithm).__name__} at iteration {algorithm.iteration}")
    may_leave_out = saved is None and not with_buffers
    preparing.finish_build(algorithm)
    if checkpointer := getattr(algorithm, "_ckpt", None):
        checkpointer.writer.join()
    with_envs = checkpointer is not None and options_of(algorithm.config).exact_resume
    with_envs = with_envs and (with_buffers or not checkpointer_of(algorithm).has_tried_envs)
    if with_buffers and saved is None and saves_itself(algorithm):
        report.skipped.append("your own save_checkpoint, which only a real save calls")
    has_buffers = with_buffers and buffer_saving.of(algorithm)
    if has_buffers and not buffer_saving.are_stored(algorithm.config):
        setting = "save_buffer" if checkpointer else buffer_saving.SETTING
        report.skipped.append(f"the replay buffer, as {setting} is off")
        with_buffers = False
    with contextlib.ExitStack() as stack:
        try:
            with attempt():
                versions.require(versions.FOR_CHECKS)
                remote.require_learners(algorithm.learner_group)
                remote.drain(algorithm)
                scratch = tempfile.TemporaryDirectory("", "rllib_ckpt", ignore_cleanup_errors=True)
                folder = saved or os.path.join(scratch.name, "checkpoint")
                stack.enter_context(scratch)
            request = Request(folder, saved is not None, with_buffers)
            found = _without_unchanged(algorithm, request) if may_leave_out else None
            report.add(found or _of_all(algorithm, request))
            if with_envs and not is_preview:
                with attempt():
                    env_trial.try_envs(algorithm, report)
        except NotChecked as error:
            report.not_checked("the checkpoint", str(error))
        report.seconds = time.perf_counter() - started
        if not report.ok and not is_preview:
            _keep(algorithm, folder, report)
    return report


def check_alone(part: Part) -> Report:
    """Checks a Policy, a Learner or an RLModule that has no Algorithm around it."""
    report = Report(type(part).__name__)

    def take() -> client.Job | None:
        if not obstacles.saves(report, functools.partial(stack_of(part).saver(part), folder), None):
            return None
        job = functools.partial(judge.find_alone, as_built.freeze_alone(part), folder, report)
        return job, BUILD_SECONDS

    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        try:
            found = client.run(take)
            return report if found is None else found
        except NotChecked as error:
            report.not_checked("the checkpoint", str(error))
    return report


def saves_itself(algorithm: Algorithm) -> bool:
    """Tells whether it has methods of the user's that only a real save calls."""
    return is_overridden(algorithm, *_OF_REAL_SAVES)


def _of_all(algorithm: Algorithm, request: Request) -> Report:
    # The user's `save` has not ended when the checkpoint that it asked for is checked.
    skipped = ["save"] if request.is_saved else list(_OF_REAL_SAVES)
    if own := [name for name in skipped if is_overridden(algorithm, name)]:
        readers = tuple(_OF_REAL_SAVES[name] for name in skipped)
        request = dataclasses.replace(request, stock_methods=readers)
    passed = unchanged.passed_in(algorithm)
    passed.fingerprints = {}
    report, is_same, _ = _compare(algorithm, request)
    if is_same and report.complete:
        passed.fingerprints = unchanged.frozen_members(algorithm)
    if own and is_overridden(algorithm, *request.stock_methods, "set_state", "__setstate__"):
        # Together they may bring back what is missing here, so that this is no evidence.
        doubtful = [d for d in report.differences if d.path != "save" and d.expected != FINITE]
        report.differences = [each for each in report.differences if each not in doubtful]
        report.notes = []
        if doubtful:
            why = f"it differs unless your `{own[0]}` saves it, which only a real save calls."
            report.not_checked(doubtful[0].path, why)
    return report


def _without_unchanged(algorithm: Algorithm, request: Request) -> Report | None:
    """Returns only a green report. Any other verdict is for a check of everything to give."""
    passed = unchanged.passed_in(algorithm)
    needed, frozen = passed.needed, passed.fingerprints and unchanged.frozen_members(algorithm)
    same = frozenset(name for name in frozen if passed.fingerprints.get(name) == frozen[name])
    for turn in range(_ATTEMPTS):
        if not (without := same - needed):
            break
        try:
            partial = dataclasses.replace(request, without=without, frozen=frozenset(frozen))
            found = _compare(algorithm, partial)
        except NotChecked:
            logger.debug("The check cannot leave out frozen modules.", exc_info=True)
            break
        if found.is_same and found.report.complete:
            passed.fingerprints, passed.needed = frozen, needed
            found.report.unchanged = tuple(sorted(without))
            return found.report
        if not found.needed:
            break
        # What the last check needed is asked for again if this one needs it too.
        needed = found.needed | needed if turn else found.needed
    return None


def _compare(algorithm: Algorithm, request: Request) -> Finding:
    report = Report("")
    return client.run(lambda: _take(algorithm, request, report)) or Finding(report)


def _take(algorithm: Algorithm, request: Request, report: Report) -> client.Job | None:
    """Saves, takes the snapshot, and returns the check process's job unless the save failed."""
    started, checkpointer = time.perf_counter(), getattr(algorithm, "_ckpt", None)
    view = unchanged.view_of(algorithm, request.without, request.with_buffers)
    with own_state.saving_together(view):  # in which each attribute is pickled once
        before = (
            checkpointer.before_save
            if checkpointer and request.is_saved
            else changes.fingerprints_of_run(view)
        )
        if not (request.is_saved or _saves(view, request, report)):
            return None
    is_wanted = checkpointer and request.with_buffers and buffer_saving.of(algorithm)
    if is_wanted and "buffers" not in Source(locate(request.folder), strict=False).facts:
        report.not_checked("the replay buffer", "the disk has no room for it.")
        request = dataclasses.replace(request, with_buffers=False)
    left_out = checkpointer.left_out if checkpointer else []
    for name, index in left_out:
        runner = f"EnvRunner {index} of evaluation" if name == "eval" else f"EnvRunner {index}"
        report.not_checked(runner, "it is down or does not answer, so its own state is not saved.")
    built = as_built.of(algorithm)
    choice = None  # any remote runner, or those of which there is both a twin and a saved state
    if built and as_built.acts_apart(algorithm):
        choice = sorted(built.runners.keys() - {0, *(index for _, index in left_out)})
    snapshot = Snapshot(view, choice)
    filled = freeze(buffer_saving.of(algorithm) if request.with_buffers else {}, borrow=True)
    churning = changes.churned(before, changes.fingerprints_of_run(view))
    job = functools.partial(judge.find, request, snapshot, built, filled, churning, report)
    # No step does more than an iteration does, or than to read back what was just taken.
    seconds = algorithm._time_total / max(algorithm.iteration, 1)
    seconds += 20 * (time.perf_counter() - started)
    return job, max(seconds * (1 if snapshot.is_all_cpu else 20), _LEAST_SECONDS)


def _saves(view: Algorithm, request: Request, report: Report) -> bool:
    def write() -> None:
        if hasattr(view, "_ckpt"):
            save.for_check(view, request.folder, request.with_buffers, not request.without)
        else:
            stacks.stack_of(view).save_as_stock(view, request.folder)

    pipelines = [getattr(view, name, None) for name in connectors.PIPELINES]
    pipelines += connectors.pipelines_of(view.env_runner).values()
    learner = getattr(view.learner_group, "_learner", None)
    pipelines.append(getattr(learner, "_learner_connector", None))
    arguments = [each.get_ctor_args_and_kwargs() for each in pipelines if each is not None]
    return obstacles.saves(report, write, (type(view), view.config, arguments))


def _keep(algorithm: Algorithm, folder: str, report: Report) -> None:
    """Keeps the failed checkpoint. Only the last stays, so that a run cannot fill the disk."""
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
