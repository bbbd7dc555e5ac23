"""The statistics of Gymnasium's normalising wrappers: read from an env, and put into another.

With them, a policy can also act without those wrappers.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.rllib.envs import nesting
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.origins import package_of
from rllib_ckpt.state.tree import preserved

# By what it normalises: the wrapper, and the attribute that holds its statistics.
_KINDS = {
    "observation": (gym.wrappers.NormalizeObservation, "obs_rms"),
    "reward": (gym.wrappers.NormalizeReward, "return_rms"),
}
_CLIPPING = {"np", "numpy", "clip"}


def of(env: Env) -> list[schema.Normalizer]:
    """Reads the env's normalisers from the inside out, which is the order in which they apply."""
    envs, found = nesting.nested(env), []
    for path, each in reversed(envs.items()):
        around = [other for top, other in envs.items() if nesting.is_inside(path, top)]
        if isinstance(each, gym.wrappers.NormalizeObservation):
            found.append(_of_observations(each, around))
        elif isinstance(each, gym.wrappers.NormalizeReward):
            found.append(_of_rewards(each, around))
    return found


def paired(
    env: Env, saved: list[schema.Normalizer]
) -> list[tuple[Env | None, schema.Normalizer | None]]:
    """Pairs the env's wrappers with the saved ones of their kind, or with None."""
    inside_out = list(reversed(nesting.nested(env).values()))
    found: list[tuple[Env | None, schema.Normalizer | None]] = []
    for of, (kind, _) in _KINDS.items():
        present = [each for each in inside_out if isinstance(each, kind)]
        found += itertools.zip_longest(present, [each for each in saved if each["of"] == of])
    return found


def bearing_on_actions(
    saved: list[schema.Normalizer], takes_reward: bool
) -> list[schema.Normalizer]:
    return [each for each in saved if each["of"] == "observation" or takes_reward]


def fill(wrapper: Env, saved: schema.Normalizer) -> None:
    running = getattr(wrapper, _KINDS[saved["of"]][1])
    running.mean, running.var = np.array(saved["mean"]), np.array(saved["variance"])
    running.count, wrapper.epsilon = saved["count"], saved["epsilon"]


def kept(wrapper: Env, of: str) -> contextlib.AbstractContextManager[None]:
    """Gives a wrapper its present statistics back after the block."""
    return preserved(getattr(wrapper, _KINDS[of][1]), "mean", "var", "count")


@contextlib.contextmanager
def frozen(wrapper: Env, saved: schema.Normalizer) -> Iterator[None]:
    """Gives a wrapper the saved statistics for the block, in which it learns nothing."""
    with kept(wrapper, saved["of"]), preserved(wrapper, "epsilon", update_running_mean=False):
        fill(wrapper, saved)
        yield


def _of_observations(wrapper: Env, around: list[Env]) -> schema.Normalizer:
    def changes_observations(env: Env) -> bool:
        if isinstance(env, gym.ObservationWrapper) or not isinstance(env, gym.Wrapper):
            return True
        return env.observation_space != env.env.observation_space

    outside = [env for env in reversed(around) if changes_observations(env)]
    inside = filter(changes_observations, nesting.layers(wrapper.env)[:-1])
    found = _statistics(wrapper, "observation", wrapper.obs_rms, list(inside))
    if isinstance(space := wrapper.env.observation_space, gym.spaces.Box):
        found["space"] = space.low, space.high
    if outside and (bounds := _clip_bounds(outside[0], np.shape(wrapper.obs_rms.mean))):
        found["clip"], outside = bounds, outside[1:]
    if type(wrapper).observation is not gym.wrappers.NormalizeObservation.observation:
        outside.insert(0, wrapper)
    found["outside"] = [type(env).__name__ for env in outside]
    found["unknown"] = [  # these may change observations, though their classes do not say so
        kind.__name__
        for kind in map(type, around)
        if any(package_of(getattr(kind, name, None)) != "gymnasium" for name in ("step", "reset"))
    ]
    return found


def _of_rewards(wrapper: Env, around: list[Env]) -> schema.Normalizer:
    inside = [env for env in nesting.layers(wrapper.env) if isinstance(env, gym.RewardWrapper)]
    found = _statistics(wrapper, "reward", wrapper.return_rms, inside)
    outside = [env for env in around if isinstance(env, gym.RewardWrapper)]
    if outside and (bounds := _clip_bounds(outside[-1], ())):
        found["clip"], outside = bounds, outside[:-1]
    found["outside"] = [type(env).__name__ for env in outside]
    return found


def _statistics(wrapper: Env, of: str, running: Env, inside: list[Env]) -> schema.Normalizer:
    return {
        "wrapper": type(wrapper).__name__,
        "of": "reward" if of == "reward" else "observation",
        "mean": np.array(running.mean),
        "variance": np.array(running.var),
        "count": float(running.count),
        "epsilon": float(wrapper.epsilon),
        "inside": [type(env).__name__ for env in inside],
        "outside": [],
    }


def _clip_bounds(wrapper: Env, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the bounds of the usual `TransformObservation(env, lambda x: np.clip(x, -9, 9))`."""
    function: Any = vars(wrapper).get("func")
    if not hasattr(function, "__code__") or not bytecode.names_in(function) <= _CLIPPING:
        return None
    if any(map(callable, bytecode.closure_of(function).values())):
        return None
    try:
        low, high = (np.array(function(np.full(shape, end))) for end in (-np.inf, np.inf))
        trials = [np.full(shape, value) for value in (-1e3, -3.7, -0.3, 0.1, 0.9, 4.1, 1e3)]
        clips = all(np.array_equal(function(x), np.clip(x, low, high)) for x in trials)
    except Exception:  # the user's function, on values that it has never seen
        return None
    return (low, high) if clips else None
