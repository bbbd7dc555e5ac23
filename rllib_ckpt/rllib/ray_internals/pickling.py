"""Pickle as RLlib does it, less two of its side effects."""

import functools
import io
import pickle
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, BinaryIO, ParamSpec, TypeVar

import numpy as np
import torch
from ray import cloudpickle
from ray.cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading import foreign_paths
from rllib_ckpt.rllib.ray_internals import other_python, versions
from rllib_ckpt.state import numpy_pickles
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.reader import Source

P = ParamSpec("P")
T = TypeVar("T")

_CHANGED = re.compile(r"(changed size|keys changed|mutated) during iteration")
_is_contended = ContextVar("is_contended", default=False)


class Pickler(cloudpickle.Pickler):
    """Writes no tensor that is bound to a device, however deep in an object it lies."""

    def __init__(self, file: Any, buffer_callback: Callable[[Any], bool] | None = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._file, self._buffer_callback = file, buffer_callback

    def dump(self, obj: object) -> None:
        if not _is_contended.get():
            return super().dump(obj)
        steady: Any = _SteadyPickler(self._file, 5, buffer_callback=self._buffer_callback)
        for hook in ("reducer_override", "persistent_id", "dispatch_table"):
            if hasattr(self, hook):
                setattr(steady, hook, getattr(self, hook))
        steady.dump(obj)
        self.memo = steady.memo

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and (obj.device.type != "cpu" or not obj.is_leaf):
            data = obj.detach().cpu()
            if isinstance(obj, torch.nn.Parameter):
                data = torch.nn.Parameter(data, obj.requires_grad)
            return data.__reduce_ex__(5)
        if numpy_pickles.IS_NUMPY_1 and (generator := numpy_pickles.reduce_generator(obj)):
            return generator
        return super().reducer_override(obj)


class _SteadyPickler(pickle._Pickler):
    """Python's slow one, which lets us copy each container before its items are written."""

    def _batch_appends(self, items: Any, *args: Any) -> None:
        super()._batch_appends(list(items), *args)  # type: ignore[misc]

    def _batch_setitems(self, items: Any, *args: Any) -> None:
        super()._batch_setitems(list(items), *args)  # type: ignore[misc]

    def _save_set(self, obj: set[Any]) -> None:
        self.save_reduce(set, (list(obj),), obj=obj)  # type: ignore[attr-defined]

    dispatch = {**pickle._Pickler.dispatch, set: _save_set}  # type: ignore[dict-item]  # noqa: RUF012


def steadily(write: Callable[P, T]) -> Callable[P, T]:
    """For a function that pickles live objects, and starts over if a thread changes a container."""

    @functools.wraps(write)
    def patient(*args: P.args, **kwargs: P.kwargs) -> T:
        for attempt in range(4):  # a deque can still change just before it is copied
            token = _is_contended.set(attempt > 0)
            try:
                return write(*args, **kwargs)
            except Exception as error:
                if attempt == 3 or not _CHANGED.search(str(error)):
                    raise
            finally:
                _is_contended.reset(token)
        raise AssertionError

    return patient


class _FilePickler(Pickler):
    """RLlib's `from_checkpoint` opens these files by itself, perhaps under another numpy."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray:
            return numpy_pickles.reduce_array(obj)
        return numpy_pickles.reduce_generator(obj) or super().reducer_override(obj)


class Unpickler(pickle.Unpickler):
    """Reads what other versions of Python, numpy and Ray wrote, and leaves live classes alone.

    Loading a class that was pickled by value, in the process that defined it, would replace its
    methods by copies that are cut off from the script's variables.
    """

    def find_class(self, module: str, name: str) -> Any:
        if versions.is_later_class(module):
            return object  # only a setting that this release does not read names it
        module = foreign_paths.public(module)
        found = foreign_paths.usable(numpy_pickles.find_class(super().find_class, module, name))
        if name == "_class_setstate":
            return lambda cls, state: cls if id(cls) in self._known else found(cls, state)
        return other_python.guarded(found, module, name) if "cloudpickle" in module else found

    def load(self) -> Any:
        self._known = {id(cls): cls for cls in _DYNAMIC_CLASS_TRACKER_BY_ID.values()}
        return super().load()


@steadily
def dumps(obj: object, outside: dict[str, Any] | None = None) -> bytes:
    """Objects in `outside` are stored by name, and `loads` is given their counterparts."""
    names = {id(value): name for name, value in (outside or {}).items() if value is not None}

    class Naming(Pickler):
        def persistent_id(self, obj: object) -> str | None:
            return names.get(id(obj))

    file = io.BytesIO()
    pickler = Naming(file) if names else Pickler(file)  # asking about each object is slow
    pickler.dump(obj)
    return file.getvalue()


def loads(data: bytes, outside: dict[str, Any] | None = None) -> Any:
    class Resolving(Unpickler):
        def persistent_load(self, name: str) -> object:
            return (outside or {})[name]

    return Resolving(io.BytesIO(data)).load()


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
