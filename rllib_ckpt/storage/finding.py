"""Which checkpoints a path means, going by the names of files and folders."""

import contextlib
import posixpath
import re
from collections.abc import Iterator

from rllib_ckpt.errors import UsageError
from rllib_ckpt.storage import background, filesystems, parallel, reader, remembered, unfinished
from rllib_ckpt.storage.location import Location, unless_refused
from rllib_ckpt.storage.names import ALGORITHM, COMPONENT, PENDING, is_litter, is_rllib_file

# Where a failed check leaves its evidence, which is never one to resume from.
FAILED_CHECK = "failed_check"

_NUMBERED = re.compile(r"checkpoint[_-](\d+)")
_ONE = re.compile(r"(checkpoint|resume_point)_\d+[a-z]*")
_PARTS = ("policies", "learner_group", "env_runner")
_SEARCH_DEPTH = 4  # a results folder, an experiment, a trial, a checkpoint


@remembered.remembering()
def checkpoints(place: Location) -> list[Location]:
    """Returns the checkpoint that `place` is or lies in, or all below it.

    Another file is itself.
    """
    if not reader.being_read.get():  # else the write may be waiting for this very thread
        background.join_all()
    list_ahead(place)
    if not place.exists():
        raise UsageError(f"{place} does not exist.")
    return below(place) if place.is_dir() else [around(place) or place]


def list_ahead(place: Location) -> None:
    """Has S3 answer in one round trip what this call is going to ask about a checkpoint.

    A folder that is not named like one may hold any number of files, so it is listed to its full
    depth only where RLlib has its subfolders.
    """
    if filesystems.innermost(place.fs).type_name == "s3":  # others refuse to list a file
        is_one = bool(_ONE.fullmatch(place.name))
        listings = [(place, is_one), *((place / name, True) for name in _PARTS if not is_one)]
        with unless_refused():
            parallel.each(place.fs, lambda listing: Location.entries(*listing), listings)


@contextlib.contextmanager
def opened(checkpoint: Location, strict: bool = True) -> Iterator[reader.Source]:
    """Opens a checkpoint.

    A component's folder has the lock and the checksums of the checkpoint around it.
    """
    with remembered.remembering():
        outer = around(checkpoint)
        with reader.opened(outer or checkpoint, strict) as source:
            yield source.below(posixpath.relpath(checkpoint.path, outer.path)) if outer else source


@remembered.remembering()
def around(place: Location) -> Location | None:
    """Returns the checkpoint that a file belongs to: the algorithm's, or else the outermost
    component.
    """
    if holds(place, ALGORITHM) if place.is_dir() else not is_rllib_file(place.name):
        return None
    found, folder = None, place.parent
    with unless_refused():  # the folders above may not be ours to list
        while folder.path != folder.parent.path:
            if holds(folder, ALGORITHM):
                return folder
            if holds(folder, COMPONENT):
                found = folder
            elif folder.name != "policies":
                break
            folder = folder.parent
    return found


def number_of(name: str) -> int:
    """Returns the number in a name like `checkpoint_000012`, or -1."""
    return int(match[1]) if (match := _NUMBERED.fullmatch(name)) else -1


def holds(folder: Location, *patterns: re.Pattern[str]) -> bool:
    """Tells whether the checkpoint's own files include such a name."""
    entries = folder.entries()
    if any(e.is_file and pattern.fullmatch(e.base_name) for e in entries for pattern in patterns):
        return True
    # A first save that was killed after its commit has its manifest only there.
    has_pending = any(entry.base_name == PENDING for entry in entries)
    return ALGORITHM in patterns and has_pending and reader.whole(folder) != folder


def below(folder: Location, depth: int = _SEARCH_DEPTH) -> list[Location]:
    """Returns the checkpoints below a folder.

    Unlike `checkpoints`, it does not wait for this process's background saves.
    """
    with reader.locked(folder):  # a save may be moving the files
        if holds(folder, ALGORITHM, COMPONENT):
            return [folder]
    if not depth:
        return []
    entries = folder.entries()
    names = [e.base_name for e in entries if e.is_dir]
    names = [n for n in sorted(names) if not n.startswith((".", FAILED_CHECK)) and not is_litter(n)]
    for name in unfinished.marked(entry.base_name for entry in entries):
        if name in names and unfinished.is_partial(folder / name):
            names.remove(name)
    # A numbered folder counts even when a kill left it without its telling files.
    inner = {name: [folder / name] for name in names if _NUMBERED.fullmatch(name) and "_" in name}
    rest = [name for name in names if name not in inner]
    found = parallel.each(folder.fs, lambda name: below(folder / name, depth - 1), rest)
    inner |= zip(rest, found, strict=True)
    if any(inner.values()):  # other libraries number theirs with a dash
        inner |= {name: [folder / name] for name in names if _NUMBERED.fullmatch(name)}
    return [checkpoint for name in names for checkpoint in inner[name]]
