"""A line about each of many checkpoints, from manifests and file sizes.

`overview` adds as many checksums as a budget of bytes allows.
"""

import contextlib
import contextvars
import dataclasses
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import results
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.stacks import new_layouts
from rllib_ckpt.schema import Facts, Manifest
from rllib_ckpt.storage import finding, manifest, reader, remembered, segments
from rllib_ckpt.storage.location import CheckpointPath, Location, io_errors, locate
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import (
    ALGORITHM_STATE,
    MANIFEST,
    RESUME_POINT,
    is_rllib_file,
    is_segment,
)

Mode = Literal["max", "min"]
T = TypeVar("T")

_REQUESTS = 16  # to an object store at a time
_SMALL = 1 << 22  # bytes of a state that holds only a config, counters and metrics

# What `overview` hashes at most, so that it answers at once for any run.
_HASHED_BYTES = 256_000_000
_HASHED_CHECKPOINTS = 20


@dataclasses.dataclass
class Entry:
    """A checkpoint that is "ok" has matched its checksums.

    One that is "unchecked" has not been hashed, and lacks nothing as far as names and sizes tell.
    """

    place: Location
    facts: Facts = dataclasses.field(default_factory=Facts)
    size: int = 0
    health: Literal["ok", "unchecked", "non-finite", "damaged"] = "unchecked"
    problem: str = ""
    is_abandoned: bool = False  # its run has gone back to before it

    @property
    def is_resume_point(self) -> bool:
        return self.place.name.startswith(RESUME_POINT)

    @property
    def is_usable(self) -> bool:
        return self.health in ("ok", "unchecked")

    @property
    def iteration(self) -> int:
        """The recorded iteration, or for a damaged checkpoint the number in its name."""
        return self.facts.get("iteration", finding.number_of(self.place.name))

    def score(self, metric: str | None) -> float | None:
        """Returns a metric, by default the return.

        It is None for NaN too, which is never recorded.
        """
        if metric is None:
            return self.facts.get("episode_return")
        return results.value_of(metric, results.recorded(self.facts))

    def note_damage(self, error: CheckpointError) -> None:
        self.health, self.problem = "damaged", str(error)
        if isinstance(error, DamageError):
            self.problem = f"{error.file}: expected {error.expected}, found {error.found}"


def entries(found: list[Location]) -> list[Entry]:
    """Returns an entry for each checkpoint: trial by trial, the oldest first."""
    return in_order(_each(_entry, found))


def settled_entries(found: list[Location]) -> list[Entry]:
    """Returns `entries`, without those that a live run is writing or has deleted."""
    return in_order(filter(None, _each(_settled_entry, found)))


def by_trial(listed: Iterable[Entry]) -> list[list[Entry]]:
    trials: dict[str, list[Entry]] = {}
    for entry in listed:
        trials.setdefault(entry.place.parent.path, []).append(entry)
    return list(trials.values())


def best_first(listed: Iterable[Entry], metric: str | None, mode: Mode) -> list[Entry]:
    """Ranks the usable entries that have a score. Of equals, the later one has trained for longer.

    A state that was saved twice counts once, where it was first saved.
    """
    firsts: dict[object, tuple[float | None, Entry]] = {}
    for entry in listed:
        if entry.is_usable and not entry.is_resume_point:
            score, seconds = entry.score(metric), entry.score(results.SECONDS)
            state = (entry.iteration, seconds, score) if seconds else entry.place.path
            firsts.setdefault(state, (score, entry))
    sign = 1 if mode == "max" else -1
    signed = [(sign * score, entry) for score, entry in firsts.values() if score is not None]
    return [entry for _, entry in sorted(signed, key=lambda pair: pair[0])][::-1]


def recorded_metric(listed: list[Entry]) -> tuple[str, Mode] | None:
    """Returns what `Run` went by when it last saved a checkpoint that has a score."""
    for entry in reversed(listed):
        record = entry.facts.get("run")
        if record and record["best"] and entry.score(record["best"]) is not None:
            return record["best"], record["mode"]
    return None


