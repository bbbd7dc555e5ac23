"""Making an env or a network once for several checkpoints, and giving it to each as it was built.

All that it holds is put back in place. It is made anew if a part of it cannot be, such as a
connection or a simulator in C, or if play has changed a class or a global that its code uses.
Putting back takes a second copy of its arrays in memory.
"""

import contextlib
import functools
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import Space

from rllib_ckpt.state import bytecode
from rllib_ckpt.state.compare import digest_of_object
from rllib_ckpt.state.origins import is_pythons_handle, origin, package_of
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.tree import own_dict

T = TypeVar("T")

_CODE = (type, types.FunctionType)
_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, set, list, deque)
# These hold nothing but what `reachable` finds in them. A Policy has a lock.
_FIXED = (
    *(tuple, frozenset, range, slice, functools.partial, np.dtype, torch.dtype, torch.device),
    *(types.MethodType, types.BuiltinFunctionType, np.ufunc, type(threading.RLock())),
    *(weakref.ref, PurePath),
)
_OUTSIDE = {
    *("open", "os", "socket", "subprocess", "Popen", "urlopen", "connect", "remote", "shutil"),
    *("write_text", "write_bytes", "touch", "save", "savez", "savetxt", "tofile", "to_csv"),
}
_lender: ContextVar["Spares | None"] = ContextVar("lender", default=None)


def made_once(key: object, make: Callable[[ExitStack], T], closing: ExitStack | None = None) -> T:
    """Returns `make(closing)`, or in `Spares.turn` what an earlier turn made for an equal `key`."""
    spares = _lender.get()
    return spares.take(key, make) if spares else make(closing or ExitStack())


class Spares:
    """Keeps what one turn has made for the next."""

    def __init__(self) -> None:
        self._idle: list[_Spare] = []
        self._taken: list[_Spare] = []
        self._shared: bytes | None = None  # of their code's variables, until play changes one

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Lends to `made_once` in the block. What the block did not take is then closed."""
        token, self._shared = _lender.set(self), self._shared_now()
        try:
            yield
        finally:
            _lender.reset(token)
            is_same = self._is_shared_same()
            kept = [each for each in self._taken if each.is_usable() and (is_same or not each.code)]
            self._taken = [each for each in self._taken if each not in kept]
            self.close()
            self._idle = kept

    def take(self, key: object, make: Callable[[ExitStack], T]) -> T:
        digest = _digest(key, _as_key)
        if spare := next((each for each in self._idle if digest and each.digest == digest), None):
            self._idle.remove(spare)
            self._taken.append(spare)
            for undo in spare.undos:
                undo()
            return spare.made
        is_same = self._is_shared_same()
        with ExitStack() as closing:
            made = make(closing)
            self._taken.append(_Spare((key, make), digest, made, closing))
        self._shared = self._shared_now() if is_same else None  # a constructor may change it
        return made

    def close(self) -> None:
        spares, self._idle, self._taken = self._idle + self._taken, [], []
        for each in spares:
            each.closing.close()

    def _is_shared_same(self) -> bool:
        return self._shared is not None and self._shared == self._shared_now()

    def _shared_now(self) -> bytes | None:
        code = {each for spare in self._idle + self._taken for each in spare.code}
        return _digest(sorted(code, key=id), _used_by)


class _Spare:
    """What was made, with the calls that put it back, if any do. `keeps` holds the key's ids."""

    def __init__(self, keeps: object, digest: bytes | None, made: Any, closing: ExitStack) -> None:
        self.keeps, self.digest, self.made = keeps, digest, made
        parts = [part for _, part in reachable(made)]
        self.undos: list[Callable[[], object]] = []
        self.code: set[Any] = set()
        with contextlib.suppress(Exception):
            self.undos = list(map(_undo, parts))
            held = [each for part in parts for each in _items(part) if isinstance(each, _CODE)]
            self.code = set(filter(_is_foreign, {*map(type, parts), *held}))
        self.closing = closing.pop_all()

    def is_usable(self) -> bool:
        """Tells whether it can be put back, and has opened nothing in play that needs closing."""
        kinds = {type(part) for _, part in reachable(self.made) if not isinstance(part, _FIXED)}
        return bool(self.undos) and not any(map(is_pythons_handle, kinds))


