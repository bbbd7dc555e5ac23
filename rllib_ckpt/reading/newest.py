"""From whatever path a user has to the one checkpoint that they mean.

`buffers` says whether the reader has a use for the replay buffers. If not, they are not read.
"""

import contextlib
import heapq
import math
import re
from collections.abc import Iterator

from rllib_ckpt.errors import CheckpointError, UsageError, logger, printable
from rllib_ckpt.reading import eras, judging
from rllib_ckpt.reading.folders import Folder
from rllib_ckpt.storage import finding, reader, stamps
from rllib_ckpt.storage.location import CheckpointPath, Location, locate

# What Tune writes into a trial's folder, and into the experiment's before the first trial starts.
_TUNE_FILES = ("params.json", "result.json"), ("tuner.pkl", ".validate_storage_marker")


@contextlib.contextmanager
def opened(
    path: CheckpointPath, strict: bool = True, buffers: bool = True
) -> Iterator[reader.Source]:
    """What `find` gives, or else that folder, which may be another library's."""
    place = locate(path)
    found = finding.checkpoints(place)
    with stamps.remembering():
        chosen = _choose(place, found, buffers) if found else place
        with finding.opened(chosen, strict) as source:
            source.chosen = None if place.is_dir() else place.name
            yield source


def find(place: Location, buffers: bool = True) -> Location:
    """The checkpoint at or around `place`, or the newest good one below it."""
    return _choose(place, finding.checkpoints(place), buffers)


def ranked(place: Location, found: list[Location]) -> list[Location]:
    """The checkpoints that were `found` for `place`, newest first."""
    if not found:
        raise UsageError(f"{place} holds no checkpoint.")
    if len(found) == 1:
        return found
    # Under PBT the iteration can go backwards, so Tune's numbers say how a trial's follow.
    trials = {each.parent.path: each.parent for each in found}
    tunes = {path for path, trial in trials.items() if is_tunes(trial)}
    numbered = [c for c in found if c.parent.path in tunes and finding.number_of(c.name) >= 0]
    numbered.sort(key=lambda each: finding.number_of(each.name), reverse=True)
    others = sorted((each for each in found if each not in numbered), key=_age, reverse=True)
    if not numbered or not others:  # a merge would open one more checkpoint for its age
        return numbered or others
    return list(heapq.merge(numbered, others, key=_age, reverse=True))


def faults(checkpoint: Location, buffers: bool = True) -> list[CheckpointError]:
    try:
        with finding.opened(checkpoint) as source:
            return judging.faults(Folder(source), buffers)
    except CheckpointError as error:
        return [error]


def newest_good(
    place: Location, found: list[Location], buffers: bool = True, say_which: bool = False
) -> Location:
    """Of the checkpoints that were `found` in the folder `place`. A fallback is always said."""
    if len(trials := sorted({str(each.parent) for each in found})) > 1:
        raise UsageError(f"{place} holds {len(trials)} trials. Name one of them:", *trials)
    reasons: list[str] = []
    for candidate in ranked(place, found):
        if errors := faults(candidate, buffers):
            reasons.append(str(errors[0]))
            continue
        if reasons:
            logger.warning("Falling back to %s. %s", printable(candidate), " ".join(reasons))
        elif say_which and len(found) > 1:
            logger.warning("Using %s, the newest of %d.", printable(candidate), len(found))
        return candidate
    raise CheckpointError(f"No checkpoint in {place} is good:", *reasons)


def is_tunes(trial: Location) -> bool:
    places = zip((trial, trial.parent), _TUNE_FILES, strict=True)
    return any((folder / name).exists() for folder, names in places for name in names)


def place_by_name(checkpoint: Location) -> float:
    """Among checkpoints of one iteration. A name without a number, such as "final", is last."""
    number = re.search(r"\d+$", checkpoint.name)
    return int(number[0]) if number else math.inf


def _choose(place: Location, found: list[Location], buffers: bool) -> Location:
    if found == [place] or not place.is_dir():
        return found[0]
    return newest_good(place, found, buffers, say_which=True)


def _age(checkpoint: Location) -> tuple[float, float, int]:
    """Its own iteration. Names and times, which a copy changes, only settle a tie."""
    iteration: object = math.inf  # what cannot tell is tried first, so that its damage is said
    with contextlib.suppress(CheckpointError), finding.opened(checkpoint) as source:
        if source.facts:
            iteration = source.facts.get("iteration")
        elif described := eras.describe(Folder(source), optimizers=False):
            iteration = described.iteration
    times = [entry.mtime_ns or 0 for entry in reader.whole(checkpoint).entries() if entry.is_file]
    return (
        iteration if isinstance(iteration, int | float) else -1,
        place_by_name(checkpoint),
        max(times, default=0),
    )
