"""The allow-list: for each name that a file may call, a function of ours that does the same."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from rllib_ckpt.reading.files import arrays
from rllib_ckpt.reading.files.bounds import check_key
from rllib_ckpt.reading.files.records import Record, name_of

_RENAMED = {
    "__builtin__.": "builtins.",
    "copy_reg.": "copyreg.",
    "numpy.core.": "numpy._core.",
}
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (int, float, list, dict, set, str)}


@functools.lru_cache(maxsize=1024)
def canonical(name: str) -> str:
    """Returns today's spelling of a name that Python 2 or numpy 1 spelt otherwise."""
    for old, new in _RENAMED.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _sequence(items: Any = ()) -> Any:
    if not isinstance(items, list | tuple | set | frozenset):
        raise ValueError("a container is made from something that is none")
    return items


def _keys(items: Any = ()) -> Any:
    for item in _sequence(items):
        check_key(item)
    return items


def _pairs(pairs: Any = ()) -> Any:
    if not isinstance(pairs, dict):
        _keys([_sequence(pair)[0] for pair in _sequence(pairs)])
    return pairs


def _bytes(data: Any = b"", encoding: Any = "latin1") -> bytes:
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        return data.encode("latin1")
    if not isinstance(data, bytes | list):
        raise ValueError("bytes are declared by size or in an unknown encoding")
    return bytes(data)


def _defaultdict(factory: object = None) -> collections.defaultdict:
    return collections.defaultdict(_FACTORIES.get(canonical(name_of(factory))))


def instance(cls: object, args: tuple) -> Record:
    """Returns the record of calling `cls`."""
    if not isinstance(cls, Record | type):
        raise ValueError("it calls something that is neither a class nor a function")
    is_reference = isinstance(cls, type) or cls.is_reference
    return Record(name_of(cls), args, None if is_reference else {"__class__": cls})


def _reconstructor(cls: Any, base: Any, contents: Any) -> Record:
    return instance(cls, () if contents is None else (contents,))


CALLS: dict[str, Callable[..., Any]] = {
    "builtins.set": lambda *args: set(_keys(*args)),
    "builtins.frozenset": lambda *args: frozenset(_keys(*args)),
    "builtins.list": lambda *args: list(_sequence(*args)),
    "builtins.tuple": lambda *args: tuple(_sequence(*args)),
    "builtins.dict": lambda *args: dict(_pairs(*args)),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *args: bytearray(_bytes(*args)),
    "builtins.complex": complex,
    "builtins.slice": slice,
    "builtins.range": range,
    "builtins.xrange": range,
    "_codecs.encode": _bytes,
    "collections.OrderedDict": lambda *args: collections.OrderedDict(_pairs(*args)),
    "collections.Counter": lambda *args: collections.Counter(dict(_pairs(*args))),
    "collections.defaultdict": _defaultdict,
    "collections.deque": lambda items=(), size=None: collections.deque(_sequence(items), size),
    "copyreg._reconstructor": _reconstructor,
    "copyreg.__newobj__": lambda cls, *args: instance(cls, args),
    "numpy._core.multiarray.scalar": arrays.scalar,
    "numpy._core.numeric._frombuffer": arrays.from_buffer,
}
# These three take `(data, dtype, device, requires_grad)`.
DEVICE_TENSORS = {
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
}
