"""Connectors' state on both stacks."""

import copy
from typing import Any

from ray.rllib.connectors.agent.synced_filter import SyncedFilterAgentConnector
from ray.rllib.connectors.util import restore_connectors_for_policy

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.rllib import compat
from rllib_ckpt.state import attributes

PipelineState = list[dict[str, Any]]


def flat(pipeline: Any) -> list[Any]:
    members = getattr(pipeline, "connectors", None)
    if members is None:
        return [] if pipeline is None else [pipeline]
    return [connector for member in members for connector in flat(member)]


def get_pipeline(pipeline: Any) -> PipelineState:
    """By position. Stock goes by class name, so two connectors of one class share one state."""
    return [
        {"class": type(connector).__name__, "state": state, "kept": attributes.take(connector)}
        for connector in flat(pipeline)
        if (state := connector.get_state()) or attributes.declared(connector)
    ]


def set_pipeline(pipeline: Any, saved: PipelineState, where: str, moved: bool) -> None:
    waiting = list(saved)
    for connector in flat(pipeline):
        name = type(connector).__name__
        entry = next((each for each in waiting if each["class"] == name), None)
        if entry is not None:
            waiting = [each for each in waiting if each is not entry]
            if entry["state"]:
                connector.set_state(entry["state"])
            attributes.put(connector, entry["kept"], moved)
        elif compat.is_stock(connector.get_state) and connector.get_state():
            raise _mismatch(where, name, saved=False)
    if waiting:
        raise _mismatch(where, waiting[0]["class"], saved=True)


def set_by_name(pipeline: Any, saved: dict[str, Any], where: str, strict: bool) -> None:
    """From RLlib's own slot, which is all that a stock checkpoint has."""
    saved = {name: state for name, state in saved.items() if state}
    names = {type(connector).__name__ for connector in pipeline.connectors}
    for name in saved.keys() - names:
        raise _mismatch(where, name, saved=True)
    for name in pipeline.get_state().keys() - saved.keys() if strict else ():
        raise _mismatch(where, name, saved=False)
    pipeline.set_state(copy.deepcopy(saved))


def restore_in_place(policy: Any, state: dict[str, Any]) -> None:
    """Old stack. Stock builds new pipelines, which loses the episodes under way and leaves the
    worker syncing a filter that nothing uses any more."""
    for kind, saved in state.get("connector_configs", {}).items():
        live = getattr(policy, f"{kind}_connectors")
        rebuilt = restore_connectors_for_policy(policy, saved)
        if live is None:
            setattr(policy, f"{kind}_connectors", rebuilt)
            continue
        old, new = _filters(live), _filters(rebuilt)
        if len(old) != len(new):
            raise _mismatch("observation_filter", "MeanStdFilter", saved=bool(new))
        for target, source in zip(old, new, strict=True):
            target.filter.sync(source.filter)
        kept = [c for c in live.connectors if compat.is_stock(type(c))]
        for position, connector in enumerate(rebuilt.connectors):
            if not compat.is_stock(type(connector)):
                kept.insert(position, connector)
        live.connectors = kept


def _filters(pipeline: Any) -> list[Any]:
    stock = [c for c in pipeline.connectors if compat.is_stock(type(c))]
    return [c for c in stock if isinstance(c, SyncedFilterAgentConnector)]


def _mismatch(where: str, name: str, saved: bool) -> CheckpointError:
    has, lacks = ("checkpoint", "config") if saved else ("config", "checkpoint")
    return CheckpointError(
        printable(
            f"{where}: the {has} has the connector {name} and the {lacks} does not. "
            "The weights were trained on what the saved connectors gave, so use the same ones."
        )
    )
