"""torch's tensors from their pickled parts. Imported only when a file holds one."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.arrays import STORAGES, TORCH_DTYPE, count, set_attributes
from rllib_ckpt.reading.files.records import Record


def dtype(name: str) -> torch.dtype | None:
    # Not getattr, with which torch imports submodules on demand.
    found = vars(torch).get(name.removeprefix("torch."))
    return found if isinstance(found, torch.dtype) else None


def lacking(name: str) -> CheckpointError:
    """For a dtype that a later torch has added. The file is not damaged."""
    return CheckpointError(
        f"The file holds {name} tensors. Reading it needs a newer torch than {torch.__version__}."
    )


def storage_dtype(kind: str) -> torch.dtype:
    return getattr(torch, STORAGES[kind.removesuffix("Storage")])


def empty_storage(kind: torch.dtype, size: int) -> tuple[Tensor, np.ndarray]:
    """A flat tensor of `size` bytes, and a buffer to fill it."""
    raw = np.empty(size, np.uint8)
    return torch.from_numpy(raw).view(kind) if size else torch.empty(0, dtype=kind), raw


def listed_storage(kind: str, numbers: Any = ()) -> Tensor:
    if not all(isinstance(number, int | float) for number in numbers):
        raise ValueError("a storage holds something other than numbers")
    return torch.tensor(numbers, dtype=storage_dtype(kind))


def as_storage(flat: Tensor, cls: object = None) -> torch.storage.TypedStorage:
    """What torch's own rebuilding functions take."""
    start = flat.storage_offset() * flat.element_size()
    raw = flat.untyped_storage()[start:] if start else flat.untyped_storage()
    kind = getattr(cls, "_dtype", flat.dtype)
    return torch.storage.TypedStorage(wrap_storage=raw, dtype=kind, _internal=True)


def device_tensor(data: object, kind: object, device: str, requires_grad: bool) -> Tensor:
    """A tensor from a device without storages, such as XLA or an early MPS, on the CPU."""
    result = torch.from_numpy(data) if isinstance(data, np.ndarray) else _real(data)
    if not isinstance(kind, torch.dtype):
        raise ValueError("a tensor has no type")
    return result.detach().to(kind).requires_grad_(bool(requires_grad))


def _real(value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError("a tensor has no data")
    return value


def _tensor(
    storage: object,
    offset: int,
    shape: tuple,
    stride: tuple,
    requires_grad: bool = False,
    hooks: object = None,
    metadata: dict[str, bool] | None = None,
) -> Tensor:
    last = count(offset) + sum(
        (count(n) - 1) * count(s) for n, s in zip(shape, stride, strict=True)
    )
    if count(shape) and last >= _real(storage).numel():
        raise ValueError(f"a tensor declares a size of {count(shape):,} beyond its storage")
    result = _real(storage).as_strided(shape, stride, offset).detach()
    if metadata and metadata.get("conj"):
        result = result.conj()
    if metadata and metadata.get("neg"):
        result = result._neg_view()
    return result.requires_grad_(bool(requires_grad))


def _typed_tensor(storage: object, *args: Any) -> Tensor:
    """A tensor of a dtype that has no storage class."""
    offset, shape, stride, requires_grad, hooks, kind, *metadata = args
    if isinstance(kind, Record) and TORCH_DTYPE.fullmatch(kind.name):
        raise lacking(kind.name.removeprefix("torch."))
    flat = _real(storage)
    typed = flat.view(kind) if flat.numel() else flat.to(kind)
    return _tensor(typed, offset, shape, stride, requires_grad, hooks, *metadata)


def _parameter(data: object, trains: bool = True, hooks: object = None, state: Any = None) -> Any:
    if isinstance(data, Record):  # sparse or quantized
        return data
    return set_attributes(torch.nn.Parameter(_real(data), bool(trains)), state)


def _device(*args: Any) -> torch.device | Record:
    try:
        return torch.device(*args)
    except RuntimeError:  # the backend of a plugin
        return Record("torch.device", args)


# The part of the allow-list that needs torch.
CALLS: dict[str, Callable[..., Any]] = {
    "torch.Size": lambda sizes: torch.Size(tuple(sizes)),
    "torch.device": _device,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
}
