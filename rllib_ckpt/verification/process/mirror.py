"""How a job and the user's code go to the check process: first the sending end, then the other.

That code goes by value. To import it there would run it again, find a file that was edited since,
and miss what the script has set. Its variables stay behind until code first reads one, so a data
set that the check does not read is never sent.
"""

import abc
import contextlib
import dataclasses
import faulthandler
import functools
import importlib.machinery
import io
import pickle
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NewType, ParamSpec, TypeVar

from ray.cloudpickle.cloudpickle import _dynamic_class_reduce
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_initialized
from ray.tune.registry import _global_registry, _make_key

from rllib_ckpt.rllib import classes
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.pickling.copies import (
    Code,
    Copier,
    Frozen,
    Reduced,
    freeze,
    made_of,
    note_use,
    thaw,
)
from rllib_ckpt.rllib.user_state import data
from rllib_ckpt.state import bytecode, origins
from rllib_ckpt.state.origins import is_installed, is_users_code
from rllib_ckpt.state.tree import PLAIN, attributes
from rllib_ckpt.verification.obstacles import brief

Described = tuple[int, dict[str, Any]]  # a namespace's id in the parent, and its first items
Send = Callable[..., None]  # writes a message to the parent

_OF_A_FUNCTION = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
_LARGEST_INLINE = 1 << 16


