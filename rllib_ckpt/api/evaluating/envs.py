"""The env to play in: the one that the user gives, or the one that the checkpoint names."""

import contextlib
import copy
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from ray.rllib.env.env_context import EnvContext

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.records import Record, fields_of, name_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.ray_internals.tune_names import registered_env
from rllib_ckpt.rllib.simulators.nesting import Env, innermost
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
        env = _checked(_make(checkpoint, choice, given is not None, renders))
    try:
        if renders and getattr(env, "render_mode", None) is None:
            innermost(env).render_mode = "rgb_array"
        yield env
    finally:
        env.close()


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


def _make(checkpoint: Checkpoint, choice: EnvChoice, is_given: bool, renders: bool) -> Env:
    if isinstance(choice, str):
        if (is_given or checkpoint.folder.trusted) and (creator := registered_env(choice)):
            return creator(_context(checkpoint))
        if not _is_gym_id(choice) and (found := _imported(choice)):
            return _call(checkpoint, found)
        return _from_id(checkpoint, choice, renders)
    if not callable(choice):
        raise UsageError(f"env must be an id, an env, or what makes one, not {choice!r}.")
    return _call(checkpoint, choice)


def _from_id(checkpoint: Checkpoint, name: str, renders: bool) -> Env:
    is_saved = name.rpartition(":")[2] == str(checkpoint.config.get("env")).rpartition(":")[2]
    arguments = dict(_context(checkpoint)) if is_saved else {}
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
