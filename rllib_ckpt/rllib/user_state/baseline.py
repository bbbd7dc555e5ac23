"""The attributes of the user's objects as they were built, by which a change is known."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import xxhash

from rllib_ckpt import credentials, schema
from rllib_ckpt.errors import logger, printable
from rllib_ckpt.rllib import settings
from rllib_ckpt.rllib.pickling.relinking import Links, Names, names_of
from rllib_ckpt.rllib.user_state import data, marks, scopes, sharing
from rllib_ckpt.rllib.user_state.data import Contents, Dump, NotData, Obstacle
from rllib_ckpt.rllib.user_state.marks import Mark
from rllib_ckpt.rllib.user_state.scopes import Owners, Scope
from rllib_ckpt.rllib.user_state.three_way import Build
from rllib_ckpt.state.attributes import can_be_filled
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.divergence import note_placeholders
from rllib_ckpt.state.tree import PLAIN, Path, children, leaves, path_text
from rllib_ckpt.state.weights import plain_name

Flags = dict[str, bool]  # `requires_grad`, by network and parameter
Firsts = dict[str, dict[str, str]]  # by owner and attribute, each Mark as it is stored

_MOST = 1024  # for one attribute. The objects beyond come back as copies.
_BULKY = 1 << 20  # in bytes

# By their digests: the copies that are kept for a rollback, each once for all that hold it.
_copies: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
# By id. A class or a callback object may outlive a run, and come into a build as it has learned.
_earlier_firsts: dict[int, dict[str, str]] = {}


@dataclasses.dataclass
class Start:
    """One attribute as it was built."""

    value: Any  # the very object, which may have changed since
    digest: bytes = b""  # empty for a plain value and an obstacle
    copy: Dump | None = None  # for a rollback
    obstacle: NotData | None = None
    contents: Contents = dataclasses.field(default_factory=dict)
    handles: Collection[Path] = ()
    large: Collection[data.Values] = ()  # its very tensors and arrays, if they take much memory

    @property
    def is_constant(self) -> bool:
        """Tells whether `value` cannot have changed, so that a rollback needs no copy."""
        return not self.digest or isinstance(self.value, data.CODE)

    def is_kept(self, value: object, dump: Dump | None) -> bool:
        """Tells whether a value with this dump is what was built."""
        if dump is None:
            return not self.digest and not self.obstacle and repr(value) == repr(self.value)
        # An equal object in its place may be a part of another attribute.
        return dump.digest == self.digest and (value is self.value or not self.contents)


@dataclasses.dataclass
class Baseline:
    """The objects of one scope as they were built, and what restores have done to them."""

    owners: Owners = dataclasses.field(default_factory=dict)
    starts: dict[str, dict[str, Start]] = dataclasses.field(default_factory=dict)  # by owner
    builds: dict[str, Build] = dataclasses.field(default_factory=dict)
    requires_grad: Flags = dataclasses.field(default_factory=dict)
    has_been_restored: bool = False
    restored: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    inherited: set[tuple[str, str]] = dataclasses.field(default_factory=set)  # and always saved
    # What the last restored state lacked, as "Class.attribute", and why.
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    lost: dict[str, str] = dataclasses.field(default_factory=dict)
    warned: set[str] = dataclasses.field(default_factory=set)
    # By an attribute's name and the classes in it: why its pickle does not load, or None.
    load_errors: dict[tuple[str, frozenset[type]], str | None] = dataclasses.field(
        default_factory=dict
    )

    def build_of(self, key: str) -> Build | None:
        """Returns how an owner was built. None for one that came in training, and in a copy."""
        return self.builds.get(key) if key in self.starts else None

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning("%s", printable(message))

    def changed_flags(self, networks: dict[str, Any]) -> Flags:
        """Returns each changed `requires_grad`. A callback freezes a layer once, not per run."""
        if self._has_none_frozen(networks):
            return {}
        flags = ((name, each.requires_grad) for name, each in _parameters(networks).items())
        return {name: on for name, on in flags if on != self.requires_grad.get(name, True)}

    def put_flags(self, networks: dict[str, Any], changed: Flags) -> None:
        if not changed and self._has_none_frozen(networks):
            return
        flags = self.requires_grad | changed
        for name, parameter in _parameters(networks).items():
            if name in flags and parameter.requires_grad != flags[name]:
                parameter.requires_grad = flags[name]

    def _has_none_frozen(self, networks: dict[str, Any]) -> bool:
        layers = itertools.chain(*map(scopes.unnamed_layers, networks.values()))
        found = [each for layer in layers for each in getattr(layer, "_parameters", {}).values()]
        is_trained = all(each is None or each.requires_grad for each in found)
        return is_trained and all(self.requires_grad.values())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()  # a copy of its holder has no use for it


def of(home: object) -> Baseline:
    if not isinstance(vars(home).get("_ckpt_baseline"), Baseline):
        vars(home)["_ckpt_baseline"] = Baseline()
    return vars(home)["_ckpt_baseline"]


def large_values(home: object) -> list[data.Values]:
    """Returns the tensors and arrays of the large attributes, which a save takes if they change."""
    built = vars(home).get("_ckpt_baseline")
    starts = built.starts.values() if isinstance(built, Baseline) else ()
    return [each for some in starts for start in some.values() for each in start.large]


def keep_for_later_builds(owner: object, firsts: dict[str, str]) -> None:
    """Notes the first values of attributes that have changed, for as long as the owner lives."""
    if id(owner) not in _earlier_firsts:
        weakref.finalize(owner, _earlier_firsts.pop, id(owner), None)
    _earlier_firsts.setdefault(id(owner), {}).update(firsts)


@sharing.together()
def record(scope: Scope, earlier: Firsts | None = None) -> None:
    """Notes how the objects are built. A later call moves the baseline, but not past a restore.

    Objects that take the place of `earlier` ones count as changed where they differ from those.
    """
    baseline, lookup = of(scope.home), Lookup(scope)
    digest = digest_of_settings(scope.settings()) if scope.owners else ""
    starts, builds = dict[str, dict[str, Start]](), dict[str, Build]()
    for key, owner in scope.owners.items():
        starts[key], builds[key] = {}, new_build(owner, scope, digest)
        for name, value in scope.watched(owner).items():
            if (key, name) not in baseline.restored:
                starts[key][name], builds[key].marks[name] = _start(name, value, lookup)
            elif name in baseline.starts.get(key, ()):
                starts[key][name] = baseline.starts[key][name]
                builds[key].marks[name] = baseline.builds[key].marks[name]
        known = _earlier_firsts.get(id(owner))
        differing = builds[key].inherit(known or (earlier or {}).get(key, {}))
        baseline.inherited |= {(key, name) for name in differing}
    baseline.owners, baseline.starts, baseline.builds = scope.owners, starts, builds
    if not baseline.has_been_restored:
        networks = scope.networks()
        baseline.requires_grad = {k: v.requires_grad for k, v in _parameters(networks).items()}
        for network in networks.values():
            note_placeholders(network)


@sharing.apart()
def follow_copies(scope: Scope) -> None:
    """Takes the objects that now stand for those from the build as unchanged too."""
    baseline, lookup = of(scope.home), Lookup(scope)
    for key in baseline.starts.keys() & scope.owners.keys():
        starts = baseline.starts[key]
        for name, value in scope.own_values(scope.owners[key]).items():
            is_unchanged = name in starts and (key, name) not in baseline.restored
            if is_unchanged and value is not starts[name].value:
                starts[name] = _start(name, value, lookup)[0]


def new_build(owner: object, scope: Scope, digest: str) -> Build:
    """Returns a `Build` without marks. The code of a class is told with its instances."""
    build = Build({}, settings=digest, seed=scope.seed, place=scope.place)
    if not isinstance(owner, type):
        build.script, build.is_played = marks.script_of(type(owner)), scope.is_played
        build.is_env = isinstance(owner, gym.Env) or "_ckpt_data" in getattr(owner, "__dict__", ())
        for cls in scopes.users_classes(type(owner)):
            for name, value in scopes.class_data(cls).items():
                build.defaults[name] = marks.of(name, value)
    return build


def digest_of_settings(described: schema.Settings) -> str:
    given = {k: v for k, v in described.items() if k not in settings.MULTI_AGENT}
    flat = {path_text(path): repr(value) for path, value in leaves(given)}
    return xxhash.xxh3_64_hexdigest(settings.exact_only(repr(sorted(flat.items()))).encode())


class Lookup:
    """Pickles the attributes of a scope. It finds the scope's links only if one needs them."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    @functools.cached_property
    def built(self) -> Baseline:
        return of(self.scope.home)  # not before it is needed: a look leaves no baseline behind

    @functools.cached_property
    def links(self) -> Links:
        owners = {k: each for k, each in self.scope.owners.items() if not isinstance(each, type)}
        return {**self.scope.links(), **owners}

    @functools.cached_property
    def names(self) -> Names:
        return names_of(self.links)

    @functools.cached_property
    def _secrets(self) -> credentials.Known:
        return credentials.known()

    def dump(
        self, name: str, value: object, built: Contents | None = None, is_listed: bool = False
    ) -> Dump | NotData | None:
        """Returns an attribute's pickle, or why it has none. None for a plain value."""
        if not is_listed and credentials.is_secret(name, value, self._secrets):
            return NotData(Obstacle.SECRET, type(value).__name__)
        if type(value) in PLAIN:
            return None
        if id(value) in self.names or isinstance(value, torch.device):
            return NotData(Obstacle.REFERENCE, type(value).__name__)
        known = sharing.current().results
        if (key := ("dump", name, is_listed, id(value))) in known:
            return known[key][1]
        try:
            found = data.dump_attribute(name, value, self.names, built, with_secrets=is_listed)
        except NotData as error:
            return error.with_traceback(None)
        if not found.has_links and not found.handles:  # which are others in another scope
            known[key] = value, found
        return found

    def load_error(self, owner: object, name: str, dump: Dump | None) -> str | None:
        """Returns why a pickle does not load, as can happen with a `__getattr__` or `__new__`."""
        if dump is None or not dump.kinds:
            return None
        if (key := (name, dump.kinds)) not in (known := self.built.load_errors):
            try:
                data.load(dump.pickled, dump.tensors, self.links, near=[owner])
                known[key] = None
            except Exception as error:
                known[key] = type(error).__name__
        return known[key]


