"""Copies live objects, without asking them for their state or running their set-up code.

The check's are on the CPU, so it needs no GPU memory and compares two results of the same kernels.
The probe's, from `to_run`, stay on the network's devices.
"""

import builtins
import contextlib
import copy
import dataclasses
import functools
import io
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.policy.policy_map import PolicyMap
from torch.nn.utils import parametrize

from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, EnvRunner, Learner, Policy
from rllib_ckpt.state.compare import HashingFile, bytes_of, digest_of
from rllib_ckpt.state.convert import memory_of, to_array
from rllib_ckpt.state.optimizers import fields_to_copy
from rllib_ckpt.state.origins import (
    has_own_pickle_hooks,
    is_ours,
    is_stock,
    is_users_class,
    is_users_code,
)
from rllib_ckpt.state.tree import attributes, per_class, slot_names

LOCKS = (type(threading.Lock()), type(threading.RLock()))
# An attribute of a view of a live object. It gives, by id, what takes an object's place in a copy.
SUBSTITUTES = "_ckpt_substitutes"
# The snapshot, one side, its gradients and what its update needs, and the other side's results.
_COPIES_IN_A_CHECK = 4
_ALWAYS_FITS = 64 << 20
_CACHED = type(functools.cache(len))
# One instance of these tells nothing about how the next is copied.
_EACH_ITS_OWN: Any = (torch.Tensor, torch.nn.Module, np.memmap, _CACHED, *weakref.ProxyTypes)
_SMALLEST_BORROWED = 4096
_LARGEST_CLONED = 1 << 20
# A network may refer to these, and they are no part of it.
_AROUND_A_NETWORK = (torch.device, Catalog, AlgorithmConfig, Learner, Policy, EnvRunner, gym.Env)
_is_handle_class = per_class(compat.is_handle_class)
_used: ContextVar[list[str] | None] = ContextVar("used", default=None)

Code = type | types.FunctionType
Values = torch.Tensor | np.ndarray  # of one tensor
Reduced = tuple[Any, ...] | str | types.NotImplementedType


class _Spared(NamedTuple):
    """Stands for the values of a tensor or an array, which `completed` finds again."""

    digest: bytes
    size: int

    @classmethod
    def of(cls, values: Values) -> "_Spared":
        return cls(digest_of(values), values.nbytes)


@dataclasses.dataclass(frozen=True)
class Frozen:
    """An object at one moment, from which `thaw` makes any number of copies.

    Classes and importable functions are not copied. `data` refers to them by their place in `code`,
    and to the values of tensors by their place in `tensors`.
    """

    data: bytes
    code: list[Code]
    tensors: list[Any]  # each has `Values`, or is `_Spared`
    arrays: list[Any]  # the bytes of numpy's, likewise
    is_all_cpu: bool  # whether the original had no tensor or device of another kind

    def fields(self, code: object) -> tuple[Any, ...]:
        """Returns the fields for another process, with `code` in the form in which it travels."""
        return self.data, code, list(map(_as_array, self.tensors)), self.arrays, self.is_all_cpu

    def __reduce__(self) -> Reduced:
        # Ray's subclass for an actor only wraps methods, and is slow to pickle.
        code = [vars(each).get("__ray_actor_class__", each) for each in self.code]
        return Frozen, self.fields(code)


@pickler.steadily
def freeze(
    obj: object,
    without: Collection[object] = (),
    blank: Collection[torch.Tensor] = (),
    borrow: bool = False,
    view: object = None,
    spent: Collection[torch.Tensor] = (),
    spared: Collection[Values] = (),
) -> Frozen:
    """Freezes `obj`, with stand-ins for what is in `without` and zeros for what is in `blank`.

    The tensors in `spent` come without their gradients. Of those in `spared` only a digest is kept,
    and the result has to be `completed`.
    More bytes than a check has room for are a MemoryError. With `borrow`, tensors and arrays stay
    where they are, and must not change while the result is in use.
    """
    file = _Counting(set(map(_memory_of, spared)))
    copier = Copier(file, file.lend)
    copier.left_out = {id(each) for each in without}
    copier.blank = set(map(memory_of, blank))
    copier.spent = set(map(id, spent))
    copier.substitutes = getattr(view, SUBSTITUTES, dict)()
    copier.dump(obj)
    tensors, arrays = copier.tensors, file.arrays
    if not borrow:
        tensors = [_as_array(each, copied=True) for each in tensors]
        arrays = list(map(copy.copy, arrays))
    return Frozen(file.getvalue(), copier.code, tensors, arrays, copier.is_all_cpu)


