"""What an env and its wrappers have learned, which is saved with or without `exact_resume`.

A restore, `evaluate` and `warm_start` all give it back by `try_out` and then `put`. What callbacks
gave an env during the build is its set-up. A restore runs those again, and `evaluate` runs none.
"""

import contextlib
import copy
import functools
import sys
from collections import deque
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rllib_ckpt import credentials, schema
from rllib_ckpt.rllib.envs import fields, nesting, normalizers, simulators, snapshot
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.user_state import baseline, changes, data, marks, scopes
from rllib_ckpt.rllib.user_state.baseline import Firsts
from rllib_ckpt.rllib.user_state.scopes import Owners, Scope
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.origins import is_users_class, package_of
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN, is_plain_data

_DATA_PACKAGES = {
    *sys.stdlib_module_names,
    *("numpy", "torch", "gymnasium", "ray", "pandas", "scipy", "networkx", "sklearn"),
}
_DATA = (np.ndarray, np.generic, dict, list, tuple, set, deque)
_MOST_ITEMS = 256  # in a part of small data

Entries = dict[str, schema.ChangedAttributes]  # by the keys of `owners_among`
Place = tuple[str, str]  # an owner and one of its attributes


class Setup(NamedTuple):
    """How an env was built. The defaults are for one that no Algorithm of ours has built."""

    saves_unlisted: bool = True
    settings: schema.Settings = {}  # noqa: RUF012 (those that make the env)
    seed: str = ""
    is_played: bool = False
    is_exact: bool = False


# The layers of an env, and their data


def owners_among(envs: nesting.Nested, only_recorded: bool = False) -> Owners:
    """Sorts the layers that can have lasting state, under the keys by which it is saved.

    One that holds other envs is "wrappers/Class", and any other "env/Class". What their classes
    hold is "classes/Class". With `only_recorded`, an env that came after `record` is left out.
    """
    holders, inner = [], []
    for path, each in envs.items():
        if not nesting.holds_others(path, envs):
            inner += [each] if not only_recorded or "_ckpt_data" in vars(each) else []
        elif not simulators.is_episodic(each):
            holders.append(each)
    owners = scopes.by_class("wrappers", holders) | scopes.by_class("env", inner)
    return owners | scopes.of_classes(owners.values())


def is_wrapper(key: str) -> bool:
    return key.startswith("wrappers/")


def is_simulators(value: object) -> bool:
    """Tells whether it is a library's object that is no data, such as a MuJoCo model."""
    return package_of(type(value)) not in _DATA_PACKAGES and not is_users_class(type(value))


def data_of(owner: object) -> schema.Attributes:
    """Copies its own attributes, but for spaces, code, and what holds an env."""
    found = {}
    for name, value in scopes.own_values(owner).items():
        if not callable(value) and not isinstance(value, gym.Space):
            with contextlib.suppress(Exception):
                if data.pickles(value, {}, refused=nesting.is_env):
                    found[name] = copy.deepcopy(value)
    return found


def small_data(owner: object) -> schema.Attributes:
    """Copies those of its attributes that may be stored for any reader: plain, short, no secret."""
    values, secrets = scopes.own_values(owner), credentials.known()
    found = {name: value for name, value in values.items() if is_plain_data(value, _MOST_ITEMS)}
    cleared = {name: credentials.without(v, name, secrets=secrets) for name, v in found.items()}
    return copy.deepcopy({k: v for k, v in found.items() if not compare(v, cleared[k])})


def users_entries(saved: object) -> Entries:
    """Returns a saved state's entries without Gymnasium's wrappers. See `normalizers` for those."""
    entries = changes.parsed(saved)["objects"].items()
    return {key: entry for key, entry in entries if not hasattr(gym.wrappers, entry["kind"])}


def packed(entries: Entries) -> schema.Packed:
    """Returns the state that holds these entries: a copy, as an env changes what it is given."""
    objects: Entries = {k: {**v, "plain": copy.deepcopy(v["plain"])} for k, v in entries.items()}
    version = schema.FORMAT_VERSION
    return pack_placed(
        schema.Changes(format_version=version, place="", unlisted=True, objects=objects)
    )


# Saving and restoring