def _start(name: str, value: object, lookup: Lookup) -> tuple[Start, Mark]:
    dump = lookup.dump(name, value)
    if dump is None:
        return Start(value), marks.of(name, value)
    if isinstance(dump, NotData):
        is_data = dump.obstacle is Obstacle.FAULT or data.can_be_split(value)
        is_data |= dump.obstacle is Obstacle.HANDLE and scopes.is_users_plain(value)
        foreign = lookup.names if is_data else {id(value)}
        return Start(value, obstacle=dump), marks.of(name, value, foreign)
    foreign = {*lookup.names, *map(id, dump.handles.values())} if dump.handles else lookup.names
    start = Start(value, dump.digest, handles={*dump.handles})
    with contextlib.suppress(Exception):  # the user's container may refuse to be walked
        start.contents = contents_of(name, value, foreign)
    if (size := dump.size) > _BULKY:
        start.large = dump.tensors
    if size <= data.LARGE:
        start.copy = copied(dump)
    return start, marks.of(name, value, foreign)


def copied(dump: Dump) -> Dump:
    """Returns a dump that no longer refers to live values."""

    def copy(each: data.Values) -> data.Values:
        if torch.is_tensor(each) or data.is_fixed(each):
            return each if isinstance(each, np.ndarray) else copy_of(each)
        key = data.digest_of_array(each), each.shape, each.dtype
        return _copies[key] if key in _copies else _copies.setdefault(key, each.copy("K"))

    if (found := _copies.get(dump.digest)) is None:
        tensors = list(map(copy, dump.tensors))
        found = dataclasses.replace(dump, tensors=tensors, handles={}, pickler=None)
    return _copies.setdefault(dump.digest, found)


