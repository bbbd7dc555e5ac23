"""Reaching the envs of Gymnasium's `AsyncVectorEnv`, each of which has a process of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.vector.utils import batch_space, create_empty_array, iterate

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.user_state import sharing
from rllib_ckpt.state import renaming

T = TypeVar("T")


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
