"""The one traversal of nested state.

dm-tree cannot serve: it sorts dict keys, so it fails on the mixed int and str keys of real
optimizers, and it drops a deque's `maxlen`.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Path = tuple[Any, ...]

PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, tuple, deque)


def path_text(path: Path) -> str:
    return "/".join(map(str, path))


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys and values as they are now, or None for a leaf.

    Another thread may add to it during a walk, and even while its pairs are listed, since making
    one can start a collection. It cannot while a plain container is copied.
    """
    if type(node) is dict:
        return node.copy().items()
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, _SEQUENCES):
        return enumerate(list(node))
    return None


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    items = children(node)
    if items is None:
        yield path, node
    for key, value in items or ():
        yield from leaves(value, (*path, key))


def map_leaves(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """`node` with `function(path, leaf)` for each leaf, in new containers of the same types.

    `PLAIN` values inside a container, which are most of a state, stay without a call.
    """
    if not isinstance(node, (dict, *_SEQUENCES)):
        return function(path, node)
    # A shallow copy keeps the subclass, a default factory and a maxlen.
    rebuilt = list(node) if isinstance(node, tuple) else copy.copy(node)
    for key, value in children(rebuilt) or ():
        if type(value) not in PLAIN:
            rebuilt[key] = map_leaves(function, value, (*path, key))
    if isinstance(node, tuple):
        return node._make(rebuilt) if hasattr(node, "_make") else type(node)(rebuilt)
    return rebuilt


def attributes(obj: Any) -> dict[str, Any]:
    """An object's own attributes, slots included."""
    found = dict(getattr(obj, "__dict__", {}))
    for name in slot_names(type(obj)):
        if hasattr(obj, name):
            found[name] = getattr(obj, name)
    return found


def slot_names(cls: type) -> list[str]:
    names: list[str] = []
    for base in cls.__mro__:
        slots = vars(base).get("__slots__", ())
        names += [slots] if isinstance(slots, str) else slots
    # A class may list as a slot a name that it then defines as a property.
    return [n for n in names if type(getattr(cls, n, None)).__name__ == "member_descriptor"]
