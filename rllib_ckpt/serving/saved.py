"""A saved network's spaces and weights, on either API stack."""

from typing import Any

import torch

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.view import Checkpoint, Module, with_later_constants
from rllib_ckpt.rllib.sac_catalogs import IS_SPLIT_TODAY
from rllib_ckpt.serving.classes import real
from rllib_ckpt.state.weights import check_weights, load_weights


def spaces_of(checkpoint: Checkpoint, saved: Module) -> tuple[Any, Any]:
    if saved.observation_space is None or saved.action_space is None:
        raise UsageError(
            f"{checkpoint.folder} does not hold the env's spaces. Pass "
            "config={'observation_space': ..., 'action_space': ...}."
        )
    return real((saved.observation_space, saved.action_space), "space", checkpoint)


def has_joint_critic(saved: Module) -> bool:
    """Before Ray 2.55, the new stack's SAC had one MLP over observation and action."""
    is_continuous = hasattr(saved.action_space, "low")
    return IS_SPLIT_TODAY and is_continuous and "qf_encoder.net.mlp.0.weight" in saved.weights


def fill(checkpoint: Checkpoint, network: torch.nn.Module, weights: dict[str, Any]) -> None:
    """With all of the weights and no others, unlike RLlib."""
    built = network.state_dict()
    weights = with_later_constants(weights, built)
    advice = "Pass the model settings that it was trained with as config={...}."
    check_weights(built, weights, f"the network of {checkpoint.folder}", advice)
    load_weights(network, weights)
