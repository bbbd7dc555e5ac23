"""A warm start on the new API stack, which has Learners, and a filter for each agent."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import numpy as np
import ray

from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.rllib.networks import probe
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, Learner
from rllib_ckpt.schema import Probe
from rllib_ckpt.serving.saved_networks import acting_ids

_UNPADDED = "The old stack does not pad its last convolution: end that filter with 'valid'."


def seating(config: AlgorithmConfig, view: Callable[[], Checkpoint]) -> dict[Hashable, set[str]]:
    if not config.is_multi_agent or not (pipeline := view().env_to_module):
        return {}
    functions = config.policy_mapping_fn, (config.evaluation_config or {}).get("policy_mapping_fn")
    records, found = (view().seats("train"), view().seats("eval")), {}
    for agent in fields_of(getattr(pipeline.observation_space, "spaces", None)):
        asked = [modules_playing(function, agent) for function in functions]
        playing = set[str]().union(*asked, *(each.get(str(agent), ()) for each in records))
        found[agent] = playing or set(acting_ids(view()))
    return found


def filters_before(
    module_id: str, keys: Collection[Hashable], seats: list[Hashable]
) -> dict[Hashable, Hashable]:
    return {agent: agent for agent in keys if not seats or agent in seats}


def how_to_add_a_filter(config: AlgorithmConfig) -> str:
    arguments = "multi_agent=True" if config.is_multi_agent else ""
    return f"Give it env_to_module_connector=lambda *_: MeanStdFilter({arguments})"


def advice_on_misfits(source_names: Iterable[str]) -> list[str]:
    return [_UNPADDED] if any(name.startswith("_convs.") for name in source_names) else []


def with_key_order(
    checkpoint: Checkpoint, module_id: str, algorithm: Algorithm | None
) -> Checkpoint:
    return checkpoint  # its connectors sort the keys


def input_positions(
    view: Callable[[], Checkpoint], module_id: str, algorithm: Algorithm | None
) -> np.ndarray | None:
    return None


def probe_of(network: Callable[[], Any]) -> Probe | None:
    return probe.record(network(), None)


def send_to_learners(
    algorithm: Algorithm, function: Callable[[Learner, Any], None], value: object
) -> int | None:
    group = algorithm.learner_group
    shared = value if group.is_local else ray.put(value)

    def job(learner: Learner) -> int:
        function(learner, remote.fetched(shared))
        return learner._weights_seq_no

    return remote.on_learners(group, job)[0]
