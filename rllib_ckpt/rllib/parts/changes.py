"""The attributes of the user's objects that have changed since the build: saved, and put back."""

import dataclasses
from collections.abc import Collection

from rllib_ckpt import schema
from rllib_ckpt.errors import explained, logger, printable
from rllib_ckpt.rllib.parts import baseline, data, ownership
from rllib_ckpt.rllib.parts.baseline import LIMIT, Baseline, Lookup, Start
from rllib_ckpt.rllib.parts.data import Dump, NotData, Obstacle
from rllib_ckpt.rllib.parts.scopes import Scope
from rllib_ckpt.rllib.ray_internals.relinking import MissingLink
from rllib_ckpt.state import attributes
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.merging import Merge, is_trainable
from rllib_ckpt.state.tree import Path, leaves

_ADVICE = "Name it in `checkpoint_exclude`, or use `enable(config, save_attributes='listed')`."


def take(scope: Scope) -> schema.Changes:
    """The tensors in the result are the live ones."""
    built, lookup, objects = baseline.of(scope.home), Lookup(scope), {}
    for key, owner in scope.owners.items():
        values = baseline.watched(owner, scope.saves_unlisted)
        if values or ownership.is_users(owner):
            objects[key] = _take_one(owner, values, key, built, lookup)
    return {"settings": built.digest, "unlisted": scope.saves_unlisted, "objects": objects}


def put(scope: Scope, saved: schema.Changes | None, moved: bool = False) -> None:
    """`saved` is None in a state of format 1."""
    if saved is None:
        return
    built, lookup = baseline.of(scope.home), Lookup(scope)
    unlisted = scope.saves_unlisted and saved["unlisted"]
    for key, entry in saved["objects"].items():
        if key in scope.owners:
            restore = _Restore(scope.owners[key], key, entry, built, lookup, moved)
            restore.run(unlisted, settings_differ=saved["settings"] != built.digest)
        elif unlisted and names_in(entry) and not key.startswith("modules/"):
            _warn(built, f"The saved attributes of {key} have no such object to go to.")
    if unlisted:
        note_left_out(scope.home, saved)


def fingerprints(scope: Scope) -> dict[tuple[str, str], object]:
    """Equal at two moments if no attribute that is data has changed in between."""
    lookup, found = Lookup(scope), dict[tuple[str, str], object]()
    for key, owner in scope.owners.items():
        for name, value in ownership.own_values(owner).items():
            dump = lookup.dump(name, value)
            found[key, name] = repr(value) if dump is None else getattr(dump, "digest", None)
    return found


def note_left_out(home: object, saved: schema.Changes) -> None:
    built = baseline.of(home)
    for entry in saved["objects"].values():
        by_reason: dict[str, list[str]] = {}
        for name, reason in entry["left_out"].items():
            built.left_out[f"{entry['kind']}.{name}"] = reason
            by_reason.setdefault(reason, []).append(name)
        for reason, names in by_reason.items():
            _warn(
                built,
                f"The checkpoint lacks {', '.join(names)} of {entry['kind']}: {reason}. List in "
                "`checkpoint_attributes` what is to be saved.",
            )


def names_in(entry: schema.ChangedAttributes) -> list[str]:
    return [*entry["plain"], *entry["pickled_names"]]