def thaw(frozen: Frozen, to_read: bool = False) -> Any:
    """Returns a copy. One that is only `to_read` shares its tensors and arrays with `frozen`."""
    arrays = [each if to_read else each.copy() for each in frozen.arrays]
    unpickler = _Thawer(io.BytesIO(frozen.data), buffers=arrays)
    unpickler.frozen, unpickler.to_read = frozen, to_read
    return unpickler.load()


def completed(frozen: Frozen, later: Frozen) -> tuple[Frozen, bool]:
    """Takes the spared values from a later moment of the object. Tells whether it had them all.

    Any that has changed since is lost. It gets a pattern, so that it is not right by luck.
    """
    spared = {each for each in (*frozen.tensors, *frozen.arrays) if isinstance(each, _Spared)}
    sizes = {each.size for each in spared}
    fitting = (bytes_of(each) for each in (*later.tensors, *later.arrays) if each.nbytes in sizes)
    found = {_Spared.of(each): each for each in fitting}
    for each in (lost := spared - found.keys()):
        found[each] = np.zeros(each.size, np.uint8)
        found[each][::3] = 1
    tensors, arrays = (
        [found[each] if isinstance(each, _Spared) else each for each in some]
        for some in (frozen.tensors, frozen.arrays)
    )
    return dataclasses.replace(frozen, tensors=tensors, arrays=arrays), not lost


def fingerprint(obj: object, is_ignored: Callable[[type], bool]) -> bytes:
    """Returns a digest of all that a copy would hold, but for the instances of ignored classes."""
    copier = _Fingerprinting(file := HashingFile())
    copier.is_ignored = is_ignored
    copier.dump(obj)
    return file.hash.digest()


@pickler.steadily
def to_run(network: torch.nn.Module) -> Any:
    """Returns a copy for a forward pass, on the same devices and with the same large weights."""
    copier = _NetworkCopier(file := io.BytesIO())
    for layer in network.modules():
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.max_norm:
            copier.substitutes[id(layer.weight)] = layer.weight.detach()  # its pass rewrites it
    copier.dump(network)
    return thaw(Frozen(file.getvalue(), copier.code, [], [], copier.is_all_cpu))


def shallow(obj: Any, **changes: object) -> Any:
    """Returns an object with the same attributes but for `changes`. No destructor ends it."""
    return made_of(type(obj), {**vars(obj), **changes})


def made_of(cls: type, fields: dict[str, Any]) -> Any:
    _set_fields(obj := _empty(cls), fields)
    return obj


def require_room(size: int) -> None:
    """Raises MemoryError before the kernel would end the process, with no error to catch."""
    needed = size * _COPIES_IN_A_CHECK
    if size > _ALWAYS_FITS and needed > (free := compat.free_memory()):
        raise MemoryError(f"its copies need at least {needed >> 20} MB, and {free >> 20} are free")


class _Counting(io.BytesIO):
    def __init__(self, spared: set[object]) -> None:
        super().__init__()
        self.size, self.approved, self.arrays, self.spared = 0, 0, list[object](), spared

    def write(self, data: Any) -> int:
        self.count(memoryview(data).nbytes)
        return super().write(data)

    def lend(self, buffer: pickle.PickleBuffer) -> bool:
        """Returns whether it is to be written after all."""
        if len(data := buffer.raw()) < _SMALLEST_BORROWED:
            return True
        self.arrays.append(self.admit(np.frombuffer(data, np.uint8)))
        return False

    def admit(self, values: Values) -> Values | _Spared:
        if self.spared and _memory_of(values) in self.spared:
            return _Spared.of(values)
        self.count(values.nbytes)
        return values

    def count(self, more: int) -> None:
        self.size += more
        if self.size > self.approved:
            require_room(self.size)
            self.approved = self.size + _ALWAYS_FITS


@dataclasses.dataclass
class _Memory:
    """The data of one tensor and of its aliases, such as `weight.data`, which stay aliases."""

    tensor: torch.Tensor


