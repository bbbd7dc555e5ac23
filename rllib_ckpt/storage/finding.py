"""From whatever path a user has to the checkpoint that they mean."""

import logging
import pickle
import re
from typing import Any

import pyarrow.fs

from rllib_ckpt.errors import CheckpointError, UsageError, printable
from rllib_ckpt.storage import background, manifest, pending
from rllib_ckpt.storage.location import Location, locate
from rllib_ckpt.storage.names import ALGORITHM_STATE, PENDING, is_scratch, is_state_file

logger = logging.getLogger("rllib_ckpt")

# Where a failed check leaves its evidence, which is never one to resume from.
FAILED_CHECK = "failed_check"

_ALGORITHM = re.compile(r"rllib_ckpt\.json|algorithm_state\.\w+|\.is_checkpoint|checkpoint-\d+")
_COMPONENT = re.compile(r"rllib_checkpoint\.json|policy_state\.\w+|class_and_ctor_args\.pkl")
_EARLY = re.compile(r"checkpoint|(module|policy)_state\.\w+")  # Ray 1.x, or one network
_NUMBERED = re.compile(r"checkpoint[_-](\d+)")
_SEARCH_DEPTH = 4  # a results folder, an experiment, a trial, a checkpoint


def find(path: Any, filesystem: pyarrow.fs.FileSystem | None = None) -> Location:
    """The checkpoint at or around `path`, or the newest good one below it.

    A file that is no part of an RLlib checkpoint is returned as it is.
    """
    place = locate(path, filesystem)
    found = checkpoints(place)
    if len(trials := sorted({str(c.parent) for c in found})) > 1:
        listing = "".join(f"\n  {printable(trial)}" for trial in trials)
        raise UsageError(f"{place} holds {len(trials)} trials. Name one of them:{listing}")
    if not lies_below(found[0], place):
        return whole(found[0])
    reasons = []
    for candidate in found:
        try:
            require_good(whole(candidate))
        except CheckpointError as error:
            reasons.append(printable(error))
            continue
        if reasons:
            logger.warning("Falling back to %s. %s", printable(candidate), " ".join(reasons))
        return whole(candidate)
    raise CheckpointError("\n  ".join([f"No checkpoint in {place} is good:", *reasons]))


def checkpoints(place: Location) -> list[Location]:
    """The checkpoint that `place` is or lies in, or all below it, newest first."""
    background.join_all()
    if not place.exists():
        raise UsageError(f"{place} does not exist.")
    if not place.is_dir():
        return [around(place) or place]
    found = _below(place, _SEARCH_DEPTH)
    if not found:
        raise UsageError(f"{place} holds no checkpoint.")
    return sorted(found, key=_age, reverse=True)


def lies_below(inner: Location, outer: Location) -> bool:
    if not outer.path:  # the root of a filesystem whose paths are relative
        return bool(inner.path)
    return inner.path.startswith(outer.path.rstrip("/") + "/")


def whole(folder: Location) -> Location:
    """Where the files of the checkpoint `folder` are to be read."""
    if not folder.is_dir():
        return folder
    try:
        is_newer = pending.is_whole(folder / PENDING)
    except CheckpointError:
        # Either a writer has just removed it, or the reader is to meet the same error.
        is_newer = (folder / PENDING).exists()
    return folder / PENDING if is_newer else folder


def require_good(folder: Location) -> None:
    """Raise unless the files are intact and the weights finite, as far as a manifest tells."""
    stated = manifest.check(folder)
    if stated is None:  # stock's, or a copy that stopped before the manifest
        state = folder / ALGORITHM_STATE
        is_part = _holds(folder, _COMPONENT) and not _NUMBERED.fullmatch(folder.name)
        is_part = is_part and not (folder / "learner_group").exists()
        if not is_part and not _holds(folder, _ALGORITHM, _EARLY):
            raise manifest.DamageError(folder, state.name, "a file", "no such file")
        if state.exists() and state.last_byte() != pickle.STOP:
            raise manifest.DamageError(folder, state.name, "a whole pickle", "a part of one")
    if stated and stated["non_finite"]:
        raise CheckpointError(f"{folder} has NaN or Inf in {stated['non_finite'][0]}.")


def number_of(name: str) -> int:
    """The number in a name like `checkpoint_000012`, or -1."""
    return int(match[1]) if (match := _NUMBERED.fullmatch(name)) else -1


def _holds(folder: Location, *patterns: re.Pattern[str]) -> bool:
    """Whether the checkpoint's own files include such a name."""
    names = [entry.base_name for entry in folder.entries()]
    if any(pattern.fullmatch(name) for name in names for pattern in patterns):
        return True
    # A first save that was killed after its commit has its manifest only there.
    return _ALGORITHM in patterns and PENDING in names and whole(folder) != folder


def _below(folder: Location, depth: int) -> list[Location]:
    if _holds(folder, _ALGORITHM, _COMPONENT):
        return [folder]
    found: list[Location] = []
    for entry in folder.entries() if depth else []:
        hidden = entry.base_name.startswith((".", FAILED_CHECK))
        if entry.type == pyarrow.fs.FileType.Directory and not hidden:
            child = folder / entry.base_name
            # A numbered folder counts even when a kill left it without its telling files.
            inner = [] if _NUMBERED.fullmatch(child.name) else _below(child, depth - 1)
            found += [child] if _NUMBERED.fullmatch(child.name) else inner
    return found


def around(place: Location) -> Location | None:
    """The checkpoint that a file belongs to: the algorithm's, or else the outermost component."""
    if _holds(place, _ALGORITHM) if place.is_dir() else not _is_rllib_file(place.name):
        return None
    found, folder = None, place.parent
    while folder.path != folder.parent.path:
        if _holds(folder, _ALGORITHM):
            return folder
        if _holds(folder, _COMPONENT):
            found = folder
        elif folder.name != "policies":
            break
        folder = folder.parent
    return found


def _is_rllib_file(name: str) -> bool:
    patterns = _ALGORITHM, _COMPONENT, r"metadata\.json|.*\.tune_metadata|.*buffer\.pkl"
    return is_state_file(name) or any(re.fullmatch(pattern, name) for pattern in patterns)


def _age(folder: Location) -> tuple[int, int]:
    """Tune's own numbering where there is one: under PBT the iteration can go backwards."""
    entries = whole(folder).entries()
    times = [entry.mtime_ns or 0 for entry in entries if not is_scratch(entry.base_name)]
    return number_of(folder.name), max(times, default=0)
