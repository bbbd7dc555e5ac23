"""Stores many like objects, such as a replay buffer's, as a few large arrays.

Pickle visits each of a buffer's million small objects. Here all values that play one role form a
column, and a column is handled by one call that runs in C. A column is a tuple that starts with
its kind. Objects shared between rows come back as equal, separate ones.
"""

import contextlib
import functools
import gc
import marshal
import operator
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import accumulate, chain, groupby, pairwise, repeat
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np

from rllib_ckpt.state.tree import PLAIN, children, slot_names

Column = tuple[Any, ...]
# What to do with a class: "fields" splits its objects by attribute, "shared" stores one object
# for all of the column that are alike, and None leaves them to pickle.
Treatment = Callable[[type], str | None]

# Joining arrays copies them. Pickle writes one of this many bytes from where it lies.
_LARGE_ARRAY = 1 << 16
_LARGEST_COPY = 1 << 25
_STRETCH = 1024  # values


def encode(value: Any, treatment: Treatment) -> Column:
    """Returns `value` as a column, which shares the memory of large arrays."""
    return encode_apart(value, treatment, ())[0]


def encode_apart(
    value: Any, treatment: Treatment, keys: Collection[str]
) -> tuple[Column, list[Column]]:
    """Returns the column, and apart from it those of the attributes and dict keys in `keys`."""
    encoder = _Encoder(treatment, keys)
    return encoder.column([value]), encoder.apart


def decode(column: Column, apart: Sequence[Column] = ()) -> Any:
    with no_collection():
        return _values(column, apart)[0]


