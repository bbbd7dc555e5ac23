"""Putting the saved attributes of one of the user's objects back into it."""

import functools
import json
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, explained
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.pickling.relinking import Links, MissingLink
from rllib_ckpt.rllib.user_state import baseline, data, scopes, sharing
from rllib_ckpt.rllib.user_state.baseline import Lookup
from rllib_ckpt.rllib.user_state.data import Dump
from rllib_ckpt.rllib.user_state.marks import Mark
from rllib_ckpt.rllib.user_state.scopes import Scope
from rllib_ckpt.rllib.user_state.sharing import Origin
from rllib_ckpt.rllib.user_state.three_way import Build, Edit, Path, ThreeWay, locate, unclaimed
from rllib_ckpt.state import attributes, renaming
from rllib_ckpt.state.attributes import Filler
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.tree import PLAIN

_ADVICE = (
    "If a class has a new name, say so with `renamed={'Old': 'New'}`. To do without the saved "
    "value, name it in `start_fresh`."
)


class _Loaded(NamedTuple):
    """An unpickled piece."""

    values: schema.Attributes
    origins: list[tuple[Origin, object]]
    token: str
    memo: dict[int, object]
    # A place in this pickle, the token of an earlier one, the place there, and whether both are of
    # one home. One env's state may go to several, and what was its own must not become shared.
    same: list[tuple[int, str, int, bool]]


def pairs(scope: Scope, saved: schema.Changes) -> tuple[dict[str, str], list[Finding]]:
    """Returns the key of the live object for each saved one, and findings on the others."""
    given, objects = renaming.current(), saved["objects"]
    keys = {key: _new_key(key) for key in objects}
    new = [key for key in scope.owners if key not in keys.values()]
    found = []
    for key, entry in objects.items():
        name, built = entry["kind"], entry.get("built")
        has_state = schema.names_in(entry) or (built and built["learned"])
        if keys[key] in scope.owners or not has_state or key.startswith("modules/"):
            continue  # the weights of a module tell of it
        heirs = [each for each in new if each.partition("/")[0] == key.partition("/")[0]]
        if key.startswith(("env/", "classes/")) and built:  # a run may well move to another env
            builds = baseline.of(scope.home).builds
            heirs = [k for k in heirs if k in builds and builds[k].marks.keys() & built["firsts"]]
        if heirs and not given.is_fresh(name, fits=False):
            found.append(unclaimed(name, [scopes.name_of(scope.owners[k]) for k in heirs]))
        else:
            found.append(Finding("dropped", name, "this run has no such class"))
    return {old: key for old, key in keys.items() if key in scope.owners}, found


def _new_key(key: str) -> str:
    given, (folder, _, rest) = renaming.current(), key.partition("/")
    if not rest or folder == "modules":  # which have their new names already
        return key
    name, mark, number = rest.partition("#")
    return f"{folder}/{given.new_name(name)}{mark}{number}"


