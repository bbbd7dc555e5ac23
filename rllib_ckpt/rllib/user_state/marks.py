"""A value, leaf by leaf, and the script that made it, as texts that are the same in every process.

Two builds of one script may still differ, where they draw numbers or read a clock. So each leaf
also has a level, which says how much it looks like something that a person typed.
"""

import copyreg
import dataclasses
import datetime
import enum
import functools
import inspect
import json
import re
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import xxhash

from rllib_ckpt import credentials
from rllib_ckpt.rllib.user_state import data, scopes, sharing
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.attributes import GENERATORS, shapes_of
from rllib_ckpt.state.origins import home_of, is_users_code
from rllib_ckpt.state.tree import PLAIN, children

_MOST_OF_INPUT = 5000  # values of one global
_EARLIEST, _LATEST = 1.7e9, 4e9  # what `time.time` gives from 2023 to 2096
_METHODS = (types.FunctionType, staticmethod, classmethod, types.MethodType, property)


class Level(enum.IntEnum):
    TYPED = 0  # None, a short float, code, an array of one value
    WHOLE = 1  # a bool, a round or small integer, a word
    FINE = 2  # a number with many digits, a path, an id
    DRAWN = 3  # many such numbers
    WEIGHTS = 4  # a parameter or a generator


@dataclasses.dataclass(slots=True, eq=False)
class Mark:
    text: str = ""  # empty if nothing is known. Of a string, only a digest.
    shape: str = ""
    kind: str = ""
    level: int = Level.TYPED
    parts: "dict[str, Mark] | None" = None  # of a dict or a plain object
    words: str = ""  # of a row of strings: a digest that ignores their order
    # These are not stored.
    key: Any = None
    value: Any = None
    count: int = 1  # of the marks in it
    length: int | None = None  # of a row
    objects: dict[int, object] | None = None  # of an attribute: those in it, by id
    shown: str = ""
    has_code: bool = False
    stored: str = ""

    def at(self, tokens: Iterable[str]) -> "Mark | None":
        """Returns the mark of a part, at any depth, if there is one."""
        found: Mark | None = self
        for token in tokens:
            found = (found.parts or {}).get(token) if found else None
        return found


_ROWS = (list, tuple, deque, set, frozenset)
# A path, a time of day, or six hexadecimal digits.
_ID = re.compile(r"[/\\]|\d\d:\d\d|(?=[a-f]*\d)[0-9a-f]{6}")
_SAMPLED = 64
_WIDEST = 200


def of(name: str, value: object, foreign: Collection[int] = ()) -> Mark:
    """Marks an attribute, once for all that hold its value."""
    return sharing.current().once(("mark", name), value, lambda: Marker(foreign).mark(name, value))


def level_of_text(text: str) -> Level:
    return Level.FINE if _ID.search(text) else Level.WHOLE


def kind_of(value: Any) -> str:
    if issubclass(type(value), np.ndarray | torch.Tensor):
        return f"{type(value).__name__} of {value.dtype}"
    return "dict" if issubclass(type(value), dict) else type(value).__name__


def shown(name: object, value: Any, known: credentials.Known) -> str:
    """Returns a value as the log prints it."""
    try:
        return _shown(name, value, known)
    except Exception:  # the user's object may refuse to be looked at
        return f"a {type(value).__name__}"


def _shown(name: object, value: Any, known: credentials.Known) -> str:
    kind = type(value)
    if credentials.is_secret(name, value, known):
        return credentials.HIDDEN
    if kind in PLAIN or issubclass(kind, enum.Enum):
        return repr(value)[:_WIDEST]
    if issubclass(kind, np.generic):
        return str(value)
    if issubclass(kind, np.ndarray | torch.Tensor):
        is_small = _is_readable(value) and np.prod(value.shape) <= 8
        return str(value.tolist()) if is_small else f"an array of {_shape(value)}"
    if issubclass(kind, (dict, *_ROWS)):
        is_short = kind in (dict, list, tuple) and len(value) <= _SAMPLED
        if is_short and all(type(item) in PLAIN for _, item in children(value) or ()):
            return repr(credentials.without(value, secrets=known))[:_WIDEST]
        return f"a {kind.__name__} of {len(value)}"
    return value.__name__ if issubclass(kind, data.CODE) else f"a {kind.__name__}"


