"""gymnasium spaces from the forms in which gym, gymnasium and RLlib have saved them."""

import collections
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ckpt.reading.files.records import Record, fields_of, name_of, short_name
from rllib_ckpt.reading.releases.view import unpack_array


def to_space(saved: Any) -> Any:
    """Returns the saved space, before any preprocessor, or a `Record` for an unknown kind."""
    fields = fields_of(saved)
    if "original_space" in fields:
        return to_space(fields["original_space"])
    if isinstance(saved, dict):  # RLlib's own form
        if not isinstance(saved["space"], str):
            return to_space(saved["space"])
        kind = saved["space"].title().replace("-", "").replace("_", "")
        other = Record(f"ray.rllib.utils.spaces.{kind}", (), saved)
        return _BUILDERS[kind](fields) if kind in _BUILDERS else other
    if name_of(saved).startswith(("gym.spaces.", "gymnasium.spaces.")):
        return _BUILDERS.get(short_name(saved), lambda _: saved)(fields)
    return saved


def is_space(value: Any) -> bool:
    """Whether `value` is the record of a space that `to_space` can rebuild."""
    return (
        isinstance(value, Record)
        and value.name.startswith(("gym.spaces.", "gymnasium.spaces."))
        and value.args is not None
        and short_name(value) in _BUILDERS
    )


def _box(fields: dict) -> spaces.Box:
    low, high = unpack_array(fields["low"]), unpack_array(fields["high"])
    kind: Any = np.dtype(fields.get("dtype", low.dtype))
    return spaces.Box(low.astype(kind), high.astype(kind), low.shape, kind)


def _multi_discrete(fields: dict) -> spaces.MultiDiscrete:
    nvec = unpack_array(fields["nvec"])
    return spaces.MultiDiscrete(nvec, fields.get("dtype", nvec.dtype), start=fields.get("start"))


def _parts(kind: type, fields: dict) -> Any:
    saved = fields["spaces"]
    if kind is spaces.Tuple:
        parts: Any = [to_space(part) for part in saved]
    else:  # an OrderedDict, since gymnasium would sort the keys of a plain one
        parts = collections.OrderedDict((key, to_space(part)) for key, part in saved.items())
    values = parts if kind is spaces.Tuple else parts.values()
    if all(isinstance(part, spaces.Space) for part in values):
        return kind(parts)
    return Record(name_of(kind), (), {"spaces": parts})


_BUILDERS = {
    "Box": _box,
    "Discrete": lambda fields: spaces.Discrete(fields["n"], start=fields.get("start", 0)),
    "MultiDiscrete": _multi_discrete,
    "MultiBinary": lambda fields: spaces.MultiBinary(fields["n"]),
    "Tuple": lambda fields: _parts(spaces.Tuple, fields),
    "Dict": lambda fields: _parts(spaces.Dict, fields),
}
