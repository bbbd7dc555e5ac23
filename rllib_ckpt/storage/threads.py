"""Copying and hashing in several threads, since one cannot use all of the memory's bandwidth."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = min(4, os.cpu_count() or 1)


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps `function` over the items. It must be safe to call again for an item."""
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            results = pool.map(function, items)
        except RuntimeError:  # no thread starts in an exit handler, from which users do save
            results = map(function, items)
        return list(results)
