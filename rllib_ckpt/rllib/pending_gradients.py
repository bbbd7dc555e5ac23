"""Saves and restores the gradients that a Learner's or a policy's next update may build on.

A gradient is spent if stock's own update is sure to clear it first. Any other counts as pending,
since only the user's code knows what it does with it.
"""

from typing import Any

import torch
from torch.optim import Optimizer

from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.ray_types import Learner, Policy
from rllib_ckpt.rllib.user_state.scopes import is_users
from rllib_ckpt.state import renaming
from rllib_ckpt.state.tree import children
from rllib_ckpt.storage.names import KEY

ByName = dict[str, torch.Tensor]

_HOLDERS = (torch.nn.Module, Optimizer)


def take(owner: Learner | Policy) -> ByName:
    found = _unspent(owner).items()
    return {name: each.grad.detach() for name, each in found if each.grad is not None}


def put(owner: Learner | Policy, saved: ByName) -> None:
    given, moved = renaming.current(), {}
    for name in saved:
        holder, _, path = name.partition("/")
        path = given.new_name(path, holder := given.new_name(holder))
        if not given.is_fresh(path, holder):
            moved[f"{holder}/{path}"] = saved[name]
    for name, parameter in _unspent(owner).items():
        if (gradient := moved.get(name)) is None or gradient.shape != parameter.shape:
            parameter.grad = None
        else:
            parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)


def spent(owner: object) -> list[torch.Tensor]:
    """Returns the parameters whose gradients are spent."""
    # A policy clears them to zeros, and a zero gradient, unlike none, moves Adam's weights.
    is_exact = isinstance(owner, Policy) and owner.config.get(KEY, {}).get("exact_resume")
    if is_users(owner) or is_exact:
        return []
    return [
        parameter
        for optimizer in optimizers_of(owner).values()
        if getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad
        for parameter in parameters_of(optimizer).values()
    ]


def optimizers_of(owner: object) -> dict[str, Optimizer]:
    """Returns the optimizers that RLlib steps: a Learner's by name, and a policy's by position."""
    numbered = {str(i): each for i, each in enumerate(getattr(owner, "_optimizers", ()))}
    return getattr(owner, "_named_optimizers", numbered)


def parameters_of(optimizer: Optimizer) -> ByName:
    found = [each for group in optimizer.param_groups for each in group["params"]]
    return {str(position): each for position, each in enumerate(found)}


def _unspent(owner: Learner | Policy) -> ByName:
    """Returns each parameter once, by its name in a network if it has one."""
    model = {"model": getattr(owner, "model", None)}
    holders = [*(model if isinstance(owner, Policy) else modules.of(owner)).items()]
    for name, value in sorted(vars(owner).items()):  # the user's own networks and optimizers
        inner = (item for item in children(value) or () if isinstance(item[1], _HOLDERS))
        holders += [(name, value), *((f"{name}/{key}", each) for key, each in inner)]
    found: ByName = {}
    for prefix, holder in _once(holders, torch.nn.Module):
        found |= {f"{prefix}/{name}": each for name, each in holder.named_parameters()}
    for prefix, holder in _once([*optimizers_of(owner).items(), *holders], Optimizer):
        found |= {f"{prefix}/{name}": each for name, each in parameters_of(holder).items()}
    seen, unspent = set(map(id, spent(owner))), {}
    for name, parameter in found.items():
        if id(parameter) not in seen:
            seen.add(id(parameter))
            unspent[name.replace("_orig_mod.", "")] = parameter
    return unspent


def _once(holders: list[tuple[str, Any]], cls: type) -> list[tuple[str, Any]]:
    """Returns each holder of that class under its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for name, holder in holders:
        if isinstance(holder, cls):
            found.setdefault(id(holder), (name, holder))
    return list(found.values())
