"""The `NetworkStack` of ModelV2s and Policies."""

from collections.abc import Callable
from typing import Any

import torch
import tree

from rllib_ckpt.rllib.ray_types import ModelV2, Policy, SampleBatch
from rllib_ckpt.state.convert import array_copy
from rllib_ckpt.storage.names import KEY


def heads(network: ModelV2) -> dict[str, Callable[[Any], Any]]:
    last: dict[str, Any] = {}

    def forward(inputs: dict[str, Any]) -> Any:
        states = [inputs[key] for key in inputs if key.startswith("state_in_")]
        lengths = torch.ones(len(states[0]), dtype=torch.long) if states else None
        last["out"], state = network(SampleBatch(inputs), states, lengths)
        return {"model_out": last["out"], "state_out": state}

    return {
        "forward": forward,
        "value_function": lambda _: network.value_function(),
        "q_values": lambda _: network.get_q_value_distributions(last["out"]),
        "state_value": lambda _: network.get_state_value(last["out"]),
        "action_model": lambda _: network.get_action_model_outputs(last["out"]),
        "critic": lambda inputs: network.get_q_values(last["out"], inputs["actions"]),
    }


def inputs_from_batch(network: ModelV2, columns: dict[str, Any]) -> dict[str, Any]:
    """The batch has a state for each sequence, and all else for each step."""
    wanted = {"obs", "actions", *network.view_requirements}
    columns = {key: column for key, column in columns.items() if key in wanted}
    rows = min(len(array) for array in tree.flatten(columns))
    return tree.map_structure(lambda a: array_copy(a[:rows], narrow=True), columns)


def inputs_from_spaces(network: ModelV2, sample: Callable[[Any], Any]) -> dict[str, Any]:
    views = network.view_requirements.items()
    return {key: sample(view.space) for key, view in views if view.space is not None}


def networks(owner: Policy) -> dict[str, Any]:
    return {"model": getattr(owner, "model", None)}


def optimizers(owner: Policy) -> dict[str, torch.optim.Optimizer]:
    return {str(i): each for i, each in enumerate(getattr(owner, "_optimizers", ()))}


def needs_cleared_gradients(owner: Policy) -> bool:
    """It clears them to zeros, and a zero gradient, unlike none, moves Adam's weights."""
    return bool(owner.config.get(KEY, {}).get("exact_resume"))
