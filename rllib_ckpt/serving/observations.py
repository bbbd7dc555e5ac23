"""From what the caller passes to the observations that the policy saw in training.

That includes the order of a Dict's keys. The old stack pairs the values with the subspaces by
position: an OrderedDict's as they come, and any other's sorted. So the order is the env's, and JSON
or inputs by name do not show it.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.spaces.repeated import Repeated

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.mapping import key_order

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def conform(obs: Any, space: Space, where: str = "obs") -> Any:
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
    if isinstance(space, Repeated):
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
        array = np.asarray(obs.detach().cpu() if isinstance(obs, torch.Tensor) else obs)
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


class KeyOrder:
    """The order in which an old-stack policy saw the keys of its observations.

    With `from_env`, a plain dict is known to be the env's own.
    """

    def __init__(
        self, checkpoint: Checkpoint, policy_id: str, space: Space, from_env: bool
    ) -> None:
        self._folder, self._from_env = str(checkpoint.folder), from_env
        self._sorted = key_order(outline(space))
        known = checkpoint.config.get("key_order") or self._recorded(checkpoint, policy_id)
        self._known = list(map(str, known))
        if known and sorted(self._known) != sorted(self._sorted):
            raise UsageError(f"key_order is {self._known}, and the keys are {self._sorted}.")
        if not known and not _is_ambiguous(space):
            self._known = key_order(outline(space, OrderedDict))

    def applied(self, obs: Any, prefix: str = "") -> Any:
        """Returns `obs` with an OrderedDict for each of its dicts."""
        if isinstance(obs, tuple | list):
            return type(obs)(self.applied(item, prefix) for item in obs)
        if not isinstance(obs, dict):
            return obs
        keys = list(obs)
        if self._known or not isinstance(obs, OrderedDict):
            if not (self._known or self._from_env):
                raise UsageError(
                    f"{self._folder} does not record in which order the policy saw the keys of its "
                    f"observations. Pass config={{'key_order': {self._sorted}}} if the env "
                    "returned a plain dict, or else the keys in the order of its OrderedDict "
                    "(--config key_order=[...] on the command line)."
                )
            order = self._known or self._sorted
            keys.sort(key=lambda key: order.index(f"{prefix}{key}"))
        return OrderedDict((key, self.applied(obs[key], f"{prefix}{key}.")) for key in keys)

    def _recorded(self, checkpoint: Checkpoint, policy_id: str) -> list[str]:
        """Returns the policy's order, or another's for a league's member that has not played."""
        groups = checkpoint.extras["runners"] if checkpoint.extras else {}
        runners = groups.get("train", {}).values()
        seen = {key: order for each in runners for key, order in each.get("key_order", {}).items()}
        orders = [seen.get(policy_id, []), *seen.values()]
        return next((order for order in orders if sorted(order) == sorted(self._sorted)), [])


def order_fits(space: spaces.Dict, keys: Iterable[Any]) -> bool:
    return list(map(_slot, space.values())) == [_slot(space[key]) for key in keys]


def outline(space: Space, kind: type[dict] = dict) -> Any:
    """Returns an observation without its values, whose dicts are of that `kind`."""
    if isinstance(space, spaces.Dict):
        return kind((key, outline(part, kind)) for key, part in space.items())
    if isinstance(space, spaces.Tuple):
        return [outline(part, kind) for part in space]
    return outline(space.child_space, kind) if isinstance(space, Repeated) else None


def _slot(space: Space) -> tuple[bool, int | None]:
    """Returns what two spaces must share for one's preprocessor to take the other's values."""
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete), flat_size(space)


def flat_size(space: Any) -> int | None:
    try:
        return spaces.flatdim(space)
    except (NotImplementedError, ValueError):  # an unknown space, or one of no fixed size
        return None


def _is_ambiguous(space: Space) -> bool:
    """Tells whether another order than the space's own would have trained too."""
    if isinstance(space, spaces.Dict):
        parts = list(space.values())
        return len(set(map(_slot, parts))) < len(parts) or any(map(_is_ambiguous, parts))
    if isinstance(space, Repeated):
        return _is_ambiguous(space.child_space)
    return isinstance(space, spaces.Tuple) and any(map(_is_ambiguous, space))
