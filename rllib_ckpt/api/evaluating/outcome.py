"""What `evaluate` returns."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from rllib_ckpt.errors import printable


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The episodes that one checkpoint has played.

    Attributes:
        returns: Of each episode. With several agents it is their sum, as in RLlib's results.
            Against an opponent, only the policy's own agents count.
        lengths: Of each episode, in steps of the env.
        agent_returns: In a multi-agent env, each agent's return in each episode.
        players: In a multi-agent env, each agent's policy in each episode. None is the opponent.
        opponent: Who that was, if there was one.
        wins: The episodes in which an agent of the policy's had a higher return than all of the
            opponent's. `losses` are the reverse, and the rest are draws.
    """

    checkpoint: str
    iteration: int | None
    steps: int | None
    returns: list[float]
    lengths: list[int]
    agent_returns: dict[Hashable, list[float]]
    players: list[dict[Hashable, str | None]] = dataclasses.field(default_factory=list)
    opponent: str | None = None
    wins: int | None = None
    losses: int | None = None

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def standard_error(self) -> float:
        """Of the mean. It is NaN for a single episode."""
        if len(self.returns) < 2:
            return math.nan
        return float(np.std(self.returns, ddof=1) / math.sqrt(len(self.returns)))

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has null in place of NaN."""
        return {
            **vars(self),
            "mean": _finite(self.mean),
            "standard_error": _finite(self.standard_error),
            "returns": list(map(_finite, self.returns)),
            "agent_returns": {
                str(agent): list(map(_finite, each)) for agent, each in self.agent_returns.items()
            },
            "players": [{str(agent): who for agent, who in each.items()} for each in self.players],
        }

    def __str__(self) -> str:
        count = len(self.returns)
        error = f" ± {self.standard_error:.2f} (standard error)" if count > 1 else ""
        lines = [
            self.checkpoint + ("" if self.iteration is None else f", iteration {self.iteration}"),
            f"mean return {self.mean:.2f}{error} over {_episodes(count)}, "
            f"from {min(self.returns):.2f} to {max(self.returns):.2f}",
            f"mean length {np.mean(self.lengths):.1f}",
        ]
        if self.wins is not None and self.losses is not None:
            draws = count - self.wins - self.losses
            lines.append(
                f"against {self.opponent}: won {self.wins}, drew {draws}, lost {self.losses}"
            )
        else:
            by_agent = self.agent_returns.items()
            lines += [f"agent {agent}: mean return {np.mean(r):.2f}" for agent, r in by_agent]
        return "\n".join(map(printable, lines + self._by_policy()))

    def _by_policy(self) -> list[str]:
        """Where policies change seats, an agent's mean mixes them."""
        seats: dict[tuple[str, str], list[float]] = {}
        for index, lineup in enumerate(self.players):
            for agent, policy_id in lineup.items():
                if policy_id is not None and agent in self.agent_returns:
                    earned = self.agent_returns[agent][index]
                    seats.setdefault((str(policy_id), str(agent)), []).append(earned)
        if self.opponent is None and len(seats) <= len(self.agent_returns):
            return []
        return [
            f"{policy_id} as {agent}: mean return {np.mean(each):.2f} over {_episodes(len(each))}"
            for (policy_id, agent), each in sorted(seats.items())
        ]


def cancels_out(evaluation: Evaluation) -> bool:
    """Whether the agents' returns had the same sum each time, as in a zero-sum game."""
    by_agent = np.array(list(evaluation.agent_returns.values()))
    if evaluation.opponent is not None or len(by_agent) < 2 or not by_agent.any():
        return False
    noise, sums = 1e-6 * np.abs(by_agent).max(), by_agent.sum(axis=0)
    is_shared_out = np.ptp(sums) <= noise < np.ptp(by_agent, axis=1).max()
    return bool(np.abs(sums).max() <= noise or is_shared_out)


def _episodes(count: int) -> str:
    return f"{count} episode{'s' * (count != 1)}"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