class _Encoder:
    def __init__(self, treatment: Treatment, keys_apart: Collection[str]) -> None:
        self.treatment, self.keys_apart = treatment, keys_apart
        self.apart: list[Column] = []

    def column(self, values: Sequence[Any]) -> Column:
        """Stores a stretch of unused priorities, or of free slots, as its rule."""
        if len(values) < 2 * _STRETCH or type(values[0]) not in (int, float):
            return self._column(values)
        parts: list[Column] = []
        values, end = values if type(values) is list else list(values), 0
        for rule, stretches in groupby(_rules(values)):
            start, end = end, min(end + _STRETCH * len(list(stretches)), len(values))
            if rule is None:
                parts.append(self._column(values[start:end]))
            else:
                parts.append((rule[0], values[start], end - start))
        return ("joined", parts) if len(parts) > 1 else parts[0]

    def _column(self, values: Sequence[Any]) -> Column:
        kinds = set(map(type, values))
        if kinds <= PLAIN:  # pickle is already quick with these
            return ("values", values if type(values) is list else list(values))
        if len(kinds) > 1:
            return self._split(values, list(map(type, values)), self._column)
        (kind,) = kinds
        if kind is np.ndarray:
            return self._arrays(values)
        if issubclass(kind, np.number | np.bool_):
            return ("scalars", np.fromiter(values, kind, len(values)))
        if kind is set:  # mostly a few, over and over
            frozen = list(map(frozenset, values))
            return ("sets", self._split(frozen, frozen, _repeated_set))
        if kind in (list, tuple):
            return self._sequences(values, kind)
        if kind is deque:
            return ("deques", self._sequences(values, list), [v.maxlen for v in values])
        if kind is dict:
            return self._dicts(values)
        if (treatment := self.treatment(kind)) == "fields":
            return self._objects(values, kind)
        if treatment == "shared":
            distinct = {id(value): value for value in values}
            contents = {key: _content(value) for key, value in distinct.items()}
            keys = [contents[id(value)] for value in values]
            return self._split(values, keys, lambda part: ("repeat", part[0], len(part)))
        return ("values", list(values))

    def _split(self, values: Sequence[Any], keys: list[Any], each: Callable[..., Column]) -> Column:
        """Makes one column for each distinct key."""
        if _all_equal(keys):
            return each(values)
        distinct = {key: code for code, key in enumerate(dict.fromkeys(keys))}
        codes = np.fromiter(map(distinct.__getitem__, keys), np.int32, len(keys))
        rows = np.fromiter(values, object, len(values))
        return ("mixed", codes, [each(rows[codes == code].tolist()) for code in distinct.values()])

    def _arrays(self, values: Sequence[np.ndarray]) -> Column:
        def joined(part: Sequence[np.ndarray]) -> Column:
            size = sum(map(attrgetter("nbytes"), part))
            if part[0].ndim == 0 or size >= min(_LARGE_ARRAY * len(part), _LARGEST_COPY):
                return ("values", list(part))
            return ("arrays", np.concatenate(part), _lengths(part))

        first, dtypes = values[0], list(map(attrgetter("dtype"), values))
        shapes = map(attrgetter("shape"), values)
        if _all_equal(dtypes) and countOf(shapes, first.shape) == len(values):
            if first.ndim and 0 < first.nbytes <= 256 and first.dtype.kind in "biuf":
                data = bytearray().join(map(np.ndarray.tobytes, values))  # quicker for tiny ones
                flat = np.frombuffer(data, first.dtype).reshape(-1, *first.shape[1:])
                return ("arrays", flat, (len(first), len(values)))
            return joined(values)
        return self._split(values, [(v.dtype, v.shape[1:], v.ndim) for v in values], joined)

    def _sequences(self, values: Sequence[Any], kind: type) -> Column:
        lengths = _lengths(values)
        if kind is tuple and isinstance(lengths, tuple) and 0 < lengths[0] <= 8:
            parts = (list(map(itemgetter(i), values)) for i in range(lengths[0]))
            return ("tuples", [self.column(part) for part in parts])
        flat = values[0] if len(values) == 1 and kind is list else list(chain.from_iterable(values))
        return ("sequences", kind.__name__, self.column(flat), lengths)

    def _dicts(self, values: Sequence[dict[Any, Any]]) -> Column:
        """Takes subclasses too, and avoids their own item access."""

        def by_key(part: Sequence[dict[Any, Any]]) -> Column:
            keys = list(part[0])
            flat = list(chain.from_iterable(map(dict.values, part)))
            columns = [self.column(flat[i :: len(keys)]) for i in range(len(keys))]
            for position, key in enumerate(keys):
                if key in self.keys_apart:
                    self.apart.append(columns[position])
                    columns[position] = ("apart", len(self.apart) - 1)
            return ("dicts", keys, columns, len(part))

        longest = max(map(dict.__len__, values))
        if longest == 0:
            return ("dicts", [], [], len(values))
        if longest > 64:  # a table, not a record
            keys, items = [list(v) for v in values], [list(dict.values(v)) for v in values]
            return ("tables", self._sequences(keys, list), self._sequences(items, list))
        return self._split(values, list(map(tuple, map(dict.keys, values))), by_key)

    def _objects(self, values: Sequence[Any], kind: type) -> Column:
        slots = {}
        for name in slot_names(kind):
            try:
                column = list(map(attrgetter(name), values))
            except AttributeError:
                if any(map(hasattr, values, repeat(name))):
                    return ("values", list(values))
                continue  # a slot that the class never fills
            slots[name] = self.column(column)
        fields = self._dicts(list(map(vars, values))) if hasattr(values[0], "__dict__") else None
        items = self._dicts(values) if issubclass(kind, dict) else None
        return ("objects", kind, len(values), slots, fields, items)


def _rules(values: list[Any]) -> Iterator[tuple[str, object] | None]:
    """Yields for each stretch whether it repeats a float or counts up, and from what."""
    for start in range(0, len(values), _STRETCH):
        part = values[start : start + _STRETCH]
        rule: tuple[str, object] | None = None
        first, last = part[0], part[-1]
        if type(first) is type(last) is float and first == last:
            # Unlike `==`, marshal tells 0.0 from 0 and -0.0. It refuses any other object.
            with contextlib.suppress(ValueError):
                if marshal.dumps(part, 2) == _filled(bits := marshal.dumps(first, 2), len(part)):
                    rule = "repeat", bits
        elif type(first) is type(last) is int and last - first == len(part) - 1:
            counts = set(map(type, part)) == {int} and part == list(range(first, last + 1))
            rule = ("count", first - start) if counts else None
        yield rule


