"""Where a pickled state has its large arrays, and the live tensors whose memory can take them.

Such a tensor is then given to `load_state_dict` in the array's place. So that has to be torch's
own, which only copies or keeps what it is given.
"""

import dataclasses
import io
import itertools
import pickle
from typing import Any

import numpy as np
import torch

from rllib_ckpt.state.tree import Path

_KEPT = {("numpy", "dtype"), *(("collections", n) for n in ("OrderedDict", "defaultdict", "deque"))}
_MODULE_METHODS = ("state_dict", "load_state_dict", "_load_from_state_dict")
_MODULE_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_OPTIMIZER_METHODS = ("state_dict", "load_state_dict", "__setstate__")
_OPTIMIZER_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


@dataclasses.dataclass(frozen=True)
class Slot:
    """In the place of the array that is the pickle's out-of-band buffer number `index`."""

    index: int
    dtype: np.dtype
    shape: tuple[int, ...]
    order: str


def outline(pickled: bytes) -> dict[Any, Any]:
    """The state's containers, plain values and slots. Empty if that cannot be told."""
    try:
        found = _Outliner(io.BytesIO(pickled), buffers=itertools.count()).load()
    except Exception:  # the real load says what is wrong with it, if anything is
        return {}
    return found if isinstance(found, dict) else {}


class _Outliner(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy.") and name == "_frombuffer":
            return _slot
        if (module, name) == ("numpy", "ndarray"):
            return _constructed
        return super().find_class(module, name) if (module, name) in _KEPT else _Skipped


def _slot(buffer: object, dtype: np.dtype, shape: tuple[int, ...], order: str, *_: object) -> Any:
    return Slot(buffer, dtype, shape, order) if isinstance(buffer, int) else _Skipped


def _constructed(
    shape: tuple[int, ...],
    dtype: np.dtype,
    buffer: object,
    offset: int,
    strides: object,
    order: str,
) -> Any:
    return _slot(buffer, dtype, shape, order or "K")


def _ignore(*_: object) -> None:
    return None


class _TakingItems(type):
    __setitem__ = _ignore


class _Skipped(metaclass=_TakingItems):
    """Stands for any other class, function or object, and takes whatever pickle does to it."""

    __setstate__ = append = extend = add = staticmethod(_ignore)

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return cls


def of_module(module: object) -> dict[Path, torch.Tensor]:
    """By their paths in its `state_dict`."""
    if not isinstance(module, torch.nn.Module):
        return {}
    if not all(_is_plain(each, _MODULE_METHODS, _MODULE_HOOKS) for each in module.modules()):
        return {}
    return {(key,): value for key, value in module.state_dict().items() if _is_block(value)}


def of_optimizer(optimizer: torch.optim.Optimizer) -> dict[Path, torch.Tensor]:
    """By their paths in its `state_dict`."""
    if not _is_plain(optimizer, _OPTIMIZER_METHODS, _OPTIMIZER_HOOKS):
        return {}
    return {
        ("state", index, key): value
        for index, entry in optimizer.state_dict()["state"].items()
        if type(entry) is dict
        for key, value in entry.items()
        if _is_block(value)
    }


def memory_for(saved: Slot, live: torch.Tensor) -> np.ndarray | None:
    """The bytes of `live`, if those of `saved` would make it equal to that."""
    try:
        array = live.numpy()
    except (TypeError, RuntimeError):  # a dtype that numpy lacks, or a lazy conjugate
        return None
    if (array.dtype, array.shape, "C") != (saved.dtype, saved.shape, saved.order):
        return None
    return array.reshape(-1).view(np.uint8)


def _is_plain(obj: object, methods: tuple[str, ...], hooks: tuple[str, ...]) -> bool:
    if any(name in vars(obj) for name in methods) or any(getattr(obj, n, True) for n in hooks):
        return False
    owners = [cls for cls in type(obj).__mro__ if any(name in vars(cls) for name in methods)]
    return all(cls.__module__.startswith(("torch.nn.", "torch.optim.")) for cls in owners)


def _is_block(value: object) -> bool:
    """Whether it is all of a block of CPU memory, and so overlaps no other in part."""
    if type(value) is not torch.Tensor or value.device.type != "cpu":
        return False
    is_dense = value.layout == torch.strided and value.is_contiguous()
    return is_dense and value.nbytes == value.untyped_storage().nbytes()
