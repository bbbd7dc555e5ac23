"""The half of a check that runs in the check process.

It restores into a twin, compares that with the live side, and tells faults from harmless leftovers.
"""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from ray.util.timer import _Timer

from rllib_ckpt.rllib.as_built import AsBuilt
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.pickling.stand_ins import Absent
from rllib_ckpt.rllib.ray_internals.compat import is_handle
from rllib_ckpt.rllib.ray_types import ReplayBuffer
from rllib_ckpt.rllib.user_state import baseline, ownership
from rllib_ckpt.state.attributes import excluded
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.digests import digest_of_object
from rllib_ckpt.state.origins import is_framework
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.tree import Path, attributes, path_text
from rllib_ckpt.state.weights import non_finite
from rllib_ckpt.verification import behaviour, obstacles, survey
from rllib_ckpt.verification.behaviour import Trial
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.report import UNSAVED, Report
from rllib_ckpt.verification.stacks import Side, stack_of
from rllib_ckpt.verification.survey import Kind
from rllib_ckpt.verification.twin import (
    BUILD_SECONDS,
    Live,
    Snapshot,
    rebuilt,
    redrawn,
    scrambled,
    twin_of,
)
from rllib_ckpt.verification.unchanged import Needed

FINITE = "finite weights"
_PER_BUFFER = 3  # differences that are shown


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
    is_same: bool = False  # as `_judge` says
    needed: frozenset[str] = frozenset()  # of the members that were left out


def find(
    request: Request,
    snapshot: Snapshot,
    built: AsBuilt | None,
    filled: Frozen,
    churning: frozenset[str],
    report: Report,
) -> Finding:
    """Checks an Algorithm. `filled` has the replay buffers that are to be compared."""
    try:
        live, is_copy = Live(snapshot), built is not None
        built, doubts = built or rebuilt(live), list[Path]()
        trial = Trial(live.copy, live)  # before the twin is made, so that only one takes memory
        mirror.step()
        original, twin = live.view(), twin_of(live, built, request.without, request.frozen)
        vars(live.algorithm).update(live_buffers := thaw(filled, to_read=True))
        for name in live_buffers:
            setattr(twin.algorithm, name, buffer_saving.empty_like(live.algorithm, name))
        as_new = redrawn(twin, built, doubts) if is_copy else contextlib.nullcontext()
        with as_new, scrambled(twin, original), OnCpu():
            mirror.afresh(built.seconds)  # it builds the modules that were added in training
            if not obstacles.restores(report, lambda: _restore(twin, request), request.folder):
                return Finding(report)
        report.skipped += twin.borrow_unsaved(original)
        is_same = _judge(original, twin, trial, report, churning, doubts)
        for name, buffer in live_buffers.items():
            mirror.step(BUILD_SECONDS)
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


def find_alone(live: Frozen, folder: str, report: Report) -> Report:
    """Checks a part. We did not see it being built, so its twin is a second one."""
    stack = stack_of(part := thaw(live))
    restored = thaw(stack.built_like(part))
    original, twin = stack.side(None, thaw(live), None), stack.side(None, restored, None)
    mirror.afresh()
    with scrambled(twin, original), OnCpu():
        is_restored = obstacles.restores(report, lambda: stack.restore_part(restored, folder))
    if is_restored:
        _judge(original, twin, Trial(lambda: stack.side(None, thaw(live), None)), report)
    return report


class _Suspect(NamedTuple):
    """An unsaved attribute that differs."""

    first: Difference
    name: str  # as "Class.attribute"
    is_excluded: bool


def _judge(
    original: Side,
    twin: Side,
    trial: Trial,
    report: Report,
    churning: Collection[str] = (),
    doubts: Collection[Path] = (),
) -> bool:
    """Adds to `report`, and uses both sides up. Only copies of `original` are run.

    The `churning` attributes have changed since they were saved, and for the `doubts` another build
    might draw other values. Returns whether all that the trial runs is the same, even in attributes
    that have not mattered.
    """
    suspects, values = _compare_state(original, twin, report, churning)
    changes = behaviour.compare_behaviour(twin, trial, report)
    culprits = behaviour.culprits(thaw(values), suspects, trial) if changes else []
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
    doubts = [path for path in doubts if path not in suspects]
    if doubts and behaviour.matter(doubts, trial):
        report.not_checked(
            ", ".join(map(path_text, doubts[:3])),
            "it is not saved, and if it is drawn at random a new process draws another. List it in "
            "`checkpoint_attributes`, or seed the generator that draws it.",
        )
    return report.ok and not any(map(survey.is_run, [*suspects, *doubts]))


def _reasons(twin: Side) -> tuple[dict[str, str], dict[str, str]]:
    """Returns why the checkpoint says that it lacks an attribute: by design, and against it."""
    homes = [twin.algorithm, *twin.optimizing(), twin.runner]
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
    before, after = original.survey(), twin.survey()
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


def judge_buffer(name: str, live: ReplayBuffer, twin: ReplayBuffer, report: Report) -> None:
    """Compares two replay buffers by their attributes, and not by what a save takes of them."""
    if len(live) != len(twin):
        report.differences += compare(len(live), len(twin), (name, "length"))
        return
    found: list[Difference] = []
    _compare_buffers(live, twin, (name,), found, report)
    report.differences += found[:_PER_BUFFER]


def _compare_buffers(
    live: ReplayBuffer, twin: ReplayBuffer, path: Path, found: list[Difference], report: Report
) -> None:
    theirs = attributes(twin)
    users = ownership.own_values(live) if ownership.is_users(live) else {}
    handles = [name for name, value in users.items() if _holds_handle(value)]
    for name, value in attributes(live).items():
        if name.startswith("_ckpt") or name in (*handles, *excluded(live)):
            continue
        if isinstance(value, _Timer) or (callable(value) and name not in users):
            continue
        if name == "replay_buffers" and value.keys() == theirs[name].keys():
            for key, each in value.items():
                _compare_buffers(each, theirs[name][key], (*path, key), found, report)
            continue
        differences = _compare_values(value, theirs.get(name), (*path, name))
        if differences and name in users and (callable(value) or handles):
            report.notes.append(dataclasses.replace(differences[0], detail=UNSAVED))
        else:
            found += differences


def _compare_values(live: object, twin: object, path: Path) -> list[Difference]:
    if not isinstance(live, list | deque) or type(live) is not type(twin):
        return compare(live, twin, path, ignored=survey.NOT_STATE)
    assert isinstance(twin, list | deque)
    if len(live) != len(twin):
        return compare(len(live), len(twin), (*path, "length"))
    with contextlib.suppress(Exception):  # many times quicker than comparing a million values
        if digest_of_object(live, by_value=True) == digest_of_object(twin, by_value=True):
            return []
    for position, (a, b) in enumerate(zip(live, twin, strict=True)):
        # Each episode has copies of the spaces, whose generators nothing draws from.
        if differences := compare(a, b, (*path, position), ignored=(np.random.Generator,)):
            return differences
    return []


def _holds_handle(value: object) -> bool:
    return not isinstance(value, list | deque) and any(
        is_handle(x) or isinstance(x, Absent) for _, x in reachable(value)
    )
