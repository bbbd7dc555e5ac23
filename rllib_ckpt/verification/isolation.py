"""What the user's code keeps outside its objects: in classes, globals and closures.

A check runs that code's forward passes and losses on copies. Copying the objects is not enough,
since a counter on the class would still advance.
"""

import contextlib
import dis
import enum
import functools
import logging
import queue
import sys
import threading
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from rllib_ckpt.rllib import classes
from rllib_ckpt.rllib.copying.copies import LOCKS, Code, Frozen, freeze, thaw
from rllib_ckpt.rllib.ray_internals.origins import is_users_class, is_users_module, package_of
from rllib_ckpt.rllib.ray_types import Algorithm, RLlibCallback
from rllib_ckpt.verification import effects

# Anything larger is taken for a data set, which is read and not written.
_LARGEST_COPY = 32 << 20
_UNCHANGING = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, torch.dtype)
# Other threads and signal handlers rely on these being the real ones.
_SHARED = (
    *(*LOCKS, threading.Thread, threading.Event, threading.Condition, queue.Queue),
    *(logging.Logger, Algorithm, types.ModuleType, types.BuiltinFunctionType),
)
_UNSET = object()

# A module's globals, or else a class, a function or a closure's cell, which have attributes.
Holder = dict[str, Any] | type | types.FunctionType | types.CellType


class _Place(NamedTuple):
    holder: Holder
    name: str

    def get(self) -> Any:
        if isinstance(self.holder, types.CellType):
            try:
                return self.holder.cell_contents
            except ValueError:  # it is empty
                return _UNSET
        if self.name == "__defaults__":  # which `vars` lacks
            return getattr(self.holder, self.name)
        fields = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return fields.get(self.name, _UNSET)

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if isinstance(self.holder, dict):
            if value is _UNSET:
                del self.holder[self.name]
            else:
                self.holder[self.name] = value
        elif value is _UNSET:
            delattr(self.holder, self.name)
        else:
            setattr(self.holder, self.name, value)


class Isolation:
    """Finds the variables that some code refers to, and lets a block work on copies of them."""

    def __init__(self, code: Iterable[Code]) -> None:
        code = list(code)
        bases = [base for cls in code if isinstance(cls, type) for base in cls.__mro__]
        self._packages = {package_of(cls) for cls in bases if is_users_class(cls)}
        self._seen: set[int] = set()
        self._classes: list[type] = []
        # Each variable that the code may change, and its value's copy if that can change too.
        self._places: dict[tuple[int, str], tuple[_Place, Frozen | None]] = {}
        self._copies: dict[int, Frozen | None] = {}
        self._shields: list[tuple[_Place, object]] = []
        # What another thread wrote to a copy would be lost.
        self._busy = _names_in_other_threads() if self._packages else set()
        self.names: set[str] = set()  # all the global and attribute names that the code uses
        for each in code:
            self._enter(each)

    @property
    def has_users_code(self) -> bool:
        return bool(self._packages)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before = [(place, place.get()) for place, _ in (*self._places.values(), *self._shields)]
        names = [(cls, set(vars(cls))) for cls in self._classes]
        try:
            thawed = {id(frozen): thaw(frozen) for frozen in self._copies.values() if frozen}
            for place, frozen in self._places.values():
                if frozen:
                    place.set(thawed[id(frozen)])
            for place, shield in self._shields:
                place.set(shield)
            with effects.discarded() if self.has_users_code else contextlib.nullcontext():
                yield
        finally:
            for place, value in before:
                place.set(value)
            for cls, known in names:
                for name in filter(_is_variable, vars(cls).keys() - known):
                    delattr(cls, name)

    def _enter(self, code: Code) -> None:
        if id(code) in self._seen:
            return
        self._seen.add(id(code))
        if isinstance(code, type):
            for base in code.__mro__[1:]:
                self._enter(base)
            # `type(self).count += 1` writes to the subclass that `enable` made.
            is_fitted = code.__module__ == classes.__name__
            if is_fitted or (self._is_users(code) and not issubclass(code, enum.Enum)):
                self._enter_class(code)
        elif self._is_users(code):
            self._enter_function(code)

    def _is_users(self, code: Code) -> bool:
        return package_of(code) in self._packages or is_users_module(code.__module__)

    def _enter_class(self, cls: type) -> None:
        self._classes.append(cls)
        for name, value in list(vars(cls).items()):
            if _only_training_runs(cls, name):
                continue
            if hasattr(type(value), "__get__"):
                for function in _functions_of(value):
                    self._enter(function)
            elif _is_variable(name):
                self._add(_Place(cls, name), is_assigned=True)

    def _enter_function(self, function: types.FunctionType) -> None:
        self._packages.add(package_of(function))
        names, assigned = _names_in(function.__code__)
        namespaces = [function.__globals__]
        self.names |= names
        for name in names:
            value = function.__globals__.get(name, sys.modules.get(name))  # or it imports it itself
            if isinstance(value, types.ModuleType) and is_users_module(value.__name__):
                namespaces.append(vars(value))
            elif name in function.__globals__ and (shield := effects.shielded(value, names)):
                self._shields.append((_Place(function.__globals__, name), shield))
        for namespace in namespaces:
            for name in filter(_is_variable, names):
                if name in namespace or name in assigned:
                    self._add(_Place(namespace, name), name in assigned)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name not in self._busy:
                self._add(_Place(cell, "cell_contents"), name in assigned)
        if _has_mutable_default(function):
            self._add(_Place(function, "__defaults__"), is_assigned=False)
        for name in filter(_is_variable, list(vars(function))):
            self._add(_Place(function, name), is_assigned=True)

    def _add(self, place: _Place, is_assigned: bool) -> None:
        """A flag that the code only reads is left alone: a signal handler may set it meanwhile."""
        value, frozen = place.get(), None
        if isinstance(value, type | types.FunctionType):
            self._enter(value)
        elif place.name in self._busy:
            return
        elif type(value) is not object and not isinstance(value, _UNCHANGING + _SHARED):
            frozen = self._copy(value)
        if frozen or is_assigned:
            self._places[id(place.holder), place.name] = place, frozen

    def _copy(self, value: object) -> Frozen | None:
        if id(value) not in self._copies:
            self._copies[id(value)] = None
            with contextlib.suppress(Exception):  # it is then shared, which the manual says
                thaw(frozen := freeze(value, limit=_LARGEST_COPY))
                self._copies[id(value)] = frozen
                for code in frozen.code:
                    self._enter(code)
        return self._copies[id(value)]


