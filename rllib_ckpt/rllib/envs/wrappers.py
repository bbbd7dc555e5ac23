"""What an env and its wrappers have learned, which is saved with or without `exact_resume`."""

import dataclasses
import sys
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.rllib.envs import fields, nesting, normalizers, set_up, simulators, snapshot
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.user_state import baseline, changes, ownership, scopes, three_way
from rllib_ckpt.rllib.user_state.baseline import Firsts
from rllib_ckpt.rllib.user_state.scopes import Scope
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.origins import is_users_class, package_of
from rllib_ckpt.state.placement import has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN

_DATA_PACKAGES = {
    *sys.stdlib_module_names,
    *("numpy", "torch", "gymnasium", "ray", "pandas", "scipy", "networkx", "sklearn"),
}
_DATA = (np.ndarray, np.generic, dict, list, tuple, set, deque)

Place = tuple[str, str]  # an owner and one of its attributes


class Setup(NamedTuple):
    saves_unlisted: bool
    settings: schema.Settings  # those that make the env
    seed: str = ""
    is_played: bool = False
    is_exact: bool = False


class _Trial(NamedTuple):
    staying: list[Place]  # the attributes with whose saved values the env cannot be reset
    lost: list[str]  # those of them that are no flags
    error: str


def record(env: Env, setup: Setup, place: str = "", earlier: Firsts | None = None) -> Firsts:
    """Returns what an env that later takes its place is to be given as `earlier`."""
    nesting.note_places(env)
    set_up.note_built(env)
    envs = nesting.nested(env)
    for each in _innermost(envs):
        built = [name for name, value in vars(each).items() if isinstance(value, _DATA)]
        each.__dict__["_ckpt_data"] = frozenset(built)
    scope = dataclasses.replace(
        _scope(env, setup.saves_unlisted),
        settings=lambda: setup.settings,
        seed="" if any(map(_has_drawn, envs.values())) else setup.seed,
        place=place,
        is_played=setup.is_played,
    )
    baseline.record(scope, earlier)
    digest, foreign = baseline.digest_of_settings(setup.settings), set(map(id, envs.values()))
    builds = dict(baseline.of(env).builds)
    for path, each in envs.items() if setup.is_exact else ():
        each.__dict__[snapshot.BUILD] = builds[path] = baseline.new_build(each, scope, digest)
        for name, value in fields.own_values(each).items():
            builds[path].marks[name] = three_way.mark(name, value, foreign)
        builds[path].inherit((earlier or {}).get(path, {}))
    return {key: each.firsts() for key, each in builds.items()}


def take(
    env: Env, saves_unlisted: bool, is_exact: bool
) -> tuple[schema.Packed, list[schema.Normalizer]]:
    scope = dataclasses.replace(_scope(env, saves_unlisted), is_replayed=is_exact)
    return pack_placed(changes.take(scope)), normalizers.of(env) if saves_unlisted else []


def review(env: Env, saved: schema.Packed, saves_unlisted: bool) -> list[Finding]:
    return changes.review(_scope(env, saves_unlisted), saved[0])


def try_out(env: Env, saved: schema.Packed, saves_unlisted: bool) -> bool:
    """Finds what `put` has to leave out. Returns whether the episode under way has ended.

    The saved values belong to an episode, and the env is about to start another. A flag among them
    may make a wrapper skip its reset, and a number may stand for a connection of the old process.
    """
    scope = _scope(env, saves_unlisted)
    before, values = changes.fingerprints(scope), _values(scope)
    _put(scope, saved, [])
    changed = [at for at, now in changes.fingerprints(scope).items() if before.get(at, at) != now]
    now = _values(scope)
    flags = [at for at in changed if type(now[at]) in (bool, np.bool_)]
    own = [at for at in changed if at[0].startswith("env/")]
    errors = [""]
    for staying in ([], *([each] for each in flags), flags, flags + own) if flags or own else ():
        if len(errors) > 1:
            _put(scope, saved, [])
        if error := _reset_error(env, scope, staying, values):
            errors.append(error)
            continue
        if not set(staying) <= set(flags):
            staying = _fewest(env, scope, saved, staying)
        lost = [name for key, name in staying if (key, name) not in flags]
        env.__dict__["_ckpt_trial"] = _Trial(staying, lost, errors[-1])
        break
    return bool(changed) or before.keys() != now.keys()


