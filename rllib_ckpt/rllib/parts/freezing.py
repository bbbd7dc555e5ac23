"""The parameters that the user's code has frozen or thawed since the build.

A callback that remembers having frozen a layer does not freeze it again after a restore.
"""

from typing import Any

import torch

Flags = dict[str, bool]  # `requires_grad`, by network and parameter


def flags_of(networks: dict[str, Any]) -> Flags:
    return {name: each.requires_grad for name, each in _parameters(networks).items()}


def take(networks: dict[str, Any], built: Flags) -> Flags:
    return {name: on for name, on in flags_of(networks).items() if on != built.get(name, True)}


def put(networks: dict[str, Any], built: Flags, saved: Flags) -> None:
    flags = built | saved
    for name, parameter in _parameters(networks).items():
        if name in flags and parameter.requires_grad != flags[name]:
            parameter.requires_grad = flags[name]


def _parameters(networks: dict[str, Any]) -> dict[str, torch.nn.Parameter]:
    return {
        f"{name}/{path.replace('_orig_mod.', '')}": parameter
        for name, network in networks.items()
        if isinstance(network, torch.nn.Module)
        for path, parameter in network.named_parameters()
    }
