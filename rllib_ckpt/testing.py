"""Assertions for regression tests of torch policies. A config is tested as it is given."""

import contextlib
import copy
import json
import os
import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tree

from rllib_ckpt.api.verify import verify
from rllib_ckpt.errors import UsageError
from rllib_ckpt.evaluation.observing import observed
from rllib_ckpt.rllib import save
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling.copies import freeze, thaw
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig
from rllib_ckpt.serving import building
from rllib_ckpt.serving.exported import is_export
from rllib_ckpt.serving.policy import load_policy
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.verification import obstacles, survey
from rllib_ckpt.verification.check import check, check_alone, saves_itself
from rllib_ckpt.verification.report import UNSAVED, Report
from rllib_ckpt.verification.stacks import Part
from rllib_ckpt.verification.twin import Live, Snapshot

__all__ = ["assert_pinned_actions", "assert_resumes_exactly", "assert_round_trip"]

_ID = re.compile(r"\b[0-9a-f]{32}\b")
_PINNED_STEPS = 32
_TOLERANCE = 1e-4  # of an action, relative above 1


def assert_round_trip(x: Any) -> None:
    """Fails unless saving `x` and restoring it gives the same state, outputs and update.

    `x` is an Algorithm, a Policy, a Learner or an RLModule. It is left as it was, except that your
    own `save_checkpoint` is called once. A config is built and trained for one iteration first.
    Only an Algorithm can sample, so the update of a Policy or Learner is compared only once it has
    trained with its mixin.

    It fails too if not all could be compared. To accept that, assert `verify(algorithm).ok`.
    """
    __tracebackhide__ = True
    if isinstance(x, AlgorithmConfig):
        with _built(x, iterations=1) as algorithm:
            report = _verified(algorithm)
    elif isinstance(x, Algorithm):
        report = _verified(x)
    elif isinstance(x, Part):
        report = check_alone(x)
        report.complete = all("there is no batch" in reason for reason in report.skipped)
    else:
        kinds = "a config, an Algorithm, a Policy, a Learner or an RLModule"
        raise UsageError(f"assert_round_trip takes {kinds}, not {type(x).__name__}.")
    if not report.ok:
        raise AssertionError(
            f"The restored state (found) is not the live one (expected).\n{report}"
        )
    if not (report.checked and report.complete):
        raise AssertionError(
            f"{'Not all' if report.checked else 'Nothing'} could be compared. To accept that for "
            f"an Algorithm, assert rllib_ckpt.verify(algorithm).ok.\n{report}"
        )


def assert_resumes_exactly(config: Any, *, before: int = 2, after: int = 2) -> None:
    """Fails unless a resumed run has the bits of an uninterrupted one.

    It compares the Algorithm, its first Learner and one EnvRunner, right after the restore and
    after each further iteration. Random episode ids are ignored. Both runs are in this process, so
    they share its globals. A failure lists the first values that differ, and as notes the unsaved
    attributes that are the likely cause. It ends with "Cause:" if a limit of exact resume applies,
    or if two uninterrupted runs with the config's seed differ too.

    Args:
        config: As it is trained, so usually after `enable(config, exact_resume=True)`.
        before: The iterations before the save, which a new Algorithm restores.
        after: The iterations after it, at least 1.
    """
    __tracebackhide__ = True
    if not isinstance(config, AlgorithmConfig) or before < 0 or after < 1:
        raise UsageError("assert_resumes_exactly takes a config, before >= 0 and after >= 1.")
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        with _built(config, before) as algorithm:
            algorithm.save(folder)
            expected = list(_states(algorithm, after))
        with _built(config) as algorithm:
            algorithm.restore(folder)
            report = _first_parting(expected, _states(algorithm, after), before)
    if report is None:
        return
    lines = ["The resumed run (found) differs from the uninterrupted one (expected).", str(report)]
    if not options_of(config).exact_resume:
        lines.append("Use enable(config, exact_resume=True).")
    elif reasons := checkpointer_of(algorithm).why_inexact:
        lines.append(f"Cause: {'; '.join(sorted(reasons))}.")
    elif config.seed is not None:
        with _built(config, before) as algorithm:
            parting = _first_parting(expected, _states(algorithm, after), before)
        if parting is not None:
            lines.append("Cause: two uninterrupted runs with this seed differ from each other too.")
    raise AssertionError("\n".join(lines))


