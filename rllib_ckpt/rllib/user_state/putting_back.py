"""Putting the saved attributes of one of the user's objects back into it."""

import dataclasses
import functools
import json
from collections.abc import Collection, Iterator
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, explained
from rllib_ckpt.rllib.pickling import other_python, relinking
from rllib_ckpt.rllib.pickling.relinking import MissingLink
from rllib_ckpt.rllib.user_state import baseline, data, gaps, ownership, pieces, sharing
from rllib_ckpt.rllib.user_state.baseline import Lookup
from rllib_ckpt.rllib.user_state.data import Dump
from rllib_ckpt.rllib.user_state.marks import Mark
from rllib_ckpt.rllib.user_state.pieces import Loaded, Origin
from rllib_ckpt.rllib.user_state.scopes import Scope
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


def pairs(scope: Scope, saved: schema.Changes) -> tuple[dict[str, str], list[Finding]]:
    """By the name of each saved object, that of the live one. And what is said of the others."""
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
            found.append(unclaimed(name, [ownership.name_of(scope.owners[k]) for k in heirs]))
        else:
            found.append(Finding("dropped", name, "this run has no such class"))
    return {old: key for old, key in keys.items() if key in scope.owners}, found


def _new_key(key: str) -> str:
    given, (folder, _, rest) = renaming.current(), key.partition("/")
    if not rest or folder == "modules":  # which have their new names already
        return key
    name, mark, number = rest.partition("#")
    return f"{folder}/{given.new_name(name)}{mark}{number}"