class Copier(pickler.Pickler):
    def __init__(self, file: object, lend: Callable[[Any], bool] | None = None) -> None:
        super().__init__(file, lend)
        self.file = file
        self.substitutes: dict[int, object] = {}
        self.left_out: set[int] = set()
        self.is_ignored: Callable[[type], bool] = lambda _: False
        self.blank: set[object] = set()
        self.spent: set[int] = set()
        self.code: list[Any] = []
        self.tensors: list[Any] = []
        self.memories: dict[object, _Memory] = {}
        self.is_all_cpu = True
        # By class: how its first instance was reduced, which holds for the others.
        self._ways: dict[type, Callable[[Any], Any]] = {OrderedDict: _ordered}

    def reducer_override(self, obj: Any) -> Reduced:
        way = self._ways.get(kind := type(obj))
        has_exceptions = self.left_out or self.substitutes  # `id` is slow under the check's audit
        if way and not (
            has_exceptions and (id(obj) in self.left_out or id(obj) in self.substitutes)
        ):
            return way(obj)
        if isinstance(obj, (type, types.FunctionType)):
            return self._code(obj)
        if id(obj) in self.left_out or self.is_ignored(kind):
            return Absent, ()
        if id(obj) in self.substitutes:
            return same, (self.substitutes[id(obj)],)
        if kind is object:  # a marker, which code looks for with `is`
            return _marker, (id(obj),)
        if kind is _CACHED and is_users_code(obj):  # which would go by its name
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if kind is np.memmap:  # whose pickle would read all of it at once
            require_room(obj.nbytes)
        if kind in LOCKS:
            return threading.RLock, ()
        if _is_handle_class(kind):
            return Absent, (kind.__name__,)
        if kind is weakref.ReferenceType:
            return (Absent, ()) if obj() is None else (weakref.ref, (obj(),))
        if kind is _Memory:
            return self._memory(obj.tensor)
        if kind is torch.device or issubclass(kind, torch.Tensor):
            self.is_all_cpu &= (obj if kind is torch.device else obj.device).type == "cpu"
        is_plain = kind in (torch.Tensor, torch.nn.Parameter)
        if is_plain and obj.layout == torch.strided and not (obj.is_quantized or obj.is_nested):
            memory = self.memories.setdefault(memory_of(obj), _Memory(obj))
            trains = obj.requires_grad and obj.is_leaf
            gradient = obj.grad if obj.is_leaf and id(obj) not in self.spent else None
            return _tensor, (memory, kind is torch.nn.Parameter, trains, gradient)
        reduced = _torch_or_rllib(obj)
        if reduced is NotImplemented:
            reduced = super().reducer_override(obj)
        if reduced is not NotImplemented or kind in self.dispatch_table:
            return reduced
        way = _way_for(kind)
        if not issubclass(kind, _EACH_ITS_OWN):
            self._ways[kind] = way
        return way(obj)

    def _code(self, obj: Code) -> Reduced:
        if isinstance(obj, types.FunctionType) and hasattr(obj, "_torchdynamo_orig_callable"):
            return same, (obj._torchdynamo_orig_callable,)
        if obj in (_code_at, _tensor_at):
            return super().reducer_override(obj)
        if not isinstance(obj, type):  # a lambda is copied, so that it refers to the copies
            by_value = super().reducer_override(obj)
            if by_value is not NotImplemented:
                return by_value
        return self._kept(obj)

    def _kept(self, obj: object) -> Reduced:
        self.code.append(obj)
        return _code_at, (len(self.code) - 1,)

    def _memory(self, tensor: torch.Tensor) -> Reduced:
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        if memory_of(tensor) in self.blank:
            return _laid_out, (*layout, None)
        if not isinstance(self.file, _Counting):  # a class's own, on its way to another process
            return _laid_out, (*layout, _as_array(tensor))
        self.tensors.append(self.file.admit(tensor.detach()))
        return _tensor_at, (*layout, len(self.tensors) - 1)


class _NetworkCopier(Copier):
    def reducer_override(self, obj: Any) -> Reduced:
        way = self._ways.get(type(obj))
        if way and (reduced := way(obj))[0] is not Uncopied:
            return reduced
        if isinstance(obj, type) or id(obj) in self.substitutes:
            return super().reducer_override(obj)
        if isinstance(obj, (*_AROUND_A_NETWORK, torch.jit.ScriptFunction, np.memmap)):
            return self._kept(obj)
        if torch.is_tensor(obj) and not torch.nn.parameter.is_lazy(obj):
            is_weight = isinstance(obj, torch.nn.Parameter)
            if type(obj) is torch.nn.Parameter and obj.numel() * obj.itemsize <= _LARGEST_CLONED:
                return self._kept(torch.nn.Parameter(obj.detach().clone(), obj.requires_grad))
            return self._kept(obj if is_weight else obj.detach().clone())
        if isinstance(obj, torch.jit.ScriptModule):
            return self._kept(copy.deepcopy(obj))
        if type(obj).__name__ == "OptimizedModule":  # which would be compiled anew
            return same, (obj._orig_mod,)
        reduced = super().reducer_override(obj)
        # Such as a session of an inference engine. An iterator would be used up.
        if isinstance(reduced, tuple) and reduced[0] is Uncopied and not isinstance(obj, Iterator):
            return self._kept(obj)
        return reduced


