"""Which numbers belong to an Algorithm's present weights.

RLlib's results repeat what an earlier iteration has measured, and report some things one late.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from rllib_ckpt.reading.releases import results
from rllib_ckpt.reading.releases.results import EVALUATION, Numbers
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.schema import Facts

_OF_RUNNERS = "env_runners/"
_OF_EPISODES = re.compile(
    r"env_runners/((agent_|module_)?episode_(return|reward|len)|policy_reward|custom_metrics).*"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Restored:
    """One restore of a whole state. That from memory, or from stock's files, has no `facts`."""

    iteration: int
    facts: Facts = dataclasses.field(default_factory=Facts)


@dataclasses.dataclass(eq=False)
class Outcome:
    """Of one iteration. The next one, and a restore, begin another."""

    since: Restored | None = None
    result: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the user may add to it
    is_under_way: bool = False
    is_trained: bool = False  # here, and not before a restore
    # The very objects in the result that are from an earlier iteration. The user may replace them.
    repeated: dict[str, object] = dataclasses.field(default_factory=dict)
    before: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the last one's result
    evaluated: object = None  # what `evaluate` has last returned
    logged: Numbers = dataclasses.field(default_factory=dict)  # by `NotingMetrics`
    given: Numbers = dataclasses.field(default_factory=dict)  # to `Run.save`

    def take(self, algorithm: Algorithm, result: Mapping[str, Any], is_kept: bool) -> None:
        """Before the user's callbacks have seen the result."""
        self.result, self.given, self.is_trained, self.is_under_way = result, {}, True, False
        found, config = results.leaves(result), algorithm.config
        intervals = config.evaluation_interval, config.offline_evaluation_interval
        is_fresh = any(each and algorithm.iteration % each == 0 for each in intervals)
        has_episodes = found.get(f"{_OF_RUNNERS}num_episodes") != 0
        before = {} if has_episodes else results.numbers(self.before)
        noted = getattr(algorithm.metrics, "_ckpt_noted", {})

        def needs_episodes(name: str, value: object) -> bool:
            """The user's own may be of episodes or of steps, and RLlib does not tell which."""
            is_still = name in before and results.numbers({name: value}).get(name) == before[name]
            return bool(_OF_EPISODES.fullmatch(name)) or (is_still and name.startswith(_OF_RUNNERS))

        self.repeated = {
            name: value
            for name, value in found.items()
            if (is_kept and not is_fresh and name.startswith(EVALUATION))
            or (not has_episodes and needs_episodes(name, value))
            or noted.get(name)
        }

    def measured(self, result: Mapping[str, Any] | None = None) -> Numbers:
        """Of its result, or of a part or a copy of that."""
        found = results.leaves(self.result if result is None else result)
        fresh = {n: v for n, v in found.items() if self.repeated.get(n, self) is not v}
        if result is not None:
            return results.numbers(fresh)
        aside = results.numbers({"evaluation": self.evaluated}) | self.logged
        return aside | results.numbers(fresh) | self.given

    def reported(self) -> Numbers:
        """With the running means over the training episodes, also if none has ended."""
        means = {n: v for n, v in self.repeated.items() if n.startswith(_OF_RUNNERS)}
        return results.numbers(means) | self.measured()


class NotingMetrics(compat.Mixin):
    """Goes before the class of the Algorithm's logger, to see when a metric is logged to it."""

    _ckpt_noted: dict[str, bool]  # by the names to look out for: whether they are logged here
    _ckpt_logged: Numbers  # that of the present Outcome

    def log_value(self, key: str | tuple[str, ...], *args: Any, **kwargs: Any) -> None:
        super().log_value(key, *args, **kwargs)
        name = "/".join(map(str, key)) if isinstance(key, tuple) else key
        if name in self._ckpt_noted:
            self._ckpt_noted[name] = True
            self._ckpt_logged |= results.numbers({name: self.peek(key)})
