"""The order of a Dict's keys in the observations that an old-stack policy saw in training.

The old stack pairs the values with the subspaces by position: an OrderedDict's as they come, and
any other's sorted. So the order is the env's, and JSON or inputs by name do not show it.
"""

from collections import OrderedDict
from typing import Any

from gymnasium import Space, spaces
from ray.rllib.utils.spaces.repeated import Repeated

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.mapping import key_order
from rllib_ckpt.serving.observations import slot_of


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


def outline(space: Space, kind: type[dict] = dict) -> Any:
    """Returns an observation without its values, whose dicts are of that `kind`."""
    if isinstance(space, spaces.Dict):
        return kind((key, outline(part, kind)) for key, part in space.items())
    if isinstance(space, spaces.Tuple):
        return [outline(part, kind) for part in space]
    return outline(space.child_space, kind) if isinstance(space, Repeated) else None


def _is_ambiguous(space: Space) -> bool:
    """Tells whether another order than the space's own would have trained too."""
    if isinstance(space, spaces.Dict):
        parts = list(space.values())
        return len(set(map(slot_of, parts))) < len(parts) or any(map(_is_ambiguous, parts))
    if isinstance(space, Repeated):
        return _is_ambiguous(space.child_space)
    return isinstance(space, spaces.Tuple) and any(map(_is_ambiguous, space))
