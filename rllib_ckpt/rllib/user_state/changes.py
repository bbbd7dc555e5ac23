"""The attributes of the user's objects that have changed since the build.

This module finds and saves them. `putting_back.py` restores those of each object.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rllib_ckpt import schema
from rllib_ckpt.rllib.ray_types import Algorithm, RLlibCallback
from rllib_ckpt.rllib.user_state import baseline, data, scopes, sharing, three_way
from rllib_ckpt.rllib.user_state.baseline import Baseline, Lookup, Start
from rllib_ckpt.rllib.user_state.data import Dump, NotData, Obstacle
from rllib_ckpt.rllib.user_state.marks import Level
from rllib_ckpt.rllib.user_state.putting_back import Restore, pairs
from rllib_ckpt.rllib.user_state.scopes import Scope
from rllib_ckpt.rllib.user_state.sharing import Origin, Session
from rllib_ckpt.state import attributes, reach
from rllib_ckpt.state.attributes import can_be_filled, is_trainable
from rllib_ckpt.state.convert import is_sharing
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.tree import CONTAINERS, children

Origins = dict[int, tuple[object, list[Origin]]]  # by id
Fingerprints = dict[tuple[str, ...], object]


def take(scope: Scope) -> schema.Changes:
    """Returns what has changed in a scope. The tensors in the result are the live ones."""
    lookup = Lookup(scope)
    with sharing.together() as session:
        origins = functools.cache(lambda: _origins(lookup.built))
        objects = {
            key: _Taking(lookup, key).entry(origins)
            for key, owner in scope.owners.items()
            if scope.watched(owner) or scopes.is_users(owner) or isinstance(owner, type)
        }
    saved = schema.Changes(
        format_version=schema.FORMAT_VERSION,
        place=session.place,
        unlisted=scope.saves_unlisted,
        objects=objects,
    )
    if scope.saves_unlisted:
        saved["requires_grad"] = lookup.built.changed_flags(scope.networks())
    return saved


def put(
    scope: Scope, saved: schema.Changes | None, moved: bool = False
) -> dict[tuple[str, str], str]:
    """Restores what `take` gave, which format 1 lacks. Call `mend` after the listed attributes.

    It returns, by owner and attribute, what to say of an env's value if that outlasts a reset.
    """
    if saved is None:
        return {}
    saved, built = parsed(saved), baseline.of(scope.home)
    built.has_been_restored = True
    with (sharing.together if saved["place"] else sharing.apart)(Session(is_restore=True)):
        for restore in (restores := _restores(scope, saved)):
            restore.run(moved)
    if scope.saves_unlisted and saved["unlisted"]:
        built.put_flags(scope.networks(), saved.get("requires_grad", {}))
        note_left_out(scope.home, saved)
    return {(each.key, name): text for each in restores for name, text in each.doubts().items()}


def mend(scope: Scope, saved: schema.Changes | None) -> None:
    """Writes the script's edits into the listed attributes, which are restored whole."""
    if saved is not None and any(map(attributes.declared, scope.owners.values())):
        for restore in _restores(scope, parsed(saved)):
            restore.mend()


def review(scope: Scope, saved: schema.Changes | None) -> list[Finding]:
    """Returns what `put` would do."""
    if saved is None:
        return []
    saved = parsed(saved)
    found = [each for restore in _restores(scope, saved) for each in restore.review()]
    return [*pairs(scope, saved)[1], *found]


def parsed(saved: object) -> schema.Changes:
    return schema.parse(schema.Changes, saved, "The state of the user's objects")


def fingerprints(scope: Scope) -> dict[tuple[str, str], object]:
    """Returns, by owner and attribute, what stays equal as long as data does not change."""
    lookup, found = Lookup(scope), dict[tuple[str, str], object]()
    for key, owner in scope.owners.items():
        for name, value in scope.own_values(owner).items():
            dump = lookup.dump(name, value)
            found[key, name] = repr(value) if dump is None else getattr(dump, "digest", None)
    return found


def fingerprints_of_run(algorithm: Algorithm) -> Fingerprints:
    """Returns the fingerprints of the parts that a check looks at, for `churned`."""
    found = scopes.on_firsts(algorithm, _named_fingerprints).items()
    return {(where, *key): each for where, some in found for key, each in some.items()}


def _named_fingerprints(scope: Scope) -> Fingerprints:
    return {
        (key, f"{type(scope.owners[key]).__name__}.{name}"): each
        for (key, name), each in fingerprints(scope).items()
    }


