"""Save a live Algorithm, restore it into a twin, and compare the two."""

import contextlib
import copy
import dataclasses
import logging
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib import buffers, remote, saving
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import Path
from rllib_ckpt.state.weights import non_finite
from rllib_ckpt.storage.finding import FAILED_CHECK
from rllib_ckpt.storage.location import locate
from rllib_ckpt.verification import survey
from rllib_ckpt.verification.behaviour import Failure, Trial
from rllib_ckpt.verification.copies import freeze, thaw
from rllib_ckpt.verification.report import UNSAVED, Report
from rllib_ckpt.verification.sides import Live, Side, twin_of
from rllib_ckpt.verification.survey import Kind

_PER_STAGE = 3  # one cause changes every output, so a few stand for all
_EXPERIMENTS = 24


def check(algorithm: Any, with_buffers: bool, saved: str | None = None) -> Report:
    """`saved` is a checkpoint of the Algorithm as it is now, to check in place of a new one."""
    if algorithm.config.framework_str != "torch":
        raise UsageError("rllib_ckpt supports torch only. TensorFlow is not supported.")
    started = time.perf_counter()
    report = Report(f"{type(algorithm).__name__} at iteration {algorithm.iteration}")
    if keeper := getattr(algorithm, "_ckpt", None):
        keeper.writer.join()
    if with_buffers and buffers.of(algorithm) and not buffers.are_stored(algorithm.config):
        report.skipped.append(f"the replay buffer, as {buffers.SETTING} is off")
        with_buffers = False
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as scratch, rngs_preserved(), _quiet():
        folder = saved or os.path.join(scratch, "checkpoint")
        remote.drain(algorithm)
        with _stage(report, "save"):
            if saved is None:
                _save(algorithm, folder, with_buffers)
        if report.ok:
            _compare(algorithm, folder, with_buffers, report)
        report.seconds = time.perf_counter() - started
        if not report.ok:
            _keep(algorithm, folder, report)
    return report


def _save(algorithm: Any, folder: str, with_buffers: bool) -> None:
    hidden = {} if with_buffers else buffers.of(algorithm)
    with contextlib.ExitStack() as stack:
        for name, buffer in hidden.items():
            stack.callback(setattr, algorithm, name, buffer)
            setattr(algorithm, name, None)
        if hasattr(algorithm, "_ckpt"):
            saving.save_for_check(algorithm, locate(folder))
            return
        # Stock's save flushes the old stack's filters.
        for each in getattr(algorithm.env_runner, "filters", {}).values():
            stack.callback(vars(each).update, copy.copy(vars(each)))
        os.mkdir(folder)
        algorithm.save_checkpoint(folder)


def _compare(algorithm: Any, folder: str, with_buffers: bool, report: Report) -> None:
    with (
        remote.as_checkpoint_error("Copying the Algorithm for a check"),
        contextlib.ExitStack() as stack,
    ):
        live = Live(algorithm)
        original = live.copy()
        for name, network in original.networks().items():
            for key in non_finite(network):
                report.differences.append(
                    Difference(f"{name}/{key}", "finite weights", "NaN or Inf")
                )
        twin = stack.enter_context(twin_of(live, original, with_buffers))
        with _stage(report, "restore") as restored:
            twin.algorithm.restore(folder)
            restored.append(True)
        if not restored:
            return
        _lend_unsaved_policies(original, twin, report)
        before, after = survey.survey(original), survey.survey(twin)
        suspects = _compare_state(before, after, report)
        values = freeze({path: after[path].value for path in suspects if path in after})
        for name, buffer in buffers.of(algorithm).items() if with_buffers else ():
            report.differences += _compare_buffers(name, buffer, getattr(twin.algorithm, name))
        report.checked += ["replay buffer"] if with_buffers and buffers.of(algorithm) else []
        trial = Trial(live)
        expected = trial.run(original)
        changes = _compare_behaviour(expected, trial.run(twin), trial, report)
        culprits = _culprits(thaw(values), suspects, expected, changes, trial) if changes else []
    for path, found in suspects.items():
        guilty = path in culprits
        detail = f"{UNSAVED}, and it changes behaviour" if guilty else UNSAVED
        first = dataclasses.replace(
            found[0], detail="; ".join(filter(None, [found[0].detail, detail]))
        )
        (report.differences if guilty else report.notes).append(first)
    report.differences += [difference for found in changes.values() for difference in found]


