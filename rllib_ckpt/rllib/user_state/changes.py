"""The attributes of the user's objects that have changed since the build: saved, and put back."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.rllib.user_state import baseline, data, ownership, pieces, sharing, three_way
from rllib_ckpt.rllib.user_state.baseline import Baseline, Lookup, Start
from rllib_ckpt.rllib.user_state.data import Dump, NotData, Obstacle
from rllib_ckpt.rllib.user_state.marks import Level
from rllib_ckpt.rllib.user_state.putting_back import Restore, pairs
from rllib_ckpt.rllib.user_state.scopes import Scope
from rllib_ckpt.rllib.user_state.sharing import Session
from rllib_ckpt.state import attributes
from rllib_ckpt.state.attributes import can_be_filled, is_trainable
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.tree import Path, children

_WHERE = "The state of the user's objects"


def take(scope: Scope) -> schema.Changes:
    """The tensors in the result are the live ones."""
    built, lookup = baseline.of(scope.home), Lookup(scope)
    with sharing.together() as session:
        origins = functools.cache(lambda: pieces.origins(built))
        objects = {
            key: _Taking(scope, key, built, lookup).entry(origins)
            for key, owner in scope.owners.items()
            if scope.watched(owner) or ownership.is_users(owner) or isinstance(owner, type)
        }
    saved = schema.Changes(
        format_version=schema.FORMAT_VERSION,
        place=session.place,
        unlisted=scope.saves_unlisted,
        objects=objects,
    )
    if scope.saves_unlisted:
        saved["requires_grad"] = baseline.take_requires_grad(scope.networks(), built.requires_grad)
    return saved


def put(scope: Scope, saved: schema.Changes | None, moved: bool = False) -> None:
    """`saved` is None in a state of format 1. Call `mend` once the listed attributes are in."""
    if saved is None:
        return
    saved, built = parsed(saved), baseline.of(scope.home)
    built.has_been_restored = True
    with (sharing.together if saved["place"] else sharing.apart)(Session(is_restore=True)):
        for restore in _restores(scope, saved):
            restore.run(moved)
    if scope.saves_unlisted and saved["unlisted"]:
        baseline.put_requires_grad(
            scope.networks(), built.requires_grad, saved.get("requires_grad", {})
        )
        note_left_out(scope.home, saved)


def mend(scope: Scope, saved: schema.Changes | None) -> None:
    """Write the script's edits into the listed attributes, which are restored whole."""
    if saved is not None and any(map(attributes.declared, scope.owners.values())):
        for restore in _restores(scope, parsed(saved)):
            restore.mend()


def review(scope: Scope, saved: schema.Changes | None) -> list[Finding]:
    """What `put` would do."""
    if saved is None:
        return []
    saved = parsed(saved)
    found = [each for restore in _restores(scope, saved) for each in restore.review()]
    return [*pairs(scope, saved)[1], *found]


def parsed(saved: object) -> schema.Changes:
    return schema.parse(schema.Changes, saved, _WHERE)


def fingerprints(scope: Scope) -> dict[tuple[str, str], object]:
    """Equal at two moments if no attribute that is data has changed in between."""
    lookup, found = Lookup(scope), dict[tuple[str, str], object]()
    for key, owner in scope.owners.items():
        for name, value in scope.own_values(owner).items():
            dump, _ = lookup.dump(name, value, None)
            found[key, name] = repr(value) if dump is None else getattr(dump, "digest", None)
    return found


def note_left_out(home: object, saved: schema.Changes) -> None:
    built = baseline.of(home)
    for entry in saved["objects"].values():
        by_reason: dict[str, list[str]] = {}
        for known, reasons in ((built.left_out, entry["left_out"]), (built.lost, entry["lost"])):
            for name, reason in reasons.items():
                known[f"{entry['kind']}.{name}"] = reason
                by_reason.setdefault(reason, []).append(name)
        for reason, names in by_reason.items():
            built.warn(f"The checkpoint lacks {', '.join(names)} of {entry['kind']}: {reason}.")


def _restores(scope: Scope, saved: schema.Changes) -> list[Restore]:
    lookup, keys = Lookup(scope), pairs(scope, saved)[0]
    unlisted = scope.saves_unlisted and saved["unlisted"]
    return [Restore(scope, keys, key, saved["objects"][key], lookup, unlisted) for key in keys]