class Restore:
    """The restore of one object. `keys` are as `pairs` gives them."""

    def __init__(
        self,
        lookup: Lookup,
        keys: dict[str, str],
        saved_key: str,
        entry: schema.ChangedAttributes,
        unlisted: bool,
    ) -> None:
        self.lookup, self.scope, self.built = lookup, lookup.scope, lookup.built
        self.keys, self.key, self.entry, self.unlisted = keys, keys[saved_key], entry, unlisted
        self.owner, self.starts = self.scope.owners[self.key], self.built.starts.get(self.key, {})
        self.kind, self.given = scopes.name_of(self.owner), renaming.current()
        self.listed = attributes.declared(self.owner)
        self.excluded = attributes.excluded(self.owner)
        self.moved = False

    def run(self, moved: bool) -> None:
        """Loads the saved values, writes the edits into them, and fills the live ones."""
        self.moved = moved
        whole = self._replaced()
        names = {
            old: new
            for old in schema.names_in(self.entry)
            if self._takes(new := self._new_name(old)) and new not in whole
        }
        loaded = self._load(names.keys())
        found = {**self.entry["plain"], **{k: v for x in loaded for k, v in x.values.items()}}
        names = {old: new for old, new in names.items() if old in found}
        rebuilt = {e.path[0] for e in self._edits if e.now and not _is_constant(e.now)}
        for name in (*self._unchanged(), *(whole | (rebuilt & set(names.values())))):
            self._reset(name)
        if self.unlisted:
            self._remove_later_ones(whole)
        values = {new: found[old] for old, new in names.items()}
        self._adjust(values)
        self._fill(values, loaded, [self._new_name(name) for name in self.entry["rebound"]])
        for name in values:  # only now, since an object that is filled keeps its live functions
            value = getattr(self.owner, name, None)
            pickler.refuse_foreign(value, f"`{name}` of {self.kind}", _ADVICE)
        self.built.restored |= {(self.key, name) for name in values}
        if isinstance(self.owner, type):
            sharing.current().of_classes |= {(id(self.owner), name) for name in values}
            self.built.inherited |= {(self.key, name) for name in values}

    def mend(self) -> None:
        """Edits the listed attributes. Their built values are overwritten, so copies serve."""
        edited = {edit.path[0] for edit in self._edits}.intersection(self.listed)
        values = {name: getattr(self.owner, name) for name in edited if hasattr(self.owner, name)}

        def built(path: Path, now: Mark) -> object:
            if _is_constant(now) or not (start := self.starts.get(path[0])) or not start.copy:
                return now.value
            return locate(self._thawed(start.copy).values, path)[1][path[-1]][1]

        if self._three_way and values:
            self._three_way.apply(merged := dict(values), built)
            new = {name: value for name, value in merged.items() if value is not values[name]}
            attributes.put(self.owner, {name: attributes.state_of(new[name]) for name in new})

    def review(self) -> Iterator[Finding]:
        if self.entry["kind"] != self.kind and self.given.new_name(self.entry["kind"]) == self.kind:
            yield Finding("restored", self.kind, was=self.entry["kind"])
        if self._three_way:
            yield from self._three_way.findings
            yield from self._three_way.learned()
        # What training had changed, and the save could not take, is refused.
        for old, why in self.entry["lost"].items():
            name = f"{self.kind}.{(new := self._new_name(old))}"
            if not self._takes(new) or new in self._replaced():
                continue
            if self.given.is_fresh(old, self.entry["kind"], self.kind, fits=False):
                yield Finding("new", name, "it starts fresh")
                continue
            refusal = (
                f"Training had changed {name}, and the checkpoint lacks it: {why}. To go on "
                f"without it, give `enable` start_fresh={[name]!r}, or name it in the class's "
                "`checkpoint_exclude`."
            )
            yield Finding("dropped", name, refusal=refusal)
        for name in sorted({*self._unchanged(), *self._replaced()}):
            if reason := self._why_not_reset(name):
                refusal = (
                    f"`{name}` of {self.kind} has changed in this run, and is to get its first "
                    f"value back. {reason}, so restore into a new Algorithm, or name it in "
                    "`checkpoint_exclude`."
                )
                yield Finding("dropped", f"{self.kind}.{name}", refusal=refusal)

    def doubts(self) -> dict[str, str]:
        found = self._three_way.doubts if self._three_way else {}
        return {
            n: text for n, text in found.items() if self._takes(n) and n not in self._replaced()
        }

    def _replaced(self) -> set[str]:
        """Returns the attributes that the script replaces, whose saved values need not load."""
        return {e.path[0] for e in self._edits if len(e.path) == 1 and self._takes(e.path[0])}

    @functools.cached_property
    def _three_way(self) -> ThreeWay | None:
        saved, build = self.entry.get("built"), self.built.build_of(self.key)
        if saved is None or build is None:
            return None
        if isinstance(self.owner, type):
            self._adopt_firsts(saved, build)
        return ThreeWay(self.kind, saved, build, self.listed, was=self.entry["kind"])

    @property
    def _edits(self) -> list[Edit]:
        return self._three_way.edits if self._three_way else []

    def _adopt_firsts(self, saved: schema.Built, build: Build) -> None:
        """Takes the saved firsts for a class that came by value, and so was built as saved."""
        now = build.marks
        for name, text in saved["learned"].items():
            if name in now and name in saved["firsts"] and text:
                found = [(now[name].at(path[1:]), last) for path, _, last in json.loads(text)]
                if all((mark.shown if mark else "nothing") == last for mark, last in found):
                    build.inherit({name: saved["firsts"][name]})

    def _new_name(self, name: str) -> str:
        return self.given.new_name(name, self.entry["kind"], self.kind)

    def _takes(self, name: str) -> bool:
        if name in self.listed:
            return True
        return self.unlisted and name not in self.excluded

    def _unchanged(self) -> list[str]:
        """Returns the unchanged attributes, but for those of a class that another part filled."""
        names = filter(self._takes, map(self._new_name, self.entry["unchanged"]))
        filled = sharing.current().of_classes
        return [name for name in names if (id(self.owner), name) not in filled]

    def _load(self, names: Collection[str]) -> list[_Loaded]:
        links = {old: self.scope.owners[key] for old, key in self.keys.items()}
        found = []
        for piece in self.entry["pieces"]:
            if not any(name in names for name in piece["names"]):
                continue
            problem = f"Cannot load {', '.join(piece['names'])} of {self.kind}"
            try:
                with explained(problem, _ADVICE):
                    found.append(_load_piece(piece, {**self.lookup.links, **links}, self.owner))
            except MissingLink as error:
                if error.name.startswith("envs"):  # a simulator, which the next reset sets up
                    self.built.warn(f"{problem}, as {error}. It stays as the env has built it.")
                    continue
                fresh = [f"{self.kind}.{name}" for name in piece["names"]]
                raise CheckpointError(
                    f"{problem}, as {error}. Build the run with that, or go on without the saved "
                    f"value by giving `enable` start_fresh={fresh!r}."
                ) from None
        return found

    def _adjust(self, values: schema.Attributes) -> None:
        """Fits loaded values to the run that they go into: its folder, handles and script."""
        pickles = [piece["pickled"] for piece in self.entry["pieces"]]
        foreign = self.lookup.names if pickles else ()
        if renaming.may_name_folder(pickles, self.entry["plain"].values()):
            renaming.follow_folders(values, foreign)
        if any(map(relinking.has_gaps, pickles)):
            data.fill_gaps(values, scopes.own_values(self.owner), foreign)
        if self._three_way:
            self._three_way.apply(values)

    def _fill(
        self, values: schema.Attributes, loaded: list[_Loaded], rebound: Collection[str] = ()
    ) -> None:
        live = scopes.own_values(self.owner)
        filler = Filler(self.lookup.names if loaded else (), self.moved)
        for origin, copy in (pair for each in loaded for pair in each.origins):
            self._pair(filler, origin, copy, values)
        offers = [_unite(each, filler) for each in loaded]
        results = {}
        for name, value in values.items():
            start = self.starts.get(name)
            if start and start.digest and not start.copy and (dump := self._dump_if_as_built(name)):
                start.copy = baseline.copied(dump)  # for the undo of this restore
            if name in rebound:
                results[name] = filler.rebind(live.get(name), value)
            else:
                target = live.get(name) if start is None or start.value is None else start.value
                results[name] = filler.fill(target, value, name)
        filler.relink(results)
        for name, value in results.items():
            scopes.set_own(self.owner, name, value)
        for offer in offers:
            offer()
        if values:
            sharing.current().note_change(filler.filled)

    def _pair(self, filler: Filler, origin: Origin, copy: object, names: Collection[str]) -> None:
        home = sharing.current().homes.get(origin.home) if origin.home else self.scope.home
        key, (name, *rest) = _new_key(origin.key), origin.path
        is_own = home is self.scope.home and key == self.key
        name = self._new_name(name) if is_own else name
        start = baseline.of(home).starts.get(key, {}).get(name) if home is not None else None
        if start is not None and (name, *rest) in start.contents:
            filler.pair(start.contents[(name, *rest)], copy, fill=is_own and name in names)

    def _dump_if_as_built(self, name: str) -> Dump | None:
        value, start = getattr(self.owner, name, None), self.starts[name]
        dump = self.lookup.dump(name, value, start.contents)
        return dump if isinstance(dump, Dump) and start.is_kept(value, dump) else None

    def _thawed(self, copy: Dump) -> _Loaded:
        piece = schema.Piece(names=[], pickled=copy.pickled, tensors=copy_of(copy.tensors))
        return _load_piece(piece, self.lookup.links, self.owner)

    def _reset(self, name: str) -> None:
        """Gives an attribute the value that it was built with."""
        if (start := self.starts.get(name)) is None or start.obstacle:
            return
        if start.is_constant:
            scopes.set_own(self.owner, name, start.value)
        elif self._dump_if_as_built(name):
            return
        elif start.copy is None or self.lookup.load_error(self.owner, name, start.copy):
            # `review` has refused this, unless it is an env's simulator or a reset has changed it.
            self.built.warn(f"`{name}` of {self.kind} stays as the last reset has left it.")
        else:
            loaded = self._thawed(start.copy)
            inside = baseline.contents_of(name, loaded.values[name], self.lookup.names)
            loaded.origins.extend((Origin("", self.key, at), obj) for at, obj in inside.items())
            if relinking.has_gaps(start.copy.pickled):
                data.fill_gaps(loaded.values, {name: start.value}, self.lookup.names)
            self._fill(loaded.values, [loaded])

    def _why_not_reset(self, name: str) -> str | None:
        start = self.starts.get(name)
        if not start or start.obstacle or start.is_constant:
            return None
        if start.copy is None:
            reason = f"No copy is kept of a value above {data.LARGE >> 20} MB"
        elif self.key.startswith("env/"):
            return None
        elif error := self.lookup.load_error(self.owner, name, start.copy):
            reason = f"The pickle of that value does not load ({error})"
        else:
            return None
        return None if self._dump_if_as_built(name) else reason

    def _remove_later_ones(self, edited: Collection[str]) -> None:
        """Takes away, in a rollback, what the object's code has set since the save."""
        spared = {*self.listed, *self.excluded}
        present = {*map(self._new_name, self.entry["present"])}.difference(edited)
        removed = {*map(self._new_name, self.entry["removed"])}.difference(edited)
        for name in self.scope.own_values(self.owner).keys() - present - spared:
            was_built = name in self.starts or self.key not in self.built.starts
            is_later = not was_built and scopes.is_named_by_user(self.owner, name)
            if is_later or name in removed:
                scopes.remove_own(self.owner, name)


