"""What `load_policy` and the exporter need from either API stack."""

from typing import Any, Protocol

from gymnasium import Space


class Actor(Protocol):
    """RLlib's connectors around a network, playing one episode per row."""

    observation_space: Space  # the env's
    action_space: Space
    network: Any
    takes_reward: bool  # whether an action depends on the last reward
    remembers: bool  # whether an action can depend on earlier steps

    def step(self, observations: list[Any], rewards: list[float], explore: bool) -> list[Any]:
        """Each row's action for the env. The first reward of an episode is not used."""

    def reset(self, row: int) -> None:
        """Forget the row's episode."""