def _is_variable(name: str) -> bool:
    return not name.startswith(("__", "_abc_"))


def _only_training_runs(cls: type, method: str) -> bool:
    if issubclass(cls, RLlibCallback):
        return method.startswith("on_")
    return issubclass(cls, Algorithm) and method in ("train", "step", "training_step")


def _has_mutable_default(function: types.FunctionType) -> bool:
    """And no other object among its defaults, which may be a marker that `is` looks for."""
    defaults = [each for each in function.__defaults__ or () if not isinstance(each, _UNCHANGING)]
    return bool(defaults) and all(isinstance(each, list | dict | set) for each in defaults)


def _functions_of(member: object) -> list[types.FunctionType]:
    """Of a method, a property, or a class or static method, and what a decorator has wrapped."""
    parts = ("__func__", "__wrapped__", "fget", "fset")
    found = [member, *(getattr(member, name, None) for name in parts)]
    return [each for each in found if isinstance(each, types.FunctionType)]


@functools.cache
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All the global and attribute names that the code uses, and those that it assigns to."""
    stores = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    names = set(code.co_names)
    assigned = {step.argval for step in dis.get_instructions(code) if step.opname in stores}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names, assigned = names | _names_in(inner)[0], assigned | _names_in(inner)[1]
    return frozenset(names), frozenset(assigned)


def _names_in_other_threads() -> set[str]:
    """The names that the user's functions use there, and the functions that they call by name."""
    names: set[str] = set()
    frames = [f for thread, f in sys._current_frames().items() if thread != threading.get_ident()]
    for frame, _ in (entry for top in frames for entry in traceback.walk_stack(top)):
        code, namespace = frame.f_code, frame.f_globals
        if code.co_name == "<module>" or not is_users_module(namespace.get("__name__")):
            continue
        names.update(code.co_names, code.co_freevars)
        for called in map(namespace.get, code.co_names):
            if isinstance(called, types.FunctionType) and is_users_module(called.__module__):
                names.update(called.__code__.co_names)
    return names
