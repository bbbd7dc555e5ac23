"""Tells whether two values are the same.

`compare` finds where two nested states differ, and by how much. A digest tells whether a tensor or
an object is the same without keeping it.
"""

import dataclasses
import enum
import functools
import math
import pickle
import random
import re
import reprlib
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from rllib_ckpt import credentials
from rllib_ckpt.errors import shortened
from rllib_ckpt.state.tree import Path, attributes, children, path_text

_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
_VALUES = (type(None), bool, int, str, bytes, enum.Enum, set, frozenset, torch.dtype)
_PIECE = 1 << 16
_LONGEST_PATH = 128
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


@dataclasses.dataclass(frozen=True)
class Difference:
    """One place where two states differ.

    `expected` and `found` are numbers or short descriptions; for arrays, the elements that
    differ most. `size` is the largest absolute difference, where there is one.
    """

    path: str
    expected: Any
    found: Any
    size: float | None = None
    detail: str = ""

    def __post_init__(self) -> None:
        if credentials.is_marked(self.path.rpartition("/")[2]):
            for name in ("expected", "found"):
                if isinstance(value := getattr(self, name), str) and re.search("['\"]", value):
                    object.__setattr__(self, name, credentials.HIDDEN)

    def __str__(self) -> str:
        extras = [f"off by {self.size:.3g}"] if self.size is not None else []
        extras += [self.detail] if self.detail else []
        tail = f" ({'; '.join(extras)})" if extras else ""
        expected, found = shortened(self.expected, 100), shortened(self.found, 400)
        return f"{shortened(self.path, 140)}: expected {expected}, found {found}{shortened(tail)}"

    def to_dict(self) -> dict[str, Any]:
        """Returns a form that is strict JSON, which has no NaN or infinity."""
        return {
            name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in vars(self).items()
        }


def compare(
    a: Any, b: Any, path: Path = (), tolerance: float = 0.0, ignored: tuple[type, ...] = ()
) -> list[Difference]:
    """Returns the differences in type, dtype, shape or bits. Objects compare by attributes.

    With a `tolerance`, floats may differ by that share of their array's largest magnitude.
    Values of the `ignored` types count as equal.
    """
    comparison, found = _Comparison(tolerance, ignored), []
    stack = [comparison.walk(a, b, path)]  # and no recursion, as a chain may be of any length
    while stack:
        if (step := next(stack[-1], None)) is None:
            stack.pop()
        elif isinstance(step, Difference):
            found.append(step)
        else:
            stack.append(step)
    return found