def _each(read: Callable[[Location], T], found: list[Location]) -> list[T]:
    if all(place.is_local for place in found):
        return list(map(read, found))
    with remembered.remembering(), ThreadPoolExecutor(_REQUESTS) as pool:
        jobs = [pool.submit(contextvars.copy_context().run, read, each) for each in found]
        return [job.result() for job in jobs]


def in_order(listed: Iterable[Entry]) -> list[Entry]:
    return [entry for trial in by_trial(listed) for entry in _completed(trial)]


def _settled_entry(place: Location) -> Entry | None:
    return newest.settled(place, _entry, lambda entry: entry.health != "damaged")


def _entry(place: Location) -> Entry:
    entry = Entry(place)
    try:
        with reader.locked(place):
            files = reader.whole(place)
            if (files / MANIFEST).exists() and (stated := manifest.read(files, place)):
                _from_manifest(entry, files, stated)
            else:
                _from_files(entry)
    except CheckpointError as error:
        entry.note_damage(newest.as_fault(error))
    return entry


def _from_manifest(entry: Entry, files: Location, stated: Manifest) -> None:
    sizes = _sizes(files, [*stated["files"], MANIFEST])
    entry.size, entry.facts = sum(sizes.values()), stated
    if "saved_at" not in stated:
        stated["saved_at"] = ((files / MANIFEST).info().mtime_ns or 0) / 1e9
    for name, file in stated["files"].items():
        if name not in sizes:
            raise DamageError.missing(entry.place, name)
        manifest.match_size(entry.place, name, file, sizes[name])
    if weights := stated.get("non_finite"):
        entry.health, entry.problem = "non-finite", f"NaN or Inf in {weights[0]}"
    stated["files"] = {}  # thousands of entries are held at a time


def _sizes(folder: Location, names: list[str]) -> dict[str, int]:
    if not folder.is_local:
        return folder.sizes()  # in one request
    sizes = {}
    with io_errors(f"read {folder}"):
        for name in names:
            try:
                sizes[name] = os.stat(f"{folder.path}/{name}").st_size
            except (FileNotFoundError, NotADirectoryError):
                continue
    return sizes


def _from_files(entry: Entry) -> None:
    place = entry.place
    infos = place.entries(recursive=True) if place.is_dir() else [place.info()]
    if not (files := [info for info in infos if info.is_file]):
        raise DamageError.missing(place, ALGORITHM_STATE)
    entry.size = sum(file.size for file in files)
    if times := [file.mtime_ns for file in files if file.mtime_ns]:
        entry.facts["saved_at"] = max(times) / 1e9
    for file in files:
        if file.size == 0 and is_rllib_file(file.base_name) and file.base_name != ".is_checkpoint":
            name = file.path.removeprefix(f"{place.path}/")
            raise DamageError(place, name, "its contents", "an empty file")
    # A large state holds a replay buffer or weights.
    is_large = any(f.base_name == ALGORITHM_STATE and f.size > _SMALL for f in files)
    newest.require_files(folder := Folder(reader.Source(place, is_stock=is_large)))
    if not is_large:
        entry.facts |= _from_state(folder)


def _completed(trial: list[Entry]) -> list[Entry]:
    """Adds Tune's results to a trial's entries, and sorts them as `newest.ranked` does."""
    folder, abandoned = trial[0].place.parent, newest.abandoned([each.facts for each in trial])
    for entry, is_abandoned in zip(trial, abandoned, strict=True):
        entry.is_abandoned = is_abandoned
    if not newest.is_tunes(folder):
        return sorted(trial, key=_age)
    if lacking := [entry for entry in trial if "episode_return" not in entry.facts]:
        logged = _TuneResults(folder)
        for entry in lacking:
            entry.facts = logged.facts_of(entry.place.name, entry.facts) | entry.facts
    if all(finding.number_of(entry.place.name) >= 0 for entry in trial):
        return sorted(trial, key=lambda entry: finding.number_of(entry.place.name))
    return sorted(trial, key=_age)


