"""Moves a whole agent to another device."""

import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch._lazy
from torch.optim.optimizer import _get_capturable_supported_devices
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.state.reach import Named, reachable, replace
from rllib_ckpt.state.tree import own_dict

T = TypeVar("T")
Device = str | int | torch.device

_DEVICE_NAME = re.compile(r"device|(^|_)devs?($|_)|map_location", re.IGNORECASE)
_DEVICE_TEXT = re.compile(r"(cpu|cuda|mps|xpu|xla|hpu|mtia|npu|lazy|meta)(:\d+)?")
_CPU = torch.device("cpu")


def check_device(device: Device) -> torch.device:
    """Returns a `torch.device`, or raises `UsageError` if this machine does not have it."""
    try:
        torch.empty(1, device=torch.device(device))
    except Exception as error:  # each backend has its own way to be absent
        reason = str(error).split("\n")[0].split(". ")[0].rstrip(".")
        gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
        here = ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]
        raise UsageError(
            f"device {device!r} is not available ({reason}). This machine has: {', '.join(here)}."
        ) from None
    return torch.device(device)


def to_device(obj: T, device: Device) -> T:
    """Moves everything that `obj` holds to `device`, in place, and returns `obj`.

    That is parameters, buffers, gradients, other tensors, optimizer state and remembered devices,
    through modules, plain objects, containers, bound methods and partials. Optimizers stay bound to
    their parameters, and what shared memory still does. During the move, both devices hold it all.
    If the device is absent or anything cannot be moved, it raises `CheckpointError` and nothing is.

    - A remembered device is a `torch.device`, an int named `device`, or a string such as "cuda:0"
      under a name such as `device`, `dev` or `map_location`. For an object of rlkit's, that
      library's global `ptu.device` is set too.
    - An optimizer's `step` stays on the CPU, unless it is `fused` or `capturable`. Those options
      are switched off on a device that lacks them.
    - A tensor that was computed from others is detached. A view of a part of a `lazy` or `xla`
      tensor gets memory of its own. A `torch.Generator` stays, as each device has its own kind.
    - Closures, globals, tensors that are class attributes and other processes are not searched.

    A tensor or a tuple cannot always be changed in place, so use the result when `obj` is one.
    """
    device = check_device(device)
    holders = reachable(obj)
    objects = [held for _, held in holders]
    tensors = _tensors_among(holders)
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    on_host = {id(t) for held in objects for t in _host_tensors(held, device)}
    if any(t.device.type == "lazy" for t in tensors):
        torch._lazy.mark_step()  # or each copy would see other random numbers

    # Copy first, since that can fail; what follows only rebinds.
    with torch.inference_mode(False), torch.no_grad():
        copies = _copy([t for t in tensors if id(t) not in on_host], device)
        copies |= _copy([t for t in tensors if id(t) in on_host], _CPU)
        moved = _adopt(tensors, copies)

    def change(name: str, value: Any) -> Any:
        return moved[id(value)] if id(value) in moved else _remembered(name, value, device)

    obj = replace(obj, holders, change)
    for held in objects:
        _fix_after_move(held, device)
    _set_rlkit_device({type(held) for held in objects}, device)
    return obj


def to_devices(obj: T, devices: list[torch.device]) -> T:
    """Moves the tensors in `obj` to what `devices_in` gave for a like object.

    If those are several, and not one for each tensor, nothing moves.
    """
    if len(set(devices)) == 1:
        return to_device(obj, devices[0])
    tensors = _tensors_among(holders := reachable(obj))
    if not devices or len(tensors) != len(devices):
        return obj
    copies: dict[int, torch.Tensor] = {}
    with torch.no_grad():
        for target in set(devices):
            bound = zip(tensors, devices, strict=True)
            copies |= _copy([tensor for tensor, device in bound if device == target], target)
        moved = _adopt(tensors, copies)
    return replace(obj, holders, lambda _, value: moved.get(id(value), value))


def devices_in(obj: object) -> list[torch.device]:
    """Returns the device of each tensor in `obj`, in the order in which they are reached."""
    return [tensor.device for tensor in _tensors_among(reachable(obj))]


def _tensors_among(found: list[Named]) -> list[torch.Tensor]:
    # Not isinstance, which asks a proxy for its `__class__`.
    return [obj for _, obj in found if issubclass(type(obj), torch.Tensor)]


def _host_tensors(obj: Any, device: torch.device) -> Iterator[Any]:
    """Yields the scalars in `obj` that belong on the CPU, wherever the rest is."""
    if type(obj).__module__ == "ray.rllib.utils.schedules.scheduler":
        yield from vars(obj).values()  # its `update` assigns CPU data to them
    # The `__dict__` of an optimizer, or its `state_dict()`.
    elif type(obj) is dict and isinstance(obj.get("state"), dict):
        for group in _param_groups(obj):
            if not any(group.get(mode) and ok for mode, ok in _modes(device).items()):
                states = (obj["state"].get(param) for param in group["params"])
                yield from (state.get("step") for state in states if isinstance(state, dict))


def _param_groups(state: dict) -> list[dict]:
    groups = state.get("param_groups")
    groups = groups if isinstance(groups, list) else []
    return [group for group in groups if isinstance(group, dict) and "params" in group]


def _modes(device: torch.device) -> dict[str, bool]:
    """Tells for each optimizer mode that keeps `step` beside the parameter if `device` has it."""
    return {
        "capturable": device.type in _get_capturable_supported_devices(),
        "fused": device.type in _get_fused_kernels_supported_devices(),
    }


