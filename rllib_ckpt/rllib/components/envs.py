"""A runner's envs, on both stacks."""

import contextlib
import itertools
from typing import Any

import gymnasium as gym
import tree
from gymnasium.utils import EzPickle
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.components.attributes import warn_unclaimed
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.ray_internals import compat, pickling
from rllib_ckpt.rllib.ray_types import EnvRunner
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.schema import Attributes
from rllib_ckpt.state.attributes import DECLARATION, declared, put, take
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import attributes

_PICKLE_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")


def vector_of(runner: EnvRunner) -> Any:
    return stack_of(runner).runners.vector_of(runner)


def sub_envs(runner: EnvRunner) -> list[gym.Env]:
    vector = vector_of(runner)
    if hasattr(vector, "get_sub_environments"):
        return list(vector.get_sub_environments())
    return [] if vector is None else list(getattr(vector, "envs", [vector]))


def layers(env: gym.Env) -> list[gym.Env]:
    """An env's wrappers from the outside in, and the env."""
    inner = getattr(env, "__dict__", {}).get("env")
    return [env, *(layers(inner) if inner is not None and inner is not env else [])]


def capture_attributes(runner: EnvRunner) -> list[dict[str, Attributes]]:
    declaring = [list(filter(declared, layers(env))) for env in sub_envs(runner)]
    return [{type(layer).__name__: take(layer) for layer in env} for env in declaring if env]


def put_attributes(runner: EnvRunner, saved: list[dict[str, Attributes]], moved: bool) -> None:
    if not saved or not (found := sub_envs(runner)):
        return
    for env, values in zip(found, itertools.cycle(saved)):
        for layer in layers(env):
            put(layer, values.get(type(layer).__name__, {}), moved)
    for name in saved[0].keys() - {type(layer).__name__ for layer in layers(found[0])}:
        warn_unclaimed("env", name)


def sampled_spaces(runner: EnvRunner) -> list[gym.Space]:
    """The spaces from which random actions are drawn, each with a generator of its own."""
    if compat.is_new_stack(runner.config):
        holders = [getattr(runner, "env", None), *(layers(e)[-1] for e in sub_envs(runner))]
    else:
        holders = [getattr(policy, "exploration", None) for policy in _acting(runner)]
    spaces = [getattr(h, name, None) for h in holders for name in ("action_space", "action_spaces")]
    spaces += [getattr(holder, name) for holder, name in own_spaces(runner)]
    structs = [get_base_struct_from_space(s) if isinstance(s, gym.Space) else s for s in spaces]
    return [space for space in tree.flatten(structs) if isinstance(space, gym.Space)]


def own_spaces(runner: EnvRunner) -> list[tuple[Any, str]]:
    """Where modules and policies hold an action space, from which a random opponent draws."""
    return [
        (holder, name)
        for holder in _acting(runner)
        for name, value in vars(holder).items()
        if "action_space" in name and isinstance(value, gym.Space)
    ]


def seed_spaces(runner: EnvRunner, seed: int) -> None:
    for position, space in enumerate(sampled_spaces(runner)):
        space.seed(seed + 1000 * (runner.worker_index or 0) + position)


def why_not_saveable(runner: EnvRunner) -> str | None:
    """Why pickling the runner's envs would not keep their state, if it would not."""
    vector, found = vector_of(runner), sub_envs(runner)
    if isinstance(vector, gym.vector.AsyncVectorEnv) or compat.is_a(vector, "RemoteBaseEnv"):
        return "the envs run in processes of their own"
    if not found:
        return None
    name, outside = type(layers(found[0])[-1]).__name__, stack_of(runner).runners.outside(runner)
    arguments_only = f"the env {name} pickles only its arguments, or a part of its state"
    custom = [layer for layer in layers(found[0]) if _has_pickle_hook(type(layer))]
    if any(map(_pickles_arguments, custom)):
        return arguments_only
    try:
        pickled = pickling.dumps(found[0], outside)
        # PettingZoo's wrappers hold their env under other names than `env`.
        if b"_ezpickle_args" in pickled and any(
            _pickles_arguments(x) for _, x in reachable(found[0])
        ):
            return arguments_only
        with rngs_preserved():  # loading may run the env's constructor
            copies = [pickling.loads(pickling.dumps(layer, outside), outside) for layer in custom]
    except Exception as error:
        return f"the env {name} does not pickle ({error})"
    lost = [compare(_plain(a), _plain(b)) for a, b in zip(custom, copies, strict=True)]
    close(copies)
    return arguments_only if any(lost) else None


def refuse_unreachable_state(runner: EnvRunner) -> None:
    vector = vector_of(runner)
    if isinstance(vector, gym.vector.AsyncVectorEnv):
        declares = any(vector.call("has_wrapper_attr", DECLARATION))
        setting = "gym_env_vectorize_mode='sync'"
    elif compat.is_a(vector, "RemoteBaseEnv"):
        declares = any(hasattr(layer, DECLARATION) for layer in layers(runner.env))
        setting = "remote_worker_envs=False"
    else:
        return
    if declares:
        raise UsageError(
            f"The env has `{DECLARATION}`, which cannot be saved from another process. "
            f"Use {setting}."
        )


def close(envs: list[gym.Env]) -> None:
    for env in envs:
        with contextlib.suppress(Exception):  # it is being thrown away
            env.close()


def _acting(runner: EnvRunner) -> list[Any]:
    found = getattr(runner, "policy_map", None) or modules.of(runner)
    return [found[name] for name in sorted(found.keys())]


def _pickles_arguments(obj: object) -> bool:
    return type(obj).__getstate__ is EzPickle.__getstate__


def _has_pickle_hook(cls: type) -> bool:
    return any(getattr(cls, hook) is not getattr(object, hook) for hook in _PICKLE_HOOKS)


def _plain(env: gym.Env) -> Attributes:
    """The attributes that are data. An env may well drop a window or a socket when pickled."""
    data = ("builtins", "numpy", "collections", "random")
    fields = attributes(env)  # an env in C++ has none
    return {k: v for k, v in fields.items() if type(v).__module__.split(".")[0] in data}
