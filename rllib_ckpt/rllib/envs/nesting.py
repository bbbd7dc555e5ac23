"""Reaching the envs inside an env, under whatever names it holds them. Imports no ray."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym

from rllib_ckpt.state.origins import is_pythons_handle, is_stock, package_of
from rllib_ckpt.state.tree import PLAIN, children, own_dict, per_class

Env = Any  # of Gymnasium, RLlib or PettingZoo, which share no base
Nested = dict[str, Env]  # by the path of attributes that leads to each. The outermost has "".

_BASES = {"AECEnv": "pettingzoo", "ParallelEnv": "pettingzoo", "Env": "gym"}
# How far to look between one env and the next. Anything beyond is taken for data.
_DEPTH = 4
_ITEMS = 256


def is_env(obj: object) -> bool:
    kind = type(obj)
    if issubclass(kind, gym.Env | gym.vector.VectorEnv | gym.utils.EzPickle):
        return own_dict(obj) is not None
    return _is_other_env(kind)


@per_class
def _is_other_env(kind: type) -> bool:
    named_so = (base for base in kind.__mro__ if base.__name__ in _BASES)
    return any(package_of(base) == _BASES[base.__name__] for base in named_so)


def is_gym_id(name: str) -> bool:
    """Tells whether Gymnasium has an env of that name, with or without its version."""
    return name in gym.registry or any(f"{name}-v{n}" in gym.registry for n in range(10))


def agents_of(env: Env) -> list[Any]:
    """Returns the agents that it declares. An old-stack env may have only a set of ids."""
    for name in ("possible_agents", "agents"):
        if agents := getattr(env, name, None):
            return list(agents)
    return sorted(env.get_agent_ids(), key=str) if hasattr(env, "get_agent_ids") else []


def nested(env: Env) -> Nested:
    """Returns `env` and all that it holds, from the outside in.

    An env that is held twice, as by `self.current = self.tasks[i]`, goes by the path that does not
    change: that through the wrappers' `env`, or else the one that it had at the build.
    """
    found, seen = dict[str, Env](), set[int]()
    lasting, others = deque([("", env)]), deque[tuple[str, Env]]()
    while lasting or others:
        path, holder = (lasting or others).popleft()
        if id(holder) in seen:
            continue
        found[path] = holder
        seen.add(id(holder))
        built = (own_dict(holder) or {}).get("_ckpt_holds", {})
        for place, each in _held_envs(holder):
            if place == "/env" or built.get(place) == id(each):
                lasting.append((path + place, each))
            else:
                others.append((path + place, each))
    return found


def note_places(env: Env) -> None:
    """Notes where each env holds the others, once it is built."""
    envs = nested(env)
    for path, holder in envs.items():
        places = {p: id(each) for p, each in _held_envs(holder) if envs.get(path + p) is each}
        if places:
            holder.__dict__.setdefault("_ckpt_holds", places)


def is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}/")


def holds_others(path: str, envs: Nested) -> bool:
    return any(is_inside(other, path) for other in envs)


def layers(env: Env) -> list[Env]:
    """Returns an env's wrappers from the outside in, and the env."""
    inner = getattr(env, "__dict__", {}).get("env")
    return [env, *(layers(inner) if inner is not None and inner is not env else [])]


def innermost(env: Env) -> Env:
    """Returns the last layer that is an env. An `env` may also be a game or a connection."""
    for inner in layers(env)[1:]:
        if not is_env(inner):
            break
        env = inner
    return env


def name_of(env: Env) -> str:
    return type(layers(env)[-1] if isinstance(env, gym.Wrapper) else env).__name__


def _held_envs(env: Env) -> Iterator[tuple[str, Env]]:
    """Yields the envs that it holds itself, each under every path that leads to it."""
    seen = set[int]()
    pending: deque[tuple[str, object, int]] = deque([("", env, 0)])
    while pending:
        path, holder, depth = pending.popleft()
        for key, value in _held(holder):
            if type(value) in PLAIN or id(value) in seen or str(key).startswith("_ckpt"):
                continue
            if is_env(value):
                yield f"{path}/{key}", value
            elif depth < _DEPTH and _may_hold_envs(type(value)):
                seen.add(id(value))
                pending.append((f"{path}/{key}", value, depth + 1))


def _held(holder: object) -> Iterable[tuple[Any, object]]:
    if isinstance(holder, dict | list | tuple | deque) and not is_env(holder):
        return (children(holder) or ()) if len(holder) <= _ITEMS else ()
    return (own_dict(holder) or {}).items()


@per_class
def _may_hold_envs(kind: type) -> bool:
    if issubclass(kind, dict | list | tuple | deque):
        return True
    is_rllibs = any(map(is_stock, kind.__mro__))
    is_library = package_of(kind) in ("builtins", "gymnasium", "numpy", "torch")
    return not (is_rllibs or is_library or is_pythons_handle(kind))