def _is_constant(mark: Mark) -> bool:
    return type(mark.value) in PLAIN or isinstance(mark.value, data.CODE)


def _load_piece(piece: schema.Piece, links: Links, owner: object) -> _Loaded:
    """Loads a piece once if several objects hold it. Any other gives new objects each time."""
    session, token = sharing.current(), piece.get("token", "")
    if piece.get("again"):
        session.repeated.add(token)
    if token in session.repeated and token in session.loaded:
        values, memo, _ = session.loaded[token]
    else:
        tensors = [np.array(t) if isinstance(t, np.ndarray) else t for t in piece["tensors"]]
        values, memo = data.load(piece["pickled"], tensors, links, near=[owner])
    places = json.loads(piece.get("origins", "[]"))
    found = [(Origin(home, key, tuple(path)), memo[at]) for at, (home, key, path) in places]
    found += [(Origin("", *at), obj) for at, obj in values.get(schema.ORIGINS, {}).items()]
    return _Loaded(values, found, token, memo, json.loads(piece.get("same", "[]")))


def _unite(loaded: _Loaded, filler: Filler) -> Callable[[], None]:
    """Uses the objects that other pieces have brought. Call the result after the filling."""
    session = sharing.current()
    own = [(at, loaded.token, at, False) for at in session.objects.get(loaded.token, ())]
    waiting = []
    for at, token, there, is_private in (*loaded.same, *own):
        known = {} if is_private else session.objects.setdefault(token, {})
        if there not in known and token in session.loaded:
            _, memo, earlier = session.loaded[token]
            known[there] = earlier.result_for(memo[there])
        if there in known:
            filler.substitute(loaded.memo[at], known[there])
        else:
            waiting.append((known, there, loaded.memo[at]))

    def offer() -> None:
        for known, there, obj in waiting:
            known[there] = filler.result_for(obj)
        if loaded.token:
            session.loaded[loaded.token] = loaded.values, loaded.memo, filler

    return offer
