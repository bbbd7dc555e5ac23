"""Which classes and attributes are the user's, and what the bytecode shows that it does with them.

RLlib's examples and Gymnasium's wrappers count as the user's.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator

import torch

from rllib_ckpt.rllib.ray_internals.origins import is_ours, package_of
from rllib_ckpt.rllib.ray_types import ModelV2, Policy
from rllib_ckpt.schema import Attributes
from rllib_ckpt.state.tree import attributes

_PACKAGES = ("ray", "torch", "builtins", "abc", "typing")
_MODULES = ("gymnasium.core", "gymnasium.utils.", "gymnasium.vector.")
_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_BRANCHES = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")


def is_framework(cls: type) -> bool:
    module = getattr(cls, "__module__", None) or "builtins"  # some of Box2D's have none
    if module.startswith("ray.rllib.examples."):
        return False
    return package_of(cls) in _PACKAGES or module.startswith(_MODULES) or is_ours(cls)


def is_users(obj: object) -> bool:
    return not all(map(is_framework, type(obj).__mro__))


def defines(cls: type, *methods: str) -> bool:
    """Whether a class of the user's among its bases has one of these."""
    bases = [base for base in cls.__mro__ if not is_framework(base)]
    return any(name in vars(base) for base in bases for name in methods)


def own_attributes(obj: object) -> list[str]:
    cls: type = type(obj)
    return [name for name in attributes(obj) if _is_own(cls, name)]


def own_values(obj: object) -> Attributes:
    """With the buffers that a torch module leaves out of its weights."""
    values = attributes(obj)
    found = {name: values[name] for name in own_attributes(obj)}
    if isinstance(obj, torch.nn.Module):
        found |= {k: v for k, v in obj._buffers.items() if k in obj._non_persistent_buffers_set}
    return found


def set_own(obj: object, name: str, value: object) -> None:
    """Past any `__setattr__`, which torch's would take for a new layer or parameter."""
    if isinstance(obj, torch.nn.Module) and name in obj._buffers:
        obj._buffers[name] = value  # type: ignore[assignment]
    else:
        object.__setattr__(obj, name, value)


def is_named_by_user(cls: type, name: str) -> bool:
    return name in _names(cls, of_framework=False)


def code_of(cls: type, of_framework: bool) -> Iterator[types.CodeType]:
    for base in cls.__mro__:
        # Ray's subclass for an actor has a wrapper for each method, of whichever base.
        if is_framework(base) != of_framework or "__ray_actor_class__" in vars(base):
            continue
        methods = [each for each in vars(base).values() if isinstance(each, types.FunctionType)]
        if not is_ours(base):  # whose wrappers are around the user's code
            methods = [inspect.unwrap(method) for method in methods]
        yield from with_inner_code(methods)


def with_inner_code(functions: Iterable[types.FunctionType]) -> list[types.CodeType]:
    """The code of the functions, and of the lambdas and comprehensions in them."""
    codes = [function.__code__ for function in functions]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return codes


@functools.cache
def _is_own(cls: type, name: str) -> bool:
    if name.startswith(("_ckpt", "__")):
        return False
    if name in _names(cls, of_framework=True):  # such as `count`, which may be another object's
        return _assigns(cls, name, of_framework=False) and not _assigns(cls, name, True)
    # The old stack's functions set attributes on policies and models from outside.
    return not issubclass(cls, Policy | ModelV2) or is_named_by_user(cls, name)


@functools.cache
def _names(cls: type, of_framework: bool) -> frozenset[str]:
    names = {name for code in code_of(cls, of_framework) for name in code.co_names}
    if not of_framework:  # as in `getattr(self, "best", None)`
        names |= {c for code in code_of(cls, False) for c in code.co_consts if isinstance(c, str)}
    elif issubclass(cls, torch.nn.Module):
        names |= vars(torch.nn.Module()).keys()
    return frozenset(names)


def _assigns(cls: type, name: str, of_framework: bool) -> bool:
    if of_framework and issubclass(cls, torch.nn.Module) and name in vars(torch.nn.Module()):
        return True
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for code in code_of(cls, of_framework)
        if name in code.co_names
        for step in dis.get_instructions(code)
    )


def names_used(cls: type, methods: Iterable[str]) -> set[str]:
    """By these methods, and by those of the class that they name in turn."""
    return {name for code in _called(cls, methods) for name in code.co_names}


def names_assigned(cls: type, methods: Iterable[str]) -> set[str]:
    steps = (step for code in _called(cls, methods) for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def may_raise(function: types.FunctionType) -> bool:
    return any(step.opname == "RAISE_VARARGS" for step in dis.get_instructions(function))


@functools.cache
def is_tested(cls: type, name: str) -> bool:
    """As in `if self.name is None`, or `hasattr(self, "name")`."""
    for code in code_of(cls, of_framework=False):
        if name in code.co_consts:
            return True
        for load, following in itertools.pairwise(dis.get_instructions(code)):
            is_none = following.opname == "LOAD_CONST" and following.argval is None
            is_test = is_none or following.opname.startswith(_BRANCHES)
            if load.opname == "LOAD_ATTR" and load.argval == name and is_test:
                return True
    return False


@functools.cache
def makes_unseeded_generator(cls: type) -> bool:
    """As in `np.random.default_rng()`, which no seed of the config reaches."""
    for code in code_of(cls, of_framework=False):
        steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
        for load, following in itertools.pairwise(steps):
            is_called = "CALL" in following.opname and following.arg == 0
            if load.opname in _LOADS and load.argval in _GENERATORS and is_called:
                return True
    return False


def _called(cls: type, methods: Iterable[str]) -> Iterator[types.CodeType]:
    names = list(dict.fromkeys(methods))
    for name in names:
        for base in cls.__mro__:
            for code in _codes(vars(base).get(name)):
                names += [each for each in code.co_names if each not in names]
                yield code


def _codes(method: object) -> list[types.CodeType]:
    parts = [method.fget, method.fset] if isinstance(method, property) else [method]
    functions = [inspect.unwrap(each) for each in parts if inspect.isfunction(each)]
    return with_inner_code(filter(inspect.isfunction, functions))