def assert_pinned_actions(
    checkpoint: Any,
    pin: str | os.PathLike[str],
    *,
    policy_id: str | None = None,
    agent_id: Any = None,
    observations: Iterable[Any] | None = None,
    trusted: bool = False,
    config: dict[str, Any] | None = None,
) -> None:
    """Fails unless the checkpoint still gives the actions in the JSON file `pin`.

    An action may differ by 1e-4, which is relative for values above 1. The checkpoint's files and
    probe are verified too, which catches a change too small to flip a discrete action.

    Args:
        checkpoint: Its path. An exported file is refused, as it holds test vectors of its own.
        pin: If this file does not exist, it is written and the test fails once: commit it. To
            accept a change, delete it.
        observations: They are played in order, as one episode, and as the policy gets them after
            any wrappers. By default they are the first 32 of those that `export` uses. If the pin
            exists, they must be its own.
        policy_id, agent_id, trusted, config: As for `load_policy`.
    """
    __tracebackhide__ = True
    if is_export(checkpoint):
        raise UsageError(
            f"{checkpoint} holds test vectors, which `load_policy` checks. Pin its checkpoint."
        )
    options: dict[str, Any] = {"policy_id": policy_id, "agent_id": agent_id, "config": config}
    policy, file = load_policy(checkpoint, trusted=trusted, wrappers=False, **options), Path(pin)
    space = copy.deepcopy(policy.observation_space)
    if file.exists():
        pinned = json.loads(file.read_text("utf-8"))
        steps = [_unflattened(space.sample(), step) for step in pinned["observations"]]
        if observations is not None and pinned["observations"] != [*map(_flattened, observations)]:
            raise AssertionError(f"{file} pins other observations. Delete it to pin these.")
    elif observations is None:
        seen = observed(building.load(checkpoint, trusted, wrappers=False, **options), None)
        steps = [obs for each in seen for obs in each.steps][:_PINNED_STEPS]
        real = min(len(steps), sum(len(each.steps) for each in seen if each.origin != "invented"))
    else:
        real = len(steps := list(observations))
    with rngs_preserved(0):  # DreamerV3 always samples
        actions = [_flattened(policy.act(obs, reward=0.0)) for obs in steps]
    if not file.exists():
        pinned = {"observations": list(map(_flattened, steps)), "actions": actions}
        file.write_text(json.dumps(pinned) + "\n", "utf-8")
        raise AssertionError(
            f"Recorded {len(actions)} actions in {file}, for {real} real observations and "
            f"{len(steps) - real} invented ones. Commit it and run again."
        )
    if not actions:
        raise AssertionError(f"Nothing could be compared: {file} holds no observation.")
    report = verify(checkpoint, trusted=trusted)
    then, now = ([list(map(np.array, step)) for step in a] for a in (pinned["actions"], actions))
    found = compare(then, now, ("actions",), _TOLERANCE)
    report.differences += [d for d in found if d.size is None or not d.size <= _TOLERANCE]
    if not report.ok:
        raise AssertionError(f"The checkpoint no longer acts as pinned in {file}.\n{report}")


def _verified(algorithm: Algorithm) -> Report:
    """Checks the Algorithm, through the user's own `save_checkpoint` if it has one."""
    if not saves_itself(algorithm):
        return verify(algorithm)
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        if hasattr(algorithm, "_ckpt"):
            save.with_overrides(algorithm, locate(folder), durable=False)
        else:
            algorithm.save(folder)
        return check(algorithm, with_buffers=True, saved=folder)


@contextlib.contextmanager
def _built(config: Any, iterations: int = 0) -> Iterator[Any]:
    config = config.copy(copy_frozen=False)
    if KEY in vars(config):  # the assertion speaks, and not the periodic check
        config[KEY] = {**config[KEY], "verify_every": 0}
    algorithm = config.build_algo()
    try:
        for _ in range(iterations):
            algorithm.train()
        yield algorithm
    finally:
        algorithm.stop()


def _states(algorithm: Any, iterations: int) -> Iterator[survey.Survey]:
    """Yields its state now, and after each further iteration."""
    for done in range(iterations + 1):
        if done:
            algorithm.train()
        try:
            with rngs_preserved():
                found = Live(Snapshot(algorithm)).copy().survey()
                values = thaw(freeze({path: slot.value for path, slot in found.items()}))
        except Exception as error:
            raise AssertionError(f"Nothing could be compared: {obstacles.brief(error)}") from error
        yield {p: survey.Slot(_without_ids(values[p], {}), slot.kind) for p, slot in found.items()}


def _without_ids(value: Any, numbers: dict[str, int]) -> Any:
    """Numbers the episode ids, which RLlib draws from the system, in the order of appearance."""
    if isinstance(value, str):
        return _ID.sub(lambda found: f"<id {numbers.setdefault(found[0], len(numbers))}>", value)
    if isinstance(value, dict):
        pairs = [[_without_ids(each, numbers) for each in pair] for pair in value.items()]
        value = copy.copy(value)  # which keeps its class and its default factory
        value.clear()
        for key, item in pairs:
            value[key] = item
    elif isinstance(value, set | frozenset):
        return {_without_ids(item, numbers) for item in value}
    elif type(value) in (list, tuple):
        return type(value)(_without_ids(item, numbers) for item in value)
    elif isinstance(value, deque):
        return deque((_without_ids(item, numbers) for item in value), value.maxlen)
    return value


def _first_parting(expected: Any, found: Any, start: int) -> Report | None:
    unsaved: list[Difference] = []
    for step, (a, b) in enumerate(zip(expected, found, strict=True)):
        when = f"After iteration {start + step}" if step else "Right after the restore"
        report = Report(when, notes=unsaved)
        for path, each in survey.differences(a, b).items():
            if (a.get(path) or b[path]).kind is survey.Kind.LEARNED:
                report.differences += each
            elif not step:  # a likely cause of what parts later
                unsaved.append(Difference(**{**vars(each[0]), "detail": UNSAVED}))
        if not report.ok:
            return report
    return None


def _flattened(value: Any) -> list[Any]:
    return [np.asarray(leaf).tolist() for leaf in tree.flatten(value)]


def _unflattened(like: Any, leaves: list[Any]) -> Any:
    pairs = zip(leaves, tree.flatten(like), strict=True)
    return tree.unflatten_as(like, [np.asarray(v, np.asarray(each).dtype)[()] for v, each in pairs])
