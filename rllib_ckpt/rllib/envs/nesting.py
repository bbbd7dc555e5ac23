"""Reaching the envs inside an env: under whatever names it holds them, or in subprocesses."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.vector.utils import batch_space, create_empty_array, iterate
from ray.rllib.utils.typing import AgentID

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals.compat import is_handle
from rllib_ckpt.rllib.user_state import sharing
from rllib_ckpt.state import renaming
from rllib_ckpt.state.origins import is_stock, package_of
from rllib_ckpt.state.tree import PLAIN, children, own_dict

T = TypeVar("T")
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
    named_so = (base for base in kind.__mro__ if base.__name__ in _BASES)
    return any(package_of(base) == _BASES[base.__name__] for base in named_so)


def agents_of(env: Env) -> list[AgentID]:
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
            elif depth < _DEPTH and _may_hold_envs(value):
                seen.add(id(value))
                pending.append((f"{path}/{key}", value, depth + 1))


def _held(holder: object) -> Iterable[tuple[Any, object]]:
    if isinstance(holder, dict | list | tuple | deque) and not is_env(holder):
        return (children(holder) or ()) if len(holder) <= _ITEMS else ()
    return (own_dict(holder) or {}).items()


def _may_hold_envs(value: object) -> bool:
    if isinstance(value, dict | list | tuple | deque):
        return True
    is_rllibs = any(map(is_stock, type(value).__mro__))
    is_library = package_of(type(value)) in ("builtins", "gymnasium", "numpy", "torch")
    return not (is_rllibs or is_library or is_handle(value))


# The envs of Gymnasium's `AsyncVectorEnv`, each of which has a process of its own


def _run(env: Env, pickled: bytes) -> bytes:
    try:  # an error would end the process
        jobs, names = pickler.loads(pickled)
        with names.in_force(), sharing.apart():  # a fork has inherited that of its parent
            return pickler.dumps((None, jobs[env._ckpt_index](env)))
    except CheckpointError as error:
        return pickler.dumps((error, None))
    except Exception as error:
        return pickler.dumps((CheckpointError(f"{type(error).__name__}: {error}"), None))


class _ReachableClass:
    """A subclass of the outermost wrapper's, since the vector env can only call methods.

    It becomes that class when it is unpickled, as `multiprocessing` cannot send a new one.
    """

    def __init__(self, base: type) -> None:
        self.base = base

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        body = {"__module__": self.base.__module__, "__slots__": (), "_ckpt_run": _run}
        return type, (self.base.__name__, (self.base,), body)


def class_of(env: Env) -> type:
    """Returns the class that the env was made with."""
    cls: type = type(env)
    return cls.__bases__[0] if "_ckpt_run" in vars(cls) else cls


def in_subprocesses(vector: gym.vector.AsyncVectorEnv, jobs: list[Callable[[Env], T]]) -> list[T]:
    """Runs each env's job in that env's process."""
    if "_ckpt_is_reachable" not in vars(vector):
        classes = vector.call("__getattribute__", "__class__")
        vector.set_attr("__class__", list(map(_ReachableClass, classes)))
        vector.set_attr("_ckpt_index", list(range(vector.num_envs)))
        vars(vector)["_ckpt_is_reachable"] = True
    sent = pickler.dumps((jobs, renaming.current()))
    outcomes = list(map(pickler.loads, vector.call("_ckpt_run", sent)))
    if errors := [error for error, _ in outcomes if error is not None]:
        raise errors[0]
    return [result for _, result in outcomes]


def set_done(vector: gym.vector.AsyncVectorEnv, are_done: list[bool]) -> None:
    """Tells each process whether its env is done, which it keeps in a local variable."""
    in_subprocesses(vector, [partial(_pretend_until_step, is_done=is_done) for is_done in are_done])
    vector.reset()
    vector.step(create_empty_array(vector.single_action_space, len(are_done)))


def _pretend_until_step(env: Env, is_done: bool) -> None:
    """Makes the next reset and step leave the env alone, and only say whether it is done."""
    replaced = {name: vars(env)[name] for name in ("reset", "step") if name in vars(env)}
    space = env.observation_space
    blank = next(iterate(batch_space(space), create_empty_array(space, 1)))

    def step(action: object) -> tuple[Any, ...]:
        del env.reset, env.step
        env.__dict__.update(replaced)
        return blank, 0.0, is_done, False, {}

    env.__dict__.update(reset=lambda **_: (blank, {}), step=step)