def is_same_plain(a: object, b: object) -> bool:
    """Answers quickly for most of a state. If it is False, they may still be the same."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b) or kind not in (int, str, float) or a != b:
        return False
    return kind is not float or a != 0 or repr(a) == repr(b)  # 0.0 equals -0.0, whose bits differ


def brief(value: Any) -> Any:
    """Returns a value as a report shows it."""
    if isinstance(value, np.ndarray | torch.Tensor):
        kind = "array" if isinstance(value, np.ndarray) else "tensor"
        return f"{str(value.dtype).removeprefix('torch.')} {kind} {list(value.shape)}"
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, dict | list | tuple | deque) and len(value) > 4:
        return f"{type(value).__name__} of {len(value)}"
    return _SHORT.repr(credentials.without(value))


Steps = Iterator["Difference | Steps"]  # what differs, and the walks that are to be taken


class _Comparison:
    def __init__(self, tolerance: float, ignored: tuple[type, ...]) -> None:
        self.tolerance, self.ignored = tolerance, ignored
        self.open: set[tuple[int, int]] = set()  # ends cycles

    def walk(self, a: Any, b: Any, path: Path) -> Steps:
        if is_same_plain(a, b):
            return
        pair = id(a), id(b)
        if pair in self.open or isinstance(a, self.ignored) or isinstance(b, self.ignored):
            return
        self.open.add(pair)
        # By name, since a class that was pickled by value comes back as another object.
        if type(a).__name__ != type(b).__name__:
            detail = f"{type(a).__name__} became {type(b).__name__}"
            yield Difference(path_text(path), brief(a), brief(b), _gap(a, b), detail)
        elif isinstance(a, np.ndarray | torch.Tensor | np.generic | float | complex):
            yield from self._arrays(a, b, path)
        elif isinstance(a, _CODE):
            names = [getattr(x, "__qualname__", x.__name__) for x in (a, b)]
            if names[0] != names[1]:
                yield Difference(path_text(path), names[0], names[1])
        elif callable(getattr(type(a), "equals", None)):  # a table, whose `==` gives a table
            if not a.equals(b):
                yield Difference(path_text(path), brief(a), brief(b))
        elif (parts := _parts(a)) is not None:
            yield from self._items(parts, _parts(b) or {}, path)
        elif type(a).__eq__ is not object.__eq__ and a != b:
            yield Difference(path_text(path), brief(a), brief(b), _gap(a, b))
        self.open.remove(pair)

    def _items(self, a: dict[Any, Any], b: dict[Any, Any], path: Path) -> Steps:
        if len(path) > _LONGEST_PATH:
            path = (*path[:16], "...", *path[-16:])
        for key, value in a.items():
            if key not in b:
                yield Difference(path_text((*path, key)), brief(value), "nothing")
            elif not is_same_plain(value, b[key]):
                yield self.walk(value, b[key], (*path, key))
        for key, value in b.items():
            if key not in a:
                yield Difference(path_text((*path, key)), "nothing", brief(value))

    def _arrays(self, a: Any, b: Any, path: Path) -> Steps:
        where = path_text(path)
        if hasattr(a, "dtype") and (a.dtype != b.dtype or a.shape != b.shape):
            if isinstance(a, np.generic):  # strings of two lengths
                yield Difference(where, brief(a), brief(b))
            else:
                yield Difference(where, brief(a), brief(b), detail="another dtype or shape")
            return
        x, y = _numpy(a), _numpy(b)
        if x.dtype.kind not in "biufc":
            yield from self.walk(x.tolist(), y.tolist(), path)
            return
        then, now = bytes_of(x), bytes_of(y)
        # In pieces, since `==` makes an array as long as its operands.
        pieces = (slice(at, at + _PIECE) for at in range(0, len(then), _PIECE))
        if all(then[piece].tobytes() == now[piece].tobytes() for piece in pieces):
            return
        wrong = (then != now).reshape(x.size, -1).any(axis=1)
        wide = np.result_type(x.dtype, np.float64)
        u, v = x.reshape(-1).astype(wide), y.reshape(-1).astype(wide)
        with np.errstate(all="ignore"):
            gaps = np.where(u == v, 0.0, np.nan_to_num(np.abs(u - v), nan=np.inf, posinf=np.inf))
        wrong &= ~(np.isnan(u) & np.isnan(v))
        if self.tolerance and x.dtype.kind in "fc":
            # Masked logits are near the dtype's limit, and would drown the real ones.
            wrong &= gaps > self.tolerance * np.abs(u[np.abs(u) < 1e30]).max(initial=1e-3)
        if wrong.any():
            worst = int(np.where(wrong, gaps, -1.0).argmax())
            index = [int(i) for i in np.unravel_index(worst, x.shape)]
            detail = f"{wrong.sum()} of {x.size} differ, most at {index}" if x.size > 1 else ""
            yield Difference(where, _shown(x, worst), _shown(y, worst), float(gaps[worst]), detail)


def _parts(node: Any) -> dict[Any, Any] | None:
    """Returns what a container or an object is made of, or None for a value."""
    if isinstance(node, _VALUES):
        return None
    if (items := children(node)) is not None:
        limit = [("maxlen", node.maxlen)] if isinstance(node, deque) else []
        return dict([*items, *limit])
    if isinstance(node, np.random.Generator):
        return dict(node.bit_generator.state)
    if isinstance(node, np.random.RandomState):
        return dict(node.get_state(legacy=False))
    if isinstance(node, random.Random):
        return {"state": np.array(node.getstate()[1])}
    if isinstance(node, torch.Generator):
        return {"state": node.get_state()}
    if isinstance(node, functools.partial):
        return {"function": node.func, "args": node.args, "keywords": node.keywords}
    if isinstance(node, torch.optim.Optimizer):  # its own dicts are keyed by tensors
        return node.state_dict()
    return attributes(node) or None


def _numpy(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if str(tensor.dtype) == "torch.float4_e2m1fn_x2":  # which torch cannot widen, and 2.6 lacks
        return tensor.view(torch.uint8).numpy()
    try:
        return tensor.numpy()
    except TypeError:  # bfloat16 and smaller widen exactly
        return (tensor.dequantize() if tensor.is_quantized else tensor.float()).numpy()


def _shown(array: np.ndarray, index: int) -> Any:
    value = array.reshape(-1)[index]
    # Through its shortest text, so that float32 0.2 does not show as 0.20000000298.
    return float(str(value)) if array.dtype.kind == "f" else brief(value)


def _gap(a: Any, b: Any) -> float | None:
    try:
        numbers = not isinstance(a, str | bytes) and not isinstance(b, str | bytes)
        return abs(float(a) - float(b)) if numbers else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


# Digests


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
    file = HashingFile()
    pickler = pickle.Pickler(file, 5) if read is None else _Reading(file, read)
    pickler.fast = by_value
    pickler.dump(obj)
    return file.hash.digest()


class HashingFile:
    """What a pickler writes to when only the hash of its pickle is wanted."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(pickle.PickleBuffer(data).raw())


class _Reading(pickle.Pickler):
    def __init__(self, file: HashingFile, read: Callable[[Any], object]) -> None:
        super().__init__(file, 5)
        self.read = read

    def reducer_override(self, obj: Any) -> Any:
        if obj is list or (content := self.read(obj)) is NotImplemented:
            return NotImplemented
        return list, (), (content,)  # as a state, since that may refer back to the object
