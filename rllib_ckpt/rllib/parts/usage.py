"""What the user's code does with an attribute, as its bytecode shows."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator

from rllib_ckpt.rllib.parts.ownership import code_of, with_inner_code

_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_BRANCHES = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")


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
