"""Keeping copies on the CPU, also where their code names a device that the check process lacks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from rllib_ckpt.state.placement import CPU

_TAKE_A_DEVICE = (torch.Tensor.to, torch._C._nn._parse_to)
_LEAVE_THE_CPU = (torch.Tensor.cuda, torch.Tensor.pin_memory)


@contextlib.contextmanager
def on_cpu(may_name_devices: bool = True) -> Iterator[None]:
    """Looking at each call of torch's is slow, and RLlib's own code names no other device."""
    redirect = _Redirect() if may_name_devices else contextlib.nullcontext()
    with register_optimizer_step_pre_hook(_before_step), redirect:
        yield


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        if group.get("capturable"):  # which a CPU refuses
            group["capturable"] = False


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _LEAVE_THE_CPU:
            return args[0]
        if func is torch.device and not (args and _is_meta(args[0])):
            return CPU
        if func in _TAKE_A_DEVICE:
            args = [CPU if _is_device(each) else each for each in args]
        if _is_device(kwargs.get("device")):
            kwargs["device"] = CPU
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


def _is_device(value: object) -> bool:
    return type(value) in (torch.device, str, int) and not _is_meta(value)


def _is_meta(device: object) -> bool:
    """That one holds no data, and torch itself uses it to build layers."""
    return str(device) == "meta"
