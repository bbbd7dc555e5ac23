"""The attributes of one env or wrapper: those that pickle, and what the others mean."""

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import re
from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np
from ray.rllib.env.env_context import EnvContext

from rllib_ckpt import schema
from rllib_ckpt.rllib.envs import nesting, simulators
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.pickling.relinking import Links, names_of
from rllib_ckpt.rllib.user_state import data, scopes
from rllib_ckpt.rllib.user_state.three_way import ThreeWay
from rllib_ckpt.state import attributes, renaming
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.origins import is_users_code, package_of
from rllib_ckpt.state.tree import PLAIN, leaves
from rllib_ckpt.state.tree import attributes as attributes_of

# How the env was made, and our own additions.
_WIRING = frozenset(
    {"spec", "_spec", "cached_spec", "_cached_spec", "metadata", "_metadata", "_saved_kwargs"}
    | {"step", "reset", "env_fns"}
)
_WIRING_PREFIXES = ("_ckpt", "_ezpickle_")
_DRAWING_PACKAGES = ("pygame", "pyglet", "glfw", "OpenGL", "matplotlib", "tkinter", "cv2")
_DRAWING = re.compile(r"render|viewer|window|screen|display|pygame|isopen", re.IGNORECASE)

Test = Callable[[object], bool]
StateMethods = tuple[Callable[[], object], Callable[[object], object]]


@dataclasses.dataclass
class Survey:
    fields: schema.Attributes = dataclasses.field(default_factory=dict)  # which pickle
    staying: list[str] = dataclasses.field(default_factory=list)  # all others
    opaque: list[str] = dataclasses.field(default_factory=list)  # those that may hold state


def pickling_with(links: Links) -> Test:
    return functools.partial(data.pickles, names=names_of(links))


def own_values(env: Env) -> schema.Attributes:
    found = attributes_of(env).items()
    return {k: v for k, v in found if k not in _WIRING and not k.startswith(_WIRING_PREFIXES)}


def survey(env: Env, pickles: Test) -> Survey:
    found, simulator, excluded = Survey(), simulators.of(env), attributes.excluded(env)
    for name, value in own_values(env).items():
        if name in simulator.staying or name in excluded:
            continue
        is_view = _is_native_view(value, env)
        if type(value) in PLAIN or (not is_view and pickles(value)):
            found.fields[name] = value
            continue
        found.staying.append(name)
        was_built = name in vars(env).get("_ckpt_built_with", ())
        if not (_is_for_drawing(name, value) or (was_built and holds_no_state(value))):
            found.opaque.append(name)
    return found


def note_built(env: Env) -> None:
    """Notes an env's attributes. A handle that it opens later is missing from a restore's env."""
    present = {name for name, value in attributes_of(env).items() if value is not None}
    env.__dict__.setdefault("_ckpt_built_with", present)


def needs_replay(env: Env, found: Survey) -> bool:
    if state_methods(env, found) or not found.opaque:
        return False
    return simulators.of(env).needs_replay or not attributes.declared(env)


def take(env: Env, found: Survey) -> schema.EnvState:
    """Returns the env's state, whose values are the live ones."""
    state = schema.EnvState(fields=found.fields, staying=found.staying, opaque=found.opaque)
    if get_native := simulators.of(env).get_native:
        state["native"] = get_native(env)
    return state


def put(
    env: Env, state: schema.EnvState, merge: ThreeWay | None, is_replayed: bool = False
) -> None:
    """Sets an env's attributes. Equal ones stay if it `is_replayed`, as it may refer to them."""
    live, simulator, values = attributes_of(env), simulators.of(env), dict(state["fields"])
    foreign = {*map(id, nesting.nested(env).values()), *map(id, live.values())}
    data.fill_gaps(values, live, foreign)
    renaming.follow_folders(values, foreign)
    if merge:
        merge.apply(values)
    is_lacking = any(live.get(name) is None for name in state["opaque"])
    for name, value in values.items():
        # A flag may say that a window or a file is open, which in this process it is not.
        is_flag = isinstance(value, bool) and name not in attributes.declared(env)
        if is_flag and (is_lacking or (state["staying"] and _DRAWING.search(name))):
            continue
        if is_replayed and name in live and _stays_in_replay(live[name], value):
            continue
        object.__setattr__(env, name, value)
    if simulator.after_restore:
        simulator.after_restore(env)


def remove_later_ones(env: Env, state: schema.EnvState, pickles: Test) -> None:
    """Removes what the env has set since the save, which it must not find after a rollback."""
    saved = {*state["fields"], *state["staying"]}
    for name in (vars(env).keys() & own_values(env)) - saved:
        is_later = name not in vars(env).get("_ckpt_built_with", ()) and vars(env)[name] is not None
        is_own = is_later and scopes.is_named_by_user(env, name)
        if is_own and name in survey(env, pickles).fields:
            del env.__dict__[name]


def observed(env: Env) -> object:
    """Returns its observation, or None if it cannot be asked or has not been reset."""
    if observe := simulators.of(env).observe:
        with contextlib.suppress(Exception):
            return observe(env)
    return None


def state_methods(env: Env, found: Survey) -> StateMethods | None:
    """Returns the env's own methods to save and to restore itself, if it has any."""
    getter, setter = (getattr(type(env), name, None) for name in ("get_state", "set_state"))
    if _takes(getter, 1) and _takes(setter, 2):  # MuJoCo's `set_state` takes two arrays
        return env.get_state, env.set_state
    hooks = [getattr(type(env), name, None) for name in ("__getstate__", "__setstate__")]
    if found.opaque and all(hook and is_users_code(hook) for hook in hooks):
        # Most such hooks only drop what does not pickle.
        state = env.__getstate__()
        if type(state) is not dict or any(
            value is not None for name, value in state.items() if name not in found.fields
        ):
            return env.__getstate__, env.__setstate__
    return None


def holds_no_state(value: object) -> bool:
    """Tells whether it is a lock, a log or the config, of which each process has its own."""
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    if isinstance(value, logging.Logger | logging.Handler | EnvContext):
        return True
    return package_of(type(value)) in ("_thread", "_csv")


def _stays_in_replay(live: object, saved: object) -> bool:
    packages = (package_of(type(leaf)) for _, leaf in leaves(live))
    is_native = any(each in simulators.NATIVE_PACKAGES for each in packages)
    return is_native or not compare(live, saved, ignored=(gym.Space,))


def _is_for_drawing(name: str, value: object) -> bool:
    if isinstance(value, Iterator):  # such as a `window` over prices
        return False
    parts = [leaf for _, leaf in leaves(value) if type(leaf) not in PLAIN]
    if _DRAWING.search(name) or _DRAWING.search(type(value).__name__):
        return True
    return bool(parts) and all(package_of(type(part)) in _DRAWING_PACKAGES for part in parts)


def _is_native_view(value: object, env: Env) -> bool:
    """Tells whether it is an array over the memory of a simulator in `env`."""
    if not isinstance(value, np.ndarray):
        return False
    while isinstance(value, np.ndarray):
        value = value.base
    if package_of(type(value)) != "mujoco" and type(value).__name__ != "PyCapsule":
        return False
    return any(simulators.of(each).has_views for each in nesting.nested(env).values())


def _takes(function: object, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True
