"""The observation filters of a live runner."""

import math
from collections.abc import Hashable

import tree
from ray.rllib.connectors.agent.synced_filter import SyncedFilterAgentConnector
from ray.rllib.connectors.env_to_module import MeanStdFilter as FilterConnector
from ray.rllib.utils.filter import MeanStdFilter, RunningStat

from rllib_ckpt.reading.releases.roles import Shape
from rllib_ckpt.reading.releases.view import Filter
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner


def filters(holder: EnvRunner | Algorithm) -> dict[Hashable, MeanStdFilter]:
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
        for key, each in filters(runner).items()
    }


def fill(live: MeanStdFilter, saved: Filter, is_new_stack: bool) -> None:
    all_stats = [RunningStat.from_state(each.to_state()) for each in saved.stats]
    live.running_stats = tree.unflatten_as(live.running_stats, all_stats)
    live.demean, live.destd = saved.demean, saved.destd
    live.clip = saved.clip or (math.inf if is_new_stack else None)
    live.reset_buffer()