def _take_one(
    owner: object, values: schema.Attributes, key: str, built: Baseline, lookup: Lookup
) -> schema.ChangedAttributes:
    starts, listed = built.starts.get(key, {}), attributes.declared(owner)
    changed: dict[str, Dump | None] = {}
    obstacles: dict[str, NotData | str] = {}
    unchanged = []
    for name, value in values.items():
        start = starts.get(name)
        if name in listed and not _needs_objects(value, start):
            continue
        dump = lookup.dump(name, value, None if name in listed else LIMIT)
        if isinstance(dump, NotData):
            # Of a module that was added in training, nothing is known to be new.
            if name not in listed and key in built.starts and not _was_obstacle(start):
                obstacles[name] = dump
        elif _is_unchanged(value, dump, start):
            unchanged.append(name)
        elif dump is not None and dump.pickled is None:
            obstacles[name] = f"it is larger than {LIMIT >> 20} MB"
        elif name not in listed and (error := _load_error(owner, name, dump, built, lookup)):
            obstacles[name] = f"its pickle does not load ({error})"
        else:
            changed[name] = dump
    unlisted = {name: values[name] for name in changed if name not in listed}
    left_out = _left_out(obstacles, unlisted)
    changed = {name: dump for name, dump in changed.items() if name not in left_out}
    pickled = {name: values[name] for name, dump in changed.items() if dump is not None}
    entry: schema.ChangedAttributes = {
        "kind": type(owner).__name__,
        "plain": {name: values[name] for name in changed if name not in pickled},
        "pickled_names": list(pickled),
        "rebound": [name for name in pickled if _is_rebound(values[name], starts.get(name))],
        "present": list(ownership.own_values(owner)),
        "unchanged": unchanged,
        "removed": [name for name in starts if not hasattr(owner, name)],
        "outlines": {name: starts[name].outline for name in changed if name in starts},
        "copies": {n: c for n in changed if (c := _copied(values[n], starts.get(n), built))},
        "left_out": left_out,
    }
    if pickled:  # together, since an optimizer refers to the parameters of a module beside it
        dump = changed[next(iter(pickled))]
        if dump is None or len(pickled) > 1:
            dump = data.dump(pickled, lookup.names)
        entry["pickled"], entry["tensors"] = dump.pickled or b"", dump.tensors
    return entry


def _load_error(
    owner: object, name: str, dump: Dump | None, built: Baseline, lookup: Lookup
) -> str | None:
    """A class with its own `__getattr__` or `__new__` may pickle, and then fail every restore."""
    if dump is None or dump.pickled is None:
        return None
    if (name, dump.kinds) not in built.load_errors:
        try:
            data.load(dump.pickled, dump.tensors, lookup.links, near=[owner])
            built.load_errors[name, dump.kinds] = None
        except Exception as error:
            built.load_errors[name, dump.kinds] = type(error).__name__
    return built.load_errors[name, dump.kinds]


def _left_out(obstacles: dict[str, NotData | str], changed: schema.Attributes) -> dict[str, str]:
    """What is not saved of an object that has gained things which cannot be, and why."""
    left_out = {}
    for name, obstacle in obstacles.items():
        if isinstance(obstacle, str):
            left_out[name] = obstacle
        elif obstacle.obstacle is Obstacle.HANDLE:
            reason = f"the object gained {obstacle} in `{name}` after it was built"
            return dict.fromkeys(changed, reason)
        for flag in (each for each, value in changed.items() if isinstance(value, bool)):
            left_out[flag] = f"it may say that `{name}` is set, which is not saved"
    return left_out


def _needs_objects(value: object, start: Start | None) -> bool:
    """Whether a listed value holds objects with a `state_dict` that a new build may lack."""
    if start is not None and attributes.has_state_dict(start.value):
        return False
    return any(attributes.has_state_dict(leaf) for _, leaf in leaves(value))


def _was_obstacle(start: Start | None) -> bool:
    return start is not None and isinstance(start.dump, NotData)


def _is_unchanged(value: object, dump: Dump | None, start: Start | None) -> bool:
    if start is None:
        return False
    if dump is None:
        return start.dump is None and repr(value) == repr(start.value)
    return isinstance(start.dump, Dump) and dump.digest == start.dump.digest


def _is_rebound(value: object, start: Start | None) -> bool:
    """Whether it is another object than the one that was built, which then must not be filled."""
    if start is None or start.value is None:  # an optimizer may hold what was made since
        return not any(is_trainable(leaf) for _, leaf in leaves(value))
    return value is not start.value


def _copied(value: object, start: Start | None, built: Baseline) -> dict[str, str]:
    """The settings that a value may have been read from, at its first use."""
    is_telling = isinstance(value, str) or (isinstance(value, float) and value not in (0, 1))
    if not is_telling or (start is not None and start.value is not None):
        return {}
    return {name: text for name, text in built.settings.items() if text == repr(value)}


def _warn(built: Baseline, message: str) -> None:
    if message not in built.warned:
        built.warned.add(message)
        logger.warning("%s", printable(message))