class Sender:
    """Packs one job. `variable`, `module` and `registered` answer the check process."""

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
        """Returns its id, the submodules that code may reach by it, and its parcel or an error."""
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
        """Returns its namespace and its `__path__`, if it is the user's."""
        if name not in sys.modules or not self.is_users(name):
            return None
        variables = vars(sys.modules[name])
        path = list(variables["__path__"]) if "__path__" in variables else None
        return self.namespace(variables), path

    def registered(self, category: str, name: str) -> bytes | None:
        """Returns the pickle of, say, a custom model. Ray's `get` would replace its methods."""
        if not _internal_kv_initialized():
            return _global_registry._to_flush.get((category, name))
        return _internal_kv_get(_make_key(_global_registry.prefix, category, name))

    def namespace(self, variables: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
        """Returns its id, and its numbers and texts, which `eval` may read without asking."""
        if id(variables) not in self.holders:
            plain = {name: each for name, each in dict(variables).items() if type(each) in PLAIN}
            self.holders[id(variables)] = variables, plain
        return id(variables), self.holders[id(variables)][1]

    def is_users(self, module: str | None) -> bool:
        """Returns whether it goes by value. A compiled module or a library has to be imported."""
        if module == "__main__":
            return True
        file = getattr(sys.modules.get(module or ""), "__file__", None) or ".py"
        is_library = (module or "").partition(".")[0] in self._libraries or is_installed(file)
        return is_users_code(module or "builtins") and file.endswith(".py") and not is_library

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
            return _once, (id(obj),)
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
                fields[name] = _ClassVariable(self.sender.namespace(vars(cls)), name)
        members = {name: vars(each) for name, each in getattr(cls, "_member_map_", {}).items()}
        heirs: list[type] = type.__subclasses__(cls)
        heirs = [each for each in heirs if "__ray_actor_class__" not in vars(each)]
        state = fill, (fields, slots), members, heirs
        return _once, (id(cls), make, *arguments), state, None, None, _fill_class

    def _function(self, function: types.FunctionType) -> Reduced:
        self.written[id(function)] = function
        self.sender.names.update(bytecode.names_in(function))
        cells = function.__closure__ or ()
        home: Any = function.__globals__.get("__name__")
        # The wrapper that a library's decorator has made uses that library's own variables.
        if self.sender.is_users(home) or home not in sys.modules:
            home = self.sender.namespace(function.__globals__)
        arguments = function.__code__, home, list(map(id, cells))
        fields = {name: getattr(function, name) for name in _OF_A_FUNCTION} | vars(function)
        held = bytecode.closure_of(function)
        made = id(function), _made_function, *arguments
        return _once, made, (fields, held), None, None, _fill_function


@dataclasses.dataclass
class _Named:
    """A value that a pickle holds by its name, for the place where that name leads."""

    value: Any

    def __reduce__(self) -> Reduced:
        if isinstance(self.value, TypeVar | ParamSpec):
            return _once, (id(self.value), type(self.value), self.value.__name__)
        return _once, (id(self.value), made_of, type(self.value), attributes(self.value))


def _is_named(value: Any) -> bool:
    kind: type = type(value)
    with contextlib.suppress(Exception):
        may_be = origins.has_own_pickle_hooks(kind) or kind in (TypeVar, ParamSpec, NewType)
        return may_be and isinstance(value.__reduce_ex__(5), str)
    return False


def _is_bulky(value: object) -> bool:
    is_code = callable(value) or hasattr(type(value), "__get__")
    return not (is_code or type(value) in PLAIN or data.pickles(value, {}, _LARGEST_INLINE))


# In the check process


class _Parent:
    """The check process's line to the training process, for the length of one job."""

    def __init__(self, send: Send, inbox: queue.SimpleQueue[Any], seconds: float) -> None:
        self.send, self.inbox, self.seconds, self.lock = send, inbox, seconds, threading.RLock()
        self.answers: dict[tuple[object, ...], Any] = {}  # so that every step reads the same values
        self.made: dict[int, Any] = {}  # classes, functions and cells, by their id in the parent
        self.values: dict[int, Any] = {}  # of variables, by the same
        self.code = b""  # of the job
        self.attributes: dict[type, set[str]] = {}  # of each class, as it came

    def ask(self, *question: object) -> Any:
        with self.lock:
            if question not in self.answers:
                self.send(*question)
                (self.answers[question],) = self.inbox.get()
            return self.answers[question]


_parent: Any = None
_namespaces: weakref.WeakValueDictionary[int, "_Namespace"] = weakref.WeakValueDictionary()


def run_job(
    parcel: tuple[Any, ...], send: Send, inbox: queue.SimpleQueue[Any], seconds: float
) -> bytes:
    """Runs what `Sender.pack` has packed, with the parent's code, and pickles the result."""
    global _parent
    _parent, _global_registry._to_flush = _Parent(send, inbox, seconds), _Registry()
    sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
    try:
        sys.modules["__main__"] = _Module("__main__", _parent.ask("module", "__main__")[0])
        step()
        _parent.code = parcel[1]
        return pickle.dumps(_unpacked(parcel, to_read=True)())
    finally:
        faulthandler.cancel_dump_traceback_later()
        sys.meta_path.remove(_Finder)  # type: ignore[arg-type]
        for name in [name for name, each in sys.modules.items() if isinstance(each, _Module)]:
            del sys.modules[name]
        for each in list(_namespaces.values()):
            each.clear()
        _parent = None


def step(more_seconds: float = 0.0) -> None:
    """Begins another step, which has its own deadline."""
    with _parent.lock:
        _parent.send("step", more_seconds)
    # For a process whose parent has died, and which is stuck where no thread of Python's can run.
    faulthandler.dump_traceback_later(2 * (_parent.seconds + more_seconds), exit=True)


def afresh(more_seconds: float = 0.0) -> None:
    """Begins a step in which the user's globals, classes and closures are the parent's again."""
    step(more_seconds)
    _parent.values.clear()
    for each in list(_namespaces.values()):
        each.clear()
        _namespace(each.described)
    for cls, names in _parent.attributes.items():
        for name in vars(cls).keys() - names - {"__slotnames__", "__annotations__"}:
            delattr(cls, name)
    pickle.loads(_parent.code)


def _once(key: int, make: Callable[..., Any] | None = None, *arguments: object) -> Any:
    """Returns the one object for this key, so that loading its pickle again fills it anew."""
    if make is not None and key not in _parent.made:
        _parent.made[key] = make(*arguments)
    return _parent.made[key]


def _made_function(
    code: types.CodeType, home: Described | str, cells: list[int]
) -> types.FunctionType:
    variables = vars(importlib.import_module(home)) if isinstance(home, str) else _namespace(home)
    closure = tuple(_once(key, types.CellType) for key in cells)
    return types.FunctionType(code, variables, closure=closure)


def _fill_function(made: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, value in state[0].items():
        setattr(made, name, value)
    for name, value in state[1].items():
        bytecode.cells_of(made)[name].cell_contents = value


def _fill_class(made: Any, state: tuple[Any, ...]) -> None:
    # `members` are an Enum's. The subclasses come along, so that `__subclasses__()` has them.
    fill, fields, members, _ = state
    fill(made, fields)
    for name, values in members.items():
        vars(made[name]).update(values)


class _ClassVariable:
    def __init__(self, namespace: Described, name: str) -> None:
        self.described, self.name = namespace, name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return vars(self).setdefault("namespace", _namespace(self.described))[self.name]


class _Namespace(dict[str, Any]):
    described: Described

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        key, submodules, parcel = _parent.ask("variable", self.described[0], name)
        try:
            if isinstance(parcel, str):
                raise pickle.PicklingError(parcel)
            for each in submodules:
                importlib.import_module(each)
            if key not in _parent.values:
                _parent.values[key] = _unpacked(parcel, to_read=False)
        except Exception:
            note_use(f"its variable {name}")
            raise
        return self.setdefault(name, _parent.values[key])

    def __contains__(self, name: object) -> bool:
        if super().__contains__(name):
            return True
        return _parent is not None and _parent.ask("variable", self.described[0], name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class _Module(types.ModuleType):
    __slots__ = ("_ckpt_variables",)
    __dict__ = property(lambda self: self._ckpt_variables)  # type: ignore[assignment]

    def __init__(self, name: str, namespace: Described) -> None:
        super().__init__(name)
        object.__setattr__(self, "_ckpt_variables", _namespace(namespace))

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return vars(self)[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__"):  # as `import` sets them
            return super().__setattr__(name, value)
        vars(self)[name] = value


class _Finder:
    """The parent hears of each import, so a library that is slow to import misses no deadline."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        step()
        if (found := _parent.ask("module", name)) is None:
            return None
        spec = importlib.machinery.ModuleSpec(name, cls, loader_state=found[0])  # type: ignore[arg-type]
        spec.submodule_search_locations = found[1]
        return spec

    @staticmethod
    def create_module(spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Module(spec.name, spec.loader_state)

    @staticmethod
    def exec_module(module: types.ModuleType) -> None:
        pass


class _Registry(dict[tuple[str, str], bytes]):
    """Tune's registry, as a process without Ray keeps it."""

    def __missing__(self, key: tuple[str, str]) -> bytes:
        return _parent.ask("registered", *key)

    def __contains__(self, key: Any) -> bool:
        return self[key] is not None


def _namespace(described: Described) -> _Namespace:
    if (found := _namespaces.get(described[0])) is None:
        found = _namespaces[described[0]] = _Namespace()
    found.described = described
    found.update(described[1] | found, __builtins__=__builtins__)
    return found


def _unpacked(parcel: tuple[Any, ...], to_read: bool) -> Any:
    data, pickled, *rest = parcel
    code = pickle.loads(pickled)
    # `type(self).count += 1` writes to the subclass that `enable` made.
    fitted = [each for each in code if each.__module__ == classes.__name__]
    for cls in (each for each in (*fitted, *_parent.made.values()) if isinstance(each, type)):
        _parent.attributes.setdefault(cls, set(vars(cls)))
    return thaw(Frozen(data, code, *rest), to_read)