@functools.lru_cache(maxsize=8)
def _filled(bits: bytes, count: int) -> bytes:
    return marshal.dumps([marshal.loads(bits)] * count, 2)


def _repeated_set(equal: Sequence[frozenset[Any]]) -> Column:
    """Sorts a set of texts, whose own order is another in each process."""
    is_text = all(type(item) is str for item in equal[0])
    return ("repeat", sorted(equal[0]) if is_text else equal[0], len(equal))


def _content(value: Any) -> Hashable:
    """Returns a key that is equal for objects of equal attributes, but for a space's generator."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if not callable(value) and (items := children(value, objects=True)) is not None:
        parts = ((key, _content(item)) for key, item in items if key != "_np_random")
        return type(value).__qualname__, *parts
    return value if isinstance(value, Hashable) else repr(value)


def _lengths(values: Sequence[Any]) -> tuple[int, int] | list[int]:
    """Returns each length, or the one length and the count."""
    lengths = list(map(len, values))
    return (lengths[0], len(lengths)) if _all_equal(lengths) else lengths


def _all_equal(values: list[Any]) -> bool:
    return values.count(values[0]) == len(values)


def _cut(flat: Any, lengths: tuple[int, int] | list[int]) -> list[Any]:
    if isinstance(lengths, tuple):
        if isinstance(flat, np.ndarray):
            return list(flat.reshape(lengths[1], lengths[0], *flat.shape[1:]))
        if lengths[1] == 1:  # a copy of millions of priorities would take long
            return [flat]
        lengths = [lengths[0]] * lengths[1]
    return [flat[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _values(column: Column, apart: Sequence[Column]) -> list[Any]:
    values = functools.partial(_values, apart=apart)
    match column:
        case ("values", given):
            return given
        case ("apart", position):
            return values(apart[position])
        case ("repeat", value, count):
            return [value] * count
        case ("count", first, count):
            return list(range(first, first + count))
        case ("joined", parts):
            return functools.reduce(operator.iadd, map(values, parts), [])
        case ("scalars", array):
            return list(array)
        case ("arrays", array, lengths):
            return _cut(array, lengths)
        case ("mixed", codes, parts):
            rows = np.empty(len(codes), object)
            for code, part in enumerate(map(values, parts)):
                rows[codes == code] = np.fromiter(part, object, len(part))
            return rows.tolist()
        case ("tuples", parts):
            return list(zip(*map(values, parts), strict=True))
        case ("sequences", kind, flat, lengths):
            lists = _cut(values(flat), lengths)
            return lists if kind == "list" else list(map(tuple, lists))
        case ("sets", frozen):
            return list(map(set, values(frozen)))
        case ("deques", lists, limits):
            return list(map(deque, values(lists), limits))
        case ("dicts", keys, parts, count):
            # Filling copies of one dict is quicker than growing each.
            dicts = list(map(dict.copy, repeat(dict.fromkeys(keys), count)))
            for key, part in zip(keys, parts, strict=True):
                _each(dict.__setitem__, dicts, repeat(key), values(part))
            return dicts
        case ("tables", keys, items):
            return list(map(dict, map(zip, values(keys), values(items))))
        case ("objects", kind, count, slots, fields, items):
            objects = list(map(kind.__new__, repeat(kind, count)))
            for name, part in slots.items():
                _each(setattr, objects, repeat(name), values(part))
            if fields:
                _each(setattr, objects, repeat("__dict__"), values(fields))
            if items:
                _each(dict.update, objects, values(items))
            return objects
    raise ValueError(f"unknown kind of column: {column[0]!r}")


def _each(function: Callable[..., Any], *arguments: Any) -> None:
    deque(map(function, *arguments), maxlen=0)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Pauses the collector, which would scan the growing heap again and again, and find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
