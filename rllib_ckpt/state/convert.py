"""Converts between live tensors and the arrays that RLlib stores, without loss, and copies states.

`pack` and `unpack` keep what a leaf is. `pack_placed` and `unpack_placed` also keep its kind of
device. Their `home` is the device of the Learner, policy or runner that the state belongs to. A
tensor that was at home goes to the home that there is now. Any other returns to its own kind.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypedDict

import numpy as np
import torch

from rllib_ckpt.errors import UsageError
from rllib_ckpt.schema import Kinds
from rllib_ckpt.state.devices import Device, check_device, devices_in, to_devices
from rllib_ckpt.state.tree import Path, leaves, map_leaves

CPU = torch.device("cpu")

_ATOMS = (type(None), bool, int, float, complex, str, bytes, type, np.generic)
_sharing = ContextVar("sharing", default=False)
_KEY = "devices"  # in `Kinds`, whose other keys are paths


class _Record(TypedDict):
    home: str
    has_cuda: bool
    away: dict[str, str]  # by path: the tensors that were not at home
    objects: dict[str, list[str]]  # by path: the tensors inside a leaf, if any was not on the CPU


# A state that has no record, as most from a machine without a GPU.
_ALL_ON_CPU = _Record(home="cpu", has_cuda=False, away={}, objects={})


@contextlib.contextmanager
def sharing_memory(share: bool = True) -> Iterator[None]:
    """Lets `pack` and `unpack` alias their input, for a state on its way to or from a file.

    It is a context and not an argument because the calls pass through users' overrides.
    """
    token = _sharing.set(share)
    try:
        yield
    finally:
        _sharing.reset(token)


def is_sharing() -> bool:
    return _sharing.get()


def to_torch(state: Any, device: Device = "cpu") -> Any:
    """Returns a copy of `state` whose numeric arrays and tensors are tensors on `device`.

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


def pack(state: Any, note: Callable[[Path, Any], None] | None = None) -> tuple[Any, Kinds]:
    """Returns `state` with arrays for tensors, and the record that lets `unpack` reverse that.

    `note` is shown each leaf that is not a plain value.
    """
    kinds: Kinds = {}
    copied = not is_sharing()
    done: dict[Any, Any] = {}  # tied tensors stay one array, which pickle writes once
    objects: dict[int, Any] = {}

    def convert(path: Path, leaf: Any) -> Any:
        if note:
            note(path, leaf)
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


def unpack(state: Any, kinds: Kinds, device_at: Callable[[Path], Device] = lambda _: CPU) -> Any:
    """Returns the state that `pack` was given. An array that `kinds` does not list is a tensor."""
    copied = not is_sharing()
    done: dict[tuple[int, str | None], Any] = {}
    objects: dict[int, Any] = {}

    def rebuild(leaf: Any, kind: str | None, device: Device) -> Any:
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
            done[key] = rebuild(leaf, key[1], device_at(path))
        return done[key]

    return map_leaves(convert, state)


def pack_placed(state: Any, home: torch.device = CPU) -> tuple[Any, Kinds]:
    """Packs `state`, and adds a record of the devices."""
    record = _Record(home=home.type, has_cuda=torch.cuda.is_available(), away={}, objects={})

    def note(path: Path, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            if leaf.device.type != home.type:
                record["away"][repr(path)] = leaf.device.type
        elif not _is_code(leaf) and (hasattr(leaf, "__dict__") or hasattr(leaf, "__slots__")):
            inside = [device.type for device in devices_in(leaf)]
            if set(inside) - {"cpu"}:
                record["objects"][repr(path)] = inside

    packed, kinds = pack(state, note)
    if record != _ALL_ON_CPU:
        kinds[_KEY] = record
    return packed, kinds


def unpack_placed(state: Any, kinds: Kinds, home: torch.device = CPU) -> Any:
    record: _Record = kinds.get(_KEY, _ALL_ON_CPU)

    def device_for(kind: str) -> torch.device:
        if kind == record["home"]:
            return home
        try:
            return home if kind == home.type else check_device(kind)
        except UsageError:  # this machine has none
            return CPU

    away, at_home = record["away"], record["home"]
    state = unpack(state, kinds, lambda path: device_for(away.get(repr(path), at_home)))
    if record["objects"]:
        for path, leaf in leaves(state):
            if inside := record["objects"].get(repr(path)):
                to_devices(leaf, list(map(device_for, inside)))
    return state


def has_moved(kinds: Kinds, home: torch.device = CPU) -> bool:
    """Tells whether the run has gone to or from an accelerator since the state was saved."""
    record: _Record = kinds.get(_KEY, _ALL_ON_CPU)
    return (record["home"], record["has_cuda"]) != (home.type, torch.cuda.is_available())


def is_tensor_at_home(kinds: Kinds, path: Path) -> bool:
    """Tells whether the array at `path` comes back as a plain tensor on the `home` device."""
    return repr(path) not in kinds and repr(path) not in kinds.get(_KEY, _ALL_ON_CPU)["away"]


def copy_of(state: Any) -> Any:
    """Returns a copy that shares no memory, even inside `sharing_memory`.

    Its tensors are on the CPU. Code, and what refuses to be copied, stays the very object.
    """
    with sharing_memory(False):
        packed = pack(state)
    with sharing_memory():
        return unpack(*packed)


def to_array(tensor: torch.Tensor, copied: bool = False) -> Any:
    """Returns an array, or a CPU tensor where numpy lacks the dtype or layout, as for bfloat16."""
    if copied or not tensor.is_cpu:
        tensor = tensor.detach().to("cpu", copy=copied)
    try:
        return tensor.numpy(force=True)
    except TypeError:
        return tensor.detach()


def array_copy(value: Any, narrow: bool = False) -> Any:
    """Returns a copy as an array. `narrow` makes float32 of float64, as RLlib does for networks."""
    value = to_array(value, copied=True) if torch.is_tensor(value) else np.array(value)
    return value.astype(np.float32) if narrow and value.dtype == np.float64 else value


def memory_of(tensor: torch.Tensor) -> Any:
    """Returns a key that is equal for two tensors that are the same view of the same memory."""
    if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr() or id(tensor), tensor.device, view


def _tensor(leaf: Any, device: Device, copied: bool) -> torch.Tensor | None:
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
    copied = copied or tensor.data_ptr() % 64 != 0
    return tensor.to(device, copy=copied) if copied or device != CPU else tensor


def _other(leaf: Any, memo: dict[int, Any]) -> Any:
    """Returns a copy of a leaf that is not a tensor."""
    if isinstance(leaf, _ATOMS) or _is_code(leaf):
        return leaf
    if type(leaf) is np.ndarray and leaf.flags.owndata and not leaf.flags.writeable:
        return leaf
    try:
        return copy.deepcopy(leaf, memo)
    except (TypeError, RuntimeError):  # a lock, a handle: nothing that a copy could protect
        return leaf


def _is_code(leaf: Any) -> bool:
    """Tells whether a state only refers to it. A bound method would drag its owner along."""
    return callable(leaf) and not isinstance(leaf, torch.nn.Module)
