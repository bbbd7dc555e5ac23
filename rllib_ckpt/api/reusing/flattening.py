"""The two API stacks can flatten a Dict observation in different orders."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_ckpt.serving.key_order import order_fits

Place = tuple[Any, ...]  # the keys and indices that lead to a leaf


def old_positions(space: Any, example: Any = None) -> np.ndarray | None:
    """For each value that `FlattenObservations` gives, its position on the old stack.

    None if they are the same. The old stack goes by the order of an OrderedDict, which only an
    `example` from the env shows for certain.
    """
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return None
    positions, start = {}, 0
    for place, leaf in _leaves_in_old_order(space, example, True):
        size = spaces.flatdim(leaf)
        positions[place], start = np.arange(start, start + size), start + size
    if list(positions) == sorted(positions):
        return None
    return np.concatenate([positions[place] for place in sorted(positions)])


def _leaves_in_old_order(
    space: Space, example: Any, may_sort: bool, place: Place = ()
) -> Iterator[tuple[Place, Space]]:
    keys: list[Any]
    if isinstance(space, spaces.Tuple):
        keys = list(range(len(space)))
    elif not isinstance(space, spaces.Dict):
        yield place, space
        return
    elif not order_fits(space, sorted(space.spaces)):
        keys = list(space.spaces)
    else:
        keys = list(example) if isinstance(example, OrderedDict) else sorted(space.spaces)
    for key in keys:
        part = None if example is None else example[key]
        yield from _leaves_in_old_order(space[key], part, may_sort, (*place, key))