@dataclasses.dataclass
class _Restore:
    """Of one object."""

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
            for name in names_in(self.entry)
            if name in listed or (unlisted and name not in excluded)
        ]
        try:
            loaded = self._load(names)
        except MissingLink as error:
            _warn(self.built, f"The saved state of {self.key} is not restored, as {error}.")
            return
        for name in self.entry["unchanged"]:
            if name in listed or (unlisted and name not in excluded):
                self._reset(name)
        if unlisted:
            self._remove_later_ones({*listed, *excluded})
        self._put(loaded, settings_differ)
        self.built.restored |= {(self.key, name) for name in loaded}

    @property
    def _starts(self) -> dict[str, Start]:
        return self.built.starts.get(self.key, {})

    def _load(self, names: list[str]) -> schema.Attributes:
        values, entry = dict(self.entry["plain"]), self.entry
        if set(names) & set(entry["pickled_names"]):
            problem = f"Cannot load {', '.join(entry['pickled_names'])} of {entry['kind']}"
            with explained(problem, _ADVICE):
                values |= self._unpickled(entry["pickled"], entry["tensors"])
        return {name: values[name] for name in names}

    def _unpickled(self, pickled: bytes, tensors: list) -> schema.Attributes:
        return data.load(pickled, tensors, self.lookup.links, near=[self.owner])

    def _put(self, loaded: schema.Attributes, settings_differ: bool) -> None:
        kept: set[Path] = set()
        for name in list(loaded):
            from_config, added = self._from_build(name, settings_differ)
            if from_config:
                self._reset(name)
                _warn(
                    self.built,
                    f"`{name}` of {self.entry['kind']} is built otherwise than in the saved run, "
                    "so what differs is not taken from the checkpoint.",
                )
            if (name,) in from_config or (from_config and name in self.entry["rebound"]):
                del loaded[name]
            kept |= from_config | added
        self._merge(loaded, self.entry["rebound"], kept)

    def _from_build(self, name: str, settings_differ: bool) -> tuple[set[Path], set[Path]]:
        """The parts of an attribute that follow from a changed setting, and those that are new."""
        copies = self.entry["copies"].get(name, {})
        if any(self.built.settings.get(setting, text) != text for setting, text in copies.items()):
            return {(name,)}, set()
        if name not in self._starts or name not in self.entry["outlines"]:
            return set(), set()
        then, now = self.entry["outlines"][name], self._starts[name].outline
        if any(now["shapes"].get(path, shape) != shape for path, shape in then["shapes"].items()):
            return {(name,)}, set()
        differing = {p for p, text in then["values"].items() if now["values"].get(p, text) != text}
        return differing if settings_differ else set(), now["values"].keys() - then["values"].keys()

    def _merge(
        self, loaded: schema.Attributes, rebound: Collection[str], kept: Collection[Path] = ()
    ) -> None:
        live, values = ownership.own_values(self.owner), {}
        is_plain = all(name in self.entry["plain"] for name in loaded)
        foreign = () if is_plain else self.lookup.names
        merge = Merge(foreign, kept, self.moved)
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
            if not isinstance(now, NotData) and _is_unchanged(value, now, start):
                return
            subject = f"`{name}` of {self.entry['kind']} is not rolled back, as"
            if start.dump.pickled is None:
                _warn(self.built, f"{subject} it is larger than {LIMIT >> 20} MB.")
            elif error := _load_error(self.owner, name, start.dump, self.built, self.lookup):
                _warn(self.built, f"{subject} its pickle does not load ({error}).")
            else:
                self._merge(self._unpickled(start.dump.pickled, copy_of(start.dump.tensors)), ())

    def _remove_later_ones(self, spared: set[str]) -> None:
        """A rollback takes away what the object's code has set since the save."""
        for name in ownership.own_values(self.owner).keys() - {*self.entry["present"], *spared}:
            was_built = name in self._starts or self.key not in self.built.starts
            is_later = not was_built and ownership.is_named_by_user(type(self.owner), name)
            if is_later or name in self.entry["removed"]:
                object.__delattr__(self.owner, name)
