"""The half of a check that runs in the check process.

It restores into a twin, and compares that with the live side: their state, their outputs, their
actions and one round of training. Then it tells faults from harmless leftovers.
"""

import contextlib
import copy
import dataclasses
import gc
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from ray.util.timer import _Timer

from rllib_ckpt.rllib import pending_gradients
from rllib_ckpt.rllib.as_built import AsBuilt
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.networks import connectors, modules, probe
from rllib_ckpt.rllib.pickling import copies
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.ray_internals.compat import is_handle
from rllib_ckpt.rllib.ray_types import ReplayBuffer
from rllib_ckpt.rllib.remote import is_of_memory
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state import baseline, scopes
from rllib_ckpt.state.attributes import excluded
from rllib_ckpt.state.compare import Difference, compare, digest_of_object
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.divergence import non_finite
from rllib_ckpt.state.origins import is_framework, is_users_code
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import Path, attributes, path_text
from rllib_ckpt.verification import obstacles, survey
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.report import UNSAVED, Report
from rllib_ckpt.verification.stacks import Side, stack_of
from rllib_ckpt.verification.survey import Kind
from rllib_ckpt.verification.twin import (
    BUILD_SECONDS,
    Live,
    Snapshot,
    arrays_in,
    disturb,
    rebuilt,
    redrawn,
    scrambled,
    twin_of,
)
from rllib_ckpt.verification.unchanged import Needed

Results = dict[str, Any]  # of each stage, by name

FINITE = "finite weights"
_PER_BUFFER = 3  # differences that are shown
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
    is_same: bool = False  # as `_judge` says
    needed: frozenset[str] = frozenset()  # of the members that were left out


@dataclasses.dataclass
class Failure:
    """What a stage gives in place of a result."""

    error: str
    explanation: str  # for when the stage is not checked
    is_shortage: bool = False


class Trial:
    """Runs a copy of the live side for what is `expected`, and any other on the same inputs."""

    def __init__(self, another_copy: Callable[[], Side], live: Live | None = None) -> None:
        self.another_copy = another_copy
        self.live: Any = live  # None for a part that is checked alone
        code = [base for c in (live.code if live else ()) for base in getattr(c, "__mro__", [c])]
        is_stock = not any(map(is_users_code, code))
        self.is_plain = live and live.snapshot.is_all_cpu and is_stock  # so it names no device
        self.inputs: dict[str, Any] | None = None
        self.batches: Any = None  # frozen
        self.samples: Frozen | None = None
        self.needs_episode = True
        self.expected = self.run_copy()

    def run_copy(self) -> Results:
        """Runs another copy of the live side, and frees it at once."""
        results = self.run(self.another_copy())
        gc.collect(0)
        return results

    def run(self, side: Side) -> Results:
        """Returns the result of each stage, and uses the side up."""
        if self.batches is None:
            self.batches = freeze(batches := side.batches())
            # A train batch is already past the Learner's connectors, and RLlib's own keep nothing.
            pipeline = connectors.flat(getattr(side.learner, "_learner_connector", None))
            self.needs_episode = not batches or any(map(scopes.is_users, pipeline))
        stages: dict[str, Callable[[Side], Any]] = {}
        if side.runner is not None:
            stages["forward/exploring"] = lambda side: self._act(side, explore=True)
            stages["forward/greedy"] = lambda side: self._act(side, explore=False)
        stages["forward/networks"] = self._forward
        if side.runner is not None and self.needs_episode:
            # A result holds the side's own weights, which the next stage changes again.
            stages["update/played episode"] = lambda side: copy_of(self._learn_from_samples(side))
        if side.optimizing():
            stages["update"] = self._learn_from_batches
        mirror.afresh()
        for owner in side.optimizing():
            for optimizer in pending_gradients.optimizers_of(owner).values():
                optimizer._patch_step_function()  # without which a copy's `step` runs no hooks
        with contextlib.nullcontext() if self.is_plain else OnCpu():
            modules.warm_up(side.learner)
            modules.warm_up(side.runner)
            return {name: _attempt(stage, side) for name, stage in stages.items()}

    def _act(self, side: Side, explore: bool) -> dict[str, Any]:
        for holder, name in runner_envs.own_spaces(side.runner):
            getattr(holder, name).seed(0)
        seen, samples = side.play(self.live.spaces, self.live.steps, explore)
        if explore and self.samples is None:
            self.samples = freeze(samples)
        return copy.deepcopy(seen)

    def _forward(self, side: Side) -> dict[str, Any]:
        """Runs every network, also one that no agent maps to, with its values and Q-values."""
        networks = side.networks()
        if self.inputs is None:
            batches = {**side.played_inputs(self.samples), **thaw(self.batches)}
            probes = {name: probe.record(net, batches.get(name)) for name, net in networks.items()}
            self.inputs = {name: each["inputs"] for name, each in probes.items() if each}
        return {name: probe.outputs(networks[name], x)[0] for name, x in self.inputs.items()}

    def _learn_from_samples(self, side: Side) -> dict[str, Any]:
        """Takes the way that runs the Learner's connectors, and is all that a stock run has."""
        if self.samples is None:
            raise RuntimeError("there is no batch to train on")
        return side.learn_from_samples(thaw(self.samples), self.live.snapshot.has_buffer)

    def _learn_from_batches(self, side: Side) -> dict[str, Any]:
        """Prefers a minibatch: a KL term has no gradient on an episode that was just played."""
        batches = thaw(self.batches)
        return side.learn_from_batches(batches) if batches else self._learn_from_samples(side)


