"""What a good checkpoint is, and which of several is the newest good one, also in a live run.

A good one has finite weights and no `damage`. It can still fail to restore, if its weights do not
fit the network or give other outputs. Only `verify`, which builds each network, finds that out.

The newest has the highest iteration, whatever its name and the age of its files. Those that a run
has abandoned come after all others.
"""

import contextlib
import dataclasses
import heapq
import math
import posixpath
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from rllib_ckpt.errors import (
    CheckpointError,
    StorageError,
    Unavailable,
    UsageError,
    explained,
    logger,
    printable,
)
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.stacks import layouts_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.schema import Facts
from rllib_ckpt.state.tree import leaves, path_text
from rllib_ckpt.storage import finding, names, parallel, reader, remembered, unfinished
from rllib_ckpt.storage.location import RANGE, CheckpointPath, Location, is_failed_request, locate
from rllib_ckpt.storage.manifest import DamageError

_EARLY = re.compile(r"checkpoint|(module|policy)_state\.\w+")  # Ray 1.x, or one network
_BOUND = re.compile(r"mask|_const$")  # among the weights, and infinite on purpose
# What Tune writes into a trial's folder, and into the experiment's before the first trial starts.
_TUNE_FILES = ("params.json", "result.json"), ("tuner.pkl", ".validate_storage_marker")

T = TypeVar("T")

LOOKS = 10


class NonFinite(DamageError):
    def __str__(self) -> str:
        return f"{self.folder} has NaN or Inf in {self.file}."


class _NoneIsGood(CheckpointError):
    pass


class _Replaced(Unavailable):
    def __str__(self) -> str:
        return printable(f"{self.args[0]} was deleted while it was being read. Try again.")


def faults_in(folder: Folder, buffers: bool = True) -> list[CheckpointError]:
    """Returns why this is no checkpoint to go on from, with or without its replay `buffers`."""
    source = folder.source
    if _is_hollow(folder):
        return [DamageError.missing(folder.source, names.ALGORITHM_STATE)]
    found = damage(folder, buffers)
    weights = source.facts.get("non_finite", [])
    if not found and not source.facts:
        weights = _non_finite(eras.describe(folder, optimizers=False))
    return found + [NonFinite(source, name, "finite weights", "NaN or Inf") for name in weights]


def damage(folder: Folder, buffers: bool = True) -> list[CheckpointError]:
    """Returns what is missing or changed. Without a manifest, each of RLlib's files must open."""
    found: list[CheckpointError] = [*folder.source.damage(buffers=buffers)]
    if not found and not folder.source.facts:
        try:
            reader.fetch(folder.source.place, folder.names)
            found += _missing(folder)
            if not found:
                folder.everything()
                eras.describe(folder)
        except CheckpointError as error:
            found.append(as_fault(error))
    named = {error.file for error in found if isinstance(error, DamageError)}
    found += [error for name, error in folder.unreadable.items() if name not in named]
    return list({str(error): error for error in found}.values())


def as_fault(error: CheckpointError) -> CheckpointError:
    """Returns a read's error as a fault. A failed request is raised: it is not the checkpoint's."""
    if is_failed_request(error):
        raise error
    return error


def require_files(folder: Folder) -> None:
    """Raises if names and small files show that a checkpoint without a manifest lacks a file."""
    if _is_hollow(folder):
        raise DamageError.missing(folder.source, names.ALGORITHM_STATE)
    if missing := _missing(folder):
        raise missing[0]


def _is_hollow(folder: Folder) -> bool:
    """Tells whether a save or a copy stopped before any of the files that tell a checkpoint."""
    source = folder.source
    is_checkpoint = finding.holds(source.place, names.ALGORITHM, names.COMPONENT, _EARLY)
    return not is_checkpoint and not source.is_one_file


def _missing(folder: Folder) -> list[DamageError]:
    """Returns the missing files that names tell of, or else raises for one that small files do."""
    if folder.source.is_one_file:
        return []
    absent, components = [], set()
    if folder.first(names.INFO) and not folder.first(r"(policy|algorithm)_state\.\w+"):
        absent.append(names.ALGORITHM_STATE)
    for name in folder.names:
        if re.fullmatch(r"checkpoint-\d+\.tune_metadata", name):
            if (state := name.removesuffix(".tune_metadata")) not in folder.names:
                absent.append(state)
        elif names.NEW_STACK.fullmatch(name) and names.is_rllib_file(name):
            components |= {"", posixpath.dirname(name)}
    for under in sorted(components):
        if not folder.first(re.escape(names.CONSTRUCTOR), under=under):
            absent.append(posixpath.join(under, names.CONSTRUCTOR))
        if not folder.first(r"(\w+_)?state\.\w+", under=under) and (under or not absent):
            absent.append(posixpath.join(under, "module_" * ("rl_module" in under) + "state.pkl"))
    if not absent and folder.first(r"algorithm_state\.\w+"):
        with explained(f"{folder} is laid out like an RLlib checkpoint, but does not hold one"):
            layouts_of(folder).require_parts(folder)
    return [DamageError.missing(folder.source, name) for name in absent]


