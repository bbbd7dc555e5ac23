"""Digests of the part of the user's script that makes an object: its code, and what that reads."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from rllib_ckpt.rllib.user_state import marks, ownership, sharing
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.origins import home_of, is_users_code

_MOST = 5000  # values of one global


class Script(NamedTuple):
    code: str = ""
    inputs: str = ""  # the globals, closures, defaults and class attributes that the code names


def of(root: object) -> Script:
    """Returns the digests of a class or a function."""
    return sharing.current().once("script", root, lambda: _digests(root))


def is_same_code(saved: str, live: str) -> bool:
    """Compares two digests of code. One from another Python tells nothing, and counts as equal."""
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
                codes.update(map(_text_of_code, bytecode.codes_in(value)))
    code, read = (xxhash.xxh3_64_hexdigest(ascii(sorted(x)).encode()) for x in (codes, inputs))
    return Script(f"{bytecode.PYTHON} {code}", read)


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
    yield from bytecode.closure_of(function).items()
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for code in bytecode.codes_in(function):
        for name in bytecode.globals_read(code) & function.__globals__.keys():
            value = function.__globals__[name]
            if not isinstance(value, types.ModuleType):
                yield name, value
            elif is_users_code(value.__name__):
                _, _, names = bytecode.parts_of(code)
                yield from (item for item in vars(value).items() if item[0] in names)


def _is_method(value: object) -> bool:
    return issubclass(type(value), (types.FunctionType, *_AROUND))


def _text(name: str, value: object) -> str:
    def text() -> str:
        return marks.Marker(most=_MOST).mark(name, value).text

    return sharing.current().once(("input", name), value, text)


def _text_of_code(code: types.CodeType) -> str:
    instructions, constants, names = bytecode.parts_of(code)
    own = [each for each in constants if not isinstance(each, types.CodeType)]
    ordered = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in own]
    return repr([instructions, ordered, names])