def _compare_state(
    live: survey.Survey, twin: survey.Survey, report: Report
) -> dict[Path, list[Difference]]:
    """Reports what was learned and differs. Returns the other differences."""
    suspects = {}
    for path, found in survey.differences(live, twin).items():
        if (live.get(path) or twin[path]).kind is Kind.LEARNED:
            report.differences += found
        else:
            suspects[path] = found
    report.checked.append("state")
    return suspects


def _compare_buffers(name: str, live: Any, twin: Any) -> list[Difference]:
    encoded = [buffers.contents(buffer) for buffer in (live, twin)]
    if len(live) != len(twin) or not len(live):
        return compare(len(live), len(twin), (name, "length"))
    return compare(*map(buffers.comparable, encoded), (name,))[:_PER_STAGE]


def _compare_behaviour(
    expected: dict[str, Any], found: dict[str, Any], trial: Trial, report: Report
) -> dict[str, list[Difference]]:
    changes = _changes(expected, found)
    if changes:  # a second copy of the live side tells noise from a fault
        for stage in _changes(expected, trial.run(trial.live.copy())):
            expected[stage] = Failure("two runs of the live Algorithm's copy disagree")
            changes.pop(stage, None)
    for name in ("forward", "update"):
        stages = {stage: result for stage, result in expected.items() if stage.startswith(name)}
        failed = {stage: r.error for stage, r in stages.items() if isinstance(r, Failure)}
        if len(failed) < len(stages):
            report.checked.append(name)
        # The played episode does not suit every Learner, and the last real batch stands in.
        if name == "forward" or "update" in failed:
            report.skipped += [f"{stage}: {error}" for stage, error in failed.items()]
    return changes


def _changes(expected: dict[str, Any], found: dict[str, Any]) -> dict[str, list[Difference]]:
    changes = {}
    for stage, result in expected.items():
        if isinstance(result, Failure):
            continue
        if isinstance(found[stage], Failure):
            changes[stage] = [Difference(stage, "a result", found[stage].error)]
        elif each := compare(result, found[stage], (stage,)):
            changes[stage] = each[:_PER_STAGE]
    return changes


def _culprits(
    values: dict[Path, Any], suspects: Any, expected: Any, changes: Any, trial: Trial
) -> list[Path]:
    """The unsaved attributes whose restored value alone changes what the live side does."""
    found = []
    for path in [path for path in suspects if path[0] != "algorithm"][:_EXPERIMENTS]:
        side = trial.live.copy()
        if (slot := survey.survey(side).get(path)) is not None:
            survey.replace(slot, path, values)
            if _changes(expected, trial.run(side)):
                found.append(path)
    return found


def _lend_unsaved_policies(live: Side, twin: Side, report: Report) -> None:
    trains = getattr(live.runner, "is_policy_to_train", None)
    if trains and live.runner.config.checkpoint_trainable_policies_only:
        for policy_id, policy in live.policies().items():
            if not trains(policy_id):
                twin.runner.policy_map[policy_id] = thaw(freeze(policy))
                report.skipped.append(f"{policy_id}, as checkpoint_trainable_policies_only is on")


def _keep(algorithm: Any, folder: str, report: Report) -> None:
    """Only the last failure stays, so that a run that goes on cannot fill the disk."""
    storage = algorithm._storage
    lasting = (
        storage is not None and locate(storage.trial_fs_path, storage.storage_filesystem).is_local
    )
    report.kept = os.path.join(storage.trial_fs_path if lasting else algorithm.logdir, FAILED_CHECK)
    try:
        shutil.rmtree(report.kept, ignore_errors=True)
        shutil.copytree(folder, report.kept) if os.path.isdir(folder) else os.makedirs(report.kept)
        with open(os.path.join(report.kept, "report.json"), "w") as file:
            file.write(report.to_json())
    except OSError as error:
        report.skipped.append(f"keeping the checkpoint in {report.kept}: {error}")
        report.kept = None


@contextlib.contextmanager
def _stage(report: Report, name: str) -> Iterator[list[bool]]:
    """A save or a restore that raises is a finding."""
    try:
        yield []
    except Exception as error:
        report.differences.append(Difference(name, "no error", f"{type(error).__name__}: {error}"))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Building a twin repeats RLlib's start-up warnings, and would compile models again."""
    loggers = [logging.getLogger(name) for name in ("ray.rllib", "ray.tune", "ray._common")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            torch.compiler.set_stance("force_eager"),
            torch.enable_grad(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