@dataclasses.dataclass
class Restore:
    scope: Scope
    keys: dict[str, str]  # as `pairs` gives them
    saved_key: str
    entry: schema.ChangedAttributes
    lookup: Lookup
    unlisted: bool

    def __post_init__(self) -> None:
        self.key, self.built = self.keys[self.saved_key], baseline.of(self.scope.home)
        self.owner, self.starts = self.scope.owners[self.key], self.built.starts.get(self.key, {})
        self.kind, self.given = ownership.name_of(self.owner), renaming.current()
        self.listed = attributes.declared(self.owner)
        self.moved = False

    def run(self, moved: bool) -> None:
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
        self._merge(values, loaded, [self._new_name(name) for name in self.entry["rebound"]])
        for name in values:  # only now, since an object that is filled keeps its live functions
            value = getattr(self.owner, name, None)
            other_python.refuse(value, f"`{name}` of {self.kind}", _ADVICE)
        self.built.restored |= {(self.key, name) for name in values}
        if isinstance(self.owner, type):
            sharing.current().of_classes |= {(id(self.owner), name) for name in values}
            self.built.inherited |= {(self.key, name) for name in values}

    def mend(self) -> None:
        """The values from the build have been overwritten, so their copies serve."""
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
        yield from self._of_lost()
        for name in sorted({*self._unchanged(), *self._replaced()}):
            if reason := self._why_not_reset(name):
                refusal = (
                    f"`{name}` of {self.kind} has changed in this run, and is to get its first "
                    f"value back. {reason}, so restore into a new Algorithm, or name it in "
                    "`checkpoint_exclude`."
                )
                yield Finding("dropped", f"{self.kind}.{name}", refusal=refusal)

    def _of_lost(self) -> Iterator[Finding]:
        """What training had changed, and the save could not take."""
        for old, reason in self.entry["lost"].items():
            name = f"{self.kind}.{(new := self._new_name(old))}"
            if not self._takes(new) or new in self._replaced():
                continue
            if self.given.is_fresh(old, self.entry["kind"], self.kind, fits=False):
                yield Finding("new", name, "it starts fresh")
                continue
            refusal = (
                f"Training had changed {name}, and the checkpoint lacks it: {reason}. To go on "
                f"without it, give `enable` start_fresh={[name]!r}, or name it in the class's "
                "`checkpoint_exclude`."
            )
            yield Finding("dropped", name, refusal=refusal)

    def _replaced(self) -> set[str]:
        """The script's value takes the place of these, so their saved ones need not even load."""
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
        """A class that came by value from the checkpoint's config was built as it was saved."""
        now = build.marks
        for name, text in saved["learned"].items():
            if name in now and name in saved["firsts"] and text:
                mark, lasts = now[name], {tuple(path): last for path, _, last in json.loads(text)}
                if all(_shown_at(mark, path[1:]) == last for path, last in lasts.items()):
                    build.inherit({name: saved["firsts"][name]})

    def _new_name(self, name: str) -> str:
        return self.given.new_name(name, self.entry["kind"], self.kind)

    def _takes(self, name: str) -> bool:
        if name in self.listed:
            return True
        return self.unlisted and name not in attributes.excluded(self.owner)

    def _unchanged(self) -> list[str]:
        """Several parts of a process may each have saved one class."""
        names = filter(self._takes, map(self._new_name, self.entry["unchanged"]))
        return [
            name for name in names if (id(self.owner), name) not in sharing.current().of_classes
        ]

    def _load(self, names: Collection[str]) -> list[Loaded]:
        links = {old: self.scope.owners[key] for old, key in self.keys.items()}
        found = []
        for piece in self.entry["pieces"]:
            if not any(name in names for name in piece["names"]):
                continue
            problem = f"Cannot load {', '.join(piece['names'])} of {self.kind}"
            try:
                with explained(problem, _ADVICE):
                    found.append(pieces.load(piece, {**self.lookup.links, **links}, [self.owner]))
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
        """For the run that they go into: its folder, its handles and its script."""
        pickles = [piece["pickled"] for piece in self.entry["pieces"]]
        foreign = self.lookup.names if pickles else ()
        if renaming.may_name_folder(pickles, self.entry["plain"].values()):
            renaming.follow_folders(values, foreign)
        if any(map(relinking.has_gaps, pickles)):
            gaps.fill(values, ownership.own_values(self.owner), foreign)
        if self._three_way:
            self._three_way.apply(values)

    def _merge(
        self, values: schema.Attributes, loaded: list[Loaded], rebound: Collection[str] = ()
    ) -> None:
        live = ownership.own_values(self.owner)
        merge = Filler(self.lookup.names if loaded else (), self.moved)
        for origin, copy in (pair for each in loaded for pair in each.origins):
            self._pair(merge, origin, copy, values)
        offers = [pieces.unite(each, merge) for each in loaded]
        results = {}
        for name, value in values.items():
            start = self.starts.get(name)
            if start and self._lacks_copy(name) and self._is_as_built(name):
                start.copy = baseline.copied(self._dump(name))  # for the undo of this restore
            if name in rebound:
                results[name] = merge.rebind(live.get(name), value)
            elif start is None or start.value is None:
                results[name] = merge.fill(live.get(name), value, (name,))
            else:
                results[name] = merge.fill(start.value, value, (name,))
        merge.relink(results)
        for name, value in results.items():
            ownership.set_own(self.owner, name, value)
        for offer in offers:
            offer()
        if values:
            sharing.current().note_change(merge.filled)

    def _pair(self, merge: Filler, origin: Origin, copy: object, names: Collection[str]) -> None:
        home = sharing.current().homes.get(origin.home) if origin.home else self.scope.home
        key, (name, *rest) = _new_key(origin.key), origin.path
        is_own = home is self.scope.home and key == self.key
        name = self._new_name(name) if is_own else name
        start = baseline.of(home).starts.get(key, {}).get(name) if home is not None else None
        if start is not None and (name, *rest) in start.contents:
            merge.pair(start.contents[(name, *rest)], copy, fill=is_own and name in names)

    def _dump(self, name: str) -> Any:
        value, start = getattr(self.owner, name, None), self.starts[name]
        return self.lookup.dump(name, value, start.contents)[0]

    def _lacks_copy(self, name: str) -> bool:
        start = self.starts.get(name)
        return start is not None and bool(start.digest) and start.copy is None

    def _is_as_built(self, name: str) -> bool:
        value, dump = getattr(self.owner, name, None), self._dump(name)
        return isinstance(dump, Dump) and self.starts[name].is_kept(value, dump)

    def _thawed(self, copy: Dump) -> Loaded:
        piece = schema.Piece(names=[], pickled=copy.pickled, tensors=copy_of(copy.tensors))
        return pieces.load(piece, self.lookup.links, [self.owner])

    def _reset(self, name: str) -> None:
        """Give an attribute the value that it was built with."""
        if (start := self.starts.get(name)) is None or start.obstacle:
            return
        if not start.digest or isinstance(start.value, data.CODE):
            ownership.set_own(self.owner, name, start.value)
        elif self._is_as_built(name):
            return
        elif start.copy is None or self._load_error(name, start.copy):
            # `review` has refused this, unless it is an env's simulator or a reset has changed it.
            self.built.warn(f"`{name}` of {self.kind} stays as the last reset has left it.")
        else:
            loaded = self._thawed(start.copy)
            inside = baseline.contents_of(name, loaded.values[name], self.lookup.names)
            loaded.origins.extend((Origin("", self.key, at), obj) for at, obj in inside.items())
            if relinking.has_gaps(start.copy.pickled):
                gaps.fill(loaded.values, {name: start.value}, self.lookup.names)
            self._merge(loaded.values, [loaded])

    def _why_not_reset(self, name: str) -> str | None:
        start = self.starts.get(name)
        if not start or start.obstacle or not start.digest or isinstance(start.value, data.CODE):
            return None
        if start.copy is None:
            reason = f"No copy is kept of a value above {data.LARGE >> 20} MB"
        elif not self.key.startswith("env/") and (error := self._load_error(name, start.copy)):
            reason = f"The pickle of that value does not load ({error})"
        else:
            return None
        return None if self._is_as_built(name) else reason

    def _load_error(self, name: str, copy: Dump) -> str | None:
        return self.built.load_error(self.owner, name, copy, self.lookup)

    def _remove_later_ones(self, edited: Collection[str]) -> None:
        """A rollback takes away what the object's code has set since the save."""
        spared = {*self.listed, *attributes.excluded(self.owner)}
        present = {*map(self._new_name, self.entry["present"])}.difference(edited)
        removed = {*map(self._new_name, self.entry["removed"])}.difference(edited)
        for name in self.scope.own_values(self.owner).keys() - present - spared:
            was_built = name in self.starts or self.key not in self.built.starts
            is_later = not was_built and ownership.is_named_by_user(self.owner, name)
            if is_later or name in removed:
                ownership.remove_own(self.owner, name)


def _is_constant(mark: Mark) -> bool:
    return type(mark.value) in PLAIN or isinstance(mark.value, data.CODE)


def _shown_at(mark: Mark | None, path: Path) -> str:
    for token in path:
        mark = (mark.parts or {}).get(token) if mark else None
    return mark.shown if mark else "nothing"
