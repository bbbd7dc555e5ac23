"""Networks that hold nothing but RLlib's and torch's layers.

Their forward pass only sets attributes and buffers, and its result depends on nothing outside the
network. So the probe's copy may share all else, and what is known of one holds until it changes.
"""

import weakref
from collections import OrderedDict
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.models.configs import ModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleConfig
from ray.rllib.policy.view_requirement import ViewRequirement
from ray.rllib.utils.schedules.scheduler import Scheduler

from rllib_ckpt.state.compare import digest_of
from rllib_ckpt.state.origins import is_a, origin
from rllib_ckpt.state.tree import PLAIN, per_class

# What describes a network, and the probe's passes do not change.
_SHARED = (
    *(gym.Space, Catalog, ModelConfig, RLModuleConfig, ViewRequirement, Scheduler),
    *(torch.device, np.generic),
)
_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set})
# With `max_norm`, their pass rewrites their weights.
_REWRITING = (torch.nn.Embedding, torch.nn.EmbeddingBag)

_known: weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, dict[str, Any]]]
_known = weakref.WeakKeyDictionary()


class _NotStock(Exception):
    """The network holds something else, such as a hook or a layer of the user's."""


class _Copier:
    """Copies a network, and lists what it is made of."""

    def __init__(self) -> None:
        self.layers: dict[int, torch.nn.Module] = {}
        self.parts: list[object] = []
        self.tensors: list[torch.Tensor] = []

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict):
            return kind(self._items(value))
        if kind in _CONTAINERS:
            return kind(self._items(dict(enumerate(value))).values())
        self.parts.append(kind)
        if _is_stock_layer(kind):
            if id(value) not in self.layers:
                self.layers[id(value)] = object.__new__(kind)
                vars(self.layers[id(value)]).update(self._items(vars(value)))
            return self.layers[id(value)]
        if kind in (torch.nn.Parameter, torch.Tensor):
            self.tensors.append(value)
            return value if kind is torch.nn.Parameter else value.detach().clone()
        if kind is weakref.ReferenceType and type(value()) is torch.nn.Parameter:  # an LSTM's
            return value
        is_class = isinstance(value, type) and origin(value) in ("ray", "torch")
        if is_class or isinstance(value, _SHARED) or is_a(value, "QLoss"):  # the old DQN's metrics
            self.parts.append(_Very(value))
            return value
        raise _NotStock

    def _items(self, items: dict[Any, Any]) -> dict[Any, Any]:
        copied = dict(items)
        self.parts.append(list(copied))
        for key, value in copied.items():
            if (kind := type(value)) in PLAIN:
                self.parts.append(value)
            else:  # each layer has a dozen empty containers
                copied[key] = kind() if kind in _CONTAINERS and not value else self.copy(value)
        return copied


class _Very:
    """Is equal only for the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Very) and other.value is self.value


def copy_to_run(network: torch.nn.Module) -> torch.nn.Module | None:
    """Returns a copy with the same parameters, if it is such a network."""
    return copier.layers[id(network)] if (copier := _copied(network)) else None


def known_of(network: Any) -> dict[str, Any]:
    """Returns a dict that stays the same one while such a network does not change in any byte.

    Any other gets a new one each time, since the user's code may read a global, a clock or a file.
    """
    if not (copier := _copied(network)):
        return {}
    kinds = [(each.dtype, each.shape, each.device, each.requires_grad) for each in copier.tensors]
    state = digest_of(*copier.tensors), kinds, copier.parts
    if network not in _known or _known[network][0] != state:
        _known[network] = state, {}
    return _known[network][1]


def _copied(network: object) -> _Copier | None:
    hooks, copier = torch.nn.modules.module, _Copier()
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return None
    try:
        copier.copy(network)
    except (_NotStock, RecursionError):
        return None
    return copier if id(network) in copier.layers else None


@per_class
def _is_stock_layer(cls: type) -> bool:
    if not issubclass(cls, torch.nn.Module) or issubclass(cls, _REWRITING):
        return False
    # RLlib wraps the user's model in a class of its own, so each base counts.
    others = {base.__module__ for base in cls.__mro__ if origin(base) not in ("ray", "python")}
    return all(module.startswith("torch.nn.modules.") for module in others)
