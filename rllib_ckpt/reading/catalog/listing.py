"""A line about each of many checkpoints, from manifests and file sizes.

`overview` adds as many checksums as a budget of bytes allows.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import results
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.stacks import new_layouts
from rllib_ckpt.schema import Facts, Manifest
from rllib_ckpt.storage import finding, manifest, parallel, reader, remembered, segments
from rllib_ckpt.storage.location import CheckpointPath, Location, io_errors, locate
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import (
    ALGORITHM_STATE,
    MANIFEST,
    RESUME_POINT,
    is_rllib_file,
)

Mode = Literal["max", "min"]
T = TypeVar("T")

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
        """Returns a metric, by default the return. NaN is never recorded, so it gives None."""
        if metric is None:
            return self.facts.get("episode_return")
        return results.value_of(metric, results.recorded(self.facts))

    def note_damage(self, error: CheckpointError) -> None:
        self.health, self.problem = "damaged", str(error)
        if isinstance(error, DamageError):
            self.problem = f"{error.file}: expected {error.expected}, found {error.found}"


@remembered.remembering()
def entries(found: list[Location]) -> list[Entry]:
    """Returns an entry for each checkpoint: trial by trial, the oldest first."""
    return _in_order(_each(_entry, found))


@remembered.remembering()
def settled_entries(found: list[Location]) -> list[Entry]:
    """Returns `entries`, without those that a live run is writing or has deleted."""
    read = functools.partial(newest.settled, read=_entry, is_good=lambda e: e.health != "damaged")
    return _in_order(filter(None, _each(read, found)))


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
    return parallel.each(found[0].fs, read, found) if found else []


def _entry(place: Location) -> Entry:
    entry = Entry(place)
    try:
        if finding.number_of(place.name) >= 0:
            finding.list_ahead(place)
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


def _in_order(listed: Iterable[Entry]) -> list[Entry]:
    """Completes the entries of each trial, and sorts them as `newest.ranked` does, in reverse."""
    ordered = []
    for trial in by_trial(listed):
        abandoned = newest.abandoned([entry.facts for entry in trial])
        for entry, is_abandoned in zip(trial, abandoned, strict=True):
            entry.is_abandoned = is_abandoned
        if is_tunes := newest.is_tunes(trial[0].place.parent):
            _add_tunes_results([entry for entry in trial if "episode_return" not in entry.facts])
        if is_tunes and all(finding.number_of(entry.place.name) >= 0 for entry in trial):
            ordered += sorted(trial, key=lambda entry: finding.number_of(entry.place.name))
        else:
            ordered += sorted(trial, key=_age)
    return ordered


def _age(entry: Entry) -> tuple[float, ...]:
    ties = newest.tie_breakers(entry.place, entry.facts)
    return not entry.is_abandoned, entry.iteration, *ties, entry.facts.get("saved_at", 0)


def _add_tunes_results(lacking: list[Entry]) -> None:
    """Completes a trial's entries from its `result.json`, which has a line for each iteration."""
    if not lacking or not (file := lacking[0].place.parent / "result.json").is_visible():
        return
    text = file.read()
    # Each line repeats the whole config, so only those that are needed are parsed.
    lines: dict[int, list[bytes]] = {}
    for line in text.splitlines():
        for number in set(re.findall(rb'"training_iteration": ?(\d+)', line)):
            lines.setdefault(int(number), []).append(line)
    # Before Ray 2.7, the number in a checkpoint's name was its iteration.
    is_recent = b'"checkpoint_dir_name"' in text or b'"env_runners"' in text
    for entry in lacking:
        iteration = entry.facts.get("iteration", -1) if is_recent else entry.iteration
        logged = []
        for line in lines.get(iteration, ()):
            with contextlib.suppress(ValueError, RecursionError):  # a kill cuts the last line short
                logged.append(results.numbers(fields_of(json.loads(line))))
        logged = [each for each in logged if each.get(results.ITERATION) == iteration]
        # A restart or PBT repeats iterations. The one that was saved is the last before the save.
        saved_at = entry.facts.get("saved_at", 0)
        before = [each for each in logged if each.get("timestamp", 0) <= saved_at]
        if logged:
            progress = results.progress((before or logged)[-1])
            entry.facts = {"iteration": iteration, **progress, **entry.facts}


def overview(path: CheckpointPath) -> dict[str, Any]:
    """Returns what `rllib-ckpt list` shows. Each trial has a newest, and all have one best."""
    place = locate(path)
    with remembered.remembering():
        found = newest.surviving(place, finding.checkpoints(place), _hashed_entries)
    if not (entries := _in_order(found.values())):
        raise UsageError(f"{place} holds no checkpoint.")
    metric, mode = recorded_metric(entries) or (None, "max")
    best, now = _best(entries), time.time()
    last = {entry.place.path for entry in _newest(entries)}
    rows, prefix = [], f"{place.path}/"
    for entry in entries:
        saved_at, below = entry.facts.get("saved_at"), entry.place.path.removeprefix(prefix)
        rows.append(
            {
                "name": below if entry.place.path.startswith(prefix) else entry.place.name,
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


def best_in(path: CheckpointPath) -> tuple[str, str]:
    """Returns the path of the best checkpoint, or of the only one, and what it is best by."""
    found = overview(path)
    rows, sign = found["checkpoints"], 1 if found["mode"] == "max" else -1
    best = next((row for row in rows if row["best"] or len(rows) == 1), None)
    if best is None:
        raise UsageError(
            f"No good checkpoint in {found['path']} has a score. Name one, or let `rllib-ckpt "
            "evaluate --all` rank them by playing."
        )
    for row in (row for row in rows if row["health"] == "damaged" and row["score"] is not None):
        if row is not best and sign * row["score"] > sign * best["score"]:
            raise CheckpointError(
                f"The best checkpoint, {row['path']}, is damaged ({row['problem']}). The best good "
                f"one is {best['path']}."
            )
    extreme = "highest" if sign > 0 else "lowest"
    return best["path"], f"the {extreme} {found['best_by'] or 'return'} in training"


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
        faults = newest.settled(entry.place, budget.check, lambda faults: not faults)
        if faults is None:
            del listed[entry.place.path]
        elif faults:
            entry.note_damage(faults[0])
            _share_damage(entry.place, faults, listed.values())
        elif entry.place.path in budget.spent:
            entry.health = "ok"
        if faults is None or faults:  # which may move a mark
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


def _share_damage(place: Location, faults: list[CheckpointError], others: Iterable[Entry]) -> None:
    """Notes the damage of a file in each entry that has a hard link to it."""
    damaged = [each for each in faults if isinstance(each, DamageError)]
    for other, fault in itertools.product(others, damaged):
        name = other.health != "damaged" and segments.link_in(other.place.path, place, fault.file)
        if name:
            other.note_damage(DamageError(other.place, name, fault.expected, fault.found))


class _Budget:
    """The bytes that may be hashed. A file that several checkpoints link is paid for once."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.spent: dict[str, int] = {}  # by checkpoint, so that a second look is not refused

    def check(self, place: Location) -> list[CheckpointError]:
        """Returns the faults of a checkpoint. One that costs too much is left out of `spent`."""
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
                if place.path not in self.spent and sum(self.spent.values()) + cost > self._size:
                    return []
                self.spent[place.path] = self.spent.get(place.path, 0) + cost
                return [*source.damage()]
        except CheckpointError as error:
            return [newest.as_fault(error)]