def dumps(mark: Mark, with_parts: bool = True) -> str:
    def row(each: Mark) -> list[object]:
        parts, words = each.parts if with_parts else None, [each.words] if each.words else []
        return [each.text, each.shape, each.kind, each.level, parts, *words]

    if not with_parts:
        return json.dumps(row(mark))
    mark.stored = mark.stored or credentials.masked(json.dumps(mark, default=row))
    return mark.stored


def loads(stored: str) -> Mark:
    def mark(text: str, shape: str, kind: str, level: int, parts: Any, words: str = "") -> Mark:
        inner = None if parts is None else {key: mark(*row) for key, row in parts.items()}
        return Mark(text, shape, kind, level, inner, words)

    return mark(*json.loads(stored))


class Marker:
    """Marks one value. It stays out of the objects whose ids are `foreign`."""

    def __init__(self, foreign: Collection[int] = (), most: int = sys.maxsize) -> None:
        self.foreign, self.left = foreign, most
        self.known = credentials.known()
        self._seen: dict[int, object] = {}
        self._small: dict[int, Mark] = {}  # by id. Marking a large one again may never end.

    def mark(self, name: object, value: Any, depth: int = 0, is_shown: bool = True) -> Mark:
        self.left -= 1
        if id(value) in self._small:
            return dataclasses.replace(self._small[id(value)], key=name)
        try:
            found = self._mark(name, value, depth)
        except Exception:  # as in `shown`
            found = Mark()
        found.shown = shown(name, value, self.known) if is_shown else ""
        found.key, found.value, found.kind = name, value, kind_of(value)
        if id(value) in self._seen and found.text and found.count <= _SAMPLED and is_shown:
            self._small[id(value)] = found
        found.objects = None if depth else self._seen
        return found

    def _mark(self, name: object, value: Any, depth: int) -> Mark:
        kind = type(value)
        if credentials.is_secret(name, value, self.known):
            return Mark()
        if type(name) is str and name == "_np_random_seed":
            return Mark()  # Gymnasium's, which it draws anew if a `reset` ignores its seed
        if kind in PLAIN or issubclass(kind, np.generic):
            return _of_scalar(value)
        if issubclass(kind, enum.Enum | gym.Space):
            return Mark(_digest(value.name if isinstance(value, enum.Enum) else repr(value)))
        if issubclass(kind, np.ndarray | torch.Tensor) and not data.is_foreign(value):
            return self._of_array(value, depth)
        if issubclass(kind, bytes | bytearray):
            return Mark(_digest(value), level=Level.DRAWN)
        if depth > data.DEEPEST or self.left < 0 or id(value) in self.foreign:
            return Mark()
        if issubclass(kind, data.CODE):
            return self._of_code(value, depth)
        if data.is_foreign(value) or id(value) in self._seen:
            return Mark()
        if not issubclass(kind, tuple | frozenset):
            self._seen[id(value)] = value
        if (parts := data.parts_of(value)) is not None:
            return self._of_parts(value, parts, depth)
        if issubclass(kind, _ROWS):
            (found := self._of_row(value, depth)).length = len(value)
            return found
        return self._of_other(value, depth)

    def _of_parts(self, value: object, parts: data.Parts, depth: int) -> Mark:
        inner = {name: self.mark(key, item, depth + 1) for name, (key, item) in parts.items()}
        found = _joined(inner.values(), sorted(f"{k}={m.text}{m.shape}" for k, m in inner.items()))
        found.parts, found.count = inner, 1 + sum(each.count for each in inner.values())
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            found.shape = str(shapes_of(value))
        return found

    def _of_row(self, row: Any, depth: int) -> Mark:
        items, is_set = list(row), isinstance(row, set | frozenset)
        if len(items) > _SAMPLED and all(type(each) in (int, float, bool) for each in items):
            found = _joined(map(_of_scalar, items[:_SAMPLED]), sorted(items) if is_set else items)
        else:
            inner = [self.mark("", each, depth + 1, is_shown=False) for each in items]
            texts = [each.text + each.shape for each in inner]
            found = _joined(inner, sorted(texts) if is_set else texts)
            if len(items) > 1 and not is_set and all(type(each) is str for each in items):
                found.words = _digest(repr(sorted(texts)))
        if isinstance(row, deque | list):
            found.shape = repr(row.maxlen if isinstance(row, deque) else len(items))
        return found

    def _of_array(self, array: Any, depth: int) -> Mark:
        self._seen[id(array)] = array
        if not _is_readable(array):
            return Mark(shape=_shape(array))
        if array.dtype == object:
            return self._of_row(array.tolist(), depth)
        text = f"{array.dtype}{data.digest_of_array(array).hex()}"
        if isinstance(array, torch.nn.Parameter):
            return Mark(text, _shape(array), level=Level.WEIGHTS)
        flat = array.detach().reshape(-1) if torch.is_tensor(array) else array.flat
        sample = flat[:: max(1, len(flat) // _SAMPLED)]
        values, digits = sample.tolist(), 8 if array.dtype.itemsize > 4 else 4
        if len(values) == len(flat) <= _SAMPLED and len(set(map(repr, values))) == 1:
            text = repr(values[0])
        if not all(_is_short(each, digits) for each in values if isinstance(each, float)):
            return Mark(text, _shape(array), level=Level.DRAWN)
        has_fraction = any(isinstance(each, float) and each % 1 for each in values)
        is_typed = has_fraction or len(set(values)) == 1 < len(values) or not any(values)
        return Mark(text, _shape(array), level=Level.TYPED if is_typed else Level.WHOLE)

    def _of_code(self, code: Any, depth: int) -> Mark:
        """Marks code that has a name by that alone, since a restore finds it by that name."""
        name = getattr(code, "__qualname__", code.__name__)
        found = Mark(_digest(name))
        if isinstance(code, types.FunctionType) and "<" in name and id(code) not in self._seen:
            self._seen[id(code)] = code
            cells = bytecode.closure_of(code).values()
            words = sorted(bytecode.words_in([code.__code__]))
            found = self._of_row([code.__name__, words, code.__defaults__, *cells], depth)
            found.shape = ""
            found.level = Level.TYPED if found.level == Level.WHOLE else found.level
        found.has_code = True
        return found

    def _of_other(self, value: Any, depth: int) -> Mark:
        """Marks an object by what its pickle would hold, and a generator by where it stands."""
        if isinstance(value, types.GeneratorType):
            frame = value.gi_frame
            state = [frame.f_lasti, *frame.f_locals.values()] if frame else []
        elif isinstance(value, dict):
            state = list(value.items())
        elif isinstance(value, torch.Generator):
            state = [value.get_state()]
        else:
            reduce = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))
            state = [reduced] if isinstance(reduced := reduce(value), str) else list(reduced[1:3])
        found = self._of_row(state, depth)
        found.shape, found.has_code = "", found.has_code and callable(value)
        if isinstance(value, GENERATORS):
            found.level = Level.WEIGHTS
        return found


