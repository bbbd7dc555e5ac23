"""Putting loaded values in the place of live ones, without cutting off what refers to those.

An optimizer holds the very parameters of a module, and a list may be known under two names.
"""

import random
import types
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from rllib_ckpt.state import numpy_pickles, reach
from rllib_ckpt.state.foreign import ForeignFunction, words_in
from rllib_ckpt.state.optimizers import load_optimizer
from rllib_ckpt.state.placement import placed_like
from rllib_ckpt.state.rng import continue_from
from rllib_ckpt.state.tree import Path, attributes

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_DEEPEST = 64  # what lies below comes back as it was loaded


def can_be_filled(value: object) -> bool:
    return _are_alike(value, value)


def is_trainable(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) or (value.requires_grad and value.is_leaf)
    return isinstance(value, torch.nn.Module | torch.optim.Optimizer)


class Merge:
    """For values that were pickled together. Call `fill` for each, and then `relink` on all."""

    def __init__(self, foreign: Collection[int], moved: bool) -> None:
        """`foreign` has the ids of live objects to stay out of. If the run has `moved`, a tensor
        goes where the one that it replaces is."""
        self._foreign, self._moved = foreign, moved
        self._became: dict[int, tuple[object, object]] = {}  # by the id of a loaded object
        self.filled: set[int] = set()
        self._homes: dict[int, object] = {}  # by the id of a loaded object: the live one to fill

    def pair(self, live: object, loaded: object, fill: bool) -> None:
        """Say that `loaded` is a copy of what `live` became. Without `fill`, another fills it."""
        if not _are_alike(live, loaded):
            return
        if fill:
            self._homes[id(loaded)] = live
            self._became.pop(id(loaded), None)
        elif id(loaded) not in self._homes:
            self._became[id(loaded)] = loaded, live

    def substitute(self, loaded: object, known: object) -> None:
        """Say that `loaded` is a copy of an object that is restored already."""
        if loaded is not known and id(loaded) not in self._homes:
            self._became[id(loaded)] = loaded, known

    def result_for(self, loaded: object) -> Any:
        return self._became.get(id(loaded), (None, loaded))[1]

    def fill(self, live: Any, loaded: Any, name: str) -> Any:
        """`live` with the content of `loaded`, or else `loaded`.

        Of the objects inside `live`, only those that train or were paired are filled. Any other
        might be shared with a constant, and is replaced.
        """
        return self._merged(live, loaded, (name,), in_place=True)

    def rebind(self, live: Any, loaded: Any) -> Any:
        """For an attribute that no longer holds the object that it was built with."""
        return self.result_for(loaded) if id(loaded) in self._became else self._placed(live, loaded)

    def _placed(self, live: Any, loaded: Any) -> Any:
        return placed_like(loaded, live) if self._moved else loaded

    def relink(self, values: dict[str, Any]) -> None:
        """Where one loaded object refers to another that was poured into a live one."""
        if any(loaded is not result for loaded, result in self._became.values()):
            holders = reach.reachable(values, is_end=lambda obj: id(obj) in self._foreign)
            reach.replace(values, holders, lambda _, value: self.result_for(value))

    def _merged(self, live: Any, loaded: Any, path: Path, in_place: bool = False) -> Any:
        if id(loaded) in self._homes:
            live, in_place = self._homes[id(loaded)], True
        if live is loaded or _is_same_function(live, loaded):
            return live
        if id(loaded) in self._became:
            return self._became[id(loaded)][1]
        is_taken = id(live) in self._foreign or id(live) in self.filled or len(path) > _DEEPEST
        if is_taken or id(loaded) in self._foreign or not _are_alike(live, loaded):
            return loaded if is_taken else self._placed(live, loaded)
        in_place = in_place or is_trainable(live)
        target = live if in_place else loaded
        self._became[id(loaded)] = loaded, target
        if in_place:
            self.filled.add(id(live))
        if isinstance(live, torch.optim.Optimizer):
            load_optimizer(live, loaded.state_dict(), str(path[0]))
        elif isinstance(live, dict):
            self._items(live, loaded, target, path)
        elif isinstance(live, list | deque):
            pairs = enumerate(zip(live, loaded, strict=False))
            items = [self._merged(old, new, (*path, i)) for i, (old, new) in pairs]
            items += list(loaded)[len(items) :]
            target.clear()
            target.extend(items)
        elif isinstance(live, (set, np.ndarray, torch.Tensor, *_GENERATORS)):
            return _poured(live, loaded) if in_place else self._placed(live, loaded)
        else:
            self._items(vars(live), vars(loaded), vars(target), path)
        return target

    def _items(self, live: dict, loaded: dict, target: dict, path: Path) -> None:
        items = {}
        for key, value in loaded.items():
            is_hooks = isinstance(key, str) and key.startswith("_") and "hooks" in key
            if key not in live:
                items[key] = value
            elif is_hooks:  # torch's, which are code
                items[key] = live[key]
            else:
                items[key] = self._merged(live[key], value, (*path, key))
        target.clear()
        for key, value in items.items():  # a Counter's `update` would add
            target[key] = value


