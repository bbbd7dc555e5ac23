"""From what the caller passes to the observations that the policy saw in training."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tree
from gymnasium import Space, spaces

from rllib_ckpt.errors import UsageError
from rllib_ckpt.state.origins import is_a

ByAgent = dict[Hashable, Any]
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def conform(obs: Any, space: Any, where: str = "obs") -> Any:
    """Returns a copy of `obs` with the types that a vector env would give it, or refuses it."""
    if isinstance(space, _ARRAYS):
        return _array(obs, space, where)
    if isinstance(space, spaces.Dict):
        if not isinstance(obs, Mapping) or obs.keys() != space.spaces.keys():
            found = f"has the keys {list(obs)}" if isinstance(obs, Mapping) else _kind(obs)
            raise _wrong(where, found, f"a dict with the keys {list(space.spaces)}")
        # The old stack flattens an OrderedDict in its own order, and any other dict sorted.
        is_ordered = isinstance(obs, OrderedDict) and order_fits(space, obs)
        kind, keys = (OrderedDict, obs) if is_ordered else (dict, space.spaces)
        return kind((key, conform(obs[key], space[key], f"{where}[{key!r}]")) for key in keys)
    if isinstance(space, spaces.Tuple):
        if not isinstance(obs, tuple | list) or len(obs) != len(space):
            found = f"has {len(obs)} items" if isinstance(obs, tuple | list) else _kind(obs)
            raise _wrong(where, found, f"a tuple of {len(space)}")
        return tuple(conform(obs[i], sub, f"{where}[{i}]") for i, sub in enumerate(space))
    if is_a(space, "Repeated"):
        if not isinstance(obs, list | np.ndarray) or len(obs) > space.max_len:
            raise _wrong(where, f"is {obs!r:.60}", f"a list of at most {space.max_len}")
        return [conform(item, space.child_space, f"{where}[{i}]") for i, item in enumerate(obs)]
    return obs


def require_finite(obs: Any) -> None:
    """Refuses an infinity, about which only code of the user's might do something."""
    if any(np.isinf(leaf).any() for leaf in tree.flatten(obs) if isinstance(leaf, np.ndarray)):
        raise _wrong("obs", "holds an infinity", "finite numbers")


def split(batch: Any) -> list[Any]:
    """Returns the single observations in a list of them, or in what a vector env returns."""
    if isinstance(batch, Mapping | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        columns = list(map(split, parts))
        if len(sizes := {len(column) for column in columns}) != 1:
            raise _wrong("obs", f"has parts with {sorted(sizes)} rows", "one row per episode")
        rows = zip(*columns, strict=True)
        if isinstance(batch, tuple):
            return list(rows)
        kind = OrderedDict if isinstance(batch, OrderedDict) else dict
        return [kind(zip(batch, row, strict=True)) for row in rows]
    if not (isinstance(batch, list) or np.ndim(batch)) or not len(batch):
        raise _wrong("obs", "has no rows", "one row per episode")
    return list(batch)


def stacked(rows: list[Any]) -> Any:
    """Returns single observations or actions as one batch, as a vector env has them."""
    return tree.map_structure(lambda *each: np.array(each), *rows)


def split_info(info: dict[str, Any], size: int) -> list[dict[str, Any]]:
    """Splits a vector env's info, which has a column for each key, and a mask under `_key`."""
    rows: list[dict[str, Any]] = [{} for _ in range(size)]
    for key, column in info.items():
        if str(key).startswith("_") and str(key)[1:] in info:
            continue
        values = split_info(column, size) if isinstance(column, dict) else column
        if not isinstance(values, list | tuple | np.ndarray) or len(values) != size:
            raise _wrong(f"info[{key!r}]", f"is {column!r:.60}", "one value per row")
        for row in np.flatnonzero(info.get(f"_{key}", [True] * size)):
            rows[row][key] = values[row]
    return rows


def _array(obs: Any, space: Space, where: str) -> Any:
    try:
        array = np.asarray(obs.detach().cpu() if hasattr(obs, "detach") else obs)
    except ValueError:  # rows of unequal length
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise _wrong(where, _kind(obs), f"numbers of shape {space.shape}")
    if array.shape != space.shape:
        hint = " For a batch, use act_batch." if array.shape[1:] == space.shape else ""
        raise _wrong(where, f"has shape {array.shape}", f"shape {space.shape}", hint)
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise _wrong(where, "holds NaN", "numbers")
    result = array.astype(space.dtype)
    # A value outside a Box is only unusual, but one-hot encoding would wrap around.
    if not isinstance(space, spaces.Box) and not (space.contains(result) and (result == obs).all()):
        raise _wrong(where, f"is {array}", f"a value of {space}")
    return result if isinstance(space, spaces.Box) else result[()]


def _kind(obs: Any) -> str:
    if isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict):
        return "is a tuple (all that env.reset() returned?)"
    return f"is a {type(obs).__name__}"


def _wrong(where: str, found: str, expected: str, hint: str = "") -> UsageError:
    return UsageError(f"{where} {found}, but the policy takes {expected}.{hint}")


def order_fits(space: spaces.Dict, keys: Iterable[Any]) -> bool:
    return list(map(slot_of, space.values())) == [slot_of(space[key]) for key in keys]


def slot_of(space: Space) -> tuple[bool, int | None]:
    """Returns what two spaces must share for one's preprocessor to take the other's values."""
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete), flat_size(space)


def flat_size(space: Any) -> int | None:
    try:
        return spaces.flatdim(space)
    except (NotImplementedError, ValueError):  # an unknown space, or one of no fixed size
        return None


def leaves(space: Space) -> Any:
    """Returns the space as dicts and tuples of its parts."""
    if isinstance(space, spaces.Dict):
        return {key: leaves(part) for key, part in space.items()}
    return tuple(map(leaves, space)) if isinstance(space, spaces.Tuple) else space


def choices(space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    """Returns how many values each part of the space has."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)


class Step(NamedTuple):
    """What a multi-agent env has returned. A reset has only the observations and the infos."""

    observations: ByAgent
    rewards: ByAgent
    terminateds: ByAgent
    truncateds: ByAgent
    infos: ByAgent
