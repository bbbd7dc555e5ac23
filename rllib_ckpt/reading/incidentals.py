"""What differs between the checkpoints of two equal runs: clocks, and what each process draws."""

from numbers import Real
from typing import Any

import numpy as np

from rllib_ckpt import schema

_EVERYWHERE = ("_time_total", "_next_unroll_id")
# By a key that tells the kind of object: its keys that are left out.
_BY_KIND = {
    "t_started": ("_start_time", "_last_step_time"),  # an episode of the new stack
    "env_t_started": ("_start_time", "_last_step_time"),  # one with several agents
    "buffer_structs": ("unroll_id",),  # the old stack's collector, which counts by process
    "agent_index": ("unroll_id",),  # its columns
    "clear_on_reduce": ("_hist", "_is_tensor"),  # a metric before Ray 2.53
}


def is_episodes(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() >= schema.Episodes.__required_keys__


def without_incidentals(node: Any) -> Any:
    """One level of a checkpoint's contents."""
    if not isinstance(node, dict):
        return node
    dropped = {*_EVERYWHERE}.union(*(keys for kind, keys in _BY_KIND.items() if kind in node))
    if node.get("multi_agent_episode_id") is not None:
        dropped.add("id_")  # an agent's part of an episode gets its id from the system
    if is_episodes(node):
        dropped.add("spaces")  # so may a space's generator get its seed
    kept = {key: value for key, value in node.items() if key not in dropped}
    if "_agent_ids" in node:  # RLlib's PettingZoo wrappers list this set in the order of its hashes
        lists = (key for key in ("agents", "possible_agents") if isinstance(node.get(key), list))
        kept |= {key: sorted(node[key], key=str) for key in lists}
    if "clear_on_reduce" in node and "values" in node:
        kept["values"] = _values_of_metric(node)
    return kept


def _values_of_metric(metric: dict[str, Any]) -> Any:
    if metric.get("_is_tensor"):  # the last update's losses, which RLlib saves and never loads
        return []
    values = metric["values"]
    is_total = metric.get("reduce") == "sum" and isinstance(values, list)
    if is_total and all(isinstance(each, Real) for each in values):
        return [float(np.nansum(values))]  # a restore splits it into other terms
    return values
