"""Where a pickled state has its large arrays, without their bytes and without running its code."""

import dataclasses
import io
import itertools
import pickle
from typing import Any

import numpy as np

_KEPT = {("numpy", "dtype"), *(("collections", n) for n in ("OrderedDict", "defaultdict", "deque"))}


@dataclasses.dataclass(frozen=True)
class Slot:
    """In the place of the array that is the pickle's out-of-band buffer number `index`."""

    index: int
    dtype: np.dtype
    shape: tuple[int, ...]
    order: str


def outline(pickled: bytes) -> dict[Any, Any]:
    """The state's containers, plain values and slots. Empty if that cannot be told."""
    try:
        found = _Outliner(io.BytesIO(pickled), buffers=itertools.count()).load()
    except Exception:  # the real load says what is wrong with it, if anything is
        return {}
    return found if isinstance(found, dict) else {}


class _Outliner(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy.") and name == "_frombuffer":
            return _slot
        if (module, name) == ("numpy", "ndarray"):
            return _constructed
        return super().find_class(module, name) if (module, name) in _KEPT else _Skipped


def _slot(buffer: object, dtype: np.dtype, shape: tuple[int, ...], order: str, *_: object) -> Any:
    return Slot(buffer, dtype, shape, order) if isinstance(buffer, int) else _Skipped


def _constructed(
    shape: tuple[int, ...],
    dtype: np.dtype,
    buffer: object,
    offset: int,
    strides: object,
    order: str,
) -> Any:
    return _slot(buffer, dtype, shape, order or "K")


def _ignore(*_: object) -> None:
    return None


class _TakingItems(type):
    __setitem__ = _ignore


class _Skipped(metaclass=_TakingItems):
    """Stands for any other class, function or object, and takes whatever pickle does to it."""

    __setstate__ = append = extend = add = staticmethod(_ignore)

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return cls
