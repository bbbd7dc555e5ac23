"""What a value holds: the one step into it, `children`, and the walks of nested state.

dm-tree cannot serve: it sorts dict keys, so it fails on the mixed int and str keys of real
optimizers, and it drops a deque's `maxlen`.
"""

import contextlib
import copy
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Path = tuple[Any, ...]

PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, tuple, deque)
CONTAINERS = (dict, *_SEQUENCES)
_ABSENT = object()


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Keeps the result for each class, whose instances may be millions."""
    return functools.lru_cache(maxsize=1024)(function)


def path_text(path: Path) -> str:
    return "/".join(map(str, path))


def children(node: Any, objects: bool = False) -> Iterable[tuple[Any, Any]] | None:
    """Returns a container's keys and values as they are now, or None for a leaf.

    With `objects`, any other object that has a `__dict__` gives the items of that.

    Another thread may add to it during a walk, and even while its pairs are listed, since making
    one can start a collection. It cannot while a plain container is copied.
    """
    if type(node) is dict:
        return node.copy().items()
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, _SEQUENCES):
        return enumerate(list(node))
    return children(own_dict(node)) if objects else None


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    items = children(node)
    if items is None:
        yield path, node
    for key, value in items or ():
        if type(value) in PLAIN:
            yield (*path, key), value
        else:
            yield from leaves(value, (*path, key))


def map_leaves(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """Returns `node` with `function(path, leaf)` for each leaf, in new, like containers.

    `PLAIN` values inside a container, which are most of a state, stay without a call.
    """
    if not isinstance(node, CONTAINERS):
        return function(path, node)
    if type(node) is dict or type(node) is list:
        rebuilt: Any = node.copy()
    else:  # a shallow copy keeps the subclass, a default factory and a maxlen
        rebuilt = list(node) if isinstance(node, tuple) else copy.copy(node)
    for key, value in rebuilt.items() if type(node) is dict else children(rebuilt) or ():
        if type(value) not in PLAIN:
            rebuilt[key] = map_leaves(function, value, (*path, key))
    if isinstance(node, tuple):
        return node._make(rebuilt) if hasattr(node, "_make") else type(node)(rebuilt)
    return rebuilt


def is_plain_data(value: Any, most: int, levels: int = 3) -> bool:
    """Tells whether it is only numbers, texts and arrays, with at most `most` items in any part."""
    if type(value) in (list, tuple, dict):
        if not levels or len(value) > most:
            return False
        parts = (each for pair in children(value) or () for each in pair)
        return all(is_plain_data(each, most, levels - 1) for each in parts)
    if type(value) is np.ndarray:
        return value.size <= most and value.dtype.kind in "biuf"
    return type(value) in PLAIN or isinstance(value, np.number | np.bool_)


def own_dict(obj: Any) -> dict[str, Any] | None:
    """Returns the object's very `__dict__`, if it has one. None of its code runs."""
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None


def attributes(obj: Any) -> dict[str, Any]:
    """Returns an object's own attributes, slots included."""
    found = dict(getattr(obj, "__dict__", {}))
    for name in slot_names(type(obj)):
        if hasattr(obj, name):
            found[name] = getattr(obj, name)
    return found


@per_class
def slot_names(cls: type) -> list[str]:
    names: list[str] = []
    for base in cls.__mro__:
        slots = vars(base).get("__slots__", ())
        names += [slots] if isinstance(slots, str) else slots
    # A class may list as a slot a name that it then defines as a property.
    return [n for n in names if isinstance(getattr(cls, n, None), types.MemberDescriptorType)]


@contextlib.contextmanager
def preserved(holder: Any, /, *names: str, **given: object) -> Iterator[None]:
    """Sets `given` for the block. Afterwards those and `names` are as they were, or absent again.

    They are the items of a dict, or the attributes of any other object.
    """
    with contextlib.ExitStack() as stack:
        for name in (*names, *given):
            stack.callback(_put, holder, name, _own(holder, name))
        for name, value in given.items():
            _put(holder, name, value)
        yield


def _own(holder: Any, name: str) -> object:
    if isinstance(holder, dict):
        return holder.get(name, _ABSENT)
    if hasattr(getattr(type(holder), name, None), "__set__"):  # a property or a slot
        return getattr(holder, name, _ABSENT)
    return vars(holder).get(name, _ABSENT)


def _put(holder: Any, name: str, value: object) -> None:
    if isinstance(holder, dict):
        if value is _ABSENT:
            holder.pop(name, None)
        else:
            holder[name] = value
    elif value is not _ABSENT:
        setattr(holder, name, value)
    else:
        with contextlib.suppress(AttributeError):
            delattr(holder, name)
