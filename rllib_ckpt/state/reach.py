"""Finds every object that an agent holds, and replaces values wherever they are held.

This walks live objects, with their cycles and their identity; a saved state is a tree instead.
It reads and writes attributes directly, so that no property or `__setattr__` of theirs runs.
"""

import enum
import functools
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rllib_ckpt.state.tree import own_dict

# Values that hold nothing, and things that belong to the process rather than to an agent.
_ATOMS = (str, bytes, int, float, np.generic, enum.Enum, type(None))
_NOT_ENTERED = (*_ATOMS, type, types.ModuleType, types.FunctionType, logging.Logger)

# A value and the attribute or key that it is under. A sequence passes its name on to its items.
Named = tuple[str, Any]


def reachable(root: Any, is_end: Callable[[Any], bool] | None = None) -> list[Named]:
    """Returns each object that `root` leads to, once, short of those that `is_end` picks."""
    found: dict[int, Named] = {}
    pending: list[Named] = [("", root)]
    while pending:
        name, obj = pending.pop()
        if issubclass(type(obj), _NOT_ENTERED) or id(obj) in found:
            continue
        if is_end is None or not is_end(obj):
            found[id(obj)] = name, obj
            pending.extend(_held(name, obj))
    return list(found.values())


def replace(root: Any, holders: list[Named], change: Callable[[str, Any], Any]) -> Any:
    """Puts `change(name, value)` in the place of each value in `holders`. Returns the root."""
    rebuilt: dict[int, Any] = {}

    def new(name: str, value: Any) -> Any:
        if not issubclass(type(value), tuple | frozenset):
            return change(name, value)
        if id(value) not in rebuilt:
            fields = getattr(value, "_fields", None)
            items = list(map(new, fields or [name] * len(value), value))
            if _same(items, value):
                return value
            rebuilt[id(value)] = value._make(items) if fields else type(value)(items)
        return rebuilt[id(value)]

    for name, holder in holders:
        _rewrite(name, holder, new)
    return new("", root)


def _held(name: str, obj: Any) -> Iterator[Named]:
    kind = type(obj)
    if issubclass(kind, dict):
        for key, value in dict.copy(obj).items():  # a subclass's `items` is not run
            yield "", key
            yield _name(key), value
    elif issubclass(kind, list | tuple | deque | set | frozenset):
        yield from ((name, item) for item in list(obj))
    elif issubclass(kind, np.ndarray) and obj.dtype == object:
        yield from ((name, item) for item in obj.flat)
    elif kind is types.MethodType:
        yield "", obj.__self__
        return
    elif kind is functools.partial:
        yield "", (obj.func, obj.args, obj.keywords)
    elif issubclass(kind, torch.jit.ScriptModule):
        yield from _scripted_tensors(obj)
    yield "", own_dict(obj)
    yield from ((slot.__name__, value) for slot, value in _slots(obj))


def _rewrite(name: str, obj: Any, new: Callable[[str, Any], Any]) -> None:
    kind = type(obj)
    if issubclass(kind, dict):
        items = list(dict.items(obj))
        # An optimizer's state has parameters for keys.
        keys = [new("", key) if isinstance(key, torch.Tensor) else key for key, _ in items]
        if not _same(keys, dict.keys(obj)):
            obj.clear()
            obj.update(zip(keys, (value for _, value in items), strict=True))
        for key, (_, value) in zip(keys, items, strict=True):
            if (changed := new(_name(key), value)) is not value:
                dict.__setitem__(obj, key, changed)
    elif issubclass(kind, list | deque | set):
        values = [new(name, item) for item in obj]
        if not _same(values, obj):
            obj.clear()
            fill = obj.update if issubclass(kind, set) else obj.extend
            fill(values)
    elif issubclass(kind, np.ndarray) and obj.dtype == object:
        for index, value in np.ndenumerate(obj):
            if (changed := new(name, value)) is not value:
                obj[index] = changed
    elif kind is functools.partial:
        obj.__setstate__((obj.func, new("", obj.args), obj.keywords, vars(obj)))
    elif issubclass(kind, torch.jit.ScriptModule):
        for key, value in _scripted_tensors(obj):
            setattr(obj, key, new(key, value))
    for slot, value in _slots(obj):
        if (changed := new(slot.__name__, value)) is not value:
            slot.__set__(obj, changed)


def _name(key: object) -> str:
    return key if isinstance(key, str) else ""


def _same(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))


def _scripted_tensors(module: torch.nn.Module) -> list[Named]:
    """Returns the tensors that TorchScript keeps in C++, out of sight of `__dict__`."""
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _slots(obj: Any) -> Iterator[tuple[Any, Any]]:
    for base in type(obj).__mro__:
        if "__slots__" in vars(base):
            for slot in vars(base).values():
                if isinstance(slot, types.MemberDescriptorType):
                    try:
                        yield slot, slot.__get__(obj)
                    except AttributeError:  # never assigned
                        continue
