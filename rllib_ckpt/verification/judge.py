"""The half of a check that runs in the check process.

It restores into a twin, compares that with the live side, and tells faults from harmless leftovers.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from rllib_ckpt.rllib.as_built import AsBuilt
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.stacks import old
from rllib_ckpt.rllib.user_state import baseline
from rllib_ckpt.rllib.user_state.ownership import is_framework
from rllib_ckpt.state.attributes import excluded
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.tree import Path, path_text
from rllib_ckpt.state.weights import non_finite
from rllib_ckpt.verification import obstacles, rebuilding, survey
from rllib_ckpt.verification.behaviour import Failure, Results, Trial
from rllib_ckpt.verification.buffers import judge as judge_buffer
from rllib_ckpt.verification.members import Needed
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.report import UNSAVED, Report
from rllib_ckpt.verification.survey import Kind
from rllib_ckpt.verification.twin import Live, Side, Snapshot, scrambled, twin_of

FINITE = "finite weights"
_PER_STAGE = 3  # one cause changes every output, so a few stand for all
_EXPERIMENTS = 24
_REPEATS = 12  # code that tosses a coin gives the same result twice by luck
_NOISY = (
    "two runs on copies of the live Algorithm disagree, so its code reads a clock, a generator "
    "that is not seeded, or state outside its objects. Draw from the generators of torch, numpy or "
    "`random`, and keep state in attributes."
)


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


def find(
    request: Request,
    snapshot: Snapshot,
    built: AsBuilt | None,
    filled: Frozen,
    churning: frozenset[str],
    report: Report,
) -> Finding:
    """`filled` has the replay buffers that are to be compared."""
    try:
        live, is_copy = Live(snapshot), built is not None
        built = built or rebuilding.rebuilt(live, live.view())
        trial = Trial(live.copy, live)
        expected = trial.run_copy()  # before the twin is made, so that only one takes memory
        mirror.step()
        original, twin = live.view(), twin_of(live, built, request.without, request.frozen)
        vars(live.algorithm).update(live_buffers := thaw(filled, to_read=True))
        for name in live_buffers:
            setattr(twin.algorithm, name, buffer_saving.empty_like(live.algorithm, name))
        as_new = rebuilding.redrawn(twin, built) if is_copy else contextlib.nullcontext()
        with as_new, scrambled(twin, original), OnCpu():
            mirror.afresh(built.seconds)  # it builds the modules that were added in training
            if not obstacles.restores(report, lambda: _restore(twin, request), request.folder):
                return Finding(report)
        _lend_unsaved_policies(original, twin, report)
        is_same = judge(original, twin, expected, trial, report, churning)
        for name, buffer in live_buffers.items():
            mirror.step(rebuilding.BUILD_SECONDS)
            judge_buffer(name, buffer, getattr(twin.algorithm, name), report)
        report.checked += ["replay buffer"] if live_buffers else []
        return Finding(report, is_same)
    except Needed as error:
        return Finding(report, needed=frozenset(error.args))
    except Exception as error:
        report.not_checked("the checkpoint", obstacles.explained(error))
        return Finding(report)


def _restore(twin: Side, request: Request) -> None:
    bases = list(filter(is_framework, type(algorithm := twin.algorithm).__mro__))
    for name in request.stock_methods:
        method = next(vars(base)[name] for base in bases if name in vars(base))
        setattr(algorithm, name, method.__get__(algorithm))
    algorithm.restore(request.folder)


def _lend_unsaved_policies(live: Side, twin: Side, report: Report) -> None:
    for policy_id, policy in live.policies().items():
        if old.is_left_out(live.runner, policy_id):
            twin.runner.policy_map[policy_id] = thaw(freeze(policy))
            report.skipped.append(f"{policy_id}, as checkpoint_trainable_policies_only is on")


class _Suspect(NamedTuple):
    """An unsaved attribute that differs."""

    first: Difference
    name: str  # as "Class.attribute"
    is_excluded: bool


def judge(
    original: Side,
    twin: Side,
    expected: Results,
    trial: Trial,
    report: Report,
    churning: Collection[str] = (),
) -> bool:
    """Adds to `report`, and uses both sides up. `original` is not run: `expected` is what a copy
    of it has done in the `trial`. The `churning` attributes have changed since they were saved.

    Returns whether all that the trial runs is the same, even in attributes that have not mattered.
    """
    suspects, values = _compare_state(original, twin, report, churning)
    changes = _compare_behaviour(expected, trial.run(twin), trial, report)
    culprits = _culprits(thaw(values), suspects, expected, trial) if changes else []
    reasons, lost = _reasons(twin)
    for name, reason in lost.items():
        detail = f"{reason}. Make it data that pickles, or name it in `checkpoint_exclude`"
        report.differences.append(Difference(name, "its value", "nothing", detail=detail))
    for path, (first, name, is_excluded) in suspects.items():
        verdict = f"{UNSAVED}, and it changes behaviour" if path in culprits else UNSAVED
        detail = "; ".join(filter(None, [first.detail, verdict, reasons.pop(name, None)]))
        if path in culprits:
            report.differences.append(dataclasses.replace(first, detail=detail))
        elif not is_excluded and name not in lost:
            report.notes.append(dataclasses.replace(first, detail=detail))
    for name, reason in reasons.items():  # of what a check has no copy of, such as env wrappers
        report.notes.append(Difference(name, "its value", "nothing", detail=f"{UNSAVED}; {reason}"))
    report.differences += [difference for found in changes.values() for difference in found]
    doubts = [path for path in twin.doubts if path not in suspects]
    if doubts and _matter(doubts, expected, trial):
        report.not_checked(
            ", ".join(map(path_text, doubts[:3])),
            "it is not saved, and if it is drawn at random a new process draws another. List it in "
            "`checkpoint_attributes`, or seed the generator that draws it.",
        )
    return report.ok and not any(map(survey.is_run, [*suspects, *doubts]))


def _reasons(twin: Side) -> tuple[dict[str, str], dict[str, str]]:
    """Why the checkpoint, by its own account, lacks an attribute: by design, and against it."""
    homes = [twin.algorithm, twin.learner, twin.runner, *twin.policies().values()]
    found = [baseline.of(home) for home in homes if home is not None]
    left_out = {name: reason for each in found for name, reason in each.left_out.items()}
    return left_out, {name: reason for each in found for name, reason in each.lost.items()}


def _compare_state(
    original: Side, twin: Side, report: Report, churning: Collection[str]
) -> tuple[dict[Path, _Suspect], Frozen]:
    """Reports what was learned and differs. Returns the other differences, and the twin's values
    for them."""
    for name, network in original.networks().items():
        for key in non_finite(network):
            report.differences.append(Difference(f"{name}/{key}", FINITE, "NaN or Inf"))
    before, after = survey.survey(original), survey.survey(twin)
    survey.lend_stand_ins(before, after)
    for path, kind in {**survey.uncopied(after), **survey.uncopied(before)}.items():
        why = f"a {kind} cannot be copied for the check. If it does not pickle, it is not saved."
        report.not_checked(path_text(path), why)
    suspects = {}
    for path, found in survey.differences(before, after).items():
        slot = before.get(path) or after[path]
        name = f"{type(slot.holder).__name__}.{slot.name}"
        if name in churning and path in before and path in after:
            survey.replace(after[path], path, {path: thaw(freeze(slot.value))})
        elif slot.kind is Kind.LEARNED:
            report.differences += found
        else:
            suspects[path] = _Suspect(found[0], name, slot.name in excluded(slot.holder))
    report.checked.append("state")
    return suspects, freeze({path: after[path].value for path in suspects if path in after})


def _compare_behaviour(
    expected: Results, found: Results, trial: Trial, report: Report
) -> dict[str, list[Difference]]:
    changes = _changes(expected, found)
    for stage, result in found.items():
        if isinstance(result, Failure) and result.is_shortage:
            expected[stage] = result
            changes.pop(stage, None)
    # More copies of the live side tell noise from a fault. One is enough if the state differs.
    for _ in range(1 if report.differences else _REPEATS):
        if not changes:
            break
        for stage in _changes(expected, trial.run_copy()):
            expected[stage] = Failure("", _NOISY)
            changes.pop(stage, None)
    for name in ("forward", "update"):
        stages = {stage: result for stage, result in expected.items() if stage.startswith(name)}
        failed = {stage: result for stage, result in stages.items() if isinstance(result, Failure)}
        if len(failed) < len(stages):
            report.checked.append(name)
        for stage, failure in failed.items():
            report.not_checked(stage, failure.explanation)
    return changes


def _changes(expected: Results, found: Results) -> dict[str, list[Difference]]:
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
    values: dict[Path, Any], suspects: Iterable[Path], expected: Results, trial: Trial
) -> list[Path]:
    """The unsaved attributes whose restored value alone changes what the live side does."""
    found = []
    for path in [path for path in suspects if path[0] != "algorithm"][:_EXPERIMENTS]:
        side = trial.another_copy()
        if (slot := survey.survey(side).get(path)) is not None:
            survey.replace(slot, path, values)
            if _changes(expected, trial.run(side)):
                found.append(path)
    return found


def _matter(paths: list[Path], expected: Results, trial: Trial) -> bool:
    """Whether other values in these attributes change what the live side does."""
    slots = survey.survey(side := trial.another_copy())
    rebuilding.disturb(rebuilding.arrays_in([slots[path].value for path in paths if path in slots]))
    return bool(_changes(expected, trial.run(side)))
