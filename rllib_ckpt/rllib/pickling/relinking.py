"""Pickles that find their way back to the classes and objects of the process that loads them.

cloudpickle copies a class that cannot be imported, such as one of the user's script. An instance
of that copy fails `isinstance`, and a member of a copied enum equals none of the script's.
"""

import contextlib
import functools
import io
import operator
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from rllib_ckpt import credentials, moved
from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.state import bytecode, reach, renaming
from rllib_ckpt.state.origins import is_users_class, is_users_code

# By name: the live objects that a pickle refers to, and does not hold.
Links = Mapping[str, Any]
Names = Mapping[int, str]  # the same, by the id of each

GAP = object()  # where a credential or a handle was
_GAP_NAME = "<withheld>"
_HEADERS = ("authorization", "x-api-key")  # other pairs are just two words
_ENDS_OF_NAMES = [ending.encode() + pickle.MEMOIZE for ending in credentials.ENDINGS]

# The pickle of a class or a function changes with its globals, so the first is kept.
_copies: weakref.WeakKeyDictionary[Any, bytes | None] = weakref.WeakKeyDictionary()


class MissingLink(CheckpointError):
    """The loading process has no object of a name that the pickle refers to."""

    @property
    def name(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return printable(f"it refers to {self.name}, which this run lacks")


def linked(*key: object) -> Any:
    """Pickles name this function. `loads` puts its own in its place."""
    raise MissingLink(str(key[0]))


class Pickler(pickler.Pickler):
    def __init__(self, file: Any, names: Names) -> None:
        super().__init__(file)
        self.names = names
        self.code: list[bytes] = []  # the copies of classes and functions that it has written

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.names:
            return linked, (self.names[id(obj)],)
        if _has_name(obj) and (copy := self._copy_of(obj)) is not None:
            self.code.append(copy)
            return linked, (obj.__module__, obj.__qualname__, copy)
        return super().reducer_override(obj)

    def _copy_of(self, cls: Any) -> bytes | None:
        """Returns a pickle for a process that lacks the code, or None if it can be imported."""
        if cls not in _copies:
            _copies[cls] = None
            is_users = is_users_class(cls) if isinstance(cls, type) else is_users_code(cls)
            if is_users and super().reducer_override(cls) is not NotImplemented:
                _copies[cls] = b""
                with contextlib.suppress(Exception):  # its name will have to do
                    _copies[cls] = pickler.dumps(cls)
        return _copies[cls]


class Withholding(Pickler):
    """Leaves a gap for each credential and `withheld` object, at the cost of a call per value."""

    with_secrets = False

    def __init__(self, file: Any, names: Names) -> None:
        super().__init__(file, names)
        self.withheld: set[int] = set()
        self._secrets: dict[int, object] = {}
        is_secret = functools.partial(credentials.is_secret, "", secrets=credentials.known())
        self._is_known = functools.lru_cache(maxsize=256)(is_secret)  # as each key comes again

    def persistent_id(self, obj: Any) -> str | None:
        if (kind := type(obj)) is float or kind is int:
            return None
        if id(obj) in self.withheld or id(obj) in self._secrets:
            return _GAP_NAME
        if self.with_secrets:
            return None
        # An object's attributes come by here as a dict too, and a header may be a pair.
        if issubclass(kind, dict) or (kind is tuple and len(obj) == 2):
            for name, value in [obj] if kind is tuple else dict.copy(obj).items():
                if type(name) is not str or type(value) is float or type(value) is int:
                    continue
                is_named = kind is not tuple or name.lower() in _HEADERS
                if is_named and credentials.is_secret(name, value, {}):
                    self._secrets[id(value)] = value
        return _GAP_NAME if kind is str and self._is_known(obj) else None


class _ThoroughPickler(Withholding):
    """Links also plain dicts and lists, and keeps the views of the arrays in `bases` views."""

    bases: Collection[int] = ()

    def persistent_id(self, obj: object) -> str | None:
        return self.names.get(id(obj)) or super().persistent_id(obj)

    def reducer_override(self, obj: Any) -> Any:
        base = base_of(obj) if type(obj) is np.ndarray and obj.size else obj
        if base is not obj and id(base) in self.bases:
            start = obj.__array_interface__["data"][0] - base.__array_interface__["data"][0]
            return np.ndarray, (obj.shape, obj.dtype, base, start, obj.strides)
        return super().reducer_override(obj)


def base_of(array: np.ndarray) -> np.ndarray:
    while type(array.base) is np.ndarray:
        array = array.base
    return array


def may_hold_secret(pickled: bytes, code: Iterable[bytes]) -> bool:
    """Takes a quick look, after which few values need `Withholding`. Copies of `code` have none."""
    for copy in filter(None, code):
        pickled = pickled.replace(copy, b"", 1)
    known = [each.encode(errors="surrogatepass") for each in credentials.known()]
    lower = pickled.lower()
    return any(each in lower for each in _ENDS_OF_NAMES) or any(each in pickled for each in known)


def has_gaps(pickled: bytes) -> bool:
    return _GAP_NAME.encode() in pickled


def names_of(links: Links) -> Names:
    return {id(value): name for name, value in links.items() if value is not None}


@pickler.steadily
def dumps(obj: object, links: Links, bases: Collection[int] = ()) -> bytes:
    writer = _ThoroughPickler(file := io.BytesIO(), names_of(links))
    writer.bases = bases
    writer.dump(obj)
    return file.getvalue()


def loads(data: bytes, links: Links, near: Iterable[object], gap: object = None) -> Any:
    return Unpickler(data, links, near, gap).load()


class Unpickler(pickler.Unpickler):
    """Looks for a class or a function in the code and attributes of the objects in `near`."""

    def __init__(self, data: bytes, links: Links, near: Iterable[object], gap: object) -> None:
        super().__init__(io.BytesIO(data))
        self._gap = gap
        code = functools.cache(functools.partial(_code_near, list(near), links))
        self._find = functools.partial(_find, links, code)

    def persistent_load(self, name: str) -> object:
        return self._gap if name == _GAP_NAME else self._find(name)

    def find_class(self, module: str, name: str) -> Any:
        if (moved.today(module), name) == (__name__, linked.__name__):
            return self._find
        return super().find_class(module, _renamed(name) if is_users_code(module) else name)


def _find(
    links: Links,
    code: Callable[[bool], dict[tuple[str, str], Any]],
    name: str,
    qualname: str | None = None,
    copy: bytes = b"",
) -> Any:
    """Returns the link `name`, or else the class or function `qualname` of the module `name`."""
    if qualname is None:
        if links.get(name) is None:
            raise MissingLink(name)
        return links[name]
    qualname = _renamed(qualname)
    if found := code(False).get((name, qualname)) or code(True).get((name, qualname)):
        return found
    try:
        return operator.attrgetter(qualname)(sys.modules[name])
    except (KeyError, AttributeError):
        if not copy:
            raise
    return pickler.loads(copy)


def _renamed(qualname: str) -> str:
    outer, dot, name = qualname.rpartition(".")
    return outer + dot + renaming.current().new_name(name)


def _has_name(code: Any) -> bool:
    """Tells whether its name identifies it. Two closures or lambdas may have the same."""
    if type(code) is types.FunctionType:
        return "<lambda>" not in code.__qualname__ and not code.__closure__ and code is not linked
    return issubclass(type(code), type)


def _code_near(near: list[object], links: Links, with_held: bool) -> dict[tuple[str, str], Any]:
    """Returns the user's classes and functions that the objects' own code sees, by their names.

    In an actor, or after `from_checkpoint`, that code came by value, and its classes are not those
    of the module that they name. To look `with_held` objects takes as long as those are many.
    """
    pending: list[Any] = [each if isinstance(each, type) else type(each) for each in near]
    ends = {id(each) for each in links.values()} - set(map(id, near))
    for level in reach.levels(near, ends) if with_held else ():
        pending += dict.fromkeys(map(type, level.objects))
    seen, found = set[int](), dict[tuple[str, str], Any]()
    while pending:
        code = pending.pop()
        if id(code) in seen:
            continue
        seen.add(id(code))
        if isinstance(code, type) and is_users_class(code):
            found.setdefault((code.__module__, code.__qualname__), code)
            pending += [*code.__bases__, *vars(code).values()]
        elif isinstance(code, type):
            pending += code.__bases__  # a mixin may be above the user's class
        elif isinstance(code, types.FunctionType) and is_users_code(code):
            if _has_name(code):
                found.setdefault((code.__module__, code.__qualname__), code)
            pending += [*bytecode.closure_of(code).values(), *code.__globals__.values()]
        elif isinstance(code, staticmethod | classmethod):
            pending.append(code.__func__)
    return found
