"""Reading and pooling saved observation filters.

The old stack keeps one per policy, the new one per agent.
"""

import dataclasses
from collections.abc import Hashable

import numpy as np

from rllib_ckpt.api.mapping import modules_playing
from rllib_ckpt.reading.records import short_name
from rllib_ckpt.reading.view import Checkpoint, Connector, Filter, Stats
from rllib_ckpt.serving.normalizing import connector_filter, pooled_normalizers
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
