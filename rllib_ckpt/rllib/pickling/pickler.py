"""Writes and reads pickles as RLlib does, without devices, credentials and side effects."""

import contextlib
import dataclasses
import functools
import io
import os
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, BinaryIO, ParamSpec, TypeVar

import numpy as np
import torch
from ray import cloudpickle
from ray.cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

from rllib_ckpt import credentials
from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files import records, trusted
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.state import bytecode, numpy_pickles, origins
from rllib_ckpt.state.bytecode import ForeignFunction
from rllib_ckpt.state.devices import check_device
from rllib_ckpt.state.rng import continue_from
from rllib_ckpt.state.tree import PLAIN
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.reader import Source

P = ParamSpec("P")
T = TypeVar("T")

_CHANGED = re.compile(r"(changed size|keys changed|mutated) during iteration")
# The quick pickler asks no hook about these.
_UNASKED = {*PLAIN, bytes, bytearray, tuple, list, dict, set, frozenset, pickle.PickleBuffer}
_PER_THREAD = 128  # levels of nesting, each of which takes a few frames of a stack
_DEEPEST = 1 << 20
_LONGEST = 1000  # a longer container is data, and is not searched for credentials at every save
_CODE = (type, types.FunctionType)
_NEVER_BY_VALUE = {"builtins", "collections", "gymnasium", "numpy", "ray", "torch"}
# By id, their classes that cloudpickle has looked up, which is most of a small save.
_by_name: dict[int, object] = {}
_retries = ContextVar("retries", default=0)


class Pickler(cloudpickle.Pickler):
    """Writes no tensor that is bound to a device, however deep in an object it lies."""

    def __init__(self, file: Any, buffer_callback: Callable[[Any], bool] | None = None) -> None:
        # As cloudpickle's ChainMap, it would cost a call in Python for each object.
        tables = reversed(cloudpickle.Pickler.dispatch_table.maps)
        self.dispatch_table = {kind: each for table in tables for kind, each in table.items()}
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._file, self._buffer_callback = file, buffer_callback
        # By id. A generator's state must not go to the run's device, as other tensors do.
        self.of_generators: dict[int, torch.Tensor] = {}

    def dump(self, obj: object) -> None:
        if not _retries.get():
            return super().dump(obj)
        steady: Any = _SteadyPickler(self._file, 5, buffer_callback=self._buffer_callback)
        steady.dispatch_table = self.dispatch_table
        steady.persistent_id = getattr(self, "persistent_id", steady.persistent_id)
        steady.reducer_override = lambda each: (
            NotImplemented if type(each) in _UNASKED else self.reducer_override(each)
        )
        steady.dump(obj)
        self.memo = steady.memo

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.of_generators:
            return torch.ByteTensor, (obj.tolist(),)
        if isinstance(obj, torch.Tensor) and (obj.device.type != "cpu" or not obj.is_leaf):
            data = obj.detach().cpu()
            if isinstance(obj, torch.nn.Parameter):
                data = torch.nn.Parameter(data, obj.requires_grad)
            return data.__reduce_ex__(5)
        if type(obj) in (torch.Generator, _GeneratorOnCpu):
            # The device is text, since the check's process makes the CPU of each `torch.device`.
            state = obj.__reduce__()[2]
            self.of_generators[id(state[2])] = state[2]
            return torch.Generator, (str(obj.device),), state
        if numpy_pickles.IS_NUMPY_1 and (generator := numpy_pickles.reduce_generator(obj)):
            return generator
        return super().reducer_override(obj)


class _SteadyPickler(pickle._Pickler):
    """Copies each container before its items are written, as only Python's slow pickler can.

    It goes to any depth, since a new thread has a new stack. The limit on recursion is the whole
    process's, and so is not ours to raise.
    """

    depth = 0

    def save(self, *args: Any, **kwargs: Any) -> None:
        save = super().save  # type: ignore[misc]
        self.depth += 1
        if self.depth > _DEEPEST:
            raise pickle.PicklingError(f"it nests more than {_DEEPEST:,} levels deep")
        if self.depth % _PER_THREAD == _PER_THREAD // 2 and type(args[0]) not in PLAIN:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(copy_context().run, save, *args, **kwargs).result()
        else:
            save(*args, **kwargs)
        self.depth -= 1

    def _batch_appends(self, items: Any, *args: Any) -> None:
        super()._batch_appends(list(items), *args)  # type: ignore[misc]

    def _batch_setitems(self, items: Any, *args: Any) -> None:
        super()._batch_setitems(list(items), *args)  # type: ignore[misc]

    def _save_set(self, obj: set[Any]) -> None:
        self.save_reduce(set, (list(obj),), obj=obj)  # type: ignore[attr-defined]

    dispatch = {**pickle._Pickler.dispatch, set: _save_set}  # type: ignore[dict-item]  # noqa: RUF012


