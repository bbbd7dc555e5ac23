"""Whether two sides do the same: their outputs, their actions, and one round of training."""

import contextlib
import copy
import dataclasses
import gc
from collections.abc import Callable, Iterable
from typing import Any

from rllib_ckpt.rllib import pending_gradients
from rllib_ckpt.rllib.networks import connectors, modules, probe
from rllib_ckpt.rllib.pickling import stand_ins
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.remote import is_of_memory
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state.ownership import is_users
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.origins import is_users_code
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import Path
from rllib_ckpt.verification import obstacles, survey
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.report import Report
from rllib_ckpt.verification.stacks import Side
from rllib_ckpt.verification.twin import Live, arrays_in, disturb

Results = dict[str, Any]  # of each stage, by name

_PER_STAGE = 3  # one cause changes every output, so a few stand for all
_EXPERIMENTS = 24
_REPEATS = 12  # code that tosses a coin gives the same result twice by luck
_NOISY = (
    "two runs on copies of the live Algorithm disagree, so its code reads a clock, a generator "
    "that is not seeded, or state outside its objects. Draw from the generators of torch, numpy or "
    "`random`, and keep state in attributes."
)


@dataclasses.dataclass
class Failure:
    """In place of a result."""

    error: str
    explanation: str  # for when the stage is not checked
    is_shortage: bool = False


class Trial:
    """Runs a copy of the live side for what is `expected`, and any other on the same inputs."""

    def __init__(self, another_copy: Callable[[], Side], live: Live | None = None) -> None:
        """`live` is the `Live` of an Algorithm, or None for a part that is checked alone."""
        self.another_copy = another_copy
        self.live: Any = live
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
            self.needs_episode = not batches or any(map(is_users, pipeline))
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
    with stand_ins.watching([]) as used:
        try:
            with rngs_preserved(seed=0):
                return stage(side)
        except Exception as error:
            explanation = obstacles.explained(error, used)
            return Failure(obstacles.brief(error), explanation, is_of_memory(error))


def compare_behaviour(twin: Side, trial: Trial, report: Report) -> dict[str, list[Difference]]:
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


def culprits(values: dict[Path, Any], suspects: Iterable[Path], trial: Trial) -> list[Path]:
    """Returns the unsaved attributes whose restored value alone changes what the live side does."""
    found = []
    for path in [path for path in suspects if path[0] != "algorithm"][:_EXPERIMENTS]:
        side = trial.another_copy()
        if (slot := side.survey().get(path)) is not None:
            survey.replace(slot, path, values)
            if _changes(trial.expected, trial.run(side)):
                found.append(path)
    return found


def matter(paths: list[Path], trial: Trial) -> bool:
    """Returns whether other values in these attributes change what the live side does."""
    slots = (side := trial.another_copy()).survey()
    disturb(arrays_in([slots[path].value for path in paths if path in slots]))
    return bool(_changes(trial.expected, trial.run(side)))
