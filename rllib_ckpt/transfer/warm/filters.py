"""Saved observation filters, and which module acts behind which.

The old stack keeps one per policy, the new one per agent.
"""

import dataclasses
from collections.abc import Collection, Hashable

import numpy as np

from rllib_ckpt.reading.files.records import Record, name_of
from rllib_ckpt.reading.releases.view import Checkpoint, Connector, Filter, Stats
from rllib_ckpt.serving.mapping import function_of, modules_playing
from rllib_ckpt.serving.normalizing import connector_filter
from rllib_ckpt.state.compare import compare

Filters = dict[Hashable, Filter]


def by_agent(checkpoint: Checkpoint, module_id: str) -> Filters:
    """All behind which a saved module could act. None stands for any agent."""
    if saved := checkpoint.modules[module_id].filter:
        return {None: saved}
    connector = connector_in(checkpoint)
    return {a: connector_filter(s) for a, s in connector.state.items()} if connector else {}


def agents_played(
    checkpoint: Checkpoint, module_id: str, agents: Collection[Hashable], at_hand: object
) -> list[Hashable] | None:
    """Those of the `agents` that a saved module plays. None if the checkpoint does not tell.

    Args:
        at_hand: A mapping function that may be asked, if it is the one that the file names.
    """
    if len(checkpoint.modules) == 1:
        return list(agents)
    function: object = function_of(checkpoint)
    recorded = checkpoint.seats()
    is_named = isinstance(function, Record) and function == Record(name_of(at_hand))
    # A record that it cannot have made is of a function that has taken its place.
    if is_named and all(recorded.get(str(a), set()) <= modules_playing(at_hand, a) for a in agents):
        function = at_hand
    playing = {a: recorded.get(str(a), set()) | modules_playing(function, a) for a in agents}
    return [a for a in playing if module_id in playing[a]] if any(playing.values()) else None


def takes_turns(checkpoint: Checkpoint, module_id: str, agent: Hashable) -> bool:
    """Whether the record shows it sharing a seat with a module that has played `agent`.

    Where seats are drawn by lot, a short record lacks some of each module's.
    """
    recorded = checkpoint.seats()
    others = recorded.get(str(agent), set())
    return any(module_id in each and each & others for each in recorded.values())


def replaced(checkpoint: Checkpoint, filters: Filters) -> Checkpoint:
    """A copy that has these `filters`, which go by policy on the old stack."""
    modules = {
        key: dataclasses.replace(each, filter=filters.get(key, each.filter))
        for key, each in checkpoint.modules.items()
        if each.filter
    }
    result = dataclasses.replace(checkpoint, modules=checkpoint.modules | modules)
    if (connector := connector_in(checkpoint)) and (pipeline := checkpoint.env_to_module):
        state = {a: _state(filters[a]) if a in filters else s for a, s in connector.state.items()}
        changed = dataclasses.replace(connector, state=state)
        listed = [changed if each is connector else each for each in pipeline.connectors]
        result.env_to_module = dataclasses.replace(pipeline, connectors=listed)
    return result


def switched_off(checkpoint: Checkpoint, module_id: str) -> Checkpoint:
    """A copy in which the module gets its observations unfiltered."""
    off = {
        a: Filter(False, False, None, f.stats) for a, f in by_agent(checkpoint, module_id).items()
    }
    return replaced(checkpoint, {module_id: off[None]} | off if None in off else off)


def reordered(saved: Filter, positions: np.ndarray | None) -> Filter:
    # The new stack's filter may also have come before the flattening.
    if positions is None or [each.mean.shape for each in saved.stats] != [positions.shape]:
        return saved
    stats = [Stats(s.count, s.mean[positions], s.sum_of_squares[positions]) for s in saved.stats]
    return dataclasses.replace(saved, stats=stats)


def are_alike(filters: list[Filter]) -> bool:
    first, *others = map(dataclasses.asdict, filters)
    return not any(compare(first, other) for other in others)


def connector_in(checkpoint: Checkpoint) -> Connector | None:
    """Told by its state, since a subclass's bases are not known without its code."""
    for connector in checkpoint.env_to_module.connectors if checkpoint.env_to_module else []:
        states = connector.state.values() if isinstance(connector.state, dict) else []
        if states and all(isinstance(s, dict) and "running_stats" in s for s in states):
            return connector
    return None


def _state(saved: Filter) -> dict[str, object]:
    return {
        "de_mean_to_zero": saved.demean,
        "de_std_to_one": saved.destd,
        "clip_by_value": saved.clip,
        "running_stats": [each.to_state() for each in saved.stats],
    }