def is_churn(error: Exception) -> bool:
    return bool(_CHANGED.search(str(error)))


def steadily(write: Callable[P, T]) -> Callable[P, T]:
    """Makes a function that pickles live objects start over with more care if it has to."""

    @functools.wraps(write)
    def patient(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return write(*args, **kwargs)
        except Exception as error:
            # There is more than one retry, as a deque can still change just before it is copied.
            is_deep = RecursionError in (type(error), type(error.__cause__)) and not _retries.get()
            if _retries.get() == 3 or not (is_deep or is_churn(error)):
                raise
        (context := copy_context()).run(_retries.set, _retries.get() + 1)
        return context.run(patient, *args, **kwargs)

    return patient


class _StoringPickler(Pickler):
    """Writes pickles that may end up in a checkpoint."""

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in _by_name:
            return NotImplemented
        reduction = super().reducer_override(obj)
        if issubclass(type(obj), _CODE):
            _withhold_secrets(obj, reduction)
            is_named = reduction is NotImplemented and isinstance(obj, type)
            if is_named and origins.package_of(obj) in _NEVER_BY_VALUE:
                _by_name[id(obj)] = obj
        return reduction


@dataclasses.dataclass
class _Code:
    """What the files of one save share of classes and functions."""

    reductions: dict[int, tuple[object, Any]] = dataclasses.field(default_factory=dict)  # by id
    globals_ref: dict[int, Any] = dataclasses.field(default_factory=dict)  # as cloudpickle has it


_code: ContextVar[_Code | None] = ContextVar("code", default=None)


@contextlib.contextmanager
def writing_together() -> Iterator[None]:
    """Takes code apart only once for the block's files, of which many hold the same config."""
    token = _code.set(_Code())
    try:
        with credentials.looked_up_once():
            yield
    finally:
        _code.reset(token)


class _FilePickler(_StoringPickler):
    """Writes files that RLlib's `from_checkpoint` opens by itself, perhaps under another numpy."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        code = _code.get() or _Code()
        self._reductions, self.globals_ref = code.reductions, code.globals_ref

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray:
            return numpy_pickles.reduce_array(obj)
        if not issubclass(type(obj), _CODE):
            return numpy_pickles.reduce_generator(obj) or super().reducer_override(obj)
        if id(obj) not in self._reductions:
            self._reductions[id(obj)] = obj, super().reducer_override(obj)
        return self._reductions[id(obj)][1]


class _GeneratorOnCpu(torch.Generator):
    """Stands for the generator of a device that this machine lacks."""

    def __setstate__(self, state: tuple[int, int | None, torch.Tensor]) -> None:
        continue_from(self, state[2])

    def __reduce__(self) -> Any:
        return torch.Generator, *super().__reduce__()[1:]


def _generator(device: str | torch.device) -> torch.Generator:
    with contextlib.suppress(UsageError):
        if str(found := check_device(device)) == str(device):
            return torch.Generator(found)
    return _GeneratorOnCpu()


class Unpickler(pickle.Unpickler):
    """Reads what other versions of Python, numpy and Ray wrote, and leaves live classes alone.

    Loading a class that was pickled by value, in the process that defined it, would replace its
    methods by copies that are cut off from the script's variables.
    """

    def find_class(self, module: str, name: str) -> Any:
        if versions.is_later_class(module):
            return object  # only a setting that this release does not read names it
        found = trusted.find_real(super().find_class, module, name)
        if found is torch.Generator:
            return _generator
        if name == "_class_setstate":
            return lambda cls, state: cls if id(cls) in self._known else found(cls, state)
        return _guarded(found, module, name) if "cloudpickle" in module else found

    def load(self) -> Any:
        self._known = {id(cls): cls for cls in _DYNAMIC_CLASS_TRACKER_BY_ID.values()}
        return super().load()


@steadily
def dumps(obj: object) -> bytes:
    _StoringPickler(file := io.BytesIO()).dump(obj)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()


@steadily
def write(sink: Sink, name: str, obj: object) -> None:
    with sink.open(name) as stream:
        try:
            _FilePickler(stream).dump(obj)
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            raise CheckpointError(f"Cannot write {name}: {error}") from error


def read(source: Source, name: str) -> Any:
    return parse(source, name, *source.read(name))


def parse(source: Source, name: str, stream: BinaryIO, buffers: list[np.ndarray]) -> Any:
    try:
        return Unpickler(stream, buffers=buffers).load()
    except Exception as error:
        hint = " Make it importable." if isinstance(error, ImportError | AttributeError) else ""
        raise CheckpointError(f"Cannot read {name} in {source}: {error!r}.{hint}") from error


# Credentials in code


class _Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Any, *args: object) -> None:
        self.call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def _withhold_secrets(code: Any, reduction: Any) -> None:
    """Takes the credentials out of the state in cloudpickle's `reduction`, which is a copy.

    A class or function that goes by value brings its attributes, or its globals, defaults and
    closure. RLlib opens the pickle without this package, so each credential becomes a call to the
    standard library that finds it again: in its environment variable, or else in the script that
    loads the pickle.
    """
    if not isinstance(reduction, tuple) or len(reduction) < 3:
        return
    attributes, slots = reduction[2]
    known = credentials.known()
    module = _Call(dict.get, _Call(getattr, sys, "modules"), code.__module__)
    if isinstance(code, type):
        owners = [code, _Call(getattr, module, code.__name__, None)]
        for name in attributes.keys() - set(getattr(code, "checkpoint_attributes", ())):
            attributes[name] = _without(attributes[name], name, known, owners)
        return
    for name, value in slots["__globals__"].items():
        slots["__globals__"][name] = _without(value, name, known, [module])
    for slot in ("__defaults__", "__kwdefaults__"):
        slots[slot] = _without(slots[slot], "", known, [])
    values = bytecode.closure_of(code)
    safe = {name: _without(value, name, known, []) for name, value in values.items()}
    # The other cells stay the same objects, since functions may share them.
    cells = {k: types.CellType(safe[k]) for k in values if safe[k] is not values[k]}
    if cells:
        slots["__closure__"] = tuple((bytecode.cells_of(code) | cells).values())


def _without(value: Any, name: str, known: credentials.Known, owners: list[object]) -> Any:
    """Returns the value with a `_Call` for each credential.

    `owners` may have an attribute `name` in the loading process. The last that does counts.
    """

    def stand_in(text: Any) -> object:
        for secret, variable in known.items() if isinstance(text, str) else ():
            rest = text.split(secret)  # such as "Bearer "
            if variable and len(rest) > 1 and not credentials.is_secret("", "".join(rest), known):
                return _Call(str.join, _Call(os.getenv, variable, f"<secret ${variable}>"), rest)
        if text not in known and len(text) < credentials.SHORTEST_INSIDE:  # a game's secret word
            return text
        found: object = credentials.HIDDEN
        for owner in owners if text is value else ():
            found = _Call(getattr, owner, name, found)
        return found

    if isinstance(value, list | tuple | dict) and len(value) > _LONGEST:
        return value
    return credentials.replaced(value, name, known, stand_in)


# Functions that another version of Python pickled by value, such as lambdas. Their bytecode would
# crash this interpreter, so each is loaded as a `ForeignFunction`. Most are never called, since a
# restore uses the live config and not the saved one.


def _guarded(found: Any, module: str, name: str) -> Any:
    """Returns what an unpickler is to use for a helper of cloudpickle's that it has looked up."""
    job = records.pickler_helper(f"{module}.{name}")

    def builtin_type(kind: str) -> Any:
        return bytecode.rebuilt if kind == "CodeType" else found(kind)

    def make_function(code: object, *args: object) -> Any:
        return code if isinstance(code, ForeignFunction) else found(code, *args)

    def fill_function(function: object, state: tuple[dict, dict]) -> None:
        if not isinstance(function, ForeignFunction):
            return found(function, state)
        function.name = f"{state[1]['__module__']}.{state[1]['__qualname__']}"
        for variable, cell in zip(function.variables, state[1]["__closure__"] or (), strict=False):
            with contextlib.suppress(ValueError):  # an empty cell
                function.variables[variable] = cell.cell_contents

    helpers = {
        "_builtin_type": builtin_type,
        "_make_function": make_function,
        "_function_setstate": fill_function,
    }
    return helpers.get(job or "", found)


def foreign_in(value: object) -> ForeignFunction | None:
    """Returns the first such function, be it in a closure or a method of a class in `value`."""
    found = instances_in(value, ForeignFunction) if bytecode.alive else []
    return found[0] if found else None


def refuse_foreign(value: object, holder: str, advice: str) -> None:
    if function := foreign_in(value):
        raise CheckpointError(f"{holder} holds {function}, so it cannot run here. {advice}")


def instances_in(value: object, cls: type[T]) -> list[T]:
    """Returns the instances of `cls` that a pickle of `value` would hold."""
    found = []

    class Search(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            if type(obj) is cls:
                found.append(obj)
            is_array = hasattr(type(obj), "__array__")
            return "skipped" if type(obj) is cls or is_array else None

    with contextlib.suppress(Exception):  # a live value need not pickle. One from a file does.
        Search(io.BytesIO()).dump(value)
    return found
