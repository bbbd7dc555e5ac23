"""Reaching the envs of Gymnasium's `AsyncVectorEnv`, each of which has a process of its own."""

from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.ray_internals import compat, pickling
from rllib_ckpt.rllib.simulators.nesting import Env

Result = TypeVar("Result")


class _Reachable(compat.Mixin):
    """Goes before the class of the outermost wrapper. The vector env can only call methods."""

    _ckpt_is_done: bool | None = None  # if set, the next step only says so

    def _ckpt_run(self, pickled: bytes) -> bytes:
        try:  # an error would end the process
            jobs = pickling.loads(pickled)
            return pickling.dumps((None, jobs[self._ckpt_index](self)))
        except CheckpointError as error:
            return pickling.dumps((error, None))
        except Exception as error:
            return pickling.dumps((CheckpointError(f"{type(error).__name__}: {error}"), None))

    def step(self, action: Any) -> Any:
        if self._ckpt_is_done is None:
            return super().step(action)
        is_done, self._ckpt_is_done = self._ckpt_is_done, None
        return self._ckpt_blank(), 0.0, is_done, False, {}

    def reset(self, **kwargs: Any) -> Any:
        return super().reset(**kwargs) if self._ckpt_is_done is None else (self._ckpt_blank(), {})

    def _ckpt_blank(self) -> Any:
        batch = gym.vector.utils.create_empty_array(self.observation_space, 1)
        return next(
            gym.vector.utils.iterate(gym.vector.utils.batch_space(self.observation_space), batch)
        )


class _ReachableClass:
    """Becomes the class when it is unpickled, as `multiprocessing` cannot send a new one."""

    def __init__(self, base: type) -> None:
        self.base = base

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type, (
            self.base.__name__,
            (_Reachable, self.base),
            {"__module__": self.base.__module__},
        )


def on_each(vector: gym.vector.AsyncVectorEnv, jobs: list[Callable[[Env], Result]]) -> list[Result]:
    if "_ckpt_is_reachable" not in vars(vector):
        classes = vector.call("__getattribute__", "__class__")
        vector.set_attr("__class__", list(map(_ReachableClass, classes)))
        vector.set_attr("_ckpt_index", list(range(vector.num_envs)))
        vars(vector)["_ckpt_is_reachable"] = True
    outcomes = list(map(pickling.loads, vector.call("_ckpt_run", pickling.dumps(jobs))))
    if errors := [error for error, _ in outcomes if error is not None]:
        raise errors[0]
    return [result for _, result in outcomes]


def set_done(vector: gym.vector.AsyncVectorEnv, are_done: list[bool]) -> None:
    """A process resets its env after a step that says so, and keeps that in a local variable."""
    vector.set_attr("_ckpt_is_done", are_done)
    vector.reset()
    vector.step(
        gym.vector.utils.create_empty_array(vector.single_action_space, len(are_done), np.zeros)
    )
