"""What the runners of a live stock Algorithm hold, and its snapshot does not."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tree

from rllib_ckpt import schema
from rllib_ckpt.rllib import mapping, remote
from rllib_ckpt.rllib.envs import nesting, simulators
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state import ownership, scopes
from rllib_ckpt.state.placement import pack_placed
from rllib_ckpt.state.tree import PLAIN


class Seen(NamedTuple):
    env_config: dict[str, Any]
    mapping: Callable[..., str] | None
    runner: schema.Runner | None  # with its first env's data, as a save would have it


def look_at(algorithm: Algorithm, has_own_runners: bool) -> Seen:
    """At the first runner that evaluates."""
    group = remote.runner_groups(algorithm).get("eval" if has_own_runners else "train")
    seen = remote.on_runners(group, _look).values() if group else ()
    config = algorithm.evaluation_config if has_own_runners else algorithm.config
    unseen = Seen(dict(config.env_config), config.policy_mapping_fn, None)
    return next(filter(None, seen), unseen)


def _look(runner: EnvRunner) -> Seen | None:
    is_idle = not runner.worker_index and runner.config.num_env_runners
    if is_idle or not (found := runner_envs.on_each(runner, _data_of)):
        return None
    function = mapping.live_function(runner)
    saved: schema.Runner = {"state": ({"envs": []}, {}), "wrappers": found[:1]}
    return Seen(dict(runner.config.env_config), function, saved)


def _data_of(env: Env) -> schema.Packed:
    nested, objects = nesting.nested(env), dict[str, schema.ChangedAttributes]()
    for place, is_wrapper in (("wrappers", True), ("env", False)):
        owners = [
            each
            for path, each in nested.items()
            if nesting.holds_others(path, nested) == is_wrapper
            if type(each).__name__ not in simulators.EPISODIC_WRAPPERS and ownership.is_users(each)
        ]
        for key, each in scopes.by_class(place, owners).items():
            values = ownership.own_values(each)
            objects[key] = schema.ChangedAttributes(
                kind=type(each).__name__,
                plain={name: copy.deepcopy(v) for name, v in values.items() if _is_data(v)},
                present=list(values),
                pieces=[],
                rebound=[],
                unchanged=[],
                removed=[],
                left_out={},
                lost={},
            )
    changes = schema.Changes(
        format_version=schema.FORMAT_VERSION, place="", unlisted=True, objects=objects
    )
    return pack_placed(changes)


def _is_data(value: object) -> bool:
    """Numbers and arrays, also in containers and in the user's own plain objects."""
    if ownership.is_users_plain(value) and not nesting.is_env(value):
        value = vars(value)
    leaves = tree.flatten(value)
    return all(type(leaf) in PLAIN or isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
