"""The pass over freshly read data that opens nested files and checks the nesting."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_ckpt.reading.arrays import RawBytes
from rllib_ckpt.reading.limits import BYTES_PER_VALUE, MAX_DEPTH, Budget, OverLimit
from rllib_ckpt.reading.records import Record

_ATOMS = {str, int, float, bool, type(None)}
_DICTS = {dict, collections.OrderedDict, collections.defaultdict}
TOO_DEEP = f"its nesting is over the limit of {MAX_DEPTH} levels"


def open_nested(
    data: Any, layers: int, parse: Callable[[bytes, int], tuple[Any, int]], budget: Budget
) -> Any:
    """`data`, with each byte string in it replaced by what `parse` makes of it.

    `layers` counts the files around a value. `parse` takes it, and gives it for the contents.
    """
    # By id: the value (so that its id is not reused), its replacement, its height and its size.
    done: dict[int, tuple[Any, Any, int, int]] = {}

    def visit(value: Any, depth: int, layers: int) -> tuple[Any, Any, int, int]:
        if id(value) in done:
            return done[id(value)]
        if depth > MAX_DEPTH:
            raise OverLimit(TOO_DEEP)
        result = bytearray(value) if type(value) is RawBytes else value
        if type(result) is bytes:
            result, layers = parse(result, layers)
        done[id(value)] = (value, result, 0, 1)  # for a cycle that leads back here
        slots = _slots(result)
        height, size, changed = 0, 1 + len(slots), {}
        items = slots.items() if isinstance(slots, dict) else enumerate(slots)
        for key, child in items:
            if type(child) not in _ATOMS:
                _, new, below, values = visit(child, depth + 1, layers)
                height, size = max(height, below + 1), size + values - 1
                if new is not child:
                    changed[key] = new
        if height > MAX_DEPTH:
            raise OverLimit(TOO_DEEP)
        if type(result) is tuple and changed:
            result = tuple(changed.get(index, item) for index, item in enumerate(result))
        else:
            for key, new in changed.items():
                slots[key] = new
        done[id(value)] = (value, result, height, size)
        return done[id(value)]

    _, result, _, size = visit(data, 0, layers)
    done.clear()  # `visit` refers to itself, and would keep the data until the next collection
    budget.spend(size * BYTES_PER_VALUE, "its values")
    return result


def _slots(value: Any) -> Any:
    kind = type(value)
    if kind in _DICTS or kind in (list, tuple, collections.deque):
        return value
    if kind is np.ndarray and value.dtype == object:
        return value.flat
    return vars(value) if kind is Record else ()
