"""Digests of tensors and of objects, which tell whether two are the same without keeping one."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash


def bytes_of(array: np.ndarray | torch.Tensor) -> np.ndarray:
    """Returns the bytes of the elements, in row-major order. It copies them only if it must."""
    if not isinstance(array, torch.Tensor):
        return np.frombuffer(np.ascontiguousarray(array), np.uint8)
    try:
        return array.detach().numpy().ravel().view(np.uint8)
    except (TypeError, RuntimeError):  # a device, dtype or layout that numpy lacks
        flat = array.detach().cpu().to_dense().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:  # such as a column, even of one row
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def digest_of(*arrays: np.ndarray | torch.Tensor) -> bytes:
    """Returns a digest of the elements, without their dtype and shape. Checkpoints store it."""
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(bytes_of(array).data)
    return digest.digest()


def digest_of_object(
    obj: object, read: Callable[[Any], object] | None = None, by_value: bool = False
) -> bytes:
    """Returns a digest of the pickle of `obj`, and raises what pickle raises.

    `read` is asked about every object but builtin scalars and containers. It gives what stands for
    that object, or `NotImplemented` to leave it to pickle. With `by_value` it does not matter which
    equal values are one object, and there must be no cycle.
    """
    file = _Hashing()
    pickler = pickle.Pickler(file, 5) if read is None else _Reading(file, read)
    pickler.fast = by_value
    pickler.dump(obj)
    return file.hash.digest()


class _Hashing:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(pickle.PickleBuffer(data).raw())


class _Reading(pickle.Pickler):
    def __init__(self, file: _Hashing, read: Callable[[Any], object]) -> None:
        super().__init__(file, 5)
        self.read = read

    def reducer_override(self, obj: Any) -> Any:
        if obj is list or (content := self.read(obj)) is NotImplemented:
            return NotImplemented
        return list, (), (content,)  # as a state, since that may refer back to the object
