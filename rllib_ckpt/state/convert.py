"""Between live tensors and the arrays that RLlib stores, without loss."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from rllib_ckpt.state.devices import Device, check_device
from rllib_ckpt.state.tree import Path, map_leaves

# The path of each leaf that is not a plain tensor though stored as an array, and what it is.
Kinds = dict[str, Any]

_ATOMS = (type(None), bool, int, float, complex, str, bytes, type, np.generic)
_copying = ContextVar("copying", default=True)


@contextlib.contextmanager
def sharing_memory(share: bool = True) -> Iterator[None]:
    """Let `pack` and `unpack` alias their input, for a state on its way to or from a file.

    It is a context and not an argument because the calls pass through users' overrides.
    """
    token = _copying.set(not share)
    try:
        yield
    finally:
        _copying.reset(token)


def is_sharing() -> bool:
    return not _copying.get()


def to_torch(state: Any, device: Device = "cpu") -> Any:
    """A copy of `state` whose numeric arrays and tensors are tensors on `device`.

    Dtypes, shapes and container types stay. So does every other leaf: None, strings, bools,
    Python and numpy scalars, and objects.
    """
    target = check_device(device)

    def convert(_: Path, leaf: Any) -> Any:
        tensor = _tensor(leaf, target, copied=True)
        if tensor is None:
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        return tensor

    return map_leaves(convert, state)


def pack(state: Any) -> tuple[Any, Kinds]:
    """`state` with arrays for tensors, and the record that lets `unpack` reverse that."""
    kinds: Kinds = {}
    copied = _copying.get()
    done: dict[Any, Any] = {}  # tied tensors stay one array, which pickle writes once
    objects: dict[int, Any] = {}

    def convert(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            kinds[repr(path)] = "array"
        if not isinstance(leaf, torch.Tensor):
            return _other(leaf, objects) if copied else leaf
        if isinstance(leaf, torch.nn.Parameter):
            kinds[repr(path)] = "parameter" if leaf.requires_grad else "frozen parameter"
        elif leaf.requires_grad:
            kinds[repr(path)] = "trainable"
        key = memory_of(leaf)
        if key not in done:
            done[key] = to_array(leaf, copied)
        return done[key]

    return map_leaves(convert, state), kinds


def unpack(
    state: Any, kinds: Kinds, device: str | torch.device | Callable[[Path], torch.device] = "cpu"
) -> Any:
    """The state that `pack` was given. An array that `kinds` does not list is a tensor.

    `device` is that of all tensors, or gives the device for each path.
    """
    copied = _copying.get()
    done: dict[tuple[int, str | None], Any] = {}
    objects: dict[int, Any] = {}

    def rebuild(leaf: Any, kind: str | None, device: str | torch.device) -> Any:
        tensor = None if kind == "array" else _tensor(leaf, device, copied)
        if tensor is None:
            return _other(leaf, objects) if copied else leaf
        if kind in ("parameter", "frozen parameter"):
            return torch.nn.Parameter(tensor, requires_grad=kind == "parameter")
        return tensor.requires_grad_(kind == "trainable")

    def convert(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, _ATOMS):
            return leaf
        key = id(leaf), kinds.get(repr(path))
        if key not in done:
            done[key] = rebuild(leaf, key[1], device(path) if callable(device) else device)
        return done[key]

    return map_leaves(convert, state)


def copy_of(state: Any) -> Any:
    """A copy that shares no memory, even inside `sharing_memory`."""
    with sharing_memory(False):
        packed = pack(state)
    with sharing_memory():
        return unpack(*packed)


def to_array(tensor: torch.Tensor, copied: bool = False) -> Any:
    """An array, or a CPU tensor where numpy lacks the dtype or layout (bfloat16, sparse)."""
    tensor = tensor.detach().to("cpu", copy=copied)
    try:
        return tensor.resolve_conj().resolve_neg().numpy()
    except TypeError:
        return tensor


def _tensor(leaf: Any, device: str | torch.device, copied: bool) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().to(device, copy=copied)
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufc":
        return None
    usable = leaf.flags.writeable and leaf.dtype.isnative and min(leaf.strides, default=0) >= 0
    if not usable:
        leaf = np.array(leaf, dtype=leaf.dtype.newbyteorder("="))
    try:
        tensor = torch.from_numpy(leaf)
    except TypeError:  # long double
        return None
    # torch aligns its memory to 64 bytes, and BLAS may round differently on any other.
    return tensor.to(device, copy=copied or tensor.data_ptr() % 64 != 0)


def _other(leaf: Any, memo: dict[int, Any]) -> Any:
    """A copy of a leaf that is not a tensor. A bound method would drag its owner along."""
    if isinstance(leaf, _ATOMS) or (callable(leaf) and not isinstance(leaf, torch.nn.Module)):
        return leaf
    if type(leaf) is np.ndarray and leaf.flags.owndata and not leaf.flags.writeable:
        return leaf
    try:
        return copy.deepcopy(leaf, memo)
    except (TypeError, RuntimeError):  # a lock, a handle: nothing that a copy could protect
        return leaf


def memory_of(tensor: torch.Tensor) -> Any:
    """Equal for two tensors that are the same view of the same memory."""
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr() or id(tensor), tensor.device, view
