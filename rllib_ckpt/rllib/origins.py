"""Telling the user's code from that of libraries, and a process's handles from a run's state."""

import functools
import inspect
import io
import logging
import sys
import sysconfig
import weakref
from contextlib import AbstractContextManager
from pathlib import Path

import ray
import torch
from ray.util.metrics import Metric

from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.state.convert import is_sharing, sharing_memory

_OURS = __name__.partition(".")[0]
_PICKLE_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_HANDLES = (
    *(io.IOBase, logging.Logger, logging.Handler, torch.Stream, torch.Event, weakref.finalize),
    *(ray.actor.ActorHandle, ray.ObjectRef, ray.data.DataIterator, ray.data.Dataset),
    *(Algorithm, Metric),
)
_HANDLE_MODULES = frozenset(
    {
        *("threading", "_thread", "queue", "_queue", "multiprocessing", "concurrent", "asyncio"),
        *("socket", "_socket", "ssl", "select", "selectors", "http", "subprocess", "_contextvars"),
        *("tempfile", "_csv", "sqlite3", "dbm", "shelve", "mmap", "zipfile", "tarfile", "codecs"),
    }
)


def is_users_class(cls: type) -> bool:
    """A subclass of one of RLlib's classes is the user's, even in an installed package."""
    if compat.is_stock(cls) or is_ours(cls):
        return False
    return is_users_module(package_of(cls)) or any(map(compat.is_stock, cls.__mro__))


@functools.cache
def has_own_pickle_hooks(cls: type) -> bool:
    hooked = [base for base in cls.__mro__ if any(hook in vars(base) for hook in _PICKLE_HOOKS)]
    return any(map(is_users_class, hooked))


def is_ours(code: object) -> bool:
    return package_of(code) == _OURS


def is_overridden(obj: object, *names: str) -> bool:
    """Whether the user's code has a part in these methods, before a mixin or after it."""
    found = [vars(each).get(name) for each in (obj, *type(obj).__mro__[:-1]) for name in names]
    packages = {package_of(method) for method in found if method}
    # `functools.wraps` gives a function the module of another.
    namespaces = [method.__globals__ for method in found if inspect.isfunction(method)]
    packages |= {each.get("__name__", "").partition(".")[0] for each in namespaces}
    return not packages <= {"ray", _OURS}


def hidden_from_overrides(obj: object, *names: str) -> AbstractContextManager[None]:
    """For taking a state, which the user's own methods may edit: they get no live memory."""
    return sharing_memory(is_sharing() and not is_overridden(obj, *names))


@functools.cache
def is_users_module(name: str | None) -> bool:
    package = (name or "builtins").partition(".")[0]
    if package == "__main__":
        return True
    if package in sys.stdlib_module_names or package in ("ray", "torch", _OURS):
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is None:  # a namespace package, or code that came by value
        return True
    return not is_installed(file) and not file.startswith(sysconfig.get_path("stdlib"))


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def package_of(code: object) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]


def is_handle(obj: object) -> bool:
    return is_handle_class(type(obj))


def is_handle_class(cls: type) -> bool:
    return issubclass(cls, _HANDLES) or package_of(cls) in _HANDLE_MODULES
