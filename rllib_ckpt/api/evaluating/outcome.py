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
        lengths: Of each episode, in steps of the env.
        agent_returns: In a multi-agent env, each agent's return in each episode.
    """

    checkpoint: str
    iteration: int | None
    steps: int | None
    returns: list[float]
    lengths: list[int]
    agent_returns: dict[Hashable, list[float]]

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
        }

    def __str__(self) -> str:
        count = len(self.returns)
        error = f" ± {self.standard_error:.2f} (standard error)" if count > 1 else ""
        lines = [
            self.checkpoint + ("" if self.iteration is None else f", iteration {self.iteration}"),
            f"mean return {self.mean:.2f}{error} over {count} episode{'s' * (count != 1)}, "
            f"from {min(self.returns):.2f} to {max(self.returns):.2f}",
            f"mean length {np.mean(self.lengths):.1f}",
        ]
        lines += [f"agent {a}: mean return {np.mean(r):.2f}" for a, r in self.agent_returns.items()]
        return "\n".join(map(printable, lines))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
