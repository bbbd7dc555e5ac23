"""How a job and the user's code go to the check process.

That code goes by value. To import it there would run it again, find a file that was edited since,
and miss what the script has set. Its variables stay behind until `mirror.py` asks for one, so a
data set that the check does not read is never sent.
"""

import abc
import contextlib
import dataclasses
import functools
import io
import sys
import types
from collections.abc import Mapping
from typing import Any, NewType, ParamSpec, TypeVar

from ray.cloudpickle.cloudpickle import _dynamic_class_reduce
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_initialized
from ray.tune.registry import _global_registry, _make_key

from rllib_ckpt.rllib import origins
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.pickling.copies import Code, Copier, Reduced, freeze, made_of
from rllib_ckpt.rllib.user_state import data
from rllib_ckpt.rllib.user_state.ownership import with_inner_code
from rllib_ckpt.state.tree import PLAIN, attributes
from rllib_ckpt.verification.obstacles import brief
from rllib_ckpt.verification.process import mirror

_OF_A_FUNCTION = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
_EMPTY = types.CellType()
_LARGEST_INLINE = 1 << 16


class Sender:
    """For one job. `variable`, `module` and `registered` answer the check process's questions."""

    def __init__(self, libraries: frozenset[str]) -> None:
        self._libraries = libraries
        self._values: list[object] = []  # which keeps each id in use
        self.holders: dict[int, tuple[Mapping[str, Any], dict[str, Any]]] = {}  # of variables
        self.sent: dict[int, object] = {}  # the code
        self.names: set[str] = set()  # all that the sent functions use

    def pack(self, value: object) -> tuple[Any, ...]:
        frozen = freeze(value, borrow=True)
        return frozen.fields(self._pickled(frozen.code))

    def variable(self, holder: int, name: str) -> tuple[int, list[str], object] | None:
        """Its id, the submodules that code may reach through it, and its parcel or an error."""
        variables, _ = self.holders.get(holder, ({}, {}))
        if name in ("__spec__", "__loader__") or name not in variables:
            return None
        self._values.append(value := variables[name])
        inside = self._submodules(value.__name__) if isinstance(value, types.ModuleType) else []
        try:
            return id(value), inside, self.pack(_Named(value) if _is_named(value) else value)
        except Exception as error:
            return id(value), inside, brief(error)

    def module(self, name: str) -> tuple[Any, list[str] | None] | None:
        """Its namespace and its `__path__`, if it is the user's."""
        if name not in sys.modules or not self.is_users(name):
            return None
        variables = vars(sys.modules[name])
        path = list(variables["__path__"]) if "__path__" in variables else None
        return self.namespace(variables), path

    def registered(self, category: str, name: str) -> bytes | None:
        """Such as a custom model. Ray's own `get` would replace the methods of the live class."""
        if not _internal_kv_initialized():
            return _global_registry._to_flush.get((category, name))
        return _internal_kv_get(_make_key(_global_registry.prefix, category, name))

    def namespace(self, variables: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
        """With its numbers and texts, which Python may read without asking, as in `eval`."""
        if id(variables) not in self.holders:
            plain = {name: each for name, each in dict(variables).items() if type(each) in PLAIN}
            self.holders[id(variables)] = variables, plain
        return id(variables), self.holders[id(variables)][1]

    def is_users(self, module: str | None) -> bool:
        """A compiled module has to be imported, and so has a library wherever it lies."""
        if module == "__main__":
            return True
        file = getattr(sys.modules.get(module or ""), "__file__", None) or ".py"
        is_library = (module or "").partition(".")[0] in self._libraries or origins.is_installed(
            file
        )
        return origins.is_users_module(module) and file.endswith(".py") and not is_library

    @pickler.steadily
    def _pickled(self, code: list[Code]) -> bytes:
        (pickler := _CodePickler(file := io.BytesIO(), self)).dump(code)
        self.sent |= pickler.written
        return file.getvalue()

    def _submodules(self, package: str) -> list[str]:
        found = [each for name in self.names if (each := f"{package}.{name}") in sys.modules]
        return found + [inner for each in found for inner in self._submodules(each)]


class _CodePickler(Copier):
    def __init__(self, file: io.BytesIO, sender: Sender) -> None:
        super().__init__(file)
        self.sender, self.written = sender, dict[int, object]()

    def _code(self, obj: Code) -> Reduced:
        if id(obj) in self.sender.sent:
            return mirror.once, (id(obj),)
        if self.sender.is_users(obj.__module__):
            return self._class(obj) if isinstance(obj, type) else self._function(obj)
        return pickler.Pickler.reducer_override(self, obj)

    def _class(self, cls: type) -> Reduced:
        self.written[id(cls)] = cls
        make, arguments, (fields, slots), *_, fill = _dynamic_class_reduce(cls)
        # The user's hooks for making a class do not run again. What they did is in its fields.
        kind = next(each for each in type(cls).__mro__ if not self.sender.is_users(each.__module__))
        if kind in (type, abc.ABCMeta):
            arguments = functools.partial(kind.__new__, type(cls)), *arguments[1:]
        for name, value in list(fields.items()):
            if name == "__init_subclass__" or isinstance(value, types.MemberDescriptorType):
                del fields[name]
            elif kind in (type, abc.ABCMeta) and _is_bulky(value):
                fields[name] = mirror.ClassVariable(self.sender.namespace(vars(cls)), name)
        members = {name: vars(each) for name, each in getattr(cls, "_member_map_", {}).items()}
        heirs: list[type] = type.__subclasses__(cls)
        heirs = [each for each in heirs if "__ray_actor_class__" not in vars(each)]
        state = fill, (fields, slots), members, heirs
        return mirror.once, (id(cls), make, *arguments), state, None, None, mirror.fill_class

    def _function(self, function: types.FunctionType) -> Reduced:
        self.written[id(function)] = function
        self.sender.names.update(*(code.co_names for code in with_inner_code([function])))
        cells = function.__closure__ or ()
        home: Any = function.__globals__.get("__name__")
        # The wrapper that a library's decorator has made uses that library's own variables.
        if self.sender.is_users(home) or home not in sys.modules:
            home = self.sender.namespace(function.__globals__)
        arguments = function.__code__, home, list(map(id, cells))
        fields = {name: getattr(function, name) for name in _OF_A_FUNCTION} | vars(function)
        held = {i: cell.cell_contents for i, cell in enumerate(cells) if cell != _EMPTY}
        made = id(function), mirror.function, *arguments
        return mirror.once, made, (fields, held), None, None, mirror.fill_function


@dataclasses.dataclass
class _Named:
    """A value that a pickle holds by its name, for the place where that name leads."""

    value: Any

    def __reduce__(self) -> Reduced:
        if isinstance(self.value, TypeVar | ParamSpec):
            return mirror.once, (id(self.value), type(self.value), self.value.__name__)
        return mirror.once, (id(self.value), made_of, type(self.value), attributes(self.value))


def _is_named(value: Any) -> bool:
    kind: type = type(value)
    with contextlib.suppress(Exception):
        may_be = origins.has_own_pickle_hooks(kind) or kind in (TypeVar, ParamSpec, NewType)
        return may_be and isinstance(value.__reduce_ex__(5), str)
    return False


def _is_bulky(value: object) -> bool:
    is_code = callable(value) or hasattr(type(value), "__get__")
    return not (is_code or type(value) in PLAIN or data.pickles(value, {}, _LARGEST_INLINE))