def shapes_of(value: torch.nn.Module | torch.optim.Optimizer) -> list[list[int]]:
    if isinstance(value, torch.nn.Module):
        tensors = list(value.parameters())
    else:
        tensors = [each for group in value.param_groups for each in group["params"]]
    return [[] if torch.nn.parameter.is_lazy(each) else list(each.shape) for each in tensors]


def _are_alike(live: Any, loaded: Any) -> bool:
    """Whether `live` can take the content of `loaded`."""
    if any(isinstance(live, kind) and isinstance(loaded, kind) for kind in (set, torch.Generator)):
        return True
    if type(live) is not type(loaded) or isinstance(live, type):
        return False
    if isinstance(live, np.ndarray | torch.Tensor):
        is_writable = torch.is_tensor(live) or live.flags.writeable
        return is_writable and (live.shape, live.dtype) == (loaded.shape, loaded.dtype)
    if isinstance(live, np.random.Generator):
        return type(live.bit_generator) is type(loaded.bit_generator)
    if type(live) in _GENERATORS:
        return True
    if isinstance(live, torch.optim.Optimizer):
        return shapes_of(live) == shapes_of(loaded)
    if isinstance(live, dict | list | deque):
        return getattr(live, "maxlen", None) == getattr(loaded, "maxlen", None)
    is_plain = type(live).__new__ is object.__new__ and hasattr(live, "__dict__")
    return is_plain and attributes(live).keys() == vars(live).keys()


def _is_same_function(live: Any, loaded: Any) -> bool:
    """The loaded copy would be cut off from the variables of the user's script."""
    if not isinstance(live, types.FunctionType) or live.__closure__ or live.__defaults__:
        return False
    if isinstance(loaded, ForeignFunction):
        if loaded.name != f"{live.__module__}.{live.__qualname__}" or loaded.variables:
            return False
        # A name tells one function of a script from the others, unless it is that of all lambdas.
        words = words_in(live.__code__.co_consts, live.__code__.co_names)
        return live.__name__ != "<lambda>" or loaded.words == words
    return isinstance(loaded, types.FunctionType) and live.__code__ == loaded.__code__


def _poured(live: Any, loaded: Any) -> Any:
    if isinstance(live, set):
        live.clear()
        live.update(loaded)
    elif isinstance(live, np.ndarray):
        live[...] = loaded
    elif isinstance(live, np.random.Generator):
        numpy_pickles.copy_state(loaded.bit_generator, live.bit_generator)
    elif isinstance(live, np.random.RandomState | random.Random):
        live.__setstate__(loaded.__getstate__())  # type: ignore[union-attr]
    elif isinstance(live, torch.Generator):
        continue_from(live, loaded.get_state())
    elif live.is_leaf and not live.is_inference():
        live.data = loaded.detach().to(live.device)
        live.requires_grad_(loaded.requires_grad)
        live.grad = None if loaded.grad is None else loaded.grad.to(live.device)
    else:
        return loaded.to(live.device)
    return live