def _copy(tensors: list[torch.Tensor], device: torch.device) -> dict[int, torch.Tensor]:
    """Returns by id the data on `device` of each tensor that is elsewhere."""
    device = torch.empty(0, device=device).device  # with its index
    copies = {}
    for group in _sharing_memory({id(t): t for t in tensors if t.device != device}):
        first = group[0]
        try:
            if len(group) == 1:
                copies[id(first)] = first.data.to(device)
            elif len({(t.storage_offset(), t.shape, t.stride()) for t in group}) == 1:
                data = first.data.to(device)
                copies |= {id(t): data.detach() for t in group}
            else:
                start, end = first.storage_offset(), max(map(_end, group))
                flat = first.data.as_strided((end - start,), (1,), start).to(device)
                copies |= {id(t): _view(flat, t, int(start)) for t in group}
        except (RuntimeError, TypeError) as error:
            raise CheckpointError(
                f"cannot move a {first.dtype} tensor from {first.device} to {device}, "
                f"so nothing was moved: {error}"
            ) from error
    return copies


def _sharing_memory(tensors: dict[int, torch.Tensor]) -> list[list[torch.Tensor]]:
    """Returns the tensors in groups that overlap in memory, each ordered by offset."""
    groups: list[list[torch.Tensor]] = []
    storages = defaultdict(list)
    for t in tensors.values():
        plain = type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided
        if not plain or t.is_quantized or t.is_nested or t.is_conj() or not t.numel():
            groups.append([t])
        elif t.device.type not in ("lazy", "xla"):
            storages[t.untyped_storage()._cdata, t.dtype].append(t)
        else:
            # These report no true offset or stride, so only aliases of a whole tensor are known.
            aliases = storages[t.untyped_storage()._cdata, t.dtype]
            whole = t.nbytes == t.untyped_storage().nbytes()
            if whole and (not aliases or torch.equal(aliases[0].cpu(), t.cpu())):
                aliases.append(t)
            else:
                groups.append([t])
    for views in storages.values():
        end = 0
        for t in sorted(views, key=torch.Tensor.storage_offset):
            if t.storage_offset() >= end:
                groups.append([])
            groups[-1].append(t)
            end = max(end, _end(t))
    return groups


def _end(t: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return int(t.storage_offset()) + last + 1


def _view(flat: torch.Tensor, like: torch.Tensor, start: int) -> torch.Tensor:
    """Returns the view of `flat` that `like` is of its own storage from `start` on."""
    offset = int(like.storage_offset()) - start
    order = sorted(range(like.dim()), key=like.stride, reverse=True)
    dense = like.permute(order)
    if not dense.is_contiguous():
        return flat.as_strided(like.shape, like.stride(), offset)
    # The same thing, in a form that lazy backends can also write through.
    inverse = [order.index(axis) for axis in range(like.dim())]
    return flat[offset : offset + like.numel()].view(dense.shape).permute(inverse)


def _adopt(tensors: list[torch.Tensor], copies: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns by id the tensor that takes each one's place, with its gradient."""
    moved = {}
    grads = {id(t): t.grad for t in tensors if t.is_leaf and t.grad is not None}
    for key, old in {id(t): t for t in tensors if id(t) in copies}.items():
        if old.is_leaf:
            old.grad = None
        moved[key] = _with_data(old, copies[key])
    for t in tensors:
        if (grad := grads.get(id(t))) is not None:
            moved.get(id(t), t).grad = moved.get(id(grad), grad)
    return moved


def _with_data(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Keeps a parameter's identity where torch allows, for holders that we cannot reach."""
    is_parameter = isinstance(old, torch.nn.Parameter)
    learned = is_parameter or (old.is_leaf and old.requires_grad)
    if learned and torch._has_compatible_shallow_copy_type(old, data):
        old.data = data
        return old
    if is_parameter:
        new = torch.Tensor._make_subclass(type(old), data, old.requires_grad)
    else:
        new = data.detach().requires_grad_(learned)
    new.__dict__ = old.__dict__
    hooks = old._backward_hooks
    if learned:
        with contextlib.suppress(RuntimeError):  # something else refers to it, such as a graph
            torch.utils.swap_tensors(old, new)
            new = old
        new._backward_hooks = hooks
    return new


def _remembered(name: str, value: Any, device: torch.device) -> Any:
    """Returns `device` in the form of `value` if that is a remembered device, else `value`."""
    if type(value) is torch.device:
        return device
    if type(value) is str and _DEVICE_TEXT.fullmatch(value) and _DEVICE_NAME.search(name):
        return device.type if name.endswith("type") else str(device)
    if type(value) is int and name.strip("_") == "device":  # torch takes it for a GPU's index
        return device
    return value


def _fix_after_move(obj: Any, device: torch.device) -> None:
    """Gives an object what it needs besides new values."""
    kind, fields = type(obj), own_dict(obj)
    if fields is None:
        return
    if issubclass(kind, torch.nn.RNNBase):
        obj._init_flat_weights()
    if issubclass(kind, torch.optim.Optimizer):
        for group in _param_groups(fields):
            group.update({m: False for m, ok in _modes(device).items() if group.get(m) and not ok})
    # A device that the class remembers for all its instances is overridden for this one.
    for name in ("device", "_device"):
        shared = getattr(kind, name, None)
        if (changed := _remembered(name, shared, device)) is not shared:
            fields.setdefault(name, changed)


def _set_rlkit_device(kinds: set[type], device: torch.device) -> None:
    """Sets the module variable by which rlkit and its forks send every input to a device."""
    for module in {str(base.__module__) for kind in kinds for base in kind.__mro__}:
        parts = module.split(".")
        for depth in range(1, len(parts) + 1):
            ptu = sys.modules.get(".".join([*parts[:depth], "torch", "pytorch_util"]))
            if ptu is not None and hasattr(ptu, "device"):
                use_gpu = device.type == "cuda"
                vars(ptu).update(device=device, _use_gpu=use_gpu, _gpu_id=device.index or 0)
