"""Putting the saved attributes of one of the user's objects back into it."""

import ast
import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.errors import explained
from rllib_ckpt.rllib.parts import baseline, data, ownership
from rllib_ckpt.rllib.parts.baseline import LIMIT, Baseline, Lookup, Start
from rllib_ckpt.rllib.parts.data import Dump, NotData
from rllib_ckpt.rllib.ray_internals import other_python
from rllib_ckpt.rllib.ray_internals.relinking import MissingLink
from rllib_ckpt.state import attributes
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.merging import Merge
from rllib_ckpt.state.numpy_pickles import plain_text
from rllib_ckpt.state.tree import Path

_ADVICE = "Name it in `checkpoint_exclude`, or use `enable(config, save_attributes='listed')`."

# Each loaded object that was made at the build, by its owner's name and its path at that time.
Origins = dict[tuple[str, Path], object]


@dataclasses.dataclass
class Restore:
    owner: object
    key: str
    entry: schema.ChangedAttributes
    built: Baseline
    lookup: Lookup
    moved: bool

    def run(self, unlisted: bool, settings_differ: bool) -> None:
        listed, excluded = attributes.declared(self.owner), attributes.excluded(self.owner)
        names = [
            name
            for name in schema.names_in(self.entry)
            if name in listed or (unlisted and name not in excluded)
        ]
        try:
            loaded, origins = self._load(names)
        except MissingLink as error:
            self.built.warn(f"The saved state of {self.key} is not restored, as {error}.")
            return
        for name in self.entry["unchanged"]:
            if name in listed or (unlisted and name not in excluded):
                self._reset(name)
        if unlisted:
            self._remove_later_ones({*listed, *excluded})
        self._put(loaded, origins, settings_differ)
        for name in loaded:  # only now, since an object that is filled keeps its live functions
            holder = f"`{name}` of {self.entry['kind']}"
            other_python.refuse(vars(self.owner).get(name), holder, _ADVICE)
        self.built.restored |= {(self.key, name) for name in loaded}

    @property
    def _starts(self) -> dict[str, Start]:
        return self.built.starts.get(self.key, {})

    def _load(self, names: list[str]) -> tuple[schema.Attributes, Origins]:
        values, entry = dict(self.entry["plain"]), self.entry
        if set(names) & set(entry["pickled_names"]):
            problem = f"Cannot load {', '.join(entry['pickled_names'])} of {entry['kind']}"
            with explained(problem, _ADVICE):
                values |= self._unpickled(entry["pickled"], entry["tensors"])
        return {name: values[name] for name in names}, values.get(schema.ORIGINS, {})

    def _unpickled(self, pickled: bytes, tensors: list[Any]) -> schema.Attributes:
        return data.load(pickled, tensors, self.lookup.links, near=[self.owner])

    def _put(self, loaded: schema.Attributes, origins: Origins, settings_differ: bool) -> None:
        kept: set[Path] = set()
        for name in list(loaded):
            from_config, added = self._from_build(name, settings_differ)
            if from_config:
                self._reset(name)
                self._read_setting_again(name)
                self.built.warn(
                    f"`{name}` of {self.entry['kind']} starts with another value or shape than in "
                    "the saved run, so what differs is not taken from the checkpoint.",
                )
            if (name,) in from_config or (from_config and name in self.entry["rebound"]):
                del loaded[name]
            kept |= from_config | added
        self._merge(loaded, origins, self.entry["rebound"], kept)

    def _from_build(self, name: str, settings_differ: bool) -> tuple[set[Path], set[Path]]:
        """The parts of an attribute that follow from a changed setting, and those that are new."""
        if self._changed_settings(name):
            return {(name,)}, set()
        if name not in self._starts or name not in self.entry["outlines"]:
            return set(), set()
        then, now = self.entry["outlines"][name], self._starts[name].outline
        if any(now["shapes"].get(path, shape) != shape for path, shape in then["shapes"].items()):
            return {(name,)}, set()
        differing = {
            path
            for path, text in then["values"].items()
            if plain_text(now["values"].get(path, text)) != plain_text(text)
        }
        return differing if settings_differ else set(), now["values"].keys() - then["values"].keys()

    def _changed_settings(self, name: str) -> list[str]:
        """As text: the present value of each changed setting that the attribute was a copy of."""
        copies, now = self.entry["copies"].get(name, {}), self.built.settings
        return [now[setting] for setting, text in copies.items() if now.get(setting, text) != text]

    def _read_setting_again(self, name: str) -> None:
        """For code that would not notice that the copy is gone, as a flag says that it was made."""
        cls: type = type(self.owner)
        if (texts := self._changed_settings(name)) and not ownership.is_tested(cls, name):
            with contextlib.suppress(ValueError, SyntaxError):  # such as `inf`
                ownership.set_own(self.owner, name, ast.literal_eval(texts[0]))

    def _merge(
        self,
        loaded: schema.Attributes,
        origins: Origins,
        rebound: Collection[str],
        kept: Collection[Path] = (),
    ) -> None:
        live, values = ownership.own_values(self.owner), {}
        is_plain = all(name in self.entry["plain"] for name in loaded)
        foreign = () if is_plain else self.lookup.names
        merge = Merge(foreign, kept, self.moved)
        for (key, path), copy in origins.items():
            start = self.built.starts.get(key, {}).get(path[0])
            if start is not None and path in start.contents:
                is_own = key == self.key and path[0] in loaded
                merge.pair(start.contents[path], copy, fill=is_own)
        for name, value in loaded.items():
            start = self._starts.get(name)
            if name in rebound:
                values[name] = merge.replace(live.get(name), value)
            elif start is None or start.value is None:
                values[name] = merge.fill(live.get(name), value, (name,))
            else:
                values[name] = merge.fill(start.value, value, (name,))
        merge.relink(values)
        for name, value in values.items():
            ownership.set_own(self.owner, name, value)

    def _reset(self, name: str) -> None:
        """Give an attribute the value that it was built with."""
        if (start := self._starts.get(name)) is None:
            if self.key in self.built.starts and name in self.entry["copies"]:
                vars(self.owner).pop(name, None)
        elif start.dump is None:
            ownership.set_own(self.owner, name, start.value)
        elif isinstance(start.dump, Dump):
            value = getattr(self.owner, name, None)
            now = self.lookup.dump(name, value)
            if not isinstance(now, NotData) and start.is_kept(value, now):
                return
            subject = f"`{name}` of {self.entry['kind']} is not rolled back, as"
            if start.dump.pickled is None:
                self.built.warn(f"{subject} it is larger than {LIMIT >> 20} MB.")
            elif error := self.built.load_error(self.owner, name, start.dump, self.lookup):
                self.built.warn(f"{subject} its pickle does not load ({error}).")
            else:
                loaded = self._unpickled(start.dump.pickled, copy_of(start.dump.tensors))
                inside = baseline.contents_of(name, loaded[name], self.lookup.names)
                self._merge(loaded, {(self.key, path): obj for path, obj in inside.items()}, ())

    def _remove_later_ones(self, spared: set[str]) -> None:
        """A rollback takes away what the object's code has set since the save."""
        for name in ownership.own_values(self.owner).keys() - {*self.entry["present"], *spared}:
            was_built = name in self._starts or self.key not in self.built.starts
            is_later = not was_built and ownership.is_named_by_user(type(self.owner), name)
            if is_later or name in self.entry["removed"]:
                object.__delattr__(self.owner, name)
