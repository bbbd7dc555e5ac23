"""The attributes of the user's objects as they were built, by which a change is known."""

import contextlib
import dataclasses
import functools
import itertools
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from rllib_ckpt import schema
from rllib_ckpt.errors import logger, printable
from rllib_ckpt.rllib.parts import data, function_texts, ownership, settings
from rllib_ckpt.rllib.parts.data import Dump, NotData, Obstacle
from rllib_ckpt.rllib.parts.scopes import Scope
from rllib_ckpt.rllib.ray_internals.relinking import Links, Names, names_of
from rllib_ckpt.state import attributes, reach
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.merging import can_be_filled, shapes_of
from rllib_ckpt.state.tree import PLAIN, Path, children, leaves, path_text
from rllib_ckpt.state.weights import note_placeholders

LIMIT = 64 << 20  # of one attribute that is not listed, in bytes

_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
_OUTLINED_DEPTH = 4
_OUTLINED_ITEMS = 64
Contents = dict[Path, object]  # by a path that begins with the attribute's name

_MOST = 1024  # for one attribute. The objects beyond come back as copies.
Flags = dict[str, bool]  # `requires_grad`, by network and parameter


@dataclasses.dataclass(frozen=True)
class Start:
    value: Any  # the very object, which may have changed since
    dump: Dump | NotData | None  # None for a plain value
    outline: schema.Outline
    contents: Contents = dataclasses.field(default_factory=dict)

    def is_kept(self, value: object, dump: Dump | None) -> bool:
        """Whether a value with this dump is what was built."""
        if dump is None:
            return self.dump is None and repr(value) == repr(self.value)
        if not isinstance(self.dump, Dump) or dump.digest != self.dump.digest:
            return False
        # An equal object in its place may be a part of another attribute.
        return value is self.value or not self.contents or dump.pickled is None


@dataclasses.dataclass
class Baseline:
    starts: dict[str, dict[str, Start]] = dataclasses.field(default_factory=dict)  # by owner
    settings: dict[str, str] = dataclasses.field(default_factory=dict)  # flat, as text
    requires_grad: Flags = dataclasses.field(default_factory=dict)
    has_been_restored: bool = False
    restored: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    # What the last restored state lacked, as "Class.attribute", and why.
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    warned: set[str] = dataclasses.field(default_factory=set)
    # By an attribute's name and the classes in it: why its pickle does not load, or None.
    load_errors: dict[tuple[str, frozenset[type]], str | None] = dataclasses.field(
        default_factory=dict
    )

    @property
    def digest(self) -> str:
        text = function_texts.exact_only(repr(sorted(self.settings.items())))
        return xxhash.xxh3_64_hexdigest(text.encode())

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning("%s", printable(message))

    def load_error(
        self, owner: object, name: str, dump: Dump | None, lookup: "Lookup"
    ) -> str | None:
        """A class with its own `__getattr__` or `__new__` may pickle, and then never load."""
        if dump is None or dump.pickled is None:
            return None
        if (name, dump.kinds) not in self.load_errors:
            try:
                data.load(dump.pickled, dump.tensors, lookup.links, near=[owner])
                self.load_errors[name, dump.kinds] = None
            except Exception as error:
                self.load_errors[name, dump.kinds] = type(error).__name__
        return self.load_errors[name, dump.kinds]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()  # a copy of its holder has no use for it


def of(home: object) -> Baseline:
    if not isinstance(vars(home).get("_ckpt_baseline"), Baseline):
        vars(home)["_ckpt_baseline"] = Baseline()
    return vars(home)["_ckpt_baseline"]


def record(scope: Scope) -> None:
    """Once the objects are built. A later call moves the baseline, but not past a restore."""
    baseline, starts = of(scope.home), dict[str, dict[str, Start]]()
    links = Lookup(scope)
    for key, owner in scope.owners.items():
        earlier, starts[key] = baseline.starts.get(key, {}), {}
        for name, value in watched(owner, scope.saves_unlisted).items():
            if (key, name) not in baseline.restored:
                starts[key][name] = _start(name, value, links)
            elif name in earlier:
                starts[key][name] = earlier[name]
    baseline.starts = starts
    if not baseline.has_been_restored:
        baseline.requires_grad = requires_grad_of(scope.networks())
        for network in scope.networks().values():
            note_placeholders(network)
    if scope.owners:
        given = {k: v for k, v in scope.settings().items() if k not in settings.MULTI_AGENT}
        baseline.settings = {path_text(path): repr(value) for path, value in leaves(given)}


def watched(owner: object, saves_unlisted: bool) -> schema.Attributes:
    """The owner's attributes that are saved here if they change.

    A listed one is saved as the `state_dict` of each module in it. So it is among these too, for
    a restore that has no such module to load that into.
    """
    listed, excluded = attributes.declared(owner), attributes.excluded(owner)
    found = {}
    for name, value in ownership.own_values(owner).items():
        if name in listed or (saves_unlisted and name not in excluded):
            found[name] = value
    return found


