"""The `NetworkStack` of RLModules and Learners."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree

from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.pickling.copies import to_run
from rllib_ckpt.rllib.ray_types import Learner, RLModule
from rllib_ckpt.state.convert import array_copy
from rllib_ckpt.state.rng import sampled_twice


def heads(network: RLModule) -> dict[str, Callable[[Any], Any]]:
    names = ("forward_inference", "compute_values", "compute_q_values")
    return {name: getattr(network, name) for name in names if hasattr(network, name)}


def inputs_from_batch(network: RLModule, columns: dict[str, Any]) -> dict[str, Any]:
    if network.is_stateful() and "state_in" not in columns:
        return _with_initial_state(network, tree.map_structure(lambda a: a[:, :1].copy(), columns))
    return columns


def inputs_from_spaces(network: RLModule, sample: Callable[[Any], Any]) -> dict[str, Any]:
    inputs = {"obs": sample(network.observation_space)}
    if network.is_stateful():
        return _with_initial_state(network, tree.map_structure(lambda a: a[:, None].copy(), inputs))
    return inputs


def _with_initial_state(module: RLModule, inputs: dict[str, Any]) -> dict[str, Any]:
    rows = len(tree.flatten(inputs["obs"])[0])
    first, _ = sampled_twice(lambda: to_run(module).get_initial_state())  # DreamerV3 draws it
    state = tree.map_structure(lambda s: np.stack([array_copy(s)] * rows), first)
    return {**inputs, "state_in": state, "is_first": np.ones(rows, np.float32)}


def networks(owner: Learner) -> dict[str, Any]:
    return modules.of(owner)


def optimizers(owner: Learner) -> dict[str, torch.optim.Optimizer]:
    return getattr(owner, "_named_optimizers", {})


def needs_cleared_gradients(owner: Learner) -> bool:
    return False
