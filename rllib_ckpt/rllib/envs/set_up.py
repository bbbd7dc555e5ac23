"""What callbacks give an env during the build.

A restore runs those callbacks again, so it is no change of the run's. `evaluate` runs none.
"""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ckpt import credentials, schema
from rllib_ckpt.rllib.envs import nesting
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.user_state import ownership, scopes
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.origins import is_users_class
from rllib_ckpt.state.tree import PLAIN

_MOST_ITEMS = 256


def note_made(env: Env) -> None:
    """Before any callback has seen it."""
    for each in _layers(env).values():
        vars(each)["_ckpt_made"] = small_data(each)


def note_built(env: Env) -> None:
    for each in _layers(env).values():
        if (made := vars(each).get("_ckpt_made")) is not None:
            pairs = {name: (made.get(name), now) for name, now in small_data(each).items()}
            vars(each)["_ckpt_set_up"] = {name: p for name, p in pairs.items() if compare(*p)}


def of(env: Env) -> schema.SetUp:
    layers = _layers(env)
    kinds = gym.ObservationWrapper, gym.ActionWrapper
    shaping = [type(each) for each in layers.values() if isinstance(each, kinds)]
    return {
        "given": {k: v for k, each in layers.items() if (v := vars(each).get("_ckpt_set_up"))},
        "shaping": [cls.__name__ for cls in shaping if is_users_class(cls)],
    }


def put(env: Env, saved: schema.SetUp) -> None:
    """An attribute that is made otherwise now, as by another `env_config`, stays as it is."""
    for key, each in _layers(env).items():
        made = small_data(each)
        for name, (then, given) in saved["given"].get(key, {}).items():
            if not compare(then, made.get(name)):
                ownership.set_own(each, name, copy.deepcopy(given))


def small_data(owner: object) -> schema.Attributes:
    """Copies of its numbers and texts, also in short containers, but of no credential."""
    values, secrets = ownership.own_values(owner), credentials.known()
    found = {name: value for name, value in values.items() if _is_small(value)}
    cleared = {name: credentials.without(v, name, secrets=secrets) for name, v in found.items()}
    return copy.deepcopy({k: v for k, v in found.items() if not compare(v, cleared[k])})


def _is_small(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return (
            depth < 3 and len(value) <= _MOST_ITEMS and all(_is_small(v, depth + 1) for v in items)
        )
    if type(value) is np.ndarray:
        return value.size <= _MOST_ITEMS and value.dtype.kind in "biuf"
    return type(value) in PLAIN or isinstance(value, np.number | np.bool_)


def _layers(env: Env) -> scopes.Owners:
    return scopes.by_class("layers", nesting.nested(env).values())
