"""Copies of live objects, made without asking them for their state or running their set-up code.

The check works on copies alone, on the CPU and in the Algorithm's process. So it cannot change
the run, needs no GPU memory, and compares two results of the same kernels.
"""

import dataclasses
import functools
import io
import pickle
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import torch
from ray.rllib.policy.policy_map import PolicyMap
from torch.nn.utils import parametrize

from rllib_ckpt.rllib.copying.stand_ins import Absent, Uncopied
from rllib_ckpt.rllib.ray_internals import compat, pickling
from rllib_ckpt.rllib.ray_internals.handles import is_handle
from rllib_ckpt.rllib.ray_internals.origins import has_own_pickle_hooks, is_users_class
from rllib_ckpt.state.convert import memory_of, to_array
from rllib_ckpt.state.tree import attributes, slot_names

LOCKS = (type(threading.Lock()), type(threading.RLock()))
# A check holds the frozen state, both sides, their gradients and their results.
_COPIES_IN_A_CHECK = 6
_ALWAYS_FITS = 64 << 20

Code = type | types.FunctionType
Reduced = tuple[Any, ...] | str | types.NotImplementedType


@dataclasses.dataclass(frozen=True)
class Frozen:
    """From which `thaw` makes any number of copies.

    Classes and importable functions are not copied. `data` refers to them by their place in `code`.
    """

    data: bytes
    code: list[Code]

    def __reduce__(self) -> Reduced:
        """For another process, which may know a class only by value."""
        _Copier(file := io.BytesIO(), by_reference=False).dump(self.code)
        return _arrived, (self.data, file.getvalue())


def freeze(
    obj: object,
    without: Iterable[object] = (),
    blank: Iterable[torch.Tensor] = (),
    limit: int | None = None,
) -> Frozen:
    """The copies hold stand-ins for what is in `without`, and zeros for the tensors in `blank`.

    More bytes than `limit`, or by default than a check has room for, are a MemoryError.
    """
    copier = _Copier(file := _Limited(limit))
    copier.left_out = {id(each) for each in without}
    copier.blank = set(map(memory_of, blank))
    copier.dump(obj)
    return Frozen(file.getvalue(), copier.code)


def thaw(frozen: Frozen) -> Any:
    unpickler = _Thawer(io.BytesIO(frozen.data))
    unpickler.code = frozen.code
    return unpickler.load()


def require_room(size: int) -> None:
    """The kernel would end a process that takes too much, with no error to catch."""
    needed = size * _COPIES_IN_A_CHECK
    if size > _ALWAYS_FITS and needed > (free := compat.free_memory()):
        raise MemoryError(f"its copies need at least {needed >> 20} MB, and {free >> 20} are free")


class _Limited(io.BytesIO):
    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.limit, self.approved = limit, 0

    def write(self, data: Any) -> int:
        self.expect(memoryview(data).nbytes)
        return super().write(data)

    def expect(self, more: int) -> None:
        size = self.tell() + more
        if self.limit is not None and size > self.limit:
            raise MemoryError(f"it is larger than {self.limit} bytes")
        if size > self.approved:
            require_room(size)
            self.approved = size + _ALWAYS_FITS