def _non_finite(checkpoint: Checkpoint | None) -> list[str]:
    weights = {key: m.weights for key, m in checkpoint.modules.items()} if checkpoint else {}
    return [
        path_text(path)
        for path, value in leaves(weights)
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if np.isnan(value).any() or (np.isinf(value).any() and not _BOUND.search(str(path[-1])))
    ]


@contextlib.contextmanager
def opened(
    path: CheckpointPath, strict: bool = True, buffers: bool = True
) -> Iterator[reader.Source]:
    """Gives what `find` gives, or else that folder, which may be another library's.

    Args:
        strict: False is for looking into damage.
        buffers: False is for a reader that wants only the policies, and needs no other files.
    """
    place, to_act = locate(path), not buffers

    def choose() -> Location:
        if (found := finding.checkpoints(place)) == [place]:
            # A policy needs no optimizer, but a small file costs less than another round trip.
            reader.fetch_ahead(place, buffers=False, largest=RANGE if to_act else math.inf)
        try:
            return _choose(place, found, not to_act) if found else place
        except _NoneIsGood:
            last = ranked(place, found)[0]
            if strict and not (to_act and _can_act(last)):
                raise
            logger.info("Using %s, the newest of %d.", printable(last), len(found))
            return last

    with held(choose, lambda chosen: finding.opened(chosen, strict)) as source:
        source.chosen = None if place.is_dir() else place.name
        source.to_act = to_act
        yield source


def _can_act(checkpoint: Location) -> bool:
    """Tells whether the files of its policies are sound, and their weights finite."""
    try:
        with finding.opened(checkpoint) as source:
            described = eras.describe(Folder(source), optimizers=False)
            return described is not None and not _non_finite(described)
    except CheckpointError as error:
        as_fault(error)
        return False


@contextlib.contextmanager
def held(
    choose: Callable[[], Location],
    open_: Callable[[Location], contextlib.AbstractContextManager[reader.Source]],
) -> Iterator[reader.Source]:
    """Opens a chosen checkpoint, and chooses again if a live run deletes it before that."""
    for looks_left in reversed(range(LOOKS)):
        with remembered.remembering(), contextlib.ExitStack() as stack:
            try:
                source = stack.enter_context(open_(chosen := choose()))
                if source.is_one_file and not chosen.exists():
                    raise _Replaced(chosen)
            except _Replaced:
                if looks_left:
                    continue
                raise
            yield source
            return


def find(place: Location, buffers: bool = True) -> Location:
    """Returns the checkpoint at or around `place`, or the newest good one below it."""
    if (found := finding.checkpoints(place)) == [place]:
        reader.fetch_ahead(place, buffers)
    return _choose(place, found, buffers)


@remembered.remembering()
def ranked(place: Location, found: list[Location]) -> list[Location]:
    """Returns the checkpoints that were `found` for `place`, newest first."""
    if not found:
        raise UsageError(f"{place} holds no checkpoint.")
    if len(found) == 1:
        return found
    # Under PBT the iteration can go backwards, so Tune's numbers say how a trial's follow.
    trials = {each.parent.path: each.parent for each in found}
    tunes = {path for path, trial in trials.items() if is_tunes(trial)}
    numbered = [c for c in found if c.parent.path in tunes and finding.number_of(c.name) >= 0]
    numbered.sort(key=lambda each: finding.number_of(each.name), reverse=True)
    if not (others := [each for each in found if each not in numbered]):
        return numbered
    parallel.each(place.fs, _fetch_manifest, found)
    facts = list(map(_facts, found))
    ages = {}
    for each, stated, is_abandoned in zip(found, facts, abandoned(facts), strict=True):
        times = [entry.mtime_ns or 0 for entry in reader.whole(each).entries() if entry.is_file]
        ties = *tie_breakers(each, stated), max(times, default=0)  # a copy changes names and times
        ages[each.path] = not is_abandoned, stated.get("iteration", -1), *ties
    others.sort(key=lambda each: ages[each.path], reverse=True)
    return list(heapq.merge(numbered, others, key=lambda each: ages[each.path], reverse=True))


def faults(checkpoint: Location, buffers: bool = True) -> list[CheckpointError]:
    """Returns why it is no checkpoint to go on from. A failed request is raised."""
    try:
        with finding.opened(checkpoint) as source:
            return faults_in(Folder(source), buffers)
    except CheckpointError as error:
        return [as_fault(error)]


def newest_good(
    place: Location, found: list[Location], buffers: bool = True, say_which: bool = False
) -> Location:
    """Returns the newest good one of the checkpoints `found` in `place`, and logs any fallback."""
    if len(trials := sorted({str(each.parent) for each in found})) > 1:
        raise UsageError(f"{place} holds {len(trials)} trials. Name one of them:", *trials)
    reasons: list[str] = []
    for candidate in ranked(place, found):
        if errors := faults(candidate, buffers):
            if is_withdrawn(candidate):
                raise _Replaced(candidate)
            reasons.append(str(errors[0]))
            continue
        if reasons:
            logger.warning("Falling back to %s. %s", printable(candidate), " ".join(reasons))
        elif say_which and len(found) > 1:
            logger.info("Using %s, the newest of %d.", printable(candidate), len(found))
        return candidate
    raise _NoneIsGood(f"No checkpoint in {place} is good:", *reasons)


