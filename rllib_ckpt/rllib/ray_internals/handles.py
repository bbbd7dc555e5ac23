"""Telling handles, which belong to a process, from the state of a run."""

import io
import logging
import weakref

import ray
import torch
from ray.util.metrics import Metric

from rllib_ckpt.rllib.ray_internals.origins import package_of
from rllib_ckpt.rllib.ray_types import Algorithm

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


def is_handle(obj: object) -> bool:
    return is_handle_class(type(obj))


def is_handle_class(cls: type) -> bool:
    return issubclass(cls, _HANDLES) or package_of(cls) in _HANDLE_MODULES
