"""Observation filters: reading and pooling the saved ones, and filling the live ones.

The old stack keeps one per policy, the new one per agent.
"""

import dataclasses
import math
from collections.abc import Hashable

import numpy as np
import tree
from ray.rllib.connectors.agent.synced_filter import SyncedFilterAgentConnector
from ray.rllib.connectors.env_to_module import MeanStdFilter as FilterConnector
from ray.rllib.utils.filter import MeanStdFilter, RunningStat

from rllib_ckpt.api.mapping import modules_playing
from rllib_ckpt.reading.records import short_name
from rllib_ckpt.reading.roles import Shape
from rllib_ckpt.reading.view import Checkpoint, Connector, Filter, Stats
from rllib_ckpt.rllib.parts import connectors
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.serving.filters import connector_filter
from rllib_ckpt.serving.normalizing import pooled_normalizers
from rllib_ckpt.state.compare import compare


def trained_with(
    checkpoint: Checkpoint, module_id: str, targets_mapping: object, notes: list[str]
) -> dict[Hashable, Filter]:
    """The filters behind which a saved module has acted, by agent.

    The checkpoint's own `policy_mapping_fn` is code, so the target's has to stand in for it.
    """
    if saved := checkpoint.modules[module_id].filter:
        return {None: saved}
    connector = _filter_connector(checkpoint)
    if connector is None:
        return {}
    by_agent = {agent: connector_filter(state) for agent, state in connector.state.items()}
    mapping = checkpoint.config.get("policy_mapping_fn")
    played = {
        agent: saved
        for agent, saved in by_agent.items()
        if module_id in modules_playing(mapping if callable(mapping) else targets_mapping, agent)
    }
    played = played or by_agent
    if (
        len(checkpoint.modules) > 1
        and not callable(mapping)
        and not are_alike([*by_agent.values()])
    ):
        notes.append(
            f"each agent has its own filter, and {module_id!r} is assumed to have played "
            f"{list(played)}. If not, pass load_algorithm(path) as the source"
        )
    return played


def pooled(filters: list[Filter]) -> Filter:
    """As if one filter had seen the observations of all."""
    if are_alike(filters):
        return filters[0]
    stats = [_pooled(list(alike)) for alike in zip(*(each.stats for each in filters), strict=True)]
    return dataclasses.replace(filters[0], stats=stats)


def reordered(saved: Filter, positions: np.ndarray | None) -> Filter:
    # The new stack's filter may also have come before the flattening.
    if positions is None or [each.mean.shape for each in saved.stats] != [positions.shape]:
        return saved
    stats = [Stats(s.count, s.mean[positions], s.sum_of_squares[positions]) for s in saved.stats]
    return dataclasses.replace(saved, stats=stats)


def are_alike(filters: list[Filter]) -> bool:
    first, *others = map(dataclasses.asdict, filters)
    return not any(compare(first, other) for other in others)


def left_behind(checkpoint: Checkpoint) -> list[str]:
    """What else has learned from the observations, and is not loaded."""
    pipeline, carried = checkpoint.env_to_module, _filter_connector(checkpoint)
    connectors = pipeline.connectors if pipeline else []
    names = [short_name(each.cls) for each in connectors if each.state and each is not carried]
    normalizers = pooled_normalizers(checkpoint)
    return names + [each["wrapper"] for each in normalizers if each["of"] == "observation"]


def held_by(holder: EnvRunner | Algorithm) -> dict[Hashable, MeanStdFilter]:
    """By policy on the old stack. By agent on the new, where a single agent's id is None.

    An Algorithm holds the filters into which those of its runners are merged.
    """
    if hasattr(holder, "policy_map"):
        return {
            policy_id: connector.filter
            for policy_id, policy in holder.policy_map.items()
            for connector in connectors.flat(policy.agent_connectors)
            if isinstance(connector, SyncedFilterAgentConnector)
        }
    central = getattr(holder, "env_to_module_connector", None)
    for connector in connectors.flat(getattr(holder, "_env_to_module", central)):
        if isinstance(connector, FilterConnector):
            connector.get_state()  # which makes them
            return connector._filters
    return {}


def shapes(runner: EnvRunner) -> dict[Hashable, list[Shape]]:
    return {
        key: [stats.shape for stats in tree.flatten(each.running_stats)]
        for key, each in held_by(runner).items()
    }


def fill(live: MeanStdFilter, saved: Filter, is_new_stack: bool) -> None:
    all_stats = [RunningStat.from_state(each.to_state()) for each in saved.stats]
    live.running_stats = tree.unflatten_as(live.running_stats, all_stats)
    live.demean, live.destd = saved.demean, saved.destd
    live.clip = saved.clip or (math.inf if is_new_stack else None)
    live.reset_buffer()


def _filter_connector(checkpoint: Checkpoint) -> Connector | None:
    """Told by its state, since a subclass's bases are not known without its code."""
    for connector in checkpoint.env_to_module.connectors if checkpoint.env_to_module else []:
        states = connector.state.values() if isinstance(connector.state, dict) else []
        if states and all(isinstance(s, dict) and "running_stats" in s for s in states):
            return connector
    return None


def _pooled(alike: list[Stats]) -> Stats:
    count = sum(each.count for each in alike)
    mean = np.sum([each.mean * each.count for each in alike], axis=0) / max(count, 1)
    squares = [each.sum_of_squares + each.count * (each.mean - mean) ** 2 for each in alike]
    return Stats(count, mean, np.sum(squares, axis=0))
