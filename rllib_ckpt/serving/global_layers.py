"""Gives a rebuilt network its own copy of the layers and data that its class takes from globals.

Policies often share a layer through a module's variable or a class attribute. Every network in the
process then holds that one object, so filling it would change a live run and each loaded policy.
"""

import copy
import gc
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from rllib_ckpt.errors import UsageError
from rllib_ckpt.state import bytecode, reach
from rllib_ckpt.state.convert import to_torch
from rllib_ckpt.state.origins import home_of, is_users_class, origin, package_of
from rllib_ckpt.state.tree import is_plain_data

T = TypeVar("T")

_LAYERS = (torch.nn.Module, torch.Tensor, np.ndarray)
_MOST_ITEMS = 10_000  # of a global list or dict that is copied
_CALLS = (types.FunctionType, types.MethodType)
_CONSTRUCTORS = {"__init__", "setup"}


def made_own(made: T, loading: Mapping[str, Any] | None = None) -> T:
    """Replaces the globals in a policy or module with copies.

    Before it is given the weights in `loading`, that is done only if another network holds them.
    Otherwise the globals are filled first, for any code that goes to them in a way not seen here.
    """
    if not any(map(_own_classes, set().union(*(level.kinds for level in reach.levels(made))))):
        return made
    # A hook on a global is a method of each network that has it.
    held = reach.reachable(made, lambda each: type(each) is types.MethodType)
    classes = [cls for cls in {type(each) for _, each in held} if _own_classes(cls)]
    network: Any = made if isinstance(made, torch.nn.Module) else getattr(made, "model", None)
    ends, ids = {id(made), id(network)}, {id(each) for _, each in held}
    named = _layers_named_by(classes, ends, _members)
    shared = {key: each for key, (_, each) in named.items() if key in ids and _is_writable(each)}
    if not shared:
        return made
    if loading is not None and not _is_held_elsewhere(list(shared.values()), ids | {*named}):
        return made
    # A copy would get the weights, and code that goes to the global itself would not see them.
    stored = gc.get_referents(*(each for _, each in held))
    code = [getattr(each, "__func__", each) for each in stored if type(each) in _CALLS]
    kept = _layers_named_by(classes, ends, lambda cls: _acting_members(cls, code), code)
    # Others may hold a layer's inner dicts too, as the record of a build does.
    parts = reach.reachable(shared, lambda each: id(each) in ends or type(each) in _CALLS)
    inside = {id(each) for _, each in parts}
    holders = reach.reachable(made, lambda each: id(each) in inside)
    memo: dict[int, Any] = {id(each): each for _, each in (*holders, *kept.values())}
    for key, (_, each) in named.items():
        if isinstance(each, torch.Tensor) and not each.is_leaf:  # which torch refuses to copy
            memo.setdefault(key, each.detach().clone())
    try:
        copy.deepcopy(shared, memo)
    except Exception:  # as for a lock, or a pointer
        memo, kept = {}, named
    if loading and isinstance(network, torch.nn.Module):
        _refuse_to_overwrite(network, loading, kept, ids)
    return reach.replace(made, holders, lambda _, each: memo.get(id(each), each))


def _is_writable(value: object) -> bool:
    return not isinstance(value, np.ndarray) or value.flags.writeable


def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if is_users_class(base) or origin(base) == "example"]


def _members(cls: type) -> Iterator[reach.Named]:
    return (item for base in _own_classes(cls) for item in vars(base).items())


def _acting_members(cls: type, stored: list[Any]) -> list[reach.Named]:
    """Returns the members that RLlib, torch or `stored` code may call, and those that they name."""
    members, own = list(_members(cls)), _own_classes(cls)
    names = {name for base in cls.__mro__ if base not in own for name in vars(base)}
    names |= bytecode.names_in(*stored)
    found: list[reach.Named] = []
    while new := [each for each in members if each[0] in names - _CONSTRUCTORS]:
        members = [each for each in members if each[0] not in names - _CONSTRUCTORS]
        names |= bytecode.names_in(*(_function(value) for _, value in new))
        found += new
    return found


def _function(value: Any) -> Any:
    """Returns the function inside a method, a property or a decorator, or else the value."""
    if issubclass(type(value), property):
        return value.fget
    is_wrapped = issubclass(type(value), types.FunctionType | staticmethod | classmethod)
    return inspect.unwrap(value) if is_wrapped else value


def _layers_named_by(
    classes: list[type],
    ends: set[int],
    members: Callable[[type], Iterable[reach.Named]],
    code: Iterable[Any] = (),
) -> dict[int, reach.Named]:
    """Returns the layers and data that `members` and `code` lead to, by id, with their names."""
    packages = {package_of(base) for cls in classes for base in _own_classes(cls)} - {"ray"}

    def is_own(module: str) -> bool:
        return origin(module) in ("user", "example") or package_of(module) in packages

    pending: list[reach.Named] = [("", each) for each in (*classes, *code)]
    seen, found = set[int](), dict[int, reach.Named]()
    for name, given in pending:
        if id(value := _function(given)) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), type):
            pending += members(value)
        elif type(value) is types.FunctionType:
            pending += _variables(value, is_own) if is_own(home_of(value)) else ()
        else:
            if type(value) in (list, dict) and is_plain_data(value, _MOST_ITEMS):
                found[id(value)] = name, value
            for level in reach.levels(value, ends):
                for each in reach.among(level.objects, level.kinds, _LAYERS):
                    found.setdefault(id(each), (name, each))
    return found


def _variables(function: Any, is_own: Callable[[str], bool]) -> Iterator[reach.Named]:
    yield from bytecode.closure_of(function).items()
    yield from ((function.__name__, each) for each in function.__defaults__ or ())
    names, spaces = bytecode.names_in(function), [function.__globals__]
    for space in spaces:  # which grows, for `package.module.name`
        for name in names & space.keys():
            if not issubclass(type(value := space[name]), types.ModuleType):
                yield name, value
            elif is_own(value.__name__) and all(vars(value) is not each for each in spaces):
                spaces.append(vars(value))


def _refuse_to_overwrite(
    network: torch.nn.Module,
    weights: Mapping[str, Any],
    kept: dict[int, reach.Named],
    own: set[int],
) -> None:
    """Raises if loading would change a global that another network holds too."""
    for key, tensor in network.state_dict(keep_vars=True).items():
        if id(tensor) not in kept or key not in weights:
            continue
        if torch.equal(to_torch(weights[key], tensor.device), tensor):
            continue
        name = kept[id(tensor)][0]
        if _is_held_elsewhere([each for by, each in kept.values() if by == name], own | {*kept}):
            raise UsageError(
                f"{type(network).__name__} computes with the global `{name}`. Loading {key} into "
                "it would change every network of this process that has it, such as a live "
                f"Algorithm's. Assign `{name}` to an attribute of another name in the constructor "
                "and compute with that, which lets a loaded policy have a copy. Or load this "
                "checkpoint in a process of its own."
            )


def _is_held_elsewhere(layers: list[Any], own: set[int]) -> bool:
    """Tells whether a torch module that is not among `own` has one of them as a part."""
    gc.collect()  # a policy that was dropped is held by its own cycles
    parts = [each for each in gc.get_referrers(*layers) if isinstance(each, dict)]
    ids = set(map(id, parts)) - own
    if any("_modules" in each for each in parts if id(each) in ids):  # it is a plain attribute
        return True
    for holder in gc.get_referrers(*parts):
        fields = vars(holder) if issubclass(type(holder), torch.nn.Module) else holder
        if type(fields) is dict and ids & {id(fields.get(k)) for k in ("_modules", "_parameters")}:
            return True
    return False