def _age(entry: Entry) -> tuple[float, ...]:
    branch, saved_at = newest.Line.of(entry.facts).branch, entry.facts.get("saved_at", 0)
    place = newest.place_by_name(entry.place)
    return not entry.is_abandoned, entry.iteration, branch, place, saved_at


def _from_state(folder: Folder) -> Facts:
    """Returns the iteration, steps and return, from the files that hold no weights."""
    folder.nested = False
    state = fields_of(folder.get(r"algorithm_state\.\w+"))
    tunes = fields_of(folder.get(r".*\.tune_metadata"))  # before Ray 2.7
    counters = fields_of(state.get("counters")) or new_layouts.counters_in(state)
    steps = counters.get("num_env_steps_sampled", tunes.get("timesteps_total"))
    last = results.numbers({results.STEPS: steps, **fields_of(tunes.get("last_result"))})
    facts = results.progress(last)
    if isinstance(iteration := tunes.get("iteration", state.get(results.ITERATION)), int):
        facts["iteration"] = iteration
    return facts


class _TuneResults:
    """A trial's `result.json`, which has a line for each iteration."""

    def __init__(self, trial: Location) -> None:
        self._lines: dict[int, list[bytes]] = {}
        self._numbers_are_iterations = True  # as they were before Ray 2.7
        if (file := trial / "result.json").is_visible():
            for line in file.read().splitlines():
                # Each line repeats the whole config, so only those that are needed are parsed.
                for iteration in set(re.findall(rb'"training_iteration": ?(\d+)', line)):
                    self._lines.setdefault(int(iteration), []).append(line)
                if b'"checkpoint_dir_name"' in line or b'"env_runners"' in line:
                    self._numbers_are_iterations = False

    def facts_of(self, name: str, known: Facts) -> Facts:
        iteration = known.get("iteration")
        if iteration is None and self._numbers_are_iterations:
            iteration = finding.number_of(name)
        if iteration is None or not (logged := self._results(iteration)):
            return {}
        # A restart or PBT repeats iterations. The one that was saved is the last before the save.
        before = [each for each in logged if each.get("timestamp", 0) <= known.get("saved_at", 0)]
        return {"iteration": iteration, **results.progress((before or logged)[-1])}

    def _results(self, iteration: int) -> list[results.Numbers]:
        found = []
        for line in self._lines.get(iteration, ()):
            with contextlib.suppress(ValueError, RecursionError):  # a kill cuts the last line short
                found.append(results.numbers(fields_of(json.loads(line))))
        return [each for each in found if each.get(results.ITERATION) == iteration]


def overview(path: CheckpointPath) -> dict[str, Any]:
    """Returns what `rllib-ckpt list` shows.

    Each trial has a newest checkpoint, and all have one best.
    """
    place = locate(path)
    with remembered.remembering():
        found = newest.surviving(place, finding.checkpoints(place), _hashed_entries)
    if not (entries := in_order(found.values())):
        raise UsageError(f"{place} holds no checkpoint.")
    metric, mode = recorded_metric(entries) or (None, "max")
    best, now = _best(entries), time.time()
    last = {entry.place.path for entry in _newest(entries)}
    rows = []
    for entry in entries:
        saved_at = entry.facts.get("saved_at")
        rows.append(
            {
                "name": _name_below(place, entry.place),
                "path": str(entry.place),
                "iteration": entry.facts.get("iteration"),
                "steps": entry.facts.get("steps"),
                "return": entry.score(None),
                "score": entry.score(metric),
                "size": entry.size,
                "age": None if saved_at is None else round(max(now - saved_at, 0), 3),
                "health": entry.health,
                "problem": entry.problem or None,
                "newest": entry.place.path in last,
                "best": bool(best) and entry is best[0],
                "abandoned": entry.is_abandoned,
            }
        )
    return {"path": str(place), "best_by": metric, "mode": mode, "checkpoints": rows}