class _Fingerprinting(Copier):
    """Writes what a copy would hold, with the names of classes and functions in their place."""

    def _code(self, obj: Code) -> Reduced:
        return NotImplemented if obj is str else (str, (obj.__qualname__,))


class _Thawer(pickler.Unpickler):
    frozen: Frozen
    to_read: bool

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _code_at.__name__):
            return self.frozen.code.__getitem__
        if (module, name) == (__name__, _tensor_at.__name__):
            return functools.partial(_tensor_at, self.frozen.tensors, self.to_read)
        return super().find_class(module, name)


def _torch_or_rllib(obj: Any) -> Reduced:
    """Reduces the objects whose own pickling fails, or gives something else."""
    if isinstance(obj, torch.device):
        return torch.device, ("cpu",)
    if isinstance(obj, torch.Generator) and obj.device.type != "cpu":
        return Uncopied, (f"{obj.device.type} Generator",)
    if isinstance(obj, torch.nn.parallel.DistributedDataParallel):
        return same, (obj.module,)
    if isinstance(obj, torch.jit.ScriptFunction):
        return _scripted, (obj.save_to_buffer({}), {})
    if isinstance(obj, torch.jit.ScriptModule):
        parameters = obj.named_parameters(remove_duplicate=False)
        tensors = dict([*parameters, *obj.named_buffers(remove_duplicate=False)])
        return _scripted, (obj.save_to_buffer(), tensors)
    if isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):
        return _by_fields(obj, vars(obj))
    if isinstance(obj, torch.optim.Optimizer):
        return _by_fields(obj, fields_to_copy(obj))
    if isinstance(obj, PolicyMap):
        fields = {**vars(obj), "_policy_state_refs": {}, "capacity": 10**9}  # all are loaded
        return PolicyMap, (), fields, None, None, _set_fields
    return NotImplemented


def _ordered(obj: OrderedDict[Any, Any]) -> Reduced:
    """Reduces one of the dozen that each torch layer has. Its own method searches for slots."""
    return obj.__reduce__() if obj or vars(obj) else (OrderedDict, ())


@per_class
def _way_for(kind: type) -> Callable[[Any], Reduced]:
    """Picks the attributes, if loading or dropping a pickled copy would run the user's code.

    Such code reopens a file, removes a folder, or is an env's constructor.
    """
    is_plain = kind.__new__ is object.__new__
    runs_code = is_plain and (has_own_pickle_hooks(kind) or _has_destructor(kind))
    # Unpickling asks an empty proxy for `__setstate__`, which recurses without end.
    is_proxy = hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__")
    is_proxy = is_proxy and is_users_class(kind)
    is_part = runs_code and (issubclass(kind, torch.nn.Module) or any(map(is_stock, kind.__mro__)))
    if is_part or (is_plain and (is_proxy or issubclass(kind, gym.Env))):
        return lambda obj: _by_fields(obj, attributes(obj))
    if _has_destructor(kind) and not is_plain:
        return lambda _: (Absent, (kind.__name__,))
    return functools.partial(_as_pickled, runs_code=True) if runs_code else _as_pickled


def _as_pickled(obj: Any, runs_code: bool = False) -> Reduced:
    try:
        if is_singleton := isinstance(reduced := obj.__reduce_ex__(5), str):
            pickle.dumps(obj)  # its name may lead elsewhere, as `print` does once Ray replaces it
    except Exception:
        if type(obj) is types.BuiltinFunctionType and obj.__self__ is builtins:
            return getattr, (builtins, obj.__name__)
        return Uncopied, (type(obj).__name__,)
    return _by_fields(obj, attributes(obj)) if runs_code and not is_singleton else reduced


def _has_destructor(cls: type) -> bool:
    destructor = getattr(cls, "__del__", None)
    if not isinstance(destructor, types.FunctionType) or destructor is _do_nothing:
        return False
    return not is_stock(destructor)


def _by_fields(obj: object, fields: dict[str, Any]) -> Reduced:
    return _empty, (type(obj),), fields, None, None, _set_fields


def _empty(cls: type) -> object:
    cls = _without_destructor(cls) if _has_destructor(cls) else cls
    return dict.__new__(cls) if issubclass(cls, dict) else object.__new__(cls)


