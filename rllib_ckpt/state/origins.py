"""Whose code it is, and whether the user has overridden a method.

`origin` holds the one rule. The functions after it name the groups of its answers that callers
need. `code` is a class, a function, a method, or the dotted name of a module or of something in it.
"""

import functools
import io
import logging
import sys
import sysconfig
import types
import weakref
from pathlib import Path
from typing import Literal

# An "example" is one of RLlib's, and a "library" is any other installed package.
Origin = Literal["python", "torch", "ray", "example", "ours", "library", "user"]

_BY_PACKAGE: dict[str, Origin] = dict.fromkeys(("", *sys.stdlib_module_names), "python")
_BY_PACKAGE |= {"torch": "torch", "ray": "ray", "rllib_ckpt": "ours", "__main__": "user"}
_EXAMPLES = "ray.rllib.examples."
# Besides those of Ray, torch and this package, these modules have the bases of the user's classes.
_WITH_BASES = (
    *("builtins.", "abc.", "typing."),
    *("gymnasium.core.", "gymnasium.utils.", "gymnasium.vector."),
)
_HANDLES = (io.IOBase, logging.Logger, logging.Handler, weakref.finalize)
_HANDLE_MODULES = frozenset(
    {
        *("threading", "_thread", "queue", "_queue", "multiprocessing", "concurrent", "asyncio"),
        *("socket", "_socket", "ssl", "select", "selectors", "http", "subprocess", "_contextvars"),
        *("tempfile", "_csv", "sqlite3", "dbm", "shelve", "mmap", "zipfile", "tarfile", "codecs"),
    }
)
_PICKLE_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def origin(code: object) -> Origin:
    """Returns whose code it is. A checkpoint's `Record` has to be given as `name_of(record)`."""
    name = _dotted(code)
    if whose := _origin_of_name(name):
        return whose
    # A namespace package has no file, and neither has code that came by value.
    file = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
    return "user" if file is None else _origin_of_file(file)


@functools.lru_cache(4096)
def _origin_of_name(name: str) -> Origin | None:
    return "example" if name.startswith(_EXAMPLES) else _BY_PACKAGE.get(name.partition(".")[0])


@functools.cache
def _origin_of_file(file: str) -> Origin:
    if is_installed(file):
        return "library"
    return "python" if file.startswith(sysconfig.get_path("stdlib")) else "user"


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def package_of(code: object) -> str:
    """Returns the top-level package, for a rule about one particular library."""
    return _dotted(code).partition(".")[0]


def _dotted(code: object) -> str:
    # Some of Box2D's classes have no module.
    return code if type(code) is str else getattr(code, "__module__", None) or ""


def is_stock(code: object) -> bool:
    """Tells whether Ray ships it, be it as an example."""
    return _origin_of_name(_dotted(code)) in ("ray", "example")


def is_a(obj: object, name: str) -> bool:
    """Does `isinstance` by RLlib's class name, which spares importing every algorithm."""
    return any(cls.__name__ == name and is_stock(cls) for cls in type(obj).__mro__)


def is_pythons_handle(cls: type) -> bool:
    return issubclass(cls, _HANDLES) or package_of(cls) in _HANDLE_MODULES


def is_ours(code: object) -> bool:
    return _origin_of_name(_dotted(code)) == "ours"


def is_users_code(code: object) -> bool:
    """Tells whether it is of the user's own files, and so of no installed package."""
    return origin(code) == "user"


def is_users_class(cls: type) -> bool:
    """Tells whether it is the user's code, or an installed subclass of one of RLlib's classes."""
    whose = origin(cls)
    if whose in ("ray", "example", "ours"):
        return False
    return whose == "user" or any(map(is_stock, cls.__mro__))


def is_framework(code: object) -> bool:
    """Tells whether it is what a user builds on, whose state and behaviour we know.

    RLlib's examples, Gymnasium's wrappers and other libraries are not.
    """
    return _is_framework(_dotted(code))


@functools.lru_cache(4096)
def _is_framework(name: str) -> bool:
    return origin(name) in ("ray", "torch", "ours") or f"{name}.".startswith(_WITH_BASES)


def is_overridden(obj: object, *names: str) -> bool:
    """Tells whether code other than Ray's, torch's and ours has a part in one of these methods.

    `obj` is an object or a class. The code may come before a mixin or after it.
    """
    holders = obj.__mro__ if isinstance(obj, type) else (obj, *type(obj).__mro__)
    modules = set()
    for fields in map(vars, holders[:-1]):
        for name in fields.keys() & names:
            if method := fields[name]:
                modules.add(_dotted(method))
            if type(method) is types.FunctionType:
                modules.add(home_of(method))
    return not {"ray", "torch", "ours"}.issuperset(map(_origin_of_name, modules))


def home_of(function: types.FunctionType) -> str:
    """Returns the module whose variables it uses. `functools.wraps` gives it another's name."""
    return function.__globals__.get("__name__") or ""


@functools.cache
def has_own_pickle_hooks(cls: type) -> bool:
    hooked = [base for base in cls.__mro__ if any(hook in vars(base) for hook in _PICKLE_HOOKS)]
    return any(map(is_users_class, hooked))