def _best(listed: list[Entry]) -> list[Entry]:
    return best_first(listed, *(recorded_metric(listed) or (None, "max")))[:1]


def _newest(listed: list[Entry]) -> list[Entry]:
    """Returns the newest entry of each trial, the last saved first."""
    last = [trial[-1] for trial in by_trial(entry for entry in listed if entry.is_usable)]
    return sorted(last, key=lambda entry: -entry.facts.get("saved_at", 0))


def _hashed_entries(found: list[Location]) -> dict[str, Entry]:
    """Returns the entries by path. As many as the budget allows become "ok" or "damaged"."""
    listed = {entry.place.path: entry for entry in settled_entries(found)}
    budget, tried = _Budget(_HASHED_BYTES), set[str]()
    queue = _to_hash(list(listed.values()), tried)
    while len(tried) < _HASHED_CHECKPOINTS and (entry := next(queue, None)):
        tried.add(entry.place.path)
        checked = newest.settled(entry.place, budget.check, lambda each: not each.faults)
        if checked is None:
            del listed[entry.place.path]
        elif checked.faults:
            entry.note_damage(checked.faults[0])
            for other in listed.values():
                if other.health != "damaged" and (shared := checked.shared_with(other.place)):
                    other.note_damage(shared)
        elif checked.is_hashed:
            entry.health = "ok"
        if checked is None or checked.faults:  # which may move a mark
            queue = _to_hash(list(listed.values()), tried)
    return listed


def _to_hash(listed: list[Entry], tried: set[str]) -> Iterator[Entry]:
    """Yields the newest and the best entries first, and then the rest from the newest back."""
    last = _newest(listed)
    ranks = [pair for trial in by_trial(listed) for pair in enumerate(reversed(trial))]
    backwards = [entry for _, entry in sorted(ranks, key=lambda pair: pair[0])]
    for entry in (*last[:1], *_best(listed), *last[1:], *backwards):
        can_be_hashed = entry.place.is_local and "files" in entry.facts
        if can_be_hashed and entry.health == "unchecked" and entry.place.path not in tried:
            yield entry


def _name_below(place: Location, checkpoint: Location) -> str:
    is_below = checkpoint.path.startswith(f"{place.path}/")
    return checkpoint.path.removeprefix(f"{place.path}/") if is_below else checkpoint.name


@dataclasses.dataclass
class _Checked:
    place: Location
    is_hashed: bool = False
    faults: list[CheckpointError] = dataclasses.field(default_factory=list)

    def shared_with(self, other: Location) -> DamageError | None:
        """Returns the fault that `other` has too, by a hard link to a damaged segment."""
        for fault in self.faults:
            if not isinstance(fault, DamageError) or not is_segment(fault.file):
                continue
            if name := segments.link_in(other.path, self.place, fault.file):
                return DamageError(other, name, fault.expected, fault.found)
        return None


class _Budget:
    """The bytes that may be hashed. A file that several checkpoints link is paid for once."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._spent: dict[str, int] = {}  # by checkpoint, so that a second look is not refused

    def check(self, place: Location) -> _Checked:
        """Hashes all of a checkpoint that has a manifest, or nothing."""
        try:
            with reader.opened(place) as source:
                if source.entries is None:
                    raise DamageError.missing(place, MANIFEST)
                matches = remembered.matches()
                cost = sum(
                    file["size"]
                    for name, file in source.entries.items()
                    if (remembered.stamp_of((source.place / name).path), file["xxh3"])
                    not in matches
                )
                if place.path not in self._spent and sum(self._spent.values()) + cost > self._size:
                    return _Checked(place)
                self._spent[place.path] = self._spent.get(place.path, 0) + cost
                return _Checked(place, True, [*source.damage()])
        except CheckpointError as error:
            return _Checked(place, True, [newest.as_fault(error)])
