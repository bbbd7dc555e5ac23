"""The half of a check that runs in the check process: restore into a twin, and compare the two."""

import contextlib
import dataclasses
from typing import NamedTuple

from rllib_ckpt.rllib.as_built import AsBuilt
from rllib_ckpt.rllib.components import buffers
from rllib_ckpt.rllib.copying.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.parts.ownership import is_framework
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.stacks import old
from rllib_ckpt.verification import drawn, obstacles, rebuilding, steps
from rllib_ckpt.verification.behaviour import Trial
from rllib_ckpt.verification.buffers import judge as judge_buffer
from rllib_ckpt.verification.judge import judge
from rllib_ckpt.verification.on_cpu import on_cpu
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.report import Report
from rllib_ckpt.verification.snapshot import Snapshot
from rllib_ckpt.verification.twin import Live, Side, scrambled, twin_of
from rllib_ckpt.verification.views import Needed


@dataclasses.dataclass(frozen=True)
class Request:
    folder: str
    is_saved: bool = False  # a real save has written the folder
    with_buffers: bool = False
    without: frozenset[str] = frozenset()  # some of the `frozen` modules or policies
    frozen: frozenset[str] = frozenset()
    # The user's own are passed over, since what they would read was not written.
    stock_methods: tuple[str, ...] = ()


class Finding(NamedTuple):
    report: Report
    is_same: bool = False  # as `judge` says
    needed: frozenset[str] = frozenset()  # of the members that were left out


@dataclasses.dataclass(frozen=True)
class Comparison:
    request: Request
    snapshot: Snapshot
    built: AsBuilt | None
    buffers: Frozen
    churning: frozenset[str]
    report: Report

    def __call__(self) -> Finding:
        try:
            return Finding(self.report, self._compare())
        except Needed as error:
            return Finding(self.report, needed=error.ids)
        except Exception as error:
            self.report.not_checked("the checkpoint", obstacles.explained(error))
            return Finding(self.report)

    def _compare(self) -> bool:
        request, report, live = self.request, self.report, Live(self.snapshot)
        built = self.built or rebuilding.rebuilt(live, live.view())
        trial = Trial(live.copy, live)
        expected = trial.run_copy()  # before the twin is made, so that only one takes memory
        mirror.step()
        original, twin = live.view(), twin_of(live, built, request.without, request.frozen)
        vars(live.algorithm).update(filled := thaw(self.buffers, to_read=True))
        for name in filled:
            setattr(twin.algorithm, name, buffers.empty_like(live.algorithm, name))
        as_new = drawn.redrawn(twin, built) if self.built else contextlib.nullcontext()
        with as_new, scrambled(twin, original), on_cpu():
            mirror.afresh(built.seconds)  # it builds the modules that were added in training
            if not steps.restores(report, lambda: self._restore(twin.algorithm), request.folder):
                return False
        _lend_unsaved_policies(original, twin, report)
        is_same = judge(original, twin, expected, trial, report, self.churning)
        for name, buffer in filled.items():
            mirror.step(rebuilding.BUILD_SECONDS)
            judge_buffer(name, buffer, getattr(twin.algorithm, name), report)
        report.checked += ["replay buffer"] if filled else []
        return is_same

    def _restore(self, twin: Algorithm) -> None:
        bases = list(filter(is_framework, type(twin).__mro__))
        for name in self.request.stock_methods:
            method = next(vars(base)[name] for base in bases if name in vars(base))
            setattr(twin, name, method.__get__(twin))
        twin.restore(self.request.folder)


def _lend_unsaved_policies(live: Side, twin: Side, report: Report) -> None:
    for policy_id, policy in live.policies().items():
        if old.is_left_out(live.runner, policy_id):
            twin.runner.policy_map[policy_id] = thaw(freeze(policy))
            report.skipped.append(f"{policy_id}, as checkpoint_trainable_policies_only is on")
