"""numpy arrays from their pickled parts.

numpy's own `__setstate__` methods believe what they are given, and crash the interpreter on a
damaged file, so nothing reaches them unchecked.
"""

import math
import re
from typing import Any

import numpy as np

from rllib_ckpt.reading.files.records import Record

_TYPE_CODE = re.compile(r"[<>|=]?([?biufcSUVOMm]\d*|[a-z]+\d*)")
STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
    "QUInt8": "uint8",
    "QInt8": "int8",
    "QInt32": "int32",
}
# Up to torch 0.4, a storage pickled as its class and a list of numbers.
LISTED_STORAGE = re.compile(rf"torch(?P<cuda>\.cuda)?\.(?P<kind>{'|'.join(STORAGES)})Storage")
TORCH_DTYPE = re.compile(r"torch\.(bool|(u?int|b?float|complex)\d+(_e\d\w+)?)")


class RawBytes(np.ndarray):
    """A large bytearray on its way into an array. numpy allocates it in huge pages, unzeroed."""


def count(shape: Any) -> int:
    """Returns the number of elements that `shape` declares."""
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    if len(sizes) > 64 or not all(isinstance(n, int | np.integer) and n >= 0 for n in sizes):
        raise ValueError("an array has an impossible shape")
    return math.prod(map(int, sizes))


def dtype(code: object, state: tuple) -> np.dtype | None:
    """Rebuilds a pickled dtype, or returns None for a type that is not numpy's own."""
    if not isinstance(code, str):
        return None
    if not _TYPE_CODE.fullmatch(code):
        raise ValueError("an array has an unknown type")
    order, subarray, names, fields, size = state[1:6]
    if any(isinstance(part[0], Record) for part in [subarray, *(fields or {}).values()] if part):
        return None
    if subarray is not None:
        return np.dtype((_real(subarray[0]), subarray[1]))
    if names is not None:
        formats = [_real(fields[name][0]) for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code[0] in "Mm":
        unit, number = state[8][1][:2]
        unit = unit.decode() if isinstance(unit, bytes) else unit
        code += f"[{number:d}{unit:s}]" if unit != "generic" else ""
    return np.dtype(code).newbyteorder(order)


def _real(kind: object) -> np.dtype:
    if not isinstance(kind, np.dtype):
        raise ValueError("an array has no type")
    return kind


def _raw(data: Any) -> Any:
    if isinstance(data, str):  # Python 2 wrote it
        return data.encode("latin1")
    if not isinstance(data, bytes | bytearray | memoryview | RawBytes):
        raise ValueError("an array has no data")
    return data


def array(shape: tuple, kind: np.dtype, fortran: bool, data: Any) -> np.ndarray:
    """Returns the array of pickle protocols 0 to 4, which is writable."""
    if kind.hasobject:
        if not isinstance(data, list) or len(data) != count(shape):
            raise ValueError("an array declares another size than it has")
        result = np.empty(len(data), kind)
        for index, item in enumerate(data):
            result[index] = item
        return result.reshape(shape)
    data = bytes(_raw(data))
    _check_size(shape, kind, data)
    empty: Any = np.empty(0)
    empty.__setstate__((1, tuple(shape), kind, bool(fortran), data))  # adopts `data`, no copy
    return empty


def _check_size(shape: Any, kind: np.dtype, data: Any) -> None:
    declared = count(shape) * kind.itemsize
    if declared != len(data):
        raise ValueError(f"an array declares a size of {declared:,} bytes and has {len(data):,}")


def from_buffer(data: Any, kind: Any, shape: tuple, order: Any, axes: Any = None) -> np.ndarray:
    """Returns the array of pickle protocol 5, on the memory of `data`."""
    _check_size(shape, _real(kind), _raw(data))
    flat = np.frombuffer(data, kind)
    if order == "K" and axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def constructed(
    shape: tuple, kind: Any, data: Any, offset: Any, strides: Any, order: Any
) -> np.ndarray:
    """Returns the array of `np.ndarray(...)` on the memory of `data`, as our files hold it."""
    if strides is None and offset == 0:
        return from_buffer(data, kind, shape, order)
    # Made from its axes, so that no stride of the file's choice reaches numpy.
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    array = from_buffer(data, kind, tuple(shape[axis] for axis in axes), "K", np.argsort(axes))
    steps = zip(shape, strides, array.strides, strict=True)
    if offset != 0 or any(size > 1 and stated != found for size, stated, found in steps):
        raise ValueError("an array has an impossible layout")
    return array


def viewed(shape: tuple, kind: Any, base: np.ndarray, offset: int, strides: tuple) -> np.ndarray:
    """Returns a copy of what a view of `base` shows, as the envs of `exact_resume` hold one."""
    # Indexed, so that no stride of the file's choice reaches numpy. Each byte begins an item here.
    raw = base.reshape(-1).view(np.uint8)
    items = np.lib.stride_tricks.sliding_window_view(raw, _real(kind).itemsize)
    steps = zip(np.indices(shape, sparse=True), strides, strict=True)
    return items[offset + sum(index * stride for index, stride in steps)].view(kind).reshape(shape)


def scalar(kind: Any, data: Any) -> Any:
    if _real(kind).hasobject:
        return data
    return from_buffer(_raw(data), kind, (1,), "C")[0] if kind.itemsize else kind.type()


def set_attributes(obj: Any, state: Any) -> Any:
    """Gives a tensor or an OrderedDict the attributes in `state` that hide none of its own."""
    if not isinstance(state, dict):
        return obj
    for name, value in state.items():
        if isinstance(name, str) and not name.startswith("__") and not hasattr(type(obj), name):
            vars(obj)[name] = value
    return obj
