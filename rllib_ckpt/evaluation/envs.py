"""The env to play in: the one that the user gives, or the one that was saved.

Ray is imported only for an env that needs it, since an exported file plays without.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import pkgutil
import re
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.reading.files.records import fields_of, name_of
from rllib_ckpt.rllib.envs.nesting import Env, innermost, is_gym_id, layers
from rllib_ckpt.state.origins import is_a, package_of

# An id, an import path, an env, a PettingZoo game's module, or a class or function that makes one.
EnvChoice = str | gym.Env | types.ModuleType | Callable[..., Env]

# Gymnasium's ids for envs that import whatever their arguments name.
_IMPORTING = re.compile(r"GymV\d+Environment.*")
_CONFIG_ARGUMENT = re.compile(r".*(config|cfg|context|ctx).*", re.IGNORECASE)
_GIVE_ONE = "Give the env as env=... (--env on the command line)"
_WRAPPERS = {"AECEnv": "PettingZooEnv", "ParallelEnv": "ParallelPettingZooEnv"}


class _Context(dict[str, Any]):
    """Stands for RLlib's `EnvContext`."""

    def __init__(self, values: dict[str, Any], **place: int) -> None:
        super().__init__(values)
        vars(self).update(place, vector_index=0, remote=False, recreated_worker=False)


@dataclasses.dataclass
class Recipe:
    """Holds all that makes an env, but for the caller's choice of it.

    Attributes:
        saved: The env that `source`, a checkpoint or a file, names.
        real: Returns a saved value with that role as it was in the run, or refuses it.
        worker: The index of the runner that it is for, and the number of remote ones.
        replaced: Gymnasium's ids under which the run had registered envs of its own.
        is_used: Whether the env was given the `env_config`.
    """

    source: str
    trusted: bool
    saved: Any
    env_config: dict[str, Any]
    real: Callable[[Any, str], Any]
    worker: tuple[int, int] = (0, 0)
    replaced: Collection[str] = ()
    is_used: bool = False

    def context(self) -> dict[str, Any]:
        self.is_used = True
        values = copy.deepcopy(self.real(self.env_config, "env_config"))
        kind = getattr(sys.modules.get("ray.rllib.env.env_context"), "EnvContext", _Context)
        return kind(values, worker_index=self.worker[0], num_workers=self.worker[1])

    def require_used(self, changes: Mapping[str, Any] | None, given: EnvChoice | None) -> None:
        if changes and not self.is_used:
            raise UsageError(
                f"The env {name_of_choice(given)} takes no config, so env_config (--set) "
                f"cannot change {list(changes)}. Give as env (--env) what takes one."
            )

    def task(self, given: EnvChoice | None, state: dict[str, Any]) -> dict[str, Any]:
        env = name_of_choice(self.saved if given is None else given)
        return {"env": env, "env_config": self.env_config if self.is_used else {}, "state": state}

    def refusal(self, error: Exception) -> UsageError:
        return UsageError(
            f"The env does not take the env_config with {list(self.env_config)} ({error}). To do "
            "without the saved one, pass config={'env_config': None} (--config env_config=null)."
        )


def name_of_choice(choice: object) -> str:
    if isinstance(choice, types.ModuleType):
        return choice.__name__
    return choice if isinstance(choice, str) else name_of(choice)


def updated(base: object, changes: object) -> dict[str, Any]:
    """Merges as RLlib does an `env_config`: dicts at every depth, whatever their "type"."""
    merged = dict(fields_of(base))
    for key, value in fields_of(changes).items():
        both = isinstance(merged.get(key), dict) and isinstance(value, dict)
        merged[key] = updated(merged[key], value) if both else value
    return merged


def registered_env(name: str) -> Callable[[Any], Env] | None:
    if "ray.tune" not in sys.modules:  # then nothing has been registered
        return None
    from rllib_ckpt.rllib.ray_internals import compat

    return compat.registered_env(name)


def is_built(choice: object) -> bool:
    return hasattr(choice, "step") and not isinstance(choice, type)


@contextlib.contextmanager
def opened(recipe: Recipe, given: EnvChoice | None, renders: bool) -> Iterator[Env]:
    """Makes the env. One that the user has built stays open."""
    if is_built(given):
        yield _checked(given)
        return
    choice = _saved(recipe) if given is None else given
    with explained(f"Cannot make the env {name_of_choice(choice)}"):
        env = _checked(_make(recipe, choice, renders))
    try:
        game = game_in(env)
        is_blind = renders and getattr(game, "render_mode", None) is None
        if is_blind and game is env:
            innermost(env).render_mode = "rgb_array"
        elif is_blind:  # and so has not started pygame's fonts
            game.unwrapped.render_mode = "rgb_array"
            with contextlib.suppress(ImportError):
                import pygame

                pygame.font.init()
        yield env
    finally:
        env.close()