def record(env: Env, setup: Setup, place: str = "", earlier: Firsts | None = None) -> Firsts:
    """Notes the env as built. Returns the `earlier` for an env that later takes its place."""
    nesting.note_places(env)
    envs = nesting.nested(env)
    for path, each in envs.items():
        if (made := vars(each).get("_ckpt_made")) is not None:
            pairs = {name: (made.get(name), now) for name, now in small_data(each).items()}
            each.__dict__["_ckpt_set_up"] = {name: p for name, p in pairs.items() if compare(*p)}
        if not nesting.holds_others(path, envs):
            built = [name for name, value in vars(each).items() if isinstance(value, _DATA)]
            each.__dict__["_ckpt_data"] = frozenset(built)
    scope = _scope(
        env,
        setup.saves_unlisted,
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
            builds[path].marks[name] = marks.of(name, value, foreign)
        builds[path].inherit((earlier or {}).get(path, {}))
    return {key: each.firsts() for key, each in builds.items()}


def take(
    env: Env, saves_unlisted: bool, is_exact: bool
) -> tuple[schema.Packed, list[schema.Normalizer]]:
    scope = _scope(env, saves_unlisted, is_replayed=is_exact)
    return pack_placed(changes.take(scope)), normalizers.of(env) if saves_unlisted else []


def review(env: Env, saved: schema.Packed, saves_unlisted: bool) -> list[Finding]:
    return changes.review(_scope(env, saves_unlisted), saved[0])


def try_out(env: Env, saved: schema.Packed, saves_unlisted: bool = True) -> bool:
    """Finds what `put` has to leave out. Returns whether the episode under way has ended.

    The saved values belong to an episode, and the env is about to start another. A flag among them
    may make a wrapper skip its reset, and a number may stand for a connection of the old process.
    Its resets also show which saved values last, for `doubts_of`.
    """
    scope = _scope(env, saves_unlisted)
    before, values = changes.fingerprints(scope), _values(scope)
    doubts = _put(scope, saved, [])
    changed = [at for at, now in changes.fingerprints(scope).items() if before.get(at, at) != now]
    now = _values(scope)
    flags = [at for at in changed if type(now[at]) in (bool, np.bool_)]
    doubts = {at: text for at, text in doubts.items() if at in now}
    errors, lasting = [""], set(doubts)
    trials: tuple[list[Place], ...] = [], *([each] for each in flags), flags, changed
    for staying in trials if changed or doubts else ():
        if len(errors) > 1:
            _put(scope, saved, [])
        if error := _reset_error(env, scope, staying, values, lasting):
            errors.append(error)
            continue
        if not set(staying) <= set(flags):
            staying = _fewest(env, scope, saved, staying, lasting)
        # The attributes with whose saved values it cannot be reset, those that are no flags, why.
        lost = [name for key, name in staying if (key, name) not in flags]
        env.__dict__["_ckpt_trial"] = staying, lost, errors[-1]
        lasting -= set(staying)
        break
    env.__dict__["_ckpt_doubts"] = {at: doubts[at] if at in lasting else "" for at in doubts}
    return bool(changed) or before.keys() != now.keys()


def doubts_of(env: Env) -> dict[Place, str]:
    """Returns what to say of saved values after `try_out`: nothing, of one that did not last."""
    return env.__dict__.pop("_ckpt_doubts", {})


def _fewest(
    env: Env, scope: Scope, saved: schema.Packed, staying: list[Place], lasting: set[Place]
) -> list[Place]:
    """Gives back, after a reset has worked, each saved value with which it still works."""
    working = _values(scope)
    for place in staying[:]:
        _put(scope, saved, [])
        fewer = [at for at in staying if at != place]
        if not _reset_error(env, scope, fewer, working, lasting):
            staying, working = fewer, _values(scope)
    _set(scope, staying, working)
    return staying


def _reset_error(
    env: Env, scope: Scope, staying: list[Place], values: dict[Place, Any], lasting: set[Place]
) -> str:
    """Resets the env. If that works, it takes from `lasting` the values that were replaced."""
    _set(scope, staying, values)
    before = _values(scope)
    try:
        with rngs_preserved():
            env.reset()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    now = _values(scope)
    lasting -= {at for at in lasting if at not in staying and now.get(at) is not before.get(at)}
    return ""


def put(env: Env, saved: schema.Packed, saves_unlisted: bool = True) -> str | None:
    """Puts the state in, after `try_out`. Returns what to say if the env cannot take its data."""
    staying, lost, error = vars(env).get("_ckpt_trial") or ([], [], "")
    _put(_scope(env, saves_unlisted), saved, staying)
    if not lost:
        return None
    return (
        f"The env {nesting.name_of(env)} cannot be reset with its saved {', '.join(lost)} "
        f"({error}), so it sets that up anew. Name in `checkpoint_exclude` what stands for "
        "a connection."
    )


def follow_copies(env: Env) -> None:
    """Moves the baseline to the copies that an exact resume has put in the attributes' place."""
    baseline.follow_copies(_scope(env, saves_unlisted=True))


def _put(scope: Scope, saved: schema.Packed, staying: list[Place]) -> dict[Place, str]:
    values, unpacked = _values(scope), changes.parsed(unpack_placed(*saved))
    for entry in unpacked["objects"].values():
        entry["left_out"], entry["lost"] = {}, {}  # the runner says that, once for all its envs
    doubts = changes.put(scope, unpacked, has_moved(saved[1]))
    changes.mend(scope, unpacked)
    _set(scope, staying, values)
    return doubts


def _values(scope: Scope) -> dict[Place, Any]:
    owners = scope.owners.items()
    return {(key, n): value for key, each in owners for n, value in scope.own_values(each).items()}


def _set(scope: Scope, places: list[Place], values: dict[Place, Any]) -> None:
    for key, name in places:
        if (key, name) in values:
            scopes.set_own(scope.owners[key], name, values[key, name])
        elif name in vars(scope.owners[key]):
            scopes.remove_own(scope.owners[key], name)


def _scope(env: Env, saves_unlisted: bool, **more: Any) -> Scope:
    envs = nesting.nested(env)
    owners, links = owners_among(envs, only_recorded=True), functools.partial(_links, envs)
    return Scope(env, owners, saves_unlisted, links=links, own_values=_own_values, **more)


def _has_drawn(env: Env) -> bool:
    """Tells whether its build drew from its generator, which only RLlib's first reset seeds."""
    built = [name for name, value in vars(env).items() if value is not None]
    return "_np_random" in vars(env).get("_ckpt_built_with", built)


def _own_values(owner: Any) -> schema.Attributes:
    """Returns what may be saved: of a library's env, only numbers and what it was built with.

    What such an env makes as it runs is of its episode. A user may set a number on it.
    """
    found = scopes.own_values(owner)
    if isinstance(owner, type):
        return found
    found = {name: value for name, value in fields.own_values(owner).items() if name in found}
    if "_ckpt_data" not in vars(owner) or scopes.users_classes(type(owner)):
        return found
    return {k: v for k, v in found.items() if type(v) in PLAIN or k in owner._ckpt_data}


def _links(envs: nesting.Nested) -> dict[str, object]:
    """Names the envs, and the simulator objects of the innermost ones, such as a MuJoCo model."""
    links = {f"envs{path}": each for path, each in envs.items()}
    for path, each in envs.items():
        if not nesting.holds_others(path, envs):
            for name, value in vars(each).items():
                if is_simulators(value) and not name.startswith("_ckpt"):
                    links[f"envs{path}/{name}"] = value
    return links


# The set-up


def note_made(env: Env) -> None:
    """Notes the env's data before any callback has seen it."""
    for each in _layers(env).values():
        vars(each)["_ckpt_made"] = small_data(each)


def set_up_of(env: Env) -> schema.SetUp:
    layers = _layers(env)
    kinds = gym.ObservationWrapper, gym.ActionWrapper
    shaping = [type(each) for each in layers.values() if isinstance(each, kinds)]
    return {
        "given": {k: v for k, each in layers.items() if (v := vars(each).get("_ckpt_set_up"))},
        "shaping": [cls.__name__ for cls in shaping if is_users_class(cls)],
    }


def put_set_up(env: Env, saved: schema.SetUp) -> None:
    """Sets the env up alike, but for what is made otherwise now, as by another `env_config`."""
    for key, each in _layers(env).items():
        made = small_data(each)
        for name, (then, given) in saved["given"].get(key, {}).items():
            if not compare(then, made.get(name)):
                scopes.set_own(each, name, copy.deepcopy(given))


def _layers(env: Env) -> Owners:
    return scopes.by_class("layers", nesting.nested(env).values())
