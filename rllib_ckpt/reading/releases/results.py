"""The numbers in the result of a training iteration, of any release and either API stack."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from rllib_ckpt.schema import Facts

Numbers = dict[str, float]  # by their path in the result, as Tune spells it

ITERATION = "training_iteration"
SECONDS = "time_total_s"
EVALUATION = "evaluation/"
RETURN = "env_runners/episode_return_mean"
STEPS = "num_env_steps_sampled_lifetime"

# The first that a result has counts. An offline run has only the return of its evaluations.
_RETURNS = (RETURN, "episode_reward_mean", f"evaluation/{RETURN}", "evaluation/episode_reward_mean")
_STEPS = (STEPS, "timesteps_total")
# Metrics of episodes, which have moved below `env_runners`.
_OF_EPISODES = re.compile(
    r"(evaluation/)?(?:sampler_results/|env_runner_results/|env_runners/)?"
    r"(episode_(?:reward|return|len)_(?:mean|min|max)|policy_reward_\w+/.+)"
)
_TOTALS = {"timesteps_total": STEPS, "episodes_total": "env_runners/num_episodes_lifetime"}


def leaves(result: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    found = {}
    for key, value in result.items():
        if not isinstance(value, Mapping):
            found[f"{prefix}{key}"] = value
        elif f"{prefix}{key}" != "config":
            found |= leaves(value, f"{prefix}{key}/")
    return found


def numbers(result: Mapping[Any, Any]) -> Numbers:
    found: Numbers = {}
    for name, value in leaves(result).items():
        if getattr(value, "shape", None) == () and hasattr(value, "item"):  # an array or a tensor
            value = value.item()
        if isinstance(value, Real):
            found[name] = as_float(value)
    return found


def as_float(value: Real) -> float:
    """Converts a number. The result is infinite for a whole number that no float can hold."""
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def modern(name: str) -> str:
    """Returns today's name for a metric of an earlier release."""
    if found := _OF_EPISODES.fullmatch(name):
        return f"{found[1] or ''}env_runners/{found[2].replace('episode_reward', 'episode_return')}"
    return _TOTALS.get(name, name)


def value_of(name: str, found: Numbers) -> float | None:
    """Looks up a metric by that name, or else by today's name for it."""
    return found[name] if name in found else found.get(modern(name))


def finite(found: Numbers) -> Numbers:
    return {name: value for name, value in found.items() if math.isfinite(value)}


def progress(found: Numbers) -> Facts:
    """Returns the steps and the return, as far as they are known."""
    found, facts = finite(found), Facts()
    if steps := [found[name] for name in _STEPS if name in found]:
        facts["steps"] = int(steps[0])
    if returns := [found[name] for name in _RETURNS if name in found]:
        facts["episode_return"] = returns[0]
    return facts


def recorded(facts: Facts) -> Numbers:
    """Returns what a checkpoint tells of the result that it was saved with."""
    stated = {
        ITERATION: facts.get("iteration"),
        STEPS: facts.get("steps"),
        RETURN: facts.get("episode_return"),
    }
    if "run" in facts:
        del stated[RETURN]  # which may have been an evaluation's
        return numbers(stated) | facts["run"]["metrics"]
    return numbers(stated)


def nearest(name: str, names: Iterable[str]) -> str | None:
    """Returns the most similar name. The last part tells more than the path that leads to it."""

    def likeness(other: str) -> float:
        whole = difflib.SequenceMatcher(None, name, other).ratio()
        ends = name.rpartition("/")[2], other.rpartition("/")[2]
        return whole + 2 * difflib.SequenceMatcher(None, *ends).ratio()

    return max(sorted(names), key=likeness, default=None)
