"""Telling a failure of the machine from one of the checkpoint."""

import re

import torch
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, OutOfMemoryError

from rllib_ckpt.errors import Unavailable

_MEMORY = (MemoryError, torch.OutOfMemoryError, OutOfMemoryError, ObjectStoreFullError)
# torch raises a plain RuntimeError for these.
_TORCH_MEMORY = re.compile(r"can't allocate memory|not enough memory|out of memory")
_TORCH_DISK = re.compile(r"PytorchStreamWriter failed|unexpected pos \d+")


def shortage_in(error: BaseException) -> BaseException | None:
    """The error or its cause, if that is a lack of memory, of disk, or of an answer."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Unavailable) or is_of_memory(cause) or is_of_disk(cause):
            return cause
        cause = cause.__cause__
    return None


def is_of_memory(error: BaseException) -> bool:
    in_torch = isinstance(error, RuntimeError) and _TORCH_MEMORY.search(str(error))
    return isinstance(error, _MEMORY) or bool(in_torch)


def is_of_disk(error: BaseException) -> bool:
    in_torch = isinstance(error, RuntimeError) and _TORCH_DISK.search(str(error))
    return isinstance(error, OSError | OutOfDiskError) or bool(in_torch)