@dataclasses.dataclass
class _Taking:
    """Sorts the attributes of one object."""

    scope: Scope
    key: str
    built: Baseline
    lookup: Lookup

    def __post_init__(self) -> None:
        self.owner = self.scope.owners[self.key]
        self.values, self.listed = self.scope.watched(self.owner), attributes.declared(self.owner)
        self.starts = self.built.starts.get(self.key, {})
        self.build = self.built.build_of(self.key)
        self.changed: dict[str, Dump | None] = {}
        self.unchanged: list[str] = []
        self.gained: list[str] = []  # handles and credentials
        self.handles: dict[Path, object] = {}  # inside the changed ones
        self.left_out: dict[str, str] = {}
        self.lost: dict[str, str] = {}

    def entry(self, origins: Callable[[], pieces.Origins]) -> schema.ChangedAttributes:
        values, starts, changed = self.values, self.starts, self.changed
        for name, value in values.items():
            if name not in self.listed or _needs_objects(value, starts.get(name)):
                self._sort(name, value, starts.get(name))
        for name in [n for n in changed if self.gained and isinstance(values[n], bool)]:
            del changed[name]
            if not self.scope.is_replayed and ownership.users_classes(type(self.owner)):
                self.left_out[name] = f"it may be a flag for `{self.gained[0]}`, which is not saved"
        dumps = {name: dump for name, dump in changed.items() if dump is not None}
        removed = [name for name in starts if not hasattr(self.owner, name)]
        entry: schema.ChangedAttributes = {
            "kind": ownership.name_of(self.owner),
            "plain": {name: values[name] for name in changed if name not in dumps},
            "pieces": [pieces.take(*each, origins(), self.built) for each in self._grouped(dumps)],
            "rebound": [name for name in dumps if _is_rebound(values[name], starts.get(name))],
            "present": list(ownership.own_values(self.owner)),
            "unchanged": self.unchanged,
            "removed": removed,
            "left_out": self.left_out,
            "lost": self.lost,
        }
        if self.build:
            saved = {n: v for n, v in values.items() if n in changed or n in self.listed}
            foreign = {*self.lookup.names, *map(id, self.handles.values())} if saved else ()
            entry["built"] = three_way.record(self.build, saved, removed, foreign)
        if self.build and isinstance(self.owner, type) and changed:
            firsts = {name: entry["built"]["firsts"][name] for name in changed if name in starts}
            baseline.firsts_of_classes.setdefault(self.owner, {}).update(firsts)
        return entry

    def _sort(self, name: str, value: Any, start: Start | None) -> None:
        is_listed = name in self.listed
        dump, handles = self.lookup.dump(name, value, start.contents if start else {}, is_listed)
        is_inherited = (self.key, name) in self.built.inherited
        if isinstance(dump, NotData):
            if not is_listed and self.build:  # of one that came in training, nothing is known
                self._sort_obstacle(name, value, start, dump)
            return
        if start is not None and start.is_kept(value, dump) and not is_inherited:
            self.unchanged.append(name)
        elif not is_listed and (
            error := self.built.load_error(self.owner, name, dump, self.lookup)
        ):
            self._lose(name, value, start, f"its pickle does not load ({error})")
            return
        else:
            self.changed[name] = dump
            self.handles |= handles
            if start and any(
                _holds_numbers(v) for at, v in handles.items() if at not in start.handles
            ):
                self._lose(name, value, start, "a part of its data lies with a handle")
        is_drawn = (
            self.build and name in self.unchanged and self.build.marks[name].level >= Level.DRAWN
        )
        if can_be_filled(value) and not is_drawn:
            sharing.current().holders[id(value)].add(id(self.scope.home))

    def _sort_obstacle(self, name: str, value: Any, start: Start | None, found: NotData) -> None:
        was_there = start is not None and start.obstacle is not None
        if not was_there:
            self.gained.append(name)
        if found.obstacle is Obstacle.FAULT:
            self._lose(name, value, start, f"it is {found}")
        elif start is not None:
            is_same_handle = value is start.value and found.obstacle is Obstacle.HANDLE
            if is_same_handle if was_there else start.contents and _holds_numbers(value):
                self._lose(name, value, start, f"its data lies with {found}")

    def _lose(self, name: str, value: Any, start: Start | None, reason: str) -> None:
        """The simulator in an env is at the start of an episode after a restore in any case."""
        is_stream = start is not None and value is start.value and isinstance(value, Iterator)
        if self.scope.is_replayed or (self.key.startswith("env/") and not is_stream):
            return
        first = self.build.marks.get(name) if self.build else None
        if three_way.has_changed(first, name, value, self.lookup.names):
            self.lost[name] = reason

    def _grouped(self, dumps: dict[str, Dump]) -> list[tuple[list[str], Dump]]:
        joined = pieces.overlapping(dumps)
        found = [([name], dump) for name, dump in dumps.items() if name not in joined]
        if joined:
            values = {name: self.values[name] for name in joined}
            withheld = set(map(id, self.handles.values()))
            is_listed = set(joined) <= set(self.listed)
            found.append((joined, data.dump(values, self.lookup.names, withheld, is_listed)))
        return found


def _needs_objects(value: object, start: Start | None) -> bool:
    """Whether a listed value holds objects with a `state_dict` that a new build may lack."""
    if start is not None and attributes.has_state_dict(start.value):
        return False
    return any(attributes.has_state_dict(each) for each in _items_in(value))


def _items_in(value: object) -> list[object]:
    """The value and all that its containers hold. They may hold each other, as in a tree."""
    found = []

    def is_leaf(obj: object) -> bool:
        found.append(obj)
        return not isinstance(obj, dict | list | tuple | deque)

    reachable(value, is_end=is_leaf)
    return found


def _holds_numbers(value: object) -> bool:
    """Whether a container holds more than handles."""
    items = (item for each in _items_in(value) for _, item in children(each) or ())
    return any(type(item) in (int, float) or hasattr(type(item), "dtype") for item in items)


def _is_rebound(value: object, start: Start | None) -> bool:
    """Whether it is another object than the one that was built, which then must not be filled."""
    if start is None or start.value is None:  # an optimizer may hold what was made since
        return not any(is_trainable(each) for each in _items_in(value))
    return value is not start.value
