"""Telling the user when the results lack a metric that they have named."""

from collections.abc import Mapping
from typing import Any

from rllib_ckpt.errors import logger, printable
from rllib_ckpt.reading import results
from rllib_ckpt.rllib.ray_types import Algorithm

# A return is missing until an episode has ended, and a loss until learning starts.
_PATIENCE = 10


class ScoreWatch:
    def __init__(self, metric: str | None, consequence: str) -> None:
        self.metric, self.consequence = metric, consequence
        self._is_settled = False
        self._names: set[str] = set()
        self._count = 0

    def see(self, result: Mapping[str, Any], algorithm: Algorithm, is_last: bool = False) -> None:
        if self._is_settled or self.metric is None:
            return
        self._names |= results.numbers(result).keys()
        self._count += 1
        if self.metric in self._names:
            self._is_settled = True
        elif is_last or self._count > _PATIENCE + (algorithm.config.evaluation_interval or 0):
            self._is_settled = True
            nearest = results.nearest(self.metric, self._names)
            hint = f" The nearest name is {nearest!r}." if nearest else ""
            message = f"No result so far has had {self.metric!r}, so {self.consequence}.{hint}"
            logger.warning("%s", printable(message))

    def may_come_later(self, algorithm: Algorithm) -> bool:
        """Whether it is one of RLlib's own that the first results lack."""
        name = (self.metric or "").removeprefix("evaluation/")
        if name != self.metric and not algorithm.config.evaluation_interval:
            return False
        return name.removesuffix("_mean").removesuffix("_max").removesuffix("_min") in (
            "env_runners/episode_return",
            "env_runners/episode_len",
        )
