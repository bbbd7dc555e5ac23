"""On which kind of device each tensor of a state was, and where it goes at a restore.

`home` is the device of the Learner, policy or runner that the state belongs to. A tensor that was
at home goes to the home that there is now. Any other returns to its own kind of device.
"""

from typing import Any, TypedDict

import torch

from rllib_ckpt.errors import UsageError
from rllib_ckpt.state.convert import Kinds, pack, unpack
from rllib_ckpt.state.devices import check_device, to_device, to_devices
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.tree import Path, leaves

CPU = torch.device("cpu")
_KEY = "devices"  # in `Kinds`, whose other keys are paths


class _Record(TypedDict):
    home: str
    has_cuda: bool
    away: dict[str, str]  # by path: the tensors that were not at home
    objects: dict[str, list[str]]  # by path: the tensors inside a leaf, if any was not on the CPU


# A state that has no record, as most from a machine without a GPU.
_ALL_ON_CPU = _Record(home="cpu", has_cuda=False, away={}, objects={})


def pack_placed(state: Any, home: torch.device = CPU) -> tuple[Any, Kinds]:
    """`pack`, with a record of the devices."""
    record = _Record(home=home.type, has_cuda=torch.cuda.is_available(), away={}, objects={})
    for path, leaf in leaves(state):
        if torch.is_tensor(leaf):
            if leaf.device.type != home.type:
                record["away"][repr(path)] = leaf.device.type
        elif _is_object(leaf):
            inside = [tensor.device.type for tensor in _tensors_in(leaf)]
            if set(inside) - {"cpu"}:
                record["objects"][repr(path)] = inside
    packed, kinds = pack(state)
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

    def device_at(path: Path) -> torch.device:
        return device_for(record["away"].get(repr(path), record["home"]))

    state = unpack(state, kinds, device_at)
    if record["objects"]:
        for path, leaf in leaves(state):
            if inside := record["objects"].get(repr(path)):
                _placed(leaf, list(map(device_for, inside)))
    return state


def has_moved(kinds: Kinds, home: torch.device = CPU) -> bool:
    """Whether the run has gone to or from an accelerator since the state was saved."""
    record: _Record = kinds.get(_KEY, _ALL_ON_CPU)
    return (record["home"], record["has_cuda"]) != (home.type, torch.cuda.is_available())


def is_tensor_at_home(kinds: Kinds, path: Path) -> bool:
    """Whether the array at `path` comes back as a plain tensor on the `home` device."""
    return repr(path) not in kinds and repr(path) not in kinds.get(_KEY, _ALL_ON_CPU)["away"]


def placed_like(value: Any, live: Any) -> Any:
    """`value`, with its tensors where those of the value that it replaces are."""
    return _placed(value, [tensor.device for tensor in _tensors_in(live)])


def _placed(obj: Any, devices: list[torch.device]) -> Any:
    """`devices` has one for each tensor, in the order in which they are reached."""
    if len(set(devices)) == 1:
        return to_device(obj, devices[0])
    tensors = _tensors_in(obj)
    if devices and len(tensors) == len(devices):
        return to_devices(obj, list(zip(tensors, devices, strict=True)))
    return obj


def _is_object(leaf: Any) -> bool:
    """A function is not copied when it is packed, and nor is what it refers to."""
    is_code = callable(leaf) and not isinstance(leaf, torch.nn.Module)
    return not is_code and (hasattr(leaf, "__dict__") or hasattr(leaf, "__slots__"))


def _tensors_in(obj: Any) -> list[torch.Tensor]:
    return [held for _, held in reachable(obj) if issubclass(type(held), torch.Tensor)]
