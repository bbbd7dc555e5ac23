"""PettingZoo's envs, which RLlib knows only behind its own two wrappers."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv

from rllib_ckpt.api.text import warn
from rllib_ckpt.rllib.ray_internals.origins import package_of
from rllib_ckpt.rllib.simulators.nesting import Env

_WRAPPERS = {"AECEnv": PettingZooEnv, "ParallelEnv": ParallelPettingZooEnv}


def wrapper_for(env: Env) -> type | None:
    """RLlib's wrapper for a bare PettingZoo env. None for any other env."""
    bases = (base.__name__ for base in type(env).__mro__ if package_of(base) == "pettingzoo")
    return next((_WRAPPERS[name] for name in bases if name in _WRAPPERS), None)


def game_in(env: Env) -> Env:
    """What draws the picture. RLlib's wrappers call its `render` with an argument that it lacks."""
    if isinstance(env, PettingZooEnv):
        return env.env
    return env.par_env if isinstance(env, ParallelPettingZooEnv) else env


def let_draw(game: Env) -> None:
    """One that was made without a `render_mode`, and so has not started pygame's fonts."""
    game.unwrapped.render_mode = "rgb_array"
    with contextlib.suppress(ImportError):
        import pygame

        pygame.font.init()


def maker_in(module: types.ModuleType) -> Callable[..., Env] | None:
    """A game is known by its module, such as `pettingzoo.classic.rps_v2`.

    One that is played in turns has no `parallel_env`, or one that refuses to work.
    """
    metadata = getattr(getattr(module, "raw_env", None), "metadata", {})
    is_parallel = hasattr(module, "parallel_env") and metadata.get("is_parallelizable", True)
    return getattr(module, "parallel_env" if is_parallel else "env", None)


def registered(name: str) -> Callable[..., Env] | None:
    """What makes the game with an id such as `classic/rps_v2`, in a PettingZoo that has ids."""
    try:
        from pettingzoo import spec
        from pettingzoo.env_registry.exceptions import PettingZooRegistryError
    except ImportError:
        return None
    with contextlib.suppress(PettingZooRegistryError):
        return spec("parallel", name).make
    with contextlib.suppress(PettingZooRegistryError):
        return spec("aec", name).make
    return None


def configured(env: Env, make: Callable[..., Env], settings: dict[str, Any], renders: bool) -> Env:
    """`env` made anew with the saved `env_config`, which PettingZoo takes as keywords."""
    bound = make.keywords if isinstance(make, functools.partial) else {}
    parameters = inspect.signature(make).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    drawing = {"render_mode": "rgb_array"} if renders else {}
    if not takes_any and "render_mode" not in parameters:
        drawing = {}
    # Its render_mode may be "human", which would open a window.
    settings = {k: v for k, v in settings.items() if k not in (*bound, "render_mode")}
    if not parameters or not (settings or drawing):
        return env
    env.close()
    try:
        return make(**settings, **drawing)
    except TypeError as error:
        warn(f"The env is made without the saved env_config, which it refuses ({error}).")
        return make(**drawing)