def _fewest(env: Env, scope: Scope, saved: schema.Packed, staying: list[Place]) -> list[Place]:
    """After a reset has worked: gives back each saved value with which it still works."""
    staying, working = list(dict.fromkeys(staying)), _values(scope)
    for place in list(staying):
        _put(scope, saved, [])
        if not _reset_error(env, scope, fewer := [at for at in staying if at != place], working):
            staying, working = fewer, _values(scope)
    _set(scope, staying, working)
    return staying


def _reset_error(env: Env, scope: Scope, staying: list[Place], values: dict[Place, Any]) -> str:
    _set(scope, staying, values)
    try:
        with rngs_preserved():
            env.reset()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def put(env: Env, saved: schema.Packed, saves_unlisted: bool) -> str | None:
    """After `try_out`. Returns what to say, if the env cannot take its own data."""
    trial = vars(env).get("_ckpt_trial") or _Trial([], [], "")
    _put(_scope(env, saves_unlisted), saved, trial.staying)
    if not trial.lost:
        return None
    return (
        f"The env {nesting.name_of(env)} cannot be reset with its saved {', '.join(trial.lost)} "
        f"({trial.error}), so it sets that up anew. Name in `checkpoint_exclude` what stands for "
        "a connection."
    )


def follow_copies(env: Env) -> None:
    """After an exact resume, which has put a copy in the place of each attribute."""
    baseline.follow_copies(_scope(env, saves_unlisted=True))


def _put(scope: Scope, saved: schema.Packed, staying: list[Place]) -> None:
    values, unpacked = _values(scope), changes.parsed(unpack_placed(*saved))
    for entry in unpacked["objects"].values():
        entry["left_out"], entry["lost"] = {}, {}  # the runner says that, once for all its envs
    changes.put(scope, unpacked, has_moved(saved[1]))
    changes.mend(scope, unpacked)
    _set(scope, staying, values)


def _values(scope: Scope) -> dict[Place, Any]:
    owners = scope.owners.items()
    return {(key, n): value for key, each in owners for n, value in scope.own_values(each).items()}


def _set(scope: Scope, places: list[Place], values: dict[Place, Any]) -> None:
    for key, name in places:
        if (key, name) in values:
            ownership.set_own(scope.owners[key], name, values[key, name])
        elif name in vars(scope.owners[key]):
            ownership.remove_own(scope.owners[key], name)


def _scope(env: Env, saves_unlisted: bool) -> Scope:
    envs = nesting.nested(env)
    wrappers = [
        each
        for path, each in envs.items()
        if nesting.holds_others(path, envs) and not _is_episodic(each)
    ]
    recorded = [each for each in _innermost(envs) if "_ckpt_data" in vars(each)]
    owners = scopes.by_class("wrappers", wrappers) | scopes.by_class("env", recorded)
    owners |= scopes.of_classes(owners.values())
    return Scope(env, owners, saves_unlisted, links=lambda: _links(envs), own_values=_own_values)


def _has_drawn(env: Env) -> bool:
    """From its own generator, which nothing seeds before RLlib's first reset."""
    built = [name for name, value in vars(env).items() if value is not None]
    return "_np_random" in vars(env).get("_ckpt_built_with", built)


def _innermost(envs: nesting.Nested) -> list[Env]:
    return [each for path, each in envs.items() if not nesting.holds_others(path, envs)]


def _own_values(owner: Any) -> schema.Attributes:
    """What a library's env makes as it runs is of its episode. A user may set a number on it."""
    found = ownership.own_values(owner)
    if isinstance(owner, type):
        return found
    found = {name: value for name, value in fields.own_values(owner).items() if name in found}
    if "_ckpt_data" not in vars(owner) or ownership.users_classes(type(owner)):
        return found
    return {k: v for k, v in found.items() if type(v) in PLAIN or k in owner._ckpt_data}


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


def _is_episodic(wrapper: Env) -> bool:
    package = package_of(type(wrapper))
    is_known = package == "gymnasium" and type(wrapper).__name__ in simulators.EPISODIC_WRAPPERS
    return is_known or package == "pettingzoo"
