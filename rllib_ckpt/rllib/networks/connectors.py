"""Saves and restores the state of connectors."""

import copy
from typing import Any, Literal

from ray.rllib.connectors.agent.synced_filter import SyncedFilterAgentConnector
from ray.rllib.connectors.connector import ConnectorPipeline
from ray.rllib.connectors.util import restore_connectors_for_policy

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.checkpointer import Commit
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_types import ConnectorV2, EnvRunner, Policy, StateDict
from rllib_ckpt.state import attributes, origins, renaming

Pipeline = Literal["env_to_module_connector", "module_to_env_connector"]
# By their names in a state and on an Algorithm: where a new-stack runner holds them.
PIPELINES: dict[Pipeline, str] = {
    "env_to_module_connector": "_env_to_module",
    "module_to_env_connector": "_module_to_env",
}


def pipelines_of(runner: EnvRunner) -> dict[Pipeline, ConnectorV2 | None]:
    return {name: getattr(runner, field, None) for name, field in PIPELINES.items()}


def flat(pipeline: ConnectorV2 | ConnectorPipeline | None) -> list[ConnectorV2]:
    members = getattr(pipeline, "connectors", None)
    if members is None:
        return [] if pipeline is None else [pipeline]
    return [connector for member in members for connector in flat(member)]


def capture(pipeline: ConnectorV2 | None) -> list[schema.Connector]:
    """Returns the states by position. Stock goes by class name, so two of a class share one."""
    return [
        {"class": type(connector).__name__, "state": state, "kept": attributes.take(connector)}
        for connector in flat(pipeline)
        if (state := connector.get_state()) or attributes.declared(connector)
    ]


def match(
    pipeline: ConnectorV2 | None, saved: list[schema.Connector], where: str
) -> list[tuple[ConnectorV2, schema.Connector]]:
    """Returns each saved state with the connector that it goes to."""
    waiting, pairs, new_name = list(saved), [], renaming.current().new_name
    for connector in flat(pipeline):
        name = type(connector).__name__
        entry = next((each for each in waiting if new_name(each["class"]) == name), None)
        if entry is not None:
            waiting = [each for each in waiting if each is not entry]
            pairs.append((connector, entry))
        elif origins.is_stock(connector.get_state) and connector.get_state():
            raise _mismatch(where, name, saved=False)
    if waiting:
        raise _mismatch(where, waiting[0]["class"], saved=True)
    return pairs


def restore(
    pipeline: ConnectorV2 | None, saved: list[schema.Connector], where: str, moved: bool
) -> None:
    for connector, entry in match(pipeline, saved, where):
        if entry["state"]:
            connector.set_state(entry["state"])
        attributes.put(connector, entry["kept"], moved)


def prepare_by_name(pipeline: ConnectorV2, saved: StateDict, where: str, strict: bool) -> Commit:
    """Prepares a restore from RLlib's own slot, which is all that a stock checkpoint has."""
    saved = {name: state for name, state in saved.items() if state}
    if unknown := saved.keys() - {type(each).__name__ for each in pipeline.connectors}:
        raise _mismatch(where, min(unknown), saved=True)
    if strict and (missing := pipeline.get_state().keys() - saved.keys()):
        raise _mismatch(where, min(missing), saved=False)
    return lambda: pipeline.set_state(copy.deepcopy(saved))


def rebuilt(policy: Policy, state: StateDict) -> dict[str, ConnectorPipeline]:
    """Returns a policy's pipelines anew from `state`, by attribute, if their filters fit."""
    found = {}
    for kind, saved in state.get("connector_configs", {}).items():
        found[f"{kind}_connectors"] = new = restore_connectors_for_policy(policy, _loadable(saved))
        live = getattr(policy, f"{kind}_connectors")
        if live is not None and len(_filters(live)) != len(_filters(new)):
            raise _mismatch("observation_filter", "MeanStdFilter", saved=bool(_filters(new)))
    return found


def restore_in_place(policy: Policy, state: StateDict) -> None:
    """Restores into a policy's live pipelines.

    Stock takes the new ones, which loses the episodes under way and leaves the worker syncing a
    filter that nothing uses any more.
    """
    for name, new in rebuilt(policy, state).items():
        if (live := getattr(policy, name)) is None:
            setattr(policy, name, new)
            continue
        for target, source in zip(_filters(live), _filters(new), strict=True):
            target.filter.sync(source.filter)
        merged = [c for c in live.connectors if origins.is_stock(type(c))]
        for position, connector in enumerate(new.connectors):
            if not origins.is_stock(type(connector)):
                merged.insert(position, connector)
        live.connectors = merged


def _loadable(saved: tuple[str, Any]) -> tuple[str, Any]:
    """Drops the last outputs of the episodes under way, if they hold another Python's lambdas.

    RLlib unpickles those by itself.
    """
    name, state = saved
    if name == "AgentConnectorPipeline":
        return name, [_loadable(each) for each in state]
    if name == "StateBufferConnector" and state and pickler.foreign_in(pickler.loads(state)):
        return name, None
    return saved


def _filters(pipeline: ConnectorPipeline) -> list[SyncedFilterAgentConnector]:
    stock = [c for c in pipeline.connectors if origins.is_stock(type(c))]
    return [c for c in stock if isinstance(c, SyncedFilterAgentConnector)]


def _mismatch(where: str, name: str, saved: bool) -> CheckpointError:
    has, lacks = ("checkpoint", "config") if saved else ("config", "checkpoint")
    return CheckpointError(
        f"{where}: the {has} has the connector {name} and the {lacks} does not. "
        "The weights were trained on what the saved connectors gave, so use the same ones."
    )