def is_tunes(trial: Location) -> bool:
    places = zip((trial, trial.parent), _TUNE_FILES, strict=True)
    files = ([folder / name for name in names] for folder, names in places)
    return any(any(parallel.each(trial.fs, Location.is_visible, each)) for each in files)


def tie_breakers(checkpoint: Location, facts: Facts) -> tuple[int, float]:
    """Orders the checkpoints of one iteration. A name without a number, like "final", is last."""
    number = re.search(r"\d+$", checkpoint.name)
    return Line.of(facts).branch, int(number[0]) if number else math.inf


def _choose(place: Location, found: list[Location], buffers: bool) -> Location:
    if found == [place] or not place.is_dir():
        return found[0]
    return newest_good(place, found, buffers, say_which=True)


def _fetch_manifest(checkpoint: Location) -> None:
    if not checkpoint.is_local:
        reader.fetch(reader.whole(checkpoint), [names.MANIFEST])


def _facts(checkpoint: Location) -> Facts:
    try:
        with finding.opened(checkpoint) as source:
            if source.facts:
                return source.facts
            if described := eras.outline(folder := Folder(source)) or eras.describe(folder):
                iteration = described.iteration
                return {"iteration": iteration if isinstance(iteration, int) else -1}
    except CheckpointError as error:
        as_fault(error)
    return {"iteration": sys.maxsize}  # it is tried first, so that its damage is said


def is_withdrawn(checkpoint: Location) -> bool:
    """Tells whether a checkpoint is gone, or is part of one that a run is writing or deleting."""
    # The mark first: a deletion removes it last, so it cannot slip between the two questions.
    if checkpoint.name not in unfinished.marked(e.base_name for e in checkpoint.parent.entries()):
        return not checkpoint.exists()
    try:
        return unfinished.is_partial(checkpoint)
    except StorageError:  # where there is no lock, a file can go while it is being read
        if unfinished.is_partial(checkpoint):
            return True
        raise


def settled(
    checkpoint: Location,
    read: Callable[[Location], T],
    is_good: Callable[[T], bool] = lambda result: True,
) -> T | None:
    """Returns what `read` gives, or None if it failed since the checkpoint is withdrawn."""
    for _ in range(2):  # a save may have ended between a bad result and the question
        try:
            result = read(checkpoint)
        except CheckpointError:
            if is_withdrawn(checkpoint):
                return None
            raise
        if is_good(result):
            break
        if is_withdrawn(checkpoint):
            return None
    return result


def surviving(
    place: Location, found: list[Location], read: Callable[[list[Location]], dict[str, T]]
) -> dict[str, T]:
    """Returns what `read` gives for those `found` in `place`, and for any that replaced them.

    `read` gives its results by path, and none for a checkpoint that is withdrawn.
    """
    results: dict[str, T] = {}
    for look in range(LOOKS):
        if look or not found:  # the only one may have gone during the search
            found = [each for each in finding.checkpoints(place) if each.path not in results]
        results |= (new := read(found) if found else {})
        # Only the first losses are made up for, or a fast run would never let this end.
        if len(new) == len(found) or (look and new):
            return results
    if not results:
        raise Unavailable(
            f"Each checkpoint in {place} was being written or deleted when it was read. Try "
            "again, or let the run keep more checkpoints."
        )
    return results


@dataclasses.dataclass(frozen=True)
class Line:
    """A branch, and the branches before it, each with its last iteration that leads here.

    A run begins on branch 0. Whenever it goes on from anything but its newest checkpoint, it begins
    a branch with the next number. So the highest is the present one, whatever the clocks say.
    """

    branch: int = 0
    forks: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def of(facts: Facts) -> "Line":
        if "run" not in facts:
            return Line()
        forks = tuple((branch, last) for branch, last in facts["run"].get("forks", ()))
        return Line(facts["run"].get("branch", 0), forks)

    def forked(self, iteration: int, branch: int) -> "Line":
        earlier = tuple((each, min(last, iteration)) for each, last in self.forks)
        return Line(branch, (*earlier, (self.branch, iteration)))

    def branch_at(self, iteration: int) -> int:
        """Returns the branch that has trained that iteration."""
        return next((branch for branch, last in self.forks if iteration <= last), self.branch)

    def holds(self, facts: Facts) -> bool:
        """Tells whether that checkpoint of the same run lies on it."""
        branch, iteration = Line.of(facts).branch, facts.get("iteration", 0)
        return branch == self.branch or any(b == branch and iteration <= n for b, n in self.forks)


def abandoned(checkpoints: Sequence[Facts]) -> list[bool]:
    """Tells for each checkpoint whether its run has gone back to before it."""
    of_runs = [each for each in checkpoints if "run" in each]
    by_branch = sorted(of_runs, key=lambda facts: Line.of(facts).branch)
    present = {facts["run"]["id"]: Line.of(facts) for facts in by_branch}
    return ["run" in each and not present[each["run"]["id"]].holds(each) for each in checkpoints]