def churned(before: Fingerprints, after: Fingerprints) -> frozenset[str]:
    """Returns each "Class.attribute" that has changed while a checkpoint was taken and checked.

    A thread of the user's may write to one at any time. It then differs from its saved value,
    though the save was right.
    """
    return frozenset(key[-1] for key in before if before[key] != after.get(key, before[key]))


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
    return [Restore(lookup, keys, key, saved["objects"][key], unlisted) for key in keys]


class _Taking:
    """Sorts the attributes of one object into changed, unchanged, left out and lost ones."""

    def __init__(self, lookup: Lookup, key: str) -> None:
        self.lookup, self.scope, self.built = lookup, lookup.scope, lookup.built
        self.key, self.owner = key, self.scope.owners[key]
        self.values, self.listed = self.scope.watched(self.owner), attributes.declared(self.owner)
        self.starts = self.built.starts.get(self.key, {})
        self.build = self.built.build_of(self.key)
        self.changed: dict[str, Dump | None] = {}
        self.unchanged: list[str] = []
        self.gained: list[str] = []  # handles and credentials
        self.handles: data.Contents = {}  # inside the changed ones
        self.left_out: dict[str, str] = {}
        self.lost: dict[str, str] = {}

    def entry(self, origins: Callable[[], Origins]) -> schema.ChangedAttributes:
        values, starts, changed = self.values, self.starts, self.changed
        for name, value in values.items():
            if name not in self.listed or _needs_objects(value, starts.get(name)):
                self._sort(name, value, starts.get(name))
        for name in [n for n in changed if self.gained and isinstance(values[n], bool)]:
            del changed[name]
            if not self.scope.is_replayed and scopes.users_classes(type(self.owner)):
                self.left_out[name] = f"it may be a flag for `{self.gained[0]}`, which is not saved"
        dumps = {name: dump for name, dump in changed.items() if dump is not None}
        removed = [name for name in starts if not hasattr(self.owner, name)]
        entry: schema.ChangedAttributes = {
            "kind": scopes.name_of(self.owner),
            "plain": {name: values[name] for name in changed if name not in dumps},
            "pieces": [_piece(*each, origins(), self.built) for each in self._grouped(dumps)],
            "rebound": [name for name in dumps if _is_rebound(values[name], starts.get(name))],
            "present": list(scopes.own_values(self.owner)),
            "unchanged": self.unchanged,
            "removed": removed,
            "left_out": self.left_out,
            "lost": self.lost,
        }
        if self.build:
            saved = {n: v for n, v in values.items() if n in changed or n in self.listed}
            foreign = {*self.lookup.names, *map(id, self.handles.values())} if saved else ()
            entry["built"] = three_way.record(self.build, saved, removed, foreign)
        if self.build and isinstance(self.owner, type | RLlibCallback) and changed:
            firsts = {name: entry["built"]["firsts"][name] for name in changed if name in starts}
            baseline.keep_for_later_builds(self.owner, firsts)
        return entry

    def _sort(self, name: str, value: Any, start: Start | None) -> None:
        is_listed = name in self.listed
        dump = self.lookup.dump(name, value, start.contents if start else {}, is_listed)
        is_inherited = (self.key, name) in self.built.inherited
        if isinstance(dump, NotData):
            if not is_listed and self.build:  # of one that came in training, nothing is known
                self._sort_obstacle(name, value, start, dump)
            return
        if start is not None and start.is_kept(value, dump) and not is_inherited:
            self.unchanged.append(name)
        elif not is_listed and (error := self.lookup.load_error(self.owner, name, dump)):
            self._lose(name, value, start, f"its pickle does not load ({error})")
            return
        else:
            self.changed[name], handles = dump, dump.handles if dump else {}
            self.handles |= handles
            if start and any(_holds_numbers(handles[at]) for at in handles.keys() - start.handles):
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
        """Notes changed data that cannot be saved. An env's simulator restarts in any case."""
        is_stream = start is not None and value is start.value and isinstance(value, Iterator)
        if self.scope.is_replayed or (self.key.startswith("env/") and not is_stream):
            return
        first = self.build.marks.get(name) if self.build else None
        if three_way.has_changed(first, name, value, self.lookup.names):
            self.lost[name] = reason

    def _grouped(self, dumps: dict[str, Dump]) -> list[tuple[list[str], Dump]]:
        """Joins the attributes that share an object, like a module and its optimizer."""
        holders, objects, linked = dict[int, str](), dict[int, object](), set[str]()
        # By size, so that the objects of the largest are never listed.
        for smaller, name in itertools.pairwise(sorted(dumps, key=lambda n: len(dumps[n].pickled))):
            objects |= dumps[smaller].mutable
            holders |= dict.fromkeys(dumps[smaller].mutable, smaller)
            for address in dumps[name].places(objects):
                linked |= {name, holders[address]}
        found = [([name], dump) for name, dump in dumps.items() if name not in linked]
        if values := {name: self.values[name] for name in dumps if name in linked}:
            is_listed = linked <= set(self.listed)
            found.append(([*values], data.dump(values, self.lookup.names, self.handles, is_listed)))
        return found


