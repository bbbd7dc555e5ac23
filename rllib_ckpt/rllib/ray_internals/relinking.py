"""Pickles that find their way back to the classes and objects of the process that loads them.

cloudpickle copies a class that cannot be imported, such as one of the user's script. An instance
of that copy fails `isinstance`, and a member of a copied enum equals none of the script's.
"""

import contextlib
import functools
import io
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.ray_internals import pickling
from rllib_ckpt.rllib.ray_internals.origins import is_users_class, is_users_module
from rllib_ckpt.state.reach import reachable

# By name: the live objects that a pickle refers to, and does not hold.
Links = Mapping[str, Any]
Names = Mapping[int, str]  # the same, by the id of each

# A class's own pickle changes with its globals, so the first is kept.
_copies: weakref.WeakKeyDictionary[type, bytes | None] = weakref.WeakKeyDictionary()


class MissingLink(CheckpointError):
    """The loading process has no object of a name that the pickle refers to."""


def linked(*key: object) -> Any:
    """Pickles name this function. `loads` puts its own in its place."""
    raise MissingLink(f"only `relinking.loads` can find {key[0]}")


class Pickler(pickling.Pickler):
    def __init__(self, file: Any, names: Names) -> None:
        super().__init__(file)
        self.names = names

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.names:
            return linked, (self.names[id(obj)],)
        if issubclass(type(obj), type) and (copy := self._copy_of(obj)) is not None:
            return linked, (obj.__module__, obj.__qualname__, copy)
        return super().reducer_override(obj)

    def _copy_of(self, cls: type) -> bytes | None:
        """For a process that lacks the class. None if it can be imported."""
        if cls not in _copies:
            _copies[cls] = None
            if is_users_class(cls) and super().reducer_override(cls) is not NotImplemented:
                _copies[cls] = b""
                with contextlib.suppress(Exception):  # its name will have to do
                    _copies[cls] = pickling.dumps(cls)
        return _copies[cls]


class _ThoroughPickler(Pickler):
    """Also links plain dicts and lists, at the cost of a call for each value."""

    def persistent_id(self, obj: object) -> str | None:
        return self.names.get(id(obj))


def names_of(links: Links) -> Names:
    return {id(value): name for name, value in links.items() if value is not None}


@pickling.steadily
def dumps(obj: object, links: Links) -> bytes:
    _ThoroughPickler(file := io.BytesIO(), names_of(links)).dump(obj)
    return file.getvalue()


def loads(data: bytes, links: Links, near: Iterable[object]) -> Any:
    """A class is looked for in the code and the attributes of the objects in `near`."""
    classes = functools.cache(lambda: _classes_near(near, links))

    def find(name: str, qualname: str | None = None, copy: bytes = b"") -> Any:
        if qualname is not None:
            return classes().get((name, qualname)) or _in_module(name, qualname, copy)
        if links.get(name) is None:
            raise MissingLink(f"it refers to {name}, which this run lacks")
        return links[name]

    class Unpickler(pickling.Unpickler):
        def persistent_load(self, name: str) -> object:
            return find(name)

        def find_class(self, module: str, name: str) -> Any:
            is_link = (module, name) == (__name__, linked.__name__)
            return find if is_link else super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


def _in_module(module: str, qualname: str, copy: bytes) -> type:
    try:
        return operator.attrgetter(qualname)(sys.modules[module])
    except (KeyError, AttributeError):
        if not copy:
            raise
    return pickling.loads(copy)


def _classes_near(near: Iterable[object], links: Links) -> dict[tuple[str, str], type]:
    """Those that the objects' own code sees. In an actor, or after `from_checkpoint`, that code
    came by value, and its classes are not those of the module that they name."""
    near = list(near)
    ends = {id(each) for each in links.values()} - set(map(id, near))
    held = reachable(near, is_end=lambda obj: id(obj) in ends)
    pending: list[Any] = list({type(obj): None for _, obj in held})
    seen, found = set[int](), dict[tuple[str, str], type]()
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
        elif isinstance(code, types.FunctionType) and is_users_module(code.__module__):
            pending += _variables(code)
        elif isinstance(code, staticmethod | classmethod):
            pending.append(code.__func__)
    return found


def _variables(function: Callable[..., Any]) -> list[object]:
    cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
    return [*(cell.cell_contents for cell in cells), *function.__globals__.values()]
