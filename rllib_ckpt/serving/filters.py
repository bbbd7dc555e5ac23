"""RLlib's MeanStdFilter with saved statistics.

Not through its own `from_state`, which unpickles what the file holds.
"""

from typing import Any

import numpy as np
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.filter import MeanStdFilter, RunningStat
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rllib_ckpt.reading.view import Filter, Stats


def frozen_filter(saved: Filter | None, space: Space) -> MeanStdFilter:
    """The filter for observations of `space`. Call it with `update=False`."""
    if saved is None:
        raise ValueError("the statistics of its MeanStdFilter are not in the checkpoint")
    structure = get_base_struct_from_space(space)
    result = MeanStdFilter((), saved.demean, saved.destd, saved.clip)
    result.shape = tree.map_structure(_shape, structure)
    stats = map(_running, saved.stats, tree.flatten(result.shape))
    result.running_stats = result.buffer = tree.unflatten_as(structure, list(stats))
    result.no_preprocessor = not isinstance(result.shape, np.ndarray)  # nested, or skipped
    return result


def connector_filter(state: dict[str, Any]) -> Filter:
    """From one agent's part of the state of the new stack's connector."""
    stats = [Stats.read(each) for each in state["running_stats"]]
    return Filter(state["de_mean_to_zero"], state["de_std_to_one"], state["clip_by_value"], stats)


def _shape(space: Space) -> np.ndarray | None:
    is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return None if is_index else np.array(space.shape, int)


def _running(saved: Stats, shape: np.ndarray | None) -> RunningStat:
    if shape is not None and saved.mean.shape != tuple(shape):
        raise ValueError(f"its filter has shape {saved.mean.shape}, not {tuple(shape.tolist())}")
    stats = RunningStat(saved.mean.shape)
    stats.num_pushes, stats.mean_array = saved.count, saved.mean
    stats.sum_sq_diff_array = saved.sum_of_squares
    return stats
