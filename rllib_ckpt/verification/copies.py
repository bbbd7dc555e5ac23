"""Copies of live Learners and runners, made without asking them for their state.

The check works on copies alone, on the CPU and in the Algorithm's process. So it cannot change
the run, needs no GPU memory, and compares two results of the same kernels.
"""

import io
import queue
import threading
import types
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.policy.policy_map import PolicyMap
from ray.util.metrics import Metric

from rllib_ckpt.rllib import pickling
from rllib_ckpt.state.convert import to_array

LOCKS = (type(threading.Lock()), type(threading.RLock()))
_RESOURCES = (
    *(threading.Thread, threading.Event, threading.Semaphore, queue.Queue, io.IOBase),
    *(ray.actor.ActorHandle, ray.ObjectRef, ray.data.DataIterator, Algorithm, Metric),
)


class Absent:
    """In a copy, stands for what cannot be copied, such as a file or a thread. It does nothing."""

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Absent":
        return self

    def __bool__(self) -> bool:
        return False


def freeze(obj: Any, without: Iterable[Any] = ()) -> bytes:
    """Bytes from which `thaw` makes any number of copies."""
    pickler = _Copier(file := io.BytesIO())
    pickler.left_out = {id(each) for each in without}
    pickler.dump(obj)
    return file.getvalue()


def thaw(frozen: bytes) -> Any:
    return pickling.loads(frozen)


class _Copier(pickling.Pickler):
    left_out: set[int]

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.left_out or isinstance(obj, _RESOURCES):
            return Absent, ()
        if type(obj) is OrderedDict:  # each torch layer has a dozen
            return NotImplemented
        if type(obj) in (torch.Tensor, torch.nn.Parameter) and obj.layout == torch.strided:
            data = to_array(obj)
            trains = obj.requires_grad and obj.is_leaf
            if not torch.is_tensor(data):
                return _tensor, (data, obj.stride(), type(obj) is torch.nn.Parameter, trains)
            if obj.dtype == torch.bfloat16:
                bits = to_array(data.view(torch.int16))
                return _tensor, (
                    bits,
                    obj.stride(),
                    type(obj) is not torch.Tensor,
                    trains,
                    obj.dtype,
                )
        if isinstance(obj, torch.device):
            return torch.device, ("cpu",)
        if isinstance(obj, LOCKS):
            return threading.RLock, ()
        if isinstance(obj, torch.nn.parallel.DistributedDataParallel):
            return _same, (obj.module,)
        if isinstance(obj, types.FunctionType) and hasattr(obj, "_torchdynamo_orig_callable"):
            return _same, (obj._torchdynamo_orig_callable,)
        if isinstance(obj, torch.optim.Optimizer):
            # Its own pickling drops attributes, and a scheduler binds `step` to the original.
            fields = {name: value for name, value in vars(obj).items() if name != "step"}
            return object.__new__, (type(obj),), fields, None, None, _set_fields
        if isinstance(obj, PolicyMap):
            fields = {**vars(obj), "_policy_state_refs": {}, "capacity": 10**9}  # all are loaded
            return PolicyMap, (), fields, None, None, _set_fields
        reduced = super().reducer_override(obj)
        code = isinstance(obj, type | types.FunctionType)
        if reduced is not NotImplemented or code or type(obj) in self.dispatch_table:
            return reduced
        try:
            return obj.__reduce_ex__(5)
        except Exception:
            return Absent, ()


def _tensor(data: Any, stride: Any, is_parameter: bool, trains: bool, dtype: Any = None) -> Any:
    """In memory of torch's own, laid out as it was: both decide which kernel runs."""
    source = torch.from_numpy(data if data.flags.writeable else data.copy())
    source = source.view(dtype) if dtype else source
    if 0 in stride:
        tensor = source.clone()
    else:
        tensor = torch.empty_strided(source.shape, stride, dtype=source.dtype).copy_(source)
    return torch.nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)


def _same(obj: Any) -> Any:
    return obj


def _set_fields(obj: Any, fields: dict[str, Any]) -> None:
    vars(obj).update(fields)