def _needs_objects(value: object, start: Start | None) -> bool:
    """Tells whether a listed value holds objects with a `state_dict` that a new build may lack."""
    if start is not None and attributes.has_state_dict(start.value):
        return False
    return any(map(attributes.has_state_dict, _items_in(value)))


def _items_in(value: object, wanted: tuple[type, ...] = (object,)) -> list[object]:
    """Returns the value and all that its containers hold, which may hold each other."""
    return reach.instances_in(value, wanted, through=CONTAINERS)


def _holds_numbers(value: object) -> bool:
    """Tells whether a container holds more than handles."""
    items = (item for each in _items_in(value) for _, item in children(each) or ())
    return any(type(item) in (int, float) or hasattr(type(item), "dtype") for item in items)


def _is_rebound(value: object, start: Start | None) -> bool:
    """Tells whether a value is another object than the built one, which then must not be filled."""
    if start is None or start.value is None:  # an optimizer may hold what was made since
        return not any(map(is_trainable, _items_in(value, attributes.TRAINABLE)))
    return value is not start.value


def _piece(names: list[str], dump: Dump, origins: Origins, built: Baseline) -> schema.Piece:
    """Returns a dump as it is stored, with the places of the objects that others hold too."""
    session = sharing.current()
    is_again = ("piece", id(dump)) in session.results
    piece = session.once("piece", dump, lambda: _new_piece(names, dump, origins, built)).copy()
    if is_again:
        piece["again"] = True
    places = dump.places({address: obj for address, (obj, _) in origins.items()})
    if inside := sorted((at, address) for address, at in places.items()):
        found = [(at, origin) for at, address in inside for origin in origins[address][1]]
        piece["origins"] = json.dumps(found)
    return piece


def _new_piece(names: list[str], dump: Dump, origins: Origins, built: Baseline) -> schema.Piece:
    session = sharing.current()
    token = f"{session.place} {len(session.dumps)} {dump.digest.hex()[:8]}"
    tensors = [each if torch.is_tensor(each) else _apart(each) for each in dump.tensors]
    piece = schema.Piece(names=names, pickled=dump.pickled, tensors=tensors, token=token)
    same = {}
    for other, holder, earlier in session.dumps:
        smaller, larger = sorted((dump, earlier), key=lambda each: len(each.pickled))
        common = {address: smaller.mutable[address] for address in larger.places(smaller.mutable)}
        here, there = dump.places(common), earlier.places(common)
        for address in common:
            if address not in origins and address not in same:
                same[address] = here[address], other, there[address], holder is built
    session.dumps.append((token, built, dump))
    if same:
        piece["same"] = json.dumps(sorted(same.values()))
    return piece


def _apart(array: np.ndarray) -> np.ndarray:
    """Copies an array once for all that hold it. `pack` leaves a read-only one as it is."""

    def copy() -> np.ndarray:
        (found := array.copy("K")).flags.writeable = False
        return found

    return array if is_sharing() else sharing.current().once("copy", array, copy)


def _origins(built: Baseline) -> Origins:
    """Returns the objects from the build that a restore fills, whatever refers to them."""
    session, own = sharing.current(), Origins()
    for obj, origin in _in_place(built, ""):
        own.setdefault(id(obj), (obj, []))[1].append(origin)

    def of_all() -> Origins:
        homes = {name: baseline.of(home) for name, home in session.homes.items()}
        return {id(k): (k, [v]) for name, each in homes.items() for k, v in _in_place(each, name)}

    return session.once("origins", session, of_all) | own


def _in_place(built: Baseline, home: str) -> Iterator[tuple[object, Origin]]:
    for key, starts in built.starts.items():
        owner = built.owners[key]
        listed, values = attributes.declared(owner), scopes.own_values(owner)
        for name, start in starts.items():
            inside = baseline.contents_of(name, values.get(name), (), like=start.contents)
            for path, obj in inside.items():
                if name not in listed or is_trainable(obj):
                    yield obj, Origin(home, key, path)
