"""A digest of a replay buffer's data, by which a save knows what it has written before.

The checksum of a pickle would not do. A pickle also records which equal texts and dtypes are one
object, and that is another matter after a restore.
"""

import pickle
from collections import defaultdict
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from rllib_ckpt.rllib.ray_internals import pickling
from rllib_ckpt.storage.files import HashingFile


def of(data: object) -> str:
    digest = HashingFile()
    (by_value := _ByValue(digest)).dump(data)
    pickling.Pickler(digest).dump([obj for _, obj in by_value.others.values()])
    return digest.hash.hexdigest()


class _ByValue(pickle.Pickler):
    """Writes a value each time that it meets it, and a number in the place of any other object."""

    def __init__(self, file: HashingFile) -> None:
        super().__init__(file, protocol=5)
        self.fast = True
        self.others: dict[int, tuple[int, object]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if obj is int or _is_flat(obj):
            return NotImplemented
        number, _ = self.others.setdefault(id(obj), (len(self.others), obj))
        return int, (number,)


def _is_flat(obj: object) -> bool:
    """Whether it can neither refer to itself nor share anything large, as the user's infos can."""
    if isinstance(obj, np.ndarray):
        return not obj.dtype.hasobject
    if isinstance(obj, defaultdict):
        return all(isinstance(value, InfiniteLookbackBuffer) for value in obj.values())
    return isinstance(obj, np.generic | np.dtype | gym.Space | InfiniteLookbackBuffer)
