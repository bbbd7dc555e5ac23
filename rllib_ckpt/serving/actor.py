"""What `load_policy` and the exporter need from either API stack."""

from typing import Any, Protocol

import numpy as np
from gymnasium import Space

Details = dict[str, np.ndarray]  # each with one row per episode


class Actor(Protocol):
    """RLlib's connectors around a network, playing one episode per row."""

    observation_space: Space  # the env's
    action_space: Space
    network: Any
    takes_reward: bool  # whether an action depends on the last reward
    remembers: bool  # whether an action can depend on earlier steps

    def step(
        self, observations: list[Any], rewards: list[float], explore: bool, details: bool = False
    ) -> tuple[list[Any], Details]:
        """Each row's action for the env, and the details, which are empty unless asked for.

        The first reward of an episode is not used.
        """

    def reset(self, row: int) -> None:
        """Forget the row's episode."""