def _of_scalar(value: Any) -> Mark:
    if isinstance(value, str):
        return Mark(_digest(value), level=level_of_text(value))
    if isinstance(value, float | np.floating):
        is_short = _is_short(float(value), 8 if isinstance(value, float) else 4)
        return Mark(str(value), level=Level.TYPED if is_short else Level.FINE)
    if value is None:
        return Mark("None")
    text = str(value) if not isinstance(value, int) or value.bit_length() < 999 else hex(value)
    return Mark(text, level=Level.WHOLE if len(text.rstrip("0")) < 6 else Level.FINE)


def _is_short(number: float, digits: int) -> bool:
    """Tells whether a number has few digits. A narrow float need only be near such a one."""
    gap = abs(float(f"{number:.{digits}g}") - number)
    return not gap > (0 if digits > 4 else abs(number) * 1e-7)


def _joined(inner: Iterable[Mark], texts: object) -> Mark:
    inner = list(inner)
    levels = [each.level for each in inner]
    level = max([*levels, Level.DRAWN if levels.count(Level.FINE) > 1 else Level.TYPED])
    return Mark(_digest(repr(texts)), level=level, has_code=any(each.has_code for each in inner))


def _digest(content: str | bytes | bytearray) -> str:
    raw = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return f"#{xxhash.xxh3_64_hexdigest(raw)}"


