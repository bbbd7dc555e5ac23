"""When a job ends: at a limit of `stop`, or because a metric that the user named cannot appear."""

import datetime
import difflib
import math
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases import results
from rllib_ckpt.reading.releases.results import EVALUATION, ITERATION, Numbers
from rllib_ckpt.rllib.ray_types import AlgorithmConfig

# In iterations, for a name that is nearly one that the results have, and for any other.
_PATIENCE_WITH_TYPO, _PATIENCE = 5, 30
# By how a name begins: a metric before whose first value it cannot be expected.
_FORERUNNERS = {
    EVALUATION: re.compile(r"evaluation/.*"),
    f"{EVALUATION}env_runners/": re.compile(re.escape(EVALUATION + results.RETURN)),
    "env_runners/": re.compile(re.escape(results.RETURN)),  # an episode has ended
    "learners/": re.compile(r"learners/.*loss.*"),  # learning has started
    "info/learner/": re.compile(r"info/learner/.*"),
}


def parsed(stop: Mapping[str, Any] | None) -> Numbers:
    if not isinstance(stop, Mapping | None):
        raise UsageError(f'stop must be a dict like {{"time_total_s": 3600}}, not {stop!r}.')
    limits: Numbers = {}
    for name, limit in results.leaves(stop or {}).items():
        if isinstance(limit, datetime.timedelta):
            limit = limit.total_seconds()
        if not isinstance(limit, Real) or math.isnan(results.as_float(limit)):
            raise UsageError(f"stop must have a number for {name!r}, not {limit!r}.")
        limits[name] = results.as_float(limit)
    return limits


def reached(limits: Numbers, numbers: Numbers) -> str | None:
    """Returns the metric that is at or above its limit."""
    for name, limit in limits.items():
        if (value := results.value_of(name, numbers)) is not None and value >= limit:
            return name
    return None


class Watch:
    """Looks out for the metrics that the user has named. A NaN shows that one exists.

    Args:
        names: Each with the argument that it is from, and how many more iterations to wait for it.
    """

    def __init__(self, names: dict[str, tuple[str, int]], config: AlgorithmConfig) -> None:
        self._missing = dict(names)
        self._interval = config.evaluation_interval or config.offline_evaluation_interval or 0
        self._seen: Numbers = {}  # by name, a finite value if there has been one
        self._since: dict[str, float] = {}  # the iteration from which a name could be expected

    def see(self, numbers: Numbers) -> None:
        if not self._missing:
            return
        self._seen = numbers | self._seen | results.finite(numbers)
        for name in list(self._missing):
            if results.value_of(name, self._seen) is not None:
                del self._missing[name]
            elif name not in self._since and ITERATION in numbers and self._is_expected(name):
                self._since[name] = numbers[ITERATION]

    def error(self, iteration: int, earlier: Iterable[Numbers], is_last: bool) -> UsageError | None:
        """Returns the error for a metric that is overdue.

        `earlier` are the rows of the history, which are read only before there is an error.
        """
        if not self._overdue(iteration, is_last):
            return None
        for row in earlier:
            self.see({name: value for name, value in row.items() if name != ITERATION})
        if not (overdue := self._overdue(iteration, is_last)):
            return None
        name, nearest = overdue[0], results.nearest(overdue[0], self._seen)
        return UsageError(
            f"`{self._missing[name][0]}` names {name!r}, which no result up to iteration "
            f"{iteration} has had. The nearest name is {nearest!r}. If your own code adds it "
            "only now and then, put NaN under that name into the other results."
        )

    def _overdue(self, iteration: int, is_last: bool) -> list[str]:
        def is_overdue(name: str) -> bool:
            waited = iteration - self._since[name] + 1 - self._interval
            if is_last or waited >= _PATIENCE + self._missing[name][1]:
                return True
            # Below a path, its like may come a few iterations apart, as one for each team does.
            return waited >= (_PATIENCE_WITH_TYPO if "/" in name else 1) and self._is_typo(name)

        return [name for name in self._missing if name in self._since and is_overdue(name)]

    def _is_expected(self, name: str) -> bool:
        name = results.modern(name)
        if name.startswith(EVALUATION) and not self._interval:
            return True
        forerunners = [each for start, each in _FORERUNNERS.items() if name.startswith(start)]
        return all(any(map(each.fullmatch, results.finite(self._seen))) for each in forerunners)

    def _is_typo(self, name: str) -> bool:
        """Tells whether a name is nearly one that the results have.

        A name that differs in a number may be that of a policy which is still to be added.
        """
        others = {each if "/" in name else each.rpartition("/")[2] for each in self._seen}
        near = difflib.get_close_matches(name, others - {name}, 1, 0.93)
        return bool(near) and re.sub(r"\d+", "", near[0]) != re.sub(r"\d+", "", name)