def _attempt(stage: Callable[[Side], Any], side: Side) -> Any:
    mirror.step()
    with copies.watching_stand_ins([]) as used:
        try:
            with rngs_preserved(seed=0):
                return stage(side)
        except Exception as error:
            explanation = obstacles.explained(error, used)
            return Failure(obstacles.brief(error), explanation, is_of_memory(error))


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
    changes = _compare_behaviour(twin, trial, report)
    culprits = _culprits(thaw(values), suspects, trial) if changes else []
    # Why the checkpoint says that it lacks an attribute: by design, and against it.
    homes = [twin.algorithm, *twin.optimizing(), twin.runner]
    baselines = [baseline.of(home) for home in homes if home is not None]
    reasons = {name: reason for each in baselines for name, reason in each.left_out.items()}
    lost = {name: reason for each in baselines for name, reason in each.lost.items()}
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
    if doubts and _matter(doubts, trial):
        report.not_checked(
            ", ".join(map(path_text, doubts[:3])),
            "it is not saved, and if it is drawn at random a new process draws another. List it in "
            "`checkpoint_attributes`, or seed the generator that draws it.",
        )
    return report.ok and not any(map(survey.is_run, [*suspects, *doubts]))


def _compare_state(
    original: Side, twin: Side, report: Report, churning: Collection[str]
) -> tuple[dict[Path, _Suspect], Frozen]:
    """Reports what was learned and differs. Returns the suspects, and the twin's values of them."""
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


def _compare_behaviour(twin: Side, trial: Trial, report: Report) -> dict[str, list[Difference]]:
    """Runs the twin, and returns by stage how it differs. Reports which stages were checked."""
    expected, found = trial.expected, trial.run(twin)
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


def _culprits(values: dict[Path, Any], suspects: Iterable[Path], trial: Trial) -> list[Path]:
    """Returns the unsaved attributes whose restored value alone changes what the live side does."""
    found = []
    for path in [path for path in suspects if path[0] != "algorithm"][:_EXPERIMENTS]:
        side = trial.another_copy()
        if (slot := side.survey().get(path)) is not None:
            survey.replace(slot, path, values)
            if _changes(trial.expected, trial.run(side)):
                found.append(path)
    return found


def _matter(paths: list[Path], trial: Trial) -> bool:
    """Tells whether other values in these attributes change what the live side does."""
    slots = (side := trial.another_copy()).survey()
    disturb(arrays_in([slots[path].value for path in paths if path in slots]))
    return bool(_changes(trial.expected, trial.run(side)))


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
    users = scopes.own_values(live) if scopes.is_users(live) else {}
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
        is_handle(x) or isinstance(x, copies.Absent) for _, x in reachable(value)
    )
