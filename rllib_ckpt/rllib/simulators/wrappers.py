"""What an env's wrappers have learned, which is saved with or without `exact_resume`."""

import functools
import inspect
import sys
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.rllib.parts import baseline, changes, ownership, scopes
from rllib_ckpt.rllib.ray_internals.origins import is_users_class, package_of
from rllib_ckpt.rllib.simulators import nesting, quirks
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.state import attributes
from rllib_ckpt.state.placement import has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.tree import PLAIN

_CLIPPING = {"np", "numpy", "clip"}
_DATA_PACKAGES = {*sys.stdlib_module_names, "numpy", "torch", "gymnasium"}
_SET_FROM_OUTSIDE = (
    "it was set from outside the env's `step` and `reset`, and only `exact_resume` saves that"
)

_OWN_DOINGS = ("step", "reset", "seed", "render", "close", "observe")


def record(env: Env, saves_unlisted: bool, settings: schema.Settings) -> None:
    nesting.note_places(env)
    baseline.record(_scope(env, saves_unlisted, lambda: settings))
    _record_innermost(env)


def take(
    env: Env, saves_unlisted: bool, is_exact: bool
) -> tuple[schema.Packed, list[schema.Normalizer]]:
    normalizers = _normalizers(env) if saves_unlisted else []
    saved = changes.take(_scope(env, saves_unlisted))
    if saves_unlisted and not is_exact and (edited := _set_from_outside(env)):
        left_out = dict.fromkeys(edited, _SET_FROM_OUTSIDE)
        kind = type(nesting.innermost(env)).__name__
        saved["objects"]["env"] = changes.only_left_out(kind, left_out)
    return pack_placed(saved), normalizers


def put(env: Env, saved: schema.Packed, saves_unlisted: bool) -> bool:
    """Returns whether anything has changed, so that the episode under way no longer fits."""
    scope = _scope(env, saves_unlisted)
    before = changes.fingerprints(scope)
    unpacked = schema.parse(schema.Changes, unpack_placed(*saved), "The state of a wrapper")
    for key, entry in unpacked["objects"].items():
        entry["left_out"] = {}  # the runner says that, once for all its envs
        for flag in _flags_of_reset(scope.owners.get(key)) & {*schema.names_in(entry)}:
            entry["plain"].pop(flag, None)
            entry["pickled_names"] = [name for name in entry["pickled_names"] if name != flag]
            entry["unchanged"] = [*entry["unchanged"], flag]
    changes.put(scope, unpacked, has_moved(saved[1]))
    return changes.fingerprints(scope) != before


def _scope(
    env: Env, saves_unlisted: bool, settings: Callable[[], schema.Settings] = dict
) -> scopes.Scope:
    envs = nesting.nested(env)
    wrappers = [
        each
        for path, each in envs.items()
        if nesting.holds_others(path, envs) and not _is_episodic(each)
    ]
    owners = scopes.by_class("wrappers", wrappers)
    return scopes.Scope(env, owners, saves_unlisted, settings, lambda: _links(envs))


def _links(envs: nesting.Nested) -> dict[str, object]:
    """The envs, and the simulator objects of the innermost ones, such as a MuJoCo model."""
    links = {f"envs{path}": each for path, each in envs.items()}
    for path, each in envs.items():
        if not nesting.holds_others(path, envs):
            for name, value in vars(each).items():
                is_data = package_of(type(value)) in _DATA_PACKAGES or is_users_class(type(value))
                if not is_data and not name.startswith("_ckpt"):
                    links[f"envs{path}/{name}"] = value
    return links


def _flags_of_reset(wrapper: Env) -> set[str]:
    """Those by which a wrapper may refuse a reset or only step, as `EpisodicLifeEnv` does.

    They describe the episode under way, which starts anew.
    """
    reset = getattr(type(wrapper), "reset", None)
    if not inspect.isfunction(reset):
        return set()
    names = reset.__code__.co_names
    if "step" not in names and not ownership.may_raise(reset):
        return set()
    own = ownership.names_assigned(type(wrapper), ["step", "reset"])
    flags = {name for name, value in vars(wrapper).items() if type(value) in (bool, np.bool_)}
    return flags.intersection(names, own)


def _is_episodic(wrapper: Env) -> bool:
    package = package_of(type(wrapper))
    is_known = package == "gymnasium" and type(wrapper).__name__ in quirks.EPISODIC_WRAPPERS
    return is_known or package == "pettingzoo"


def _normalizers(env: Env) -> list[schema.Normalizer]:
    """From the inside out, which is the order in which they apply."""
    envs, found = nesting.nested(env), []
    for path, each in reversed(envs.items()):
        around = [other for top, other in envs.items() if nesting.is_inside(path, top)]
        if isinstance(each, gym.wrappers.NormalizeObservation):
            found.append(_of_observations(each, around))
        elif isinstance(each, gym.wrappers.NormalizeReward):
            found.append(_of_rewards(each, around))
    return found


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
    found["unknown"] = [type(env).__name__ for env in around if _has_own_steps(env)]
    return found


def _has_own_steps(wrapper: Env) -> bool:
    """Gymnasium's own wrappers are of a class that says whether they change observations."""
    methods = [getattr(type(wrapper), name, None) for name in ("step", "reset")]
    return any(package_of(method) != "gymnasium" for method in methods)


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
    """Those of the usual `TransformObservation(env, lambda obs: np.clip(obs, -10, 10), ...)`."""
    function = vars(wrapper).get("func")
    code = getattr(function, "__code__", None)
    if function is None or code is None or not set(code.co_names) <= _CLIPPING:
        return None
    if any(callable(cell.cell_contents) for cell in function.__closure__ or ()):
        return None
    try:
        low, high = (np.array(function(np.full(shape, end))) for end in (-np.inf, np.inf))
        trials = [np.full(shape, value) for value in (-1e3, -3.7, -0.3, 0.1, 0.9, 4.1, 1e3)]
        clips = all(np.array_equal(function(x), np.clip(x, low, high)) for x in trials)
    except Exception:  # the user's function, on values that it has never seen
        return None
    return (low, high) if clips else None


def _record_innermost(env: Env) -> None:
    inner = nesting.innermost(env)
    if package_of(type(inner)) != "pettingzoo":  # whose wrappers set the env's attributes
        inner.__dict__["_ckpt_first_values"] = _values(inner)


def _set_from_outside(env: Env) -> list[str]:
    """Of the innermost env, as by a curriculum. The callback that set one comes back, and may not
    set it again, so they are named as left out."""
    inner = nesting.innermost(env)
    first, now = vars(inner).get("_ckpt_first_values", {}), _values(inner)
    cls: type = type(inner)
    spared = {*attributes.declared(inner), *attributes.excluded(inner), *_set_by_itself(cls)}
    changed = [name for name, text in first.items() if now.get(name, text) != text]
    return [name for name in changed if name not in spared]


def _values(env: Env) -> dict[str, str]:
    return {
        name: repr(value)
        for name, value in vars(env).items()
        if (type(value) in PLAIN or issubclass(type(value), np.generic))
        and not name.startswith("_")
    }


@functools.cache
def _set_by_itself(cls: type) -> set[str]:
    return ownership.names_assigned(cls, _OWN_DOINGS)