def contents_of(
    name: str, value: object, foreign: Collection[int], like: Contents | None = None
) -> Contents:
    """Returns the value and the objects in it that a restore can fill in place.

    Given `like`, it returns only those that are still at their place.
    """
    found: Contents = {}
    seen = set[int]()
    pending = deque[tuple[Path, object]]([((name,), value)])
    while pending and len(found) < _MOST:
        path, obj = pending.popleft()
        is_in_place = like is None or like.get(path) is obj
        if is_in_place and id(obj) not in seen and id(obj) not in foreign and can_be_filled(obj):
            found[path] = obj
            seen.add(id(obj))
            for key, item in itertools.islice(_held(obj), _MOST):
                if type(key) in PLAIN and type(item) not in PLAIN:
                    pending.append(((*path, key), item))
    return found


def _held(obj: object) -> Iterable[tuple[Any, object]]:
    if isinstance(obj, torch.nn.Module):
        return [*obj._modules.items(), *obj._parameters.items()]
    if isinstance(obj, torch.optim.Optimizer):
        return ()
    return children(obj, objects=True) or ()


def _parameters(networks: dict[str, Any]) -> dict[str, torch.nn.Parameter]:
    return {
        f"{name}/{plain_name(path)}": parameter
        for name, network in networks.items()
        if isinstance(network, torch.nn.Module)
        for path, parameter in network.named_parameters()
    }
