"""Keeping the user's code in the check process from reaching anything outside of it.

What Python's own functions would write goes nowhere, so that a loss which keeps a log still runs.
Any other way out is refused.
"""

import builtins
import ctypes
import functools
import io
import os
import pathlib
import shutil
import sqlite3
import struct
import sys
from collections.abc import Callable
from typing import IO, Any

import ray
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from rllib_ckpt.rllib.pickling.copies import Absent, note_use
from rllib_ckpt.state.convert import CPU

Function = Callable[..., Any]

# The beginnings of Python's audit events for calls that reach other processes.
OUTWARD = (
    *("socket.bind", "socket.connect", "socket.send", "subprocess.", "os.system", "os.fork"),
    *("os.exec", "os.posix_spawn", "os.spawn", "os.kill"),
)
_OF_FILES = "remove unlink rename replace mkdir rmdir link symlink truncate chmod chown utime"
_A_FILE = "a file that it changes"
_TAKE_A_DEVICE = (torch.Tensor.to, torch._C._nn._parse_to)
_LEAVE_THE_CPU = (torch.Tensor.cuda, torch.Tensor.pin_memory)
_OPEN = io.open
_own_folder = pathlib.Path()


def install(own_folder: str) -> None:
    """Shields this process for good. Files may still be changed in `own_folder`."""
    global _own_folder
    _own_folder, sys.dont_write_bytecode = pathlib.Path(own_folder).resolve(), True
    replacements: dict[tuple[object, str], Function] = {
        (builtins, "open"): _open,
        (io, "open"): _open,
        (shutil, "rmtree"): _sparing_files(shutil.rmtree),
        (torch, "save"): _sparing_files(torch.save),
        (sqlite3, "connect"): lambda *_, **__: Absent("database"),
        (ray, "get_actor"): lambda *_, **__: Absent("named actor"),
        (ray, "init"): Absent("Ray cluster"),
        (ray, "put"): lambda value, **_: value,  # stock's restore hands its state on like this
        (ray, "get"): _get,
        **{(os, n): _sparing_files(getattr(os, n)) for n in _OF_FILES.split() if hasattr(os, n)},
    }
    for (module, name), replacement in replacements.items():
        home = sys.modules[getattr(module, name).__module__]  # where a pickle looks for it
        # The pathlib of Python 3.10 keeps its own references.
        for holder in (module, home, getattr(pathlib, "_normal_accessor", None)):
            if hasattr(holder, name):
                setattr(holder, name, replacement)
    register_optimizer_step_pre_hook(_before_step)
    sys.addaudithook(_refuse)
    if sys.platform == "linux":
        _confine_native_code()


class OnCpu(TorchFunctionMode):
    """Keeps code that names a device on the CPU. To look at each call of torch's is slow."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _LEAVE_THE_CPU:
            return args[0]
        if func is torch.device and (not args or _is_device(args[0])):
            return CPU
        if func in _TAKE_A_DEVICE:
            args = [CPU if _is_device(each) else each for each in args]
        if _is_device(kwargs.get("device")):
            kwargs["device"] = CPU
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


def opens_to_write(event: str, arguments: tuple[Any, ...]) -> bool:
    return event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))


def _is_device(value: object) -> bool:
    # "meta" holds no data, and torch itself uses it to build layers.
    return type(value) in (torch.device, str, int) and str(value) != "meta"


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        if group.get("capturable"):  # which a CPU refuses
            group["capturable"] = False


def _is_foreign(path: object) -> bool:
    if not isinstance(path, str | bytes | os.PathLike) or path == os.devnull:
        return False
    return not pathlib.Path(os.fsdecode(path)).resolve().is_relative_to(_own_folder)


def _open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
    if set(mode) & set("wax+") and _is_foreign(file):
        note_use(_A_FILE)
        file, mode = os.devnull, mode.replace("x", "w")
    return _OPEN(file, mode, *args, **kwargs)


def _sparing_files(function: Function) -> Function:
    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        # `rmtree` goes on with names that are relative to a descriptor.
        if kwargs.get("dir_fd") is None and any(map(_is_foreign, [*args, *kwargs.values()])):
            return note_use(_A_FILE)
        return function(*args, **kwargs)

    return replacement


def _get(value: object, **_: object) -> object:
    if any(isinstance(each, Absent) for each in (value if type(value) is list else [value])):
        raise RuntimeError(f"{value} has no result")
    return value


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "builtins.id":  # of which a walk has one for each object
        return
    is_outward = event.startswith(OUTWARD)
    if is_outward or (opens_to_write(event, arguments) and _is_foreign(arguments[0])):
        note_use("another process" if is_outward else _A_FILE)
        raise PermissionError(f"a check may not use {event}")


def _confine_native_code() -> None:
    """Uses Landlock, which Linux has from 5.13 on and Python has no module for."""
    libc, (create, add_rule, restrict) = ctypes.CDLL(None), (444, 445, 446)
    if (version := libc.syscall(create, None, 0, 1)) < 1:
        return
    to_files = 1 << 1 | (1 << 14 if version >= 3 else 0)  # to write and to truncate
    to_folders = to_files | 0x1FF0 | (1 << 13 if version >= 2 else 0)  # to remove, make and move
    rules = libc.syscall(create, struct.pack("Q", to_folders), ctypes.c_size_t(8), 0)
    for path, rights in ((_own_folder, to_folders), (os.devnull, to_files)):
        libc.syscall(add_rule, rules, 1, struct.pack("=Qi", rights, os.open(path, os.O_PATH)), 0)
    libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # no new privileges, as Landlock demands
    libc.syscall(restrict, rules, 0)