def multi_agent_layer(env: Env) -> Env | None:
    """Returns the MultiAgentEnv among its wrappers and itself, or None for a single-agent env."""
    return next((layer for layer in layers(env) if is_a(layer, "MultiAgentEnv")), None)


def check_actions(env: Env, agent: Hashable, expected: gym.Space) -> None:
    """Refuses an env whose actions do not fit, as those, unlike observations, pass in silence."""
    found = space_of(env, agent, "action")
    if found is not None and not _takes_alike(found, expected):
        raise UsageError(
            f"The policy acts in {expected}, and this env takes {found}. {_GIVE_ONE}, wrapped as "
            "it was in training."
        )


def _takes_alike(first: Any, second: Any) -> bool:
    """Tells whether two spaces take the same actions, whatever the type of their numbers."""
    if isinstance(first, gym.spaces.Dict) and isinstance(second, gym.spaces.Dict):
        keys = first.keys()
        return keys == second.keys() and all(_takes_alike(first[k], second[k]) for k in keys)
    if isinstance(first, gym.spaces.Tuple) and isinstance(second, gym.spaces.Tuple):
        return len(first) == len(second) and all(map(_takes_alike, first, second))
    return first.shape == second.shape and all(
        np.allclose(getattr(first, name, 0), getattr(second, name, 0))
        for name in ("low", "high", "n", "nvec", "start")
    )


def space_of(env: Env, agent: Hashable, of: str) -> gym.Space | None:
    """Returns an agent's "action" or "observation" space. A multi-agent env need not tell."""
    if agent is None:
        return getattr(env, f"{of}_space")
    inner = multi_agent_layer(env)
    by_agent = getattr(inner, f"{of}_spaces", None)
    if by_agent and agent in by_agent:
        return by_agent[agent]
    shared = getattr(inner, f"{of}_space")
    if not isinstance(shared, gym.spaces.Dict):
        return shared
    return next((space for name, space in shared.items() if name == agent), None)


def _saved(recipe: Recipe) -> EnvChoice:
    saved, folder = recipe.saved, recipe.source
    if saved is None:
        raise UsageError(f"{folder} does not name its env. {_GIVE_ONE}.")
    if isinstance(saved, str) and saved in recipe.replaced and registered_env(saved) is None:
        raise UsageError(
            f"The run made its env {saved!r} by `register_env`, and only that name was saved. "
            "Gymnasium's env of the same name may be another task. Call `register_env` in this "
            "process too, or give the env as env=... (--env on the command line): module:function "
            f"for a function of yours that makes it, or {saved} if Gymnasium's is the same."
        )
    if isinstance(saved, str) and is_gym_id(saved) and not _IMPORTING.fullmatch(saved):
        return saved
    name = saved if isinstance(saved, str) else name_of(saved)
    # Trust would not help: the name alone was saved.
    is_bare_name = isinstance(saved, str) and "." not in saved and ":" not in saved
    if is_bare_name and not is_gym_id(name) and registered_env(name) is None:
        raise UsageError(
            f"There is no env {name!r} here, and only its name was saved. Call "
            "`register_env` in this process too, or give the env as env=... (--env on the command "
            "line): module:function for a function of yours that makes it, package:Id for an id "
            "that a package registers, or a PettingZoo game such as "
            "pettingzoo.classic.tictactoe_v3."
        )
    if not recipe.trusted:
        raise UsageError(
            f"The env of {folder} is {name}, which is not a plain Gymnasium id. {_GIVE_ONE}, or "
            "pass trusted=True (--trusted), which imports and runs that code."
        )
    try:
        return recipe.real(saved, "env")
    except CheckpointError as error:
        raise CheckpointError(*error.args, "Or give the env yourself.") from None


def _make(recipe: Recipe, choice: EnvChoice, renders: bool) -> Env:
    if isinstance(choice, str):
        if creator := registered_env(choice):  # which RLlib, too, prefers to Gymnasium's
            return creator(recipe.context())
        if not is_gym_id(choice) and (found := _imported(choice)):
            return _make(recipe, found, renders)
        if "/" in choice and not is_gym_id(choice) and (game := _zoo_registered(choice)):
            return _make(recipe, game, renders)
        # The import of `module:name` may have registered that name with Tune.
        if ":" in choice and (creator := registered_env(choice.partition(":")[2])):
            return creator(recipe.context())
        return _from_id(recipe, choice, renders)
    make = _zoo_maker_in(choice) if isinstance(choice, types.ModuleType) else choice
    if not callable(make):
        raise UsageError(f"env must be an id, an env, or what makes one, not {choice!r}.")
    if _takes_config(recipe, make):
        return make(recipe.context())
    if _zoo_wrapper_for(env := make()):
        return _zoo_configured(env, make, recipe, renders)
    return env


