"""The user's modules in the check process, which fetch each variable when code first reads it."""

import contextlib
import faulthandler
import importlib.machinery
import io
import pickle
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ray.tune.registry import _global_registry

from rllib_ckpt.rllib import classes
from rllib_ckpt.rllib.pickling.copies import Frozen, thaw
from rllib_ckpt.rllib.pickling.stand_ins import note_use
from rllib_ckpt.verification.process import wire

Described = tuple[int, dict[str, Any]]  # a namespace's id in the parent, and its first items


class _Parent:
    """For the length of one job."""

    def __init__(self, pipe: io.RawIOBase, inbox: queue.SimpleQueue[Any], seconds: float) -> None:
        self.pipe, self.inbox, self.seconds, self.lock = pipe, inbox, seconds, threading.RLock()
        self.answers: dict[tuple[object, ...], Any] = {}  # so that every step reads the same values
        self.made: dict[int, Any] = {}  # classes, functions and cells, by their id in the parent
        self.values: dict[int, Any] = {}  # of variables, by the same
        self.code = b""  # of the job
        self.attributes: dict[type, set[str]] = {}  # of each class, as it came

    def ask(self, *question: object) -> Any:
        with self.lock:
            if question not in self.answers:
                wire.send(self.pipe, *question)
                (self.answers[question],) = self.inbox.get()
            return self.answers[question]


_parent: Any = None
_namespaces: weakref.WeakValueDictionary[int, "_Namespace"] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def of_parent(pipe: io.RawIOBase, inbox: queue.SimpleQueue[Any], seconds: float) -> Iterator[None]:
    global _parent
    _parent, _global_registry._to_flush = _Parent(pipe, inbox, seconds), _Registry()
    sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
    try:
        sys.modules["__main__"] = _Module("__main__", _parent.ask("module", "__main__")[0])
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        sys.meta_path.remove(_Finder)  # type: ignore[arg-type]
        for name in [name for name, each in sys.modules.items() if isinstance(each, _Module)]:
            del sys.modules[name]
        for each in list(_namespaces.values()):
            each.clear()
        _parent = None


def unpack_job(parcel: tuple[Any, ...]) -> Callable[[], object]:
    step()
    _parent.code = parcel[1]
    return _unpacked(parcel, to_read=True)


def step(more_seconds: float = 0.0) -> None:
    """Begin another step, which has its own deadline."""
    with _parent.lock:
        wire.send(_parent.pipe, "step", more_seconds)
    # For a process whose parent has died, and which is stuck where no thread of Python's can run.
    faulthandler.dump_traceback_later(2 * (_parent.seconds + more_seconds), exit=True)


def afresh(more_seconds: float = 0.0) -> None:
    """Begin a step in which the user's globals, classes and closures are as the parent has them."""
    step(more_seconds)
    _parent.values.clear()
    for each in list(_namespaces.values()):
        each.clear()
        _namespace(each.described)
    for cls, names in _parent.attributes.items():
        for name in vars(cls).keys() - names - {"__slotnames__", "__annotations__"}:
            delattr(cls, name)
    pickle.loads(_parent.code)


def once(key: int, make: Callable[..., Any] | None = None, *arguments: object) -> Any:
    """To load its pickle again fills the same object anew."""
    if make is not None and key not in _parent.made:
        _parent.made[key] = make(*arguments)
    return _parent.made[key]


def function(code: types.CodeType, home: Described | str, cells: list[int]) -> types.FunctionType:
    variables = vars(importlib.import_module(home)) if isinstance(home, str) else _namespace(home)
    closure = tuple(once(key, types.CellType) for key in cells)
    return types.FunctionType(code, variables, closure=closure)


def fill_function(made: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    for name, value in state[0].items():
        setattr(made, name, value)
    for position, value in state[1].items():
        made.__closure__[position].cell_contents = value


def fill_class(made: Any, state: tuple[Any, ...]) -> None:
    """`members` are an Enum's. The subclasses come along, so that `__subclasses__()` has them."""
    fill, fields, members, _ = state
    fill(made, fields)
    for name, values in members.items():
        vars(made[name]).update(values)


class ClassVariable:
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
    """Tune's, as a process without Ray keeps it."""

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
