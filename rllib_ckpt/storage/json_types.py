"""Whether parsed JSON has the types that an annotation gives it."""

import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from typing_extensions import get_type_hints, is_typeddict

from rllib_ckpt.errors import shortened

# The path to the first value that does not fit, what belongs there, and that value.
_Misfit = tuple[list[Any], str, Any]
_Check = Callable[[Any], _Misfit | None]

_WORDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    types.NoneType: "null",
}
_LARGEST = 1e300  # a larger whole number overflows as a float


def misfit(kind: Any, value: object) -> tuple[str, str] | None:
    """What was expected under which key, and what was found. Unknown keys are passed over."""
    if (found := _check(kind)(value)) is None:
        return None
    path, expected, wrong = found
    return f"{expected} for {'/'.join(map(str, path))}", shortened(json.dumps(wrong), 60)


@functools.cache
def _check(kind: Any) -> _Check:
    """Made once for each type, since a listing reads thousands of manifests."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        fields = {key: _check(each) for key, each in get_type_hints(kind).items()}
        return functools.partial(_of_items, dict, fields, _anything)
    if origin in (dict, list):
        return functools.partial(_of_items, origin, {}, _check(args[-1]))
    if origin is Literal:
        choices = " or ".join(map(json.dumps, args))
        return lambda value: None if value in args else ([], choices, value)
    if origin in (types.UnionType, typing.Union):
        checks = list(map(_check, args))
        return lambda value: checks[0](value) if all(each(value) for each in checks) else None
    if kind in (int, float):
        return functools.partial(_of_number, kind)
    if kind in _WORDS:
        return lambda value: None if type(value) is kind else ([], _WORDS[kind], value)
    return _anything


def _of_items(container: Any, fields: dict[Any, _Check], rest: _Check, value: Any) -> Any:
    if type(value) is not container:
        return [], _WORDS[container], value
    items: Any = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if found := fields.get(key, rest)(item):
            return [key, *found[0]], *found[1:]
    return None


def _of_number(kind: type, value: Any) -> _Misfit | None:
    fits = abs(value) < _LARGEST if type(value) is int else type(value) is kind
    return None if fits else ([], _WORDS[kind], value)


def _anything(value: object) -> None:
    return None
