"""The order in which the old stack joined the values of a Dict observation.

It pairs them with the subspaces by position: an OrderedDict's as they come, and any other's sorted.
So the order is the env's, and JSON or inputs by name do not show it.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from gymnasium import Space, spaces
from ray.rllib.utils.spaces.repeated import Repeated

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.sampled import key_order


class KeyOrder:
    """Of one policy's observations. With `from_env`, a plain dict is known to be the env's own."""

    def __init__(
        self, checkpoint: Checkpoint, policy_id: str, space: Space, from_env: bool
    ) -> None:
        self._folder = str(checkpoint.folder)
        self._sorted, self._listed = (key_order(_outline(space, k)) for k in (dict, OrderedDict))
        self._known = checkpoint.config.get("key_order") or self._recorded(checkpoint, policy_id)
        if self._known:
            self._known = list(map(str, self._known))
            if sorted(self._known) != sorted(self._sorted):
                raise UsageError(f"key_order is {self._known}, and the keys are {self._sorted}.")
        elif not _is_ambiguous(space):
            self._known = self._listed
        self._from_env = from_env

    def applied(self, obs: Any, prefix: str = "") -> Any:
        """`obs` with an OrderedDict for each of its dicts."""
        if isinstance(obs, tuple | list):
            return type(obs)(self.applied(item, prefix) for item in obs)
        if not isinstance(obs, dict):
            return obs
        keys = list(obs)
        if self._known or not isinstance(obs, OrderedDict):
            order = self._known or (self._sorted if self._from_env else self._refuse())
            keys.sort(key=lambda key: order.index(f"{prefix}{key}"))
        return OrderedDict((key, self.applied(obs[key], f"{prefix}{key}.")) for key in keys)

    def _recorded(self, checkpoint: Checkpoint, policy_id: str) -> list[str]:
        """A league's new member has not played yet, and will see what the others do."""
        groups = checkpoint.extras["runners"] if checkpoint.extras else {}
        runners = groups.get("train", {}).values()
        seen = {key: order for each in runners for key, order in each.get("key_order", {}).items()}
        orders = [seen.get(policy_id, []), *seen.values()]
        return next((order for order in orders if sorted(order) == sorted(self._sorted)), [])

    def _refuse(self) -> list[str]:
        raise UsageError(
            f"{self._folder} does not record in which order the policy saw the keys of its "
            f"observations. Pass config={{'key_order': {self._sorted}}} if the env returned a "
            "plain dict, or else the keys in the order of its OrderedDict "
            "(--config key_order=[...] on the command line)."
        )


def order_fits(space: spaces.Dict, keys: Iterable[Any]) -> bool:
    return list(map(_slot, space.values())) == [_slot(space[key]) for key in keys]


def _slot(space: Space) -> tuple[bool, int]:
    """The preprocessor for one space takes the values of another that has the same."""
    is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    try:
        return is_index, spaces.flatdim(space)
    except (NotImplementedError, ValueError):  # it has no fixed size
        return is_index, -1


def _is_ambiguous(space: Space) -> bool:
    """Whether another order than the space's own would have trained too."""
    if isinstance(space, spaces.Dict):
        parts = list(space.values())
        return len(set(map(_slot, parts))) < len(parts) or any(map(_is_ambiguous, parts))
    if isinstance(space, Repeated):
        return _is_ambiguous(space.child_space)
    return isinstance(space, spaces.Tuple) and any(map(_is_ambiguous, space))


def _outline(space: Space, kind: type[dict]) -> Any:
    """An observation without its values."""
    if isinstance(space, spaces.Dict):
        return kind((key, _outline(part, kind)) for key, part in space.items())
    if isinstance(space, spaces.Tuple):
        return [_outline(part, kind) for part in space]
    return _outline(space.child_space, kind) if isinstance(space, Repeated) else None