class Lookup:
    """A scope's links, found only if an attribute needs them."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @functools.cached_property
    def links(self) -> Links:
        return {**self._scope.links(), **self._scope.owners}

    @functools.cached_property
    def names(self) -> Names:
        return names_of(self.links)

    def dump(
        self, name: str, value: object, limit: int | None = LIMIT, sought: Collection[int] = ()
    ) -> Dump | NotData | None:
        """None for a plain value, which needs no pickle."""
        if type(value) in PLAIN and not (isinstance(value, str) and len(value) > LIMIT):
            return None
        is_code = issubclass(type(value), (*_CODE, torch.device))
        if id(value) in self.names or (is_code and not self._is_own_method(value)):
            return NotData(Obstacle.REFERENCE, type(value).__name__)
        try:
            return data.dump({name: value}, self.names, limit, sought)
        except NotData as error:
            return error.with_traceback(None)

    def _is_own_method(self, value: object) -> bool:
        """As in `self.phase = self.warm_up`, which says where the run stands."""
        owners = self._scope.owners.values()
        return data.is_named_method(value) and any(value.__self__ is each for each in owners)


def _start(name: str, value: object, lookup: Lookup) -> Start:
    dump = lookup.dump(name, value)
    if isinstance(dump, NotData):
        return Start(value, dump, {"values": {}, "shapes": {}})
    if isinstance(dump, Dump):
        dump = dataclasses.replace(dump, tensors=copy_of(dump.tensors) if dump.pickled else [])
    outline: schema.Outline = {"values": {}, "shapes": {}}
    inside: Contents = {}
    with contextlib.suppress(Exception):  # the user's container may refuse to be walked
        inside = {} if dump is None else contents_of(name, value, lookup.names)
        for path, text, shape in _outline(value, (name,), {} if dump is None else lookup.names):
            outline["values"][path] = text
            if shape:
                outline["shapes"][path] = shape
    return Start(value, dump, outline, inside)


def _outline(value: Any, path: Path, live: Names) -> Iterator[tuple[Path, str, str]]:
    """The value and the shape of each part, where a setting may have given it one.

    The numbers in an array are left out unless all are the same, since they may be random.
    """
    if type(value) in PLAIN or isinstance(value, np.generic):
        yield path, repr(value)[:200], ""
    elif isinstance(value, np.ndarray | torch.Tensor):
        yield path, _constant(value), str(list(value.shape))
    elif isinstance(value, torch.nn.Module | torch.optim.Optimizer) and id(value) not in live:
        yield path, "", str(shapes_of(value))
        for position, group in enumerate(getattr(value, "param_groups", ())):
            for key in group.keys() - {"params"}:
                yield (*path, position, key), repr(group[key]), ""
    else:
        is_row = isinstance(value, list) and len(value) > 0
        bound = repr(value.maxlen) if isinstance(value, deque) else ""
        yield path, bound, str(len(value)) if is_row else ""
        items = list(children(value) or (reach.attributes(value) or {}).items())
        is_small = len(path) < _OUTLINED_DEPTH and len(items) <= _OUTLINED_ITEMS
        if is_small and id(value) not in live and not callable(value):
            for key, item in items:
                if type(key) in PLAIN:
                    yield from _outline(item, (*path, key), live)


def _constant(array: np.ndarray | torch.Tensor) -> str:
    if isinstance(array, torch.Tensor) and (array.is_sparse or array.is_meta):
        return ""
    flat = array.reshape(-1)
    if not 0 < len(flat) <= _OUTLINED_ITEMS:
        return ""
    values = set(map(repr, flat.tolist()))
    return values.pop() if len(values) == 1 else ""


def contents_of(
    name: str, value: object, foreign: Collection[int], like: Contents | None = None
) -> Contents:
    """The objects in an attribute that a restore can fill in place, as others may refer to them.

    With the value itself. Given `like`, only those that are still at their place.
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
    return children(obj) or children(reach.attributes(obj)) or ()


def requires_grad_of(networks: dict[str, Any]) -> Flags:
    return {name: each.requires_grad for name, each in _parameters(networks).items()}


def take_requires_grad(networks: dict[str, Any], built: Flags) -> Flags:
    """A callback that remembers having frozen a layer does not freeze it again after a restore."""
    return {
        name: on for name, on in requires_grad_of(networks).items() if on != built.get(name, True)
    }


def put_requires_grad(networks: dict[str, Any], built: Flags, saved: Flags) -> None:
    flags = built | saved
    for name, parameter in _parameters(networks).items():
        if name in flags and parameter.requires_grad != flags[name]:
            parameter.requires_grad = flags[name]


def _parameters(networks: dict[str, Any]) -> dict[str, torch.nn.Parameter]:
    return {
        f"{name}/{path.replace('_orig_mod.', '')}": parameter
        for name, network in networks.items()
        if isinstance(network, torch.nn.Module)
        for path, parameter in network.named_parameters()
    }