def _undo(part: Any) -> Callable[[], object]:
    """Returns what gives this one object its present content again."""
    if kind := next((each for each in _CONTAINERS if isinstance(part, each)), None):
        content: Any = list(kind.items(part) if isinstance(part, dict) else part)
        fill = kind.extend if kind in (list, deque) else kind.update

        def refill() -> None:
            if kind is not set or list(part) != content:  # which may change a set's order
                kind.clear(part)
                fill(part, content)

        return refill
    if isinstance(part, torch.Tensor) and part.is_contiguous() and not part.is_inference():
        content = part.detach().clone()
        return lambda: part.detach().copy_(content)
    if type(part) is np.ndarray and part.flags.writeable:
        return functools.partial(np.copyto, part, part.copy())
    if isinstance(part, np.random.Generator):
        return functools.partial(setattr, part.bit_generator, "state", part.bit_generator.state)
    if isinstance(part, np.random.RandomState):
        return functools.partial(part.set_state, part.get_state())
    if type(part) is random.Random:
        return functools.partial(part.setstate, part.getstate())
    # As pickle tells it, an object that is larger than a plain one has fields in C.
    is_plain = own_dict(part) is not None and type(part).__basicsize__ <= Spares.__basicsize__
    if isinstance(part, _FIXED) or (is_plain and not is_pythons_handle(type(part))):
        return lambda: None
    raise TypeError(f"A {type(part).__name__} cannot be put back.")


def _items(part: Any) -> Any:
    if isinstance(part, types.MethodType):
        return [part.__func__]
    return part.values() if isinstance(part, dict) else part if type(part) in (list, tuple) else ()


def _is_foreign(code: object) -> bool:
    is_known = package_of(code) in ("gymnasium", "numpy")
    return origin(code) in ("user", "example", "library") and not is_known


def _as_key(obj: Any) -> object:
    if isinstance(obj, Space):  # RLlib samples from it with a generator that has no seed
        return type(obj), {**vars(obj), "_np_random": None}
    return id(obj) if isinstance(obj, _CODE) else NotImplemented


def _used_by(obj: Any) -> object:
    """Returns what stands for code in a digest: the values that it can change, if it is foreign."""
    if isinstance(obj, property | staticmethod | classmethod):
        return getattr(obj, "fget", None), getattr(obj, "__func__", None)
    if not (callable(obj) and _is_foreign(obj)):
        return id(obj) if isinstance(obj, (*_CODE, types.ModuleType)) else NotImplemented
    if isinstance(obj, type):
        return obj.__bases__, {k: v for k, v in vars(obj).items() if not _is_pythons(k, v)}
    names = sorted(bytecode.names_in(obj))
    # A constructor does not run again, and may read its data.
    reaches_out = _OUTSIDE.intersection(names) and obj.__name__ != "__init__"
    if reaches_out or not isinstance(obj, types.FunctionType):
        raise TypeError(f"{obj} may keep state in C or outside the process.")
    found = [obj.__globals__.get(name, sys.modules.get(name)) for name in names]
    seen = set[str]()
    for each in found:  # which grows, for `package.module.name`
        if isinstance(each, types.ModuleType) and each.__name__ not in seen:
            seen.add(each.__name__)
            found += map(vars(each).get, names if _is_foreign(each.__name__) else ())
    return found, bytecode.closure_of(obj), obj.__defaults__, vars(obj)


def _is_pythons(name: str, value: object) -> bool:
    return name.startswith(("__", "_abc_")) and not isinstance(value, types.FunctionType)


def _digest(value: object, read: Callable[[Any], object]) -> bytes | None:
    try:
        return digest_of_object(value, read)
    except Exception:  # it holds something whose state is out of sight
        return None
