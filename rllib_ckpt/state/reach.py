"""Finds every object that an agent holds, and replaces values wherever they are held.

This walks live objects, with their cycles and their identity; a saved state is a tree instead.
It reads and writes attributes directly, so that no property or `__setattr__` of theirs runs.
"""

import enum
import functools
import gc
import itertools
import logging
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_ckpt.state.tree import CONTAINERS, PLAIN, own_dict, per_class

# Values that hold nothing, and things that belong to the process rather than to an agent.
_ATOMS = (str, bytes, int, float, np.generic, enum.Enum, type(None))
_NOT_ENTERED = (*_ATOMS, type, types.ModuleType, types.FunctionType, logging.Logger)

FEW = 16  # items, which are sooner walked one by one than searched by `levels`

# A value and the attribute or key that it is under. A sequence passes its name on to its items.
Named = tuple[str, Any]


class Level(NamedTuple):
    objects: list[Any]
    ids: set[int]
    kinds: set[type]  # of those, and of the numbers, texts and code among them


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
            pending += [each for each in _held(name, obj) if type(each[1]) not in PLAIN]
    return list(found.values())


def around(root: Any, wanted: set[int], ends: Collection[int]) -> list[Named]:
    """Returns the holders that `replace` needs to reach the `wanted` ids, short of those in `ends`.

    Unlike `reachable`, it passes over the long containers that lead to none of them.
    """
    done = set(ends) - wanted

    def is_end(obj: Any) -> bool:
        if id(obj) in done or id(obj) in ends:
            return True
        is_long = issubclass(type(obj), CONTAINERS) and len(obj) > FEW
        is_idle = is_long and not any(level.ids & wanted for level in levels(obj, done))
        if id(obj) not in wanted and not issubclass(type(obj), tuple | frozenset):
            done.add(id(obj))  # a tuple is made anew, so each of its holders has to be found
        return is_idle

    return reachable(root, is_end)


def levels(
    root: Any, ends: Set[int] = frozenset(), through: tuple[type, ...] = (object,)
) -> Iterator[Level]:
    """Yields what `root` leads to, each object once, by its distance from there.

    It stops short of the ids in `ends`, and looks only into instances of `through`. Unlike
    `reachable` it gives no names, and is many times quicker, since its loops run in C.
    """
    seen, held = set[int](), [root]
    alive = []  # or a new object might get the id of one that a thread has dropped
    while kinds := set(map(type, held)):
        entered = {kind for kind in kinds if not issubclass(kind, _NOT_ENTERED)}
        held = _of_kinds(held, kinds, entered)
        if len(ids := set(map(id, held))) < len(held) or ids & seen or ids & ends:
            ids = ids - seen - ends
            held = list(map(dict(zip(map(id, held), held, strict=True)).__getitem__, ids))
        seen |= ids
        alive.append(held)
        yield Level(held, ids, kinds)
        held = gc.get_referents(*(holders := among(held, entered, through)))
        for array in among(holders, entered, (np.ndarray,)):
            if array.dtype == object:  # whose items the collector does not know
                held.extend(array.flat)


def instances_in(
    root: Any, bases: tuple[type, ...], through: tuple[type, ...] = (object,)
) -> list[Any]:
    """Returns the instances of `bases` that `levels` finds."""
    found = levels(root, through=through)
    return [each for level in found for each in among(level.objects, level.kinds, bases)]


def among(objects: Collection[Any], kinds: set[type], bases: tuple[type, ...]) -> list[Any]:
    """Returns the instances of `bases` among objects whose classes are `kinds`."""
    return _of_kinds(objects, kinds, {kind for kind in kinds if issubclass(kind, bases)})


def _of_kinds(objects: Collection[Any], kinds: set[type], wanted: set[type]) -> list[Any]:
    picks = map(wanted.__contains__, map(type, objects)) if wanted else ()
    return list(objects if wanted == kinds else itertools.compress(objects, picks))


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
    for slot in _slots_of(type(obj)):
        try:
            yield slot, slot.__get__(obj)
        except AttributeError:  # never assigned
            continue


@per_class
def _slots_of(cls: type) -> list[Any]:
    fields = (vars(base).values() for base in cls.__mro__ if "__slots__" in vars(base))
    return [each for some in fields for each in some if type(each) is types.MemberDescriptorType]
