"""Which classes and attributes are the user's.

RLlib's examples and Gymnasium's wrappers count as the user's.
"""

import functools
import inspect
import types
from collections.abc import Iterator

import gymnasium as gym
import torch

from rllib_ckpt.rllib.ray_types import ModelV2, Policy
from rllib_ckpt.schema import Attributes
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.origins import is_framework as is_framework
from rllib_ckpt.state.origins import is_ours, is_users_class
from rllib_ckpt.state.tree import attributes

_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")
_NOT_DATA = ("__", "_ckpt", "_abc_", "checkpoint_attributes", "checkpoint_exclude")


def is_users(obj: object) -> bool:
    """Tells whether any of its classes is no part of the framework."""
    return not all(map(is_framework, type(obj).__mro__))


def is_users_plain(obj: object) -> bool:
    return is_users_class(type(obj)) and type(obj).__new__ is object.__new__


def users_classes(cls: type) -> list[type]:
    """Lists them from its bases down to it, with our subclass, which `type(self)` gives them."""
    bases = [base for base in cls.__mro__ if not _is_for_actor(base)]
    return [base for base in reversed(bases) if any(map(is_users_class, base.__mro__))]


def class_data(cls: type) -> Attributes:
    """Returns what a class holds besides code, spaces, and the settings of its framework."""
    framework = [base for base in cls.__mro__[1:] if is_framework(base)]
    return {
        name: value
        for name, value in list(vars(cls).items())
        if not name.startswith(_NOT_DATA) and not any(hasattr(base, name) for base in framework)
        if not hasattr(type(value), "__get__") and not issubclass(type(value), type | gym.Space)
    }


def name_of(owner: object) -> str:
    return owner.__name__ if isinstance(owner, type) else type(owner).__name__


def own_attributes(obj: object) -> list[str]:
    cls: type = type(obj)
    return [name for name in attributes(obj) if _is_own(cls, name)]


def own_values(obj: object) -> Attributes:
    """Returns the user's attributes, with the buffers that are not among a module's weights."""
    if isinstance(obj, type):
        return class_data(obj)
    cls: type = type(obj)
    found = {name: value for name, value in attributes(obj).items() if _is_own(cls, name)}
    if isinstance(obj, torch.nn.Module):
        found |= {k: v for k, v in obj._buffers.items() if k in obj._non_persistent_buffers_set}
    return found


def set_own(obj: object, name: str, value: object) -> None:
    """Sets it past any `__setattr__`, since torch's would take it for a new layer or parameter."""
    if isinstance(obj, torch.nn.Module) and name in obj._buffers:
        obj._buffers[name] = value  # type: ignore[assignment]
    else:
        (setattr if isinstance(obj, type) else object.__setattr__)(obj, name, value)


def remove_own(obj: object, name: str) -> None:
    (delattr if isinstance(obj, type) else object.__delattr__)(obj, name)


def is_named_by_user(obj: object, name: str) -> bool:
    return name in _names(obj if isinstance(obj, type) else type(obj), of_framework=False)


def _methods(cls: type, of_framework: bool) -> Iterator[types.FunctionType]:
    for base in cls.__mro__:
        if is_framework(base) == of_framework and not _is_for_actor(base):
            methods = [each for each in vars(base).values() if isinstance(each, types.FunctionType)]
            # Our wrappers are around the user's code.
            yield from methods if is_ours(base) else map(inspect.unwrap, methods)


def _is_for_actor(cls: type) -> bool:
    """Ray's subclass for an actor only has a wrapper for each method, of whichever base."""
    return "__ray_actor_class__" in vars(cls)


@functools.cache
def _is_own(cls: type, name: str) -> bool:
    if name.startswith(("_ckpt", "__")):
        return False
    if any(inspect.isfunction(vars(base).get(name)) for base in filter(is_framework, cls.__mro__)):
        return False  # something has wrapped that method
    if name in _names(cls, of_framework=True):  # such as `count`, which may be another object's
        return _assigns(cls, name, of_framework=False) and not _assigns(cls, name, True)
    # The old stack's functions set attributes on policies and models from outside.
    return not issubclass(cls, Policy | ModelV2) or is_named_by_user(cls, name)


@functools.cache
def _names(cls: type, of_framework: bool) -> frozenset[str]:
    names = bytecode.names_in(*_methods(cls, of_framework))
    if not of_framework:  # as in `getattr(self, "best", None)`
        names |= bytecode.strings_in(*_methods(cls, of_framework))
        names |= {name for base in users_classes(cls) for name in class_data(base)}
    elif issubclass(cls, torch.nn.Module):
        names |= vars(torch.nn.Module()).keys()
    return frozenset(names)


def _assigns(cls: type, name: str, of_framework: bool) -> bool:
    if of_framework and issubclass(cls, torch.nn.Module) and name in vars(torch.nn.Module()):
        return True
    return bytecode.assigns(_methods(cls, of_framework), name)


@functools.cache
def makes_unseeded_generator(cls: type) -> bool:
    """Tells whether it has a call like `np.random.default_rng()`, which no seed reaches."""
    return bytecode.calls_without_arguments(_methods(cls, of_framework=False), _GENERATORS)