@functools.cache
def _without_destructor(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__del__": _do_nothing, "__module__": cls.__module__})


def _do_nothing(_: object) -> None:
    pass


def _set_fields(obj: object, fields: dict[str, Any]) -> None:
    slots = slot_names(type(obj))
    for name, value in fields.items():
        if name in slots:
            object.__setattr__(obj, name, value)
        else:
            vars(obj)[name] = value


def _memory_of(values: Values) -> object:
    return memory_of(values) if torch.is_tensor(values) else (values.ctypes.data, values.nbytes)


def _as_array(values: Values, copied: bool = False) -> np.ndarray:
    """Returns an array of the values, or of their bytes where numpy lacks the dtype."""
    data = to_array(values, copied) if isinstance(values, torch.Tensor) else values
    return bytes_of(data) if torch.is_tensor(data) else data


def _as_tensor(data: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    source = torch.from_numpy(data if data.flags.writeable else data.copy())
    return (source if source.dtype == dtype else source.view(dtype)).reshape(shape)


def _tensor_at(
    tensors: list[Values],
    to_read: bool,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    dtype: torch.dtype,
    position: int,
) -> torch.Tensor:
    """Makes a tensor of frozen values. `thaw` supplies the first two arguments."""
    data = _as_array(tensors[position])
    if to_read and data.size:
        return _as_tensor(data, shape, dtype)
    return _laid_out(shape, stride, dtype, data)


def _laid_out(
    shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, data: np.ndarray | None
) -> torch.Tensor:
    """Returns a tensor in torch's own memory, laid out as it was: both decide the kernel."""
    reach = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    if reach == torch.Size(shape).numel():
        tensor = torch.empty_strided(shape, stride, dtype=dtype)
    else:  # its elements overlap, or lie apart
        tensor = torch.empty(shape, dtype=dtype)
    if data is None or not tensor.numel():
        return tensor.zero_()
    return tensor.copy_(_as_tensor(data, shape, dtype))


def _tensor(
    memory: torch.Tensor, is_parameter: bool, trains: bool, gradient: torch.Tensor | None
) -> torch.Tensor:
    tensor = torch.nn.Parameter(memory, trains) if is_parameter else memory.detach()
    tensor.grad = gradient
    return tensor.requires_grad_(trains)


def _scripted(saved: bytes, tensors: dict[str, torch.Tensor]) -> torch.jit.ScriptModule:
    """Loads a module, with the very tensors that the copy of the optimizer holds."""
    module = torch.jit.load(io.BytesIO(saved), map_location="cpu")
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        setattr(functools.reduce(getattr, path, module), last, tensor)
    return module


def _code_at(position: int) -> Code:
    raise pickle.UnpicklingError("Only `thaw` knows the code that a frozen object refers to.")


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


@functools.lru_cache(maxsize=4096)
def _marker(address: int) -> object:
    return object()


def same(obj: object) -> object:
    return obj


# What a copy holds in place of files, actors and other things that must not be copied


class Absent:
    """Stands for what must not be copied, such as a file or an actor, and does nothing.

    It is true, so that `if not self.file` opens no file. One without a name is false. That is what
    the attributes and calls of any other give.
    """

    def __init__(self, name: str = "") -> None:
        self._ckpt_name = name

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith(("__", "_ckpt")):
            raise AttributeError(name)
        return self._use()

    def __call__(self, *args: object, **kwargs: object) -> "Absent":
        return self._use()

    __getitem__ = __setitem__ = __call__

    def __bool__(self) -> bool:
        return bool(self._ckpt_name)

    def __iter__(self) -> Iterator[object]:
        self._use()
        return iter(())

    def __enter__(self) -> "Absent":
        return self

    def __exit__(self, *args: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<stand-in for {self._ckpt_name or 'a part of the run'}>"

    def _use(self) -> "Absent":
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if not (is_stock(caller) or is_ours(caller)):
            note_use(f"its {self._ckpt_name}" if self._ckpt_name else "the env")
        return Absent()


class Uncopied(Absent):
    """Stands for what refuses to be copied, and may well hold state: a generator, a C++ object."""


@contextlib.contextmanager
def watching_stand_ins(used: list[str]) -> Iterator[list[str]]:
    """Adds to `used` the names of the stand-ins that the user's code touches in the block."""
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)


def note_use(name: str) -> None:
    used = _used.get()
    if used is not None and name not in used:
        used.append(name)
