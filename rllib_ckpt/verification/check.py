"""Save a live Algorithm, restore it into a twin, and compare the two."""

import contextlib
import copy
import os
import shutil
import tempfile
import time
from typing import Any

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib import buffers, old_stack, remote, saving
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.finding import FAILED_CHECK
from rllib_ckpt.storage.location import locate
from rllib_ckpt.verification.behaviour import Trial
from rllib_ckpt.verification.copies import freeze, thaw
from rllib_ckpt.verification.judge import judge, quiet, succeeds
from rllib_ckpt.verification.report import Report
from rllib_ckpt.verification.sides import Live, Side, twin_of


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
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as scratch, rngs_preserved(), quiet():
        folder = saved or os.path.join(scratch, "checkpoint")
        remote.drain(algorithm)
        if saved or succeeds(report, "save", lambda: _save(algorithm, folder, with_buffers)):
            succeeds(report, "check", lambda: _compare(algorithm, folder, with_buffers, report))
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
    live = Live(algorithm)
    original = live.copy()
    with twin_of(live, original, with_buffers) as twin:
        if not succeeds(report, "restore", lambda: twin.algorithm.restore(folder)):
            return
        _lend_unsaved_policies(original, twin, report)
        judge(original, twin, Trial(live.copy, live), report)
        if found := buffers.of(algorithm) if with_buffers else {}:
            report.checked.append("replay buffer")
        for name, buffer in found.items():
            report.differences += _compare_buffers(name, buffer, getattr(twin.algorithm, name))


def _compare_buffers(name: str, live: Any, twin: Any) -> list[Difference]:
    if len(live) != len(twin) or not len(live):
        return compare(len(live), len(twin), (name, "length"))
    return compare(buffers.comparable(live), buffers.comparable(twin), (name,))[:3]


def _lend_unsaved_policies(live: Side, twin: Side, report: Report) -> None:
    for policy_id, policy in live.policies().items():
        if old_stack.is_left_out(live.runner, policy_id):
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