def _shape(array: Any) -> str:
    return "" if torch.nn.parameter.is_lazy(array) else str(list(array.shape))


def _is_readable(array: Any) -> bool:
    if not torch.is_tensor(array):
        return not data.is_fixed(array)
    return not (torch.nn.parameter.is_lazy(array) or array.is_meta) and not array.is_sparse


# The script: the code of a class or a function, and what that reads


class Script(NamedTuple):
    """The digests of the part of the user's script that makes an object."""

    code: str = ""
    inputs: str = ""  # the globals, closures, defaults and class attributes that the code names


def script_of(root: object) -> Script:
    """Returns the digests of a class or a function."""
    return sharing.current().once("script", root, lambda: _digests(root))


def _digests(root: object) -> Script:
    codes, inputs = set[str](), list[str]()
    pending: list[tuple[str, Any]] = [("", root)]
    seen = set[int]()
    for name, value in pending:
        if not issubclass(type(value), (type, functools.partial, *_METHODS)):
            mark = functools.partial(_text_of_input, name, value)
            inputs.append(f"{name}={sharing.current().once(('input', name), value, mark)}")
        elif id(value) not in seen:
            seen.add(id(value))
            pending += _named_by(value)
            if isinstance(value, types.FunctionType) and is_users_code(home_of(value)):
                codes.update(map(_text_of_code, bytecode.codes_in(value)))
    code, read = (xxhash.xxh3_64_hexdigest(ascii(sorted(x)).encode()) for x in (codes, inputs))
    return Script(f"{bytecode.PYTHON} {code}", read)


def _named_by(code: Any) -> Iterator[tuple[str, object]]:
    if isinstance(code, type):
        for cls in scopes.users_classes(code):
            yield from scopes.class_data(cls).items()
            yield from (item for item in vars(cls).items() if issubclass(type(item[1]), _METHODS))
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


class _InputMarker(Marker):
    """Passes over a clock's reading, which would make the script another one in each process."""

    def _mark(self, name: object, value: Any, depth: int) -> Mark:
        return Mark("clock") if _is_clock_reading(value) else super()._mark(name, value, depth)


def _is_clock_reading(value: object) -> bool:
    """Tells whether it is a time to the microsecond, as nobody types one but for a day's end."""
    if type(value) is datetime.datetime:
        return value.microsecond % 1000 not in (0, 999)
    return type(value) is float and _EARLIEST < value < _LATEST and round(value, 3) != value


def _text_of_input(name: str, value: object) -> str:
    return _InputMarker(most=_MOST_OF_INPUT).mark(name, value).text


def _text_of_code(code: types.CodeType) -> str:
    instructions, constants, names = bytecode.parts_of(code)
    own = [each for each in constants if not isinstance(each, types.CodeType)]
    ordered = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in own]
    return repr([instructions, ordered, names])