class _Memory:
    """The data of one tensor and of its aliases, such as `weight.data`, which stay aliases."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class _Copier(pickling.Pickler):
    def __init__(self, file: io.BytesIO, by_reference: bool = True) -> None:
        super().__init__(file)
        self.file, self.by_reference = file, by_reference
        self.left_out: set[int] = set()
        self.blank: set[object] = set()
        self.code: list[Code] = []
        self.memories: dict[object, _Memory] = {}

    def reducer_override(self, obj: Any) -> Reduced:
        kind = type(obj)
        if kind is OrderedDict:  # each torch layer has a dozen
            return NotImplemented
        if isinstance(obj, type | types.FunctionType):
            return self._code(obj)
        if id(obj) in self.left_out:
            return Absent, ()
        if kind in LOCKS:
            return threading.RLock, ()
        if is_handle(obj):
            return Absent, (kind.__name__,)
        if kind is weakref.ReferenceType:
            return (Absent, ()) if obj() is None else (weakref.ref, (obj(),))
        if kind is _Memory:
            return self._memory(obj.tensor)
        if _is_plain_tensor(obj):
            memory = self.memories.setdefault(memory_of(obj), _Memory(obj))
            return _tensor, (memory, kind is torch.nn.Parameter, obj.requires_grad and obj.is_leaf)
        reduced = _torch_or_rllib(obj)
        if reduced is NotImplemented:
            reduced = super().reducer_override(obj)
        if reduced is NotImplemented and kind not in self.dispatch_table:
            reduced = _any_object(obj)
        return reduced

    def _code(self, obj: Code) -> Reduced:
        if isinstance(obj, types.FunctionType) and hasattr(obj, "_torchdynamo_orig_callable"):
            return _same, (obj._torchdynamo_orig_callable,)
        if not self.by_reference or obj is _code_at:
            return super().reducer_override(obj)
        if not isinstance(obj, type):  # a lambda is copied, so that it refers to the copies
            by_value = super().reducer_override(obj)
            if by_value is not NotImplemented:
                return by_value
        self.code.append(obj)
        return _code_at, (len(self.code) - 1,)

    def _memory(self, tensor: torch.Tensor) -> Reduced:
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        if memory_of(tensor) in self.blank:
            return _laid_out, (*layout, None)
        if isinstance(self.file, _Limited):
            self.file.expect(tensor.nbytes)  # before it leaves its device
        data = to_array(tensor)
        if torch.is_tensor(data):  # numpy lacks its dtype
            data = data.contiguous().reshape(-1).view(torch.uint8).numpy()
        return _laid_out, (*layout, data)


class _Thawer(pickling.Unpickler):
    code: list[Code]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _code_at.__name__):
            return self.code.__getitem__
        return super().find_class(module, name)


def _is_plain_tensor(obj: Any) -> bool:
    if type(obj) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return obj.layout == torch.strided and not (obj.is_quantized or obj.is_nested)


def _torch_or_rllib(obj: Any) -> Reduced:
    """The objects whose own pickling fails, or gives something else."""
    if isinstance(obj, torch.device):
        return torch.device, ("cpu",)
    if isinstance(obj, torch.Generator) and obj.device.type != "cpu":
        return Uncopied, (f"{obj.device.type} Generator",)
    if isinstance(obj, torch.nn.parallel.DistributedDataParallel):
        return _same, (obj.module,)
    if isinstance(obj, torch.jit.ScriptFunction):
        return _scripted, (obj.save_to_buffer({}), {})
    if isinstance(obj, torch.jit.ScriptModule):
        parameters = obj.named_parameters(remove_duplicate=False)
        tensors = dict([*parameters, *obj.named_buffers(remove_duplicate=False)])
        return _scripted, (obj.save_to_buffer(), tensors)
    if isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):
        return _by_fields(obj, vars(obj))
    if isinstance(obj, torch.optim.Optimizer):
        # Its own pickling drops attributes, and a scheduler binds `step` to the original.
        return _by_fields(obj, {name: v for name, v in vars(obj).items() if name != "step"})
    if isinstance(obj, PolicyMap):
        fields = {**vars(obj), "_policy_state_refs": {}, "capacity": 10**9}  # all are loaded
        return PolicyMap, (), fields, None, None, _set_fields
    return NotImplemented


def _any_object(obj: Any) -> Reduced:
    """By its attributes, if loading or dropping a pickled copy would run the user's code.

    Such code reopens a file, removes a folder, or is an env's constructor.
    """
    kind: type = type(obj)
    is_plain = kind.__new__ is object.__new__
    runs_code = is_plain and (has_own_pickle_hooks(kind) or _has_destructor(kind))
    is_part = isinstance(obj, torch.nn.Module) or any(map(compat.is_stock, kind.__mro__))
    # Unpickling asks an empty proxy for `__setstate__`, which recurses without end.
    is_proxy = hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__")
    is_proxy = is_proxy and is_users_class(kind)
    if (runs_code and is_part) or (is_plain and (is_proxy or isinstance(obj, gym.Env))):
        return _by_fields(obj, attributes(obj))
    if _has_destructor(kind) and not is_plain:
        return Absent, (kind.__name__,)
    try:
        reduced = obj.__reduce_ex__(5)
    except Exception:
        return Uncopied, (kind.__name__,)
    is_singleton = isinstance(reduced, str)
    return _by_fields(obj, attributes(obj)) if runs_code and not is_singleton else reduced


def _has_destructor(cls: type) -> bool:
    destructor = getattr(cls, "__del__", None)
    if not isinstance(destructor, types.FunctionType) or destructor is _do_nothing:
        return False
    return not compat.is_stock(destructor)


def _by_fields(obj: object, fields: dict[str, Any]) -> Reduced:
    return _empty, (type(obj),), fields, None, None, _set_fields


def _empty(cls: type) -> object:
    return object.__new__(_without_destructor(cls) if _has_destructor(cls) else cls)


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


def _laid_out(
    shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, data: Any
) -> torch.Tensor:
    """In memory of torch's own, laid out as it was: both decide which kernel runs."""
    reach = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    if reach == torch.Size(shape).numel():
        tensor = torch.empty_strided(shape, stride, dtype=dtype)
    else:  # its elements overlap, or lie apart
        tensor = torch.empty(shape, dtype=dtype)
    if data is None or not tensor.numel():
        return tensor.zero_()
    source = torch.from_numpy(data if data.flags.writeable else data.copy())
    return tensor.copy_(source if source.dtype == dtype else source.view(dtype).reshape(shape))


def _tensor(memory: torch.Tensor, is_parameter: bool, trains: bool) -> torch.Tensor:
    if is_parameter:
        return torch.nn.Parameter(memory, trains)
    return memory.detach().requires_grad_(trains)


def _scripted(saved: bytes, tensors: dict[str, torch.Tensor]) -> torch.jit.ScriptModule:
    """With the very tensors that the copy of the optimizer holds."""
    module = torch.jit.load(io.BytesIO(saved), map_location="cpu")
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        setattr(functools.reduce(getattr, path, module), last, tensor)
    return module


def _code_at(position: int) -> Code:
    raise pickle.UnpicklingError("Only `thaw` knows the code that a frozen object refers to.")


def _arrived(data: bytes, code: bytes) -> Frozen:
    require_room(len(data))
    return Frozen(data, pickling.loads(code))


def _same(obj: Callable[..., Any]) -> Callable[..., Any]:
    return obj