def _from_id(recipe: Recipe, name: str, renders: bool) -> Env:
    arguments = dict(recipe.context())
    arguments.pop("render_mode", None)  # "human" would open a window
    if renders:
        arguments["render_mode"] = "rgb_array"
    try:
        return gym.make(name, **arguments)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv, ModuleNotFoundError) as error:
        raise UsageError(
            f"There is no env {name!r} here ({error}). {_GIVE_ONE}: an id such as CartPole-v1, "
            "package:Id for an id that a package registers, or the import path of a class or "
            "function."
        ) from error
    except TypeError as error:
        if not recipe.env_config:
            raise
        raise recipe.refusal(error) from error


def _imported(path: str) -> EnvChoice | None:
    """Imports `module.Name` or `module:Name`. Returns None if it may be an id."""
    module, _, name = path.replace(":", ".").rpartition(".")
    if not module or (":" not in path and not name.isidentifier()):
        return None
    try:
        parent = pkgutil.resolve_name(module)
        if ":" in path or hasattr(parent, name):
            return getattr(parent, name)
        return pkgutil.resolve_name(path)  # a module that is not imported yet
    except (ImportError, AttributeError, ValueError) as error:
        if ":" in path:
            return None
        raise UsageError(f"The env {path} does not import ({error}). {_GIVE_ONE}.") from error


def _takes_config(recipe: Recipe, make: Callable[..., Env]) -> bool:
    """Tells whether `make` has a place for the `env_config`, with which RLlib calls it."""
    first = next(iter(inspect.signature(make).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    is_saved = name_of(make) == name_of_choice(recipe.saved)
    is_needed = first.default is first.empty
    return is_saved or is_needed or bool(_CONFIG_ARGUMENT.fullmatch(first.name))


def _checked(env: Any) -> Env:
    if isinstance(env, gym.vector.VectorEnv) or not hasattr(env, "step"):
        raise UsageError(f"Expected a single env, found a {type(env).__name__}.")
    if wrapper := _zoo_wrapper_for(env):
        return pkgutil.resolve_name(f"ray.rllib.env.wrappers.pettingzoo_env:{wrapper}")(env)
    return env


# PettingZoo


def _zoo_wrapper_for(env: Env) -> str | None:
    """Names RLlib's wrapper for a bare PettingZoo env, and None for any other env."""
    bases = (base.__name__ for base in type(env).__mro__ if package_of(base) == "pettingzoo")
    return next((_WRAPPERS[name] for name in bases if name in _WRAPPERS), None)


def game_in(env: Env) -> Env:
    """Returns what draws the picture. RLlib's wrappers give its `render` an argument too many."""
    if is_a(env, "PettingZooEnv"):
        return env.env
    return env.par_env if is_a(env, "ParallelPettingZooEnv") else env


def _zoo_maker_in(module: types.ModuleType) -> Callable[..., Env] | None:
    """Returns what makes the game of a module such as `pettingzoo.classic.rps_v2`.

    One that is played in turns has no `parallel_env`, or one that refuses to work.
    """
    metadata = getattr(getattr(module, "raw_env", None), "metadata", {})
    is_parallel = hasattr(module, "parallel_env") and metadata.get("is_parallelizable", True)
    return getattr(module, "parallel_env" if is_parallel else "env", None)


def _zoo_registered(name: str) -> Callable[..., Env] | None:
    """Returns what makes a game by its id, such as `classic/rps_v2`, if PettingZoo has ids."""
    try:
        from pettingzoo import spec
        from pettingzoo.env_registry.exceptions import PettingZooRegistryError
    except ImportError:
        return None
    for kind in ("parallel", "aec"):
        with contextlib.suppress(PettingZooRegistryError):
            return spec(kind, name).make
    return None


def _zoo_configured(env: Env, make: Callable[..., Env], recipe: Recipe, renders: bool) -> Env:
    """Makes `env` anew with the saved `env_config`, which PettingZoo takes as keywords."""
    bound = make.keywords if isinstance(make, functools.partial) else {}
    parameters = inspect.signature(make).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    # Its render_mode may be "human", which would open a window.
    given = recipe.context() if parameters else {}
    settings = {k: v for k, v in given.items() if k not in (*bound, "render_mode")}
    if renders and (takes_any or "render_mode" in parameters):
        settings["render_mode"] = "rgb_array"
    if not settings:
        return env
    env.close()
    try:
        return make(**settings)
    except TypeError as error:
        raise recipe.refusal(error) from error
