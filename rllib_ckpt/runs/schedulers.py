"""Bringing a Tune scheduler's state back, by telling it the trials' earlier results again.

A scheduler's own `save` would not do: only ASHA has one, and its `restore` drops the trials that
Tune has added since.
"""

from typing import Any, TypedDict

from ray.tune.schedulers import AsyncHyperBandScheduler, MedianStoppingRule

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases import results


class Told(TypedDict):
    """By trial id."""

    results: dict[str, list[results.Numbers]]
    saved: dict[str, int]  # how many of them lead to the trial's last checkpoint


def require_covered(scheduler: object) -> None:
    if not isinstance(scheduler, AsyncHyperBandScheduler | MedianStoppingRule):
        raise UsageError(
            "TuneCallback brings back the state of an ASHAScheduler or a MedianStoppingRule "
            f"object, and was given a {type(scheduler).__name__}. Call it without a scheduler."
        )


def note_result(scheduler: Any, told: Told, trial: Any, result: dict[str, Any]) -> None:
    numbers = results.numbers(result)
    # A result that meets `stop` reaches the scheduler only as the trial's last.
    if not trial.should_stop({**numbers, "done": False}) and (read := _read(scheduler, numbers)):
        told["results"].setdefault(trial.trial_id, []).append(read)


def note_save(scheduler: Any, told: Told, trial: Any) -> None:
    told["saved"][trial.trial_id] = len(told["results"].get(trial.trial_id, ()))


def tell_again(scheduler: Any, told: Told, trials: list[Any]) -> None:
    is_median = isinstance(scheduler, MedianStoppingRule)
    # The median rule's `on_trial_result` would judge old results, and remember its verdicts.
    tell = scheduler.on_trial_complete if is_median else scheduler.on_trial_result
    for trial in trials:
        earlier = told["results"].get(trial.trial_id, [])
        if is_median and not trial.is_finished():
            # The trial will report these again. ASHA counts one result a rung, but a mean all.
            del earlier[told["saved"].get(trial.trial_id, 0) :]
        for result in earlier:
            tell(None, trial, result)
        last = _read(scheduler, results.numbers(trial.last_result))
        if last and trial.status == trial.TERMINATED:
            scheduler.on_trial_complete(None, trial, last)


def _read(scheduler: Any, numbers: results.Numbers) -> results.Numbers:
    """All that the scheduler reads of a result. It passes over one that lacks either."""
    names = scheduler.metric, scheduler._time_attr
    return {name: numbers[name] for name in names} if numbers.keys() >= set(names) else {}
