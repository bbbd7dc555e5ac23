"""The env to play in: the one that the user gives, or the one that the checkpoint names."""

import contextlib
import copy
import inspect
import pkgutil
import re
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ckpt.errors import UsageError, explained, printable
from rllib_ckpt.reading.records import Record, fields_of, name_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.ray_internals.tune_names import registered_env
from rllib_ckpt.rllib.simulators.nesting import Env, innermost, layers
from rllib_ckpt.serving.classes import real, refusal

# An id, an import path, an env, or a class or function that makes one.
EnvChoice = str | gym.Env | Callable[..., Env]

# Gymnasium's ids for envs that import whatever their arguments name.
_IMPORTING = re.compile(r"GymV\d+Environment.*")
_CONFIG_ARGUMENT = re.compile(r".*(config|cfg|context|ctx).*", re.IGNORECASE)
_GIVE_ONE = "Give the env as env=... (--env on the command line)"


@contextlib.contextmanager
def opened(checkpoint: Checkpoint, given: EnvChoice | None, renders: bool) -> Iterator[Env]:
    """An env of the user's is used as it is, and stays open."""
    if hasattr(given, "step") and not isinstance(given, type):
        yield _checked(given)
        return
    choice = _saved(checkpoint) if given is None else given
    with explained(f"Cannot make the env {choice if isinstance(choice, str) else name_of(choice)}"):
        env = _checked(_make(checkpoint, choice, renders))
    try:
        if renders and getattr(env, "render_mode", None) is None:
            innermost(env).render_mode = "rgb_array"
        yield env
    finally:
        env.close()


def is_multi_agent(env: Env) -> bool:
    return any(isinstance(layer, MultiAgentEnv) for layer in layers(env))


def check_actions(env: Env, agent: Hashable, expected: gym.Space) -> None:
    """Observations are checked one by one. An action that does not fit could pass in silence."""
    found = _action_space(env, agent)
    if found is None or found == expected:
        return
    message = printable(f"The policy acts in {expected}, and this env takes {found}.")
    sizes = [getattr(space, "n", 0) for space in (expected, found)]
    if found.shape != expected.shape or not np.array_equal(sizes[0], sizes[1]):
        raise UsageError(message)
    warnings.warn(f"{message} Wrap the env as it was wrapped in training.", stacklevel=2)


def _action_space(env: Env, agent: Hashable) -> gym.Space | None:
    """A multi-agent env need not tell."""
    if agent is None:
        return env.action_space
    inner = next(layer for layer in layers(env) if isinstance(layer, MultiAgentEnv))
    by_agent = getattr(inner, "action_spaces", None)
    if by_agent and agent in by_agent:
        return by_agent[agent]
    shared = inner.action_space
    if not isinstance(shared, gym.spaces.Dict):
        return shared
    return next((space for name, space in shared.items() if name == agent), None)


def _saved(checkpoint: Checkpoint) -> EnvChoice:
    saved, folder = checkpoint.config.get("env"), checkpoint.folder
    if saved is None:
        raise UsageError(f"{folder} does not name its env. {_GIVE_ONE}.")
    if isinstance(saved, str) and _is_gym_id(saved) and not _IMPORTING.fullmatch(saved):
        return saved
    name = saved if isinstance(saved, str) else name_of(saved)
    if not folder.trusted:
        raise UsageError(
            f"The env of {folder} is {name}, which is no plain Gymnasium id. {_GIVE_ONE}, or pass "
            "trusted=True (--trusted), which imports and runs the code that the checkpoint names."
        )
    if isinstance(saved, Record):
        raise refusal(name, "env", checkpoint, ", or give the env yourself")
    return saved


def _make(checkpoint: Checkpoint, choice: EnvChoice, renders: bool) -> Env:
    if isinstance(choice, str):
        if creator := registered_env(choice):  # which RLlib, too, prefers to Gymnasium's
            return creator(_context(checkpoint))
        if not _is_gym_id(choice) and (found := _imported(choice)):
            return _call(checkpoint, found)
        return _from_id(checkpoint, choice, renders)
    if not callable(choice):
        raise UsageError(f"env must be an id, an env, or what makes one, not {choice!r}.")
    return _call(checkpoint, choice)


def _from_id(checkpoint: Checkpoint, name: str, renders: bool) -> Env:
    arguments = {}
    if _family(name) == _family(str(checkpoint.config.get("env"))):
        arguments = dict(_context(checkpoint))
    elif unused := fields_of(checkpoint.config.get("env_config")):
        message = f"{name} is made without the saved env_config ({', '.join(map(str, unused))})."
        warnings.warn(printable(message), stacklevel=2)
    arguments.pop("render_mode", None)  # "human" would open a window
    if renders:
        arguments["render_mode"] = "rgb_array"
    try:
        return gym.make(name, **arguments)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv, ModuleNotFoundError) as error:
        raise UsageError(
            f"There is no env {name!r} here ({error}). {_GIVE_ONE}: an id such as CartPole-v1, "
            "package:Id for an id that a package registers, or the import path of a class."
        ) from error


def _family(name: str) -> str:
    """An id without its package and its version."""
    return re.sub(r"^.*:|-v\d+$", "", name)


def _imported(path: str) -> Callable[..., Env] | None:
    """The class or function at `module.Name` or `module:Name`. None if it may be an id."""
    module, _, name = path.replace(":", ".").rpartition(".")
    if not module or not name.isidentifier():
        return None
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        if ":" in path:
            return None
        raise UsageError(f"The env {path} does not import ({error}).") from error


def _call(checkpoint: Checkpoint, make: Callable[..., Env]) -> Env:
    """With the saved `env_config`, as RLlib calls it, unless it has no place for one."""
    first = next(iter(inspect.signature(make).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return make()
    is_saved = name_of(make) == name_of(checkpoint.config.get("env"))
    if is_saved or first.default is first.empty or _CONFIG_ARGUMENT.fullmatch(first.name):
        return make(_context(checkpoint))
    return make()


def _context(checkpoint: Checkpoint) -> EnvContext:
    saved = real(dict(fields_of(checkpoint.config.get("env_config"))), "env_config", checkpoint)
    return EnvContext(copy.deepcopy(saved), worker_index=0, num_workers=0)


def _is_gym_id(name: str) -> bool:
    return name in gym.registry or any(f"{name}-v{n}" in gym.registry for n in range(10))


def _checked(env: Any) -> Env:
    if isinstance(env, gym.vector.VectorEnv) or not hasattr(env, "step"):
        raise UsageError(f"Expected a single env, found a {type(env).__name__}.")
    return env
