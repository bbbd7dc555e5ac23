"""Digests of the part of the user's script that makes an object: its code, and what that reads."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from rllib_ckpt.rllib.user_state import marks, ownership, sharing
from rllib_ckpt.state.origins import home_of, is_users_code

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MOST = 5000  # values of one global


class Script(NamedTuple):
    code: str = ""
    inputs: str = ""  # the globals, closures, defaults and class attributes that the code names


def of(root: object) -> Script:
    """`root` is a class or a function."""
    return sharing.current().once("script", root, lambda: _digests(root))


def is_same_code(saved: str, live: str) -> bool:
    """The bytecode of another Python tells nothing."""
    return saved == live or saved.partition(" ")[0] != live.partition(" ")[0]


def _digests(root: object) -> Script:
    codes, inputs = set[str](), list[str]()
    pending: list[tuple[str, Any]] = [("", root)]
    seen = set[int]()
    for name, value in pending:
        kind = type(value)
        if not issubclass(kind, (type, types.FunctionType, functools.partial, *_AROUND)):
            inputs.append(f"{name}={_text(name, value)}")
        elif id(value) not in seen:
            seen.add(id(value))
            pending += _named_by(value)
            if isinstance(value, types.FunctionType) and is_users_code(home_of(value)):
                codes.update(map(_text_of_code, ownership.with_inner_code([value])))
    code, read = (xxhash.xxh3_64_hexdigest(ascii(sorted(x)).encode()) for x in (codes, inputs))
    return Script(f"{_PYTHON} {code}", read)


_AROUND = (staticmethod, classmethod, types.MethodType, property)


def _named_by(code: Any) -> Iterator[tuple[str, object]]:
    if isinstance(code, type):
        for cls in ownership.users_classes(code):
            yield from ownership.class_data(cls).items()
            yield from (item for item in vars(cls).items() if _is_method(item[1]))
    elif isinstance(code, functools.partial):
        yield from [("", code.func), *(("", each) for each in code.args), *code.keywords.items()]
    elif not isinstance(code, types.FunctionType):
        yield "", code.fget if isinstance(code, property) else code.__func__
    elif is_users_code(home_of(code)):
        yield from _variables(code)
    elif (inner := inspect.unwrap(code)) is not code:
        yield "", inner


def _variables(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for code in ownership.with_inner_code([function]):
        for name in _globals_of(code) & function.__globals__.keys():
            value = function.__globals__[name]
            if not isinstance(value, types.ModuleType):
                yield name, value
            elif is_users_code(value.__name__):
                yield from (item for item in vars(value).items() if item[0] in code.co_names)


@functools.lru_cache(maxsize=4096)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    return frozenset(s.argval for s in dis.get_instructions(code) if s.opname == "LOAD_GLOBAL")


def _is_method(value: object) -> bool:
    return issubclass(type(value), (types.FunctionType, *_AROUND))


def _text(name: str, value: object) -> str:
    def text() -> str:
        return marks.Marker(most=_MOST).mark(name, value).text

    return sharing.current().once(("input", name), value, text)


def _text_of_code(code: types.CodeType) -> str:
    constants = [
        sorted(map(repr, each)) if isinstance(each, frozenset) else each
        for each in code.co_consts
        if not isinstance(each, types.CodeType)
    ]
    return repr([code.co_code, constants, code.co_names])
