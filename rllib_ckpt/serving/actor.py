"""What `load_policy` and the exporter need from either API stack."""

from typing import Any, Protocol

import numpy as np
from gymnasium import Space

from rllib_ckpt.errors import UsageError

Details = dict[str, np.ndarray]  # each with one row per episode


class NoInfo(dict[Any, Any]):
    """For an `info` that was not given. An empty one would let a connector go on without it."""

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: object, default: object = None) -> Any:
        raise UsageError(
            f"This policy reads {key!r} from the env's info. Pass the one that came with the "
            "observation as info=..., which may be empty."
        )

    get = __contains__ = __getitem__


class Actor(Protocol):
    """RLlib's connectors around a network, playing one episode per row."""

    observation_space: Space  # the env's
    action_space: Space
    network: Any
    takes_reward: bool  # whether an action depends on the last reward
    remembers: bool  # whether an action can depend on earlier steps
    has_users_code: bool  # in its network or its connectors

    def step(
        self,
        observations: list[Any],
        rewards: list[float],
        explore: bool,
        details: bool = False,
        infos: list[Any] | None = None,
    ) -> tuple[list[Any], Details]:
        """Each row's action for the env, and the details, which are empty unless asked for.

        The first reward of an episode is not used.
        """

    def reset(self, row: int) -> None:
        """Forget the row's episode."""
