"""Looking into RLlib's objects, where it has no call for that."""

import abc
import contextlib
import io
import logging
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import ray
import torch
from ray._private.utils import estimate_available_memory
from ray.train._internal.session import _TrainingResult as TrainingResult  # noqa: F401
from ray.tune import Trainable
from ray.util.metrics import Metric

from rllib_ckpt import systems
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig
from rllib_ckpt.state.convert import is_sharing, sharing_memory
from rllib_ckpt.state.origins import is_overridden, package_of
from rllib_ckpt.state.origins import is_stock as is_stock  # (forwards)
from rllib_ckpt.state.rng import rngs_preserved

# The base of our mixins. It tells a type checker that RLlib's class supplies the rest.
Mixin: Any = object
# Python changes an object's class only to one with the same root, and an Algorithm's is ABC.
AbstractMixin: Any = abc.ABC

_HANDLES = (
    *(io.IOBase, logging.Logger, logging.Handler, torch.Stream, torch.Event, weakref.finalize),
    *(ray.actor.ActorHandle, ray.ObjectRef, ray.data.DataIterator, ray.data.Dataset),
    *(Algorithm, Metric),
)
_HANDLE_MODULES = frozenset(
    {
        *("threading", "_thread", "queue", "_queue", "multiprocessing", "concurrent", "asyncio"),
        *("socket", "_socket", "ssl", "select", "selectors", "http", "subprocess", "_contextvars"),
        *("tempfile", "_csv", "sqlite3", "dbm", "shelve", "mmap", "zipfile", "tarfile", "codecs"),
    }
)


def is_a(obj: object, name: str) -> bool:
    """`isinstance` by RLlib's class name, which spares importing every algorithm."""
    return any(cls.__name__ == name and is_stock(cls) for cls in type(obj).__mro__)


def is_new_stack(config: AlgorithmConfig) -> bool:
    return bool(config.enable_rl_module_and_learner)


def is_asynchronous(algorithm: Algorithm) -> bool:
    return is_a(algorithm, "IMPALA")


def is_handle(obj: object) -> bool:
    """Tells whether it belongs to the process, as a file or an actor does, and not to the run."""
    return is_handle_class(type(obj))


def is_handle_class(cls: type) -> bool:
    return issubclass(cls, _HANDLES) or package_of(cls) in _HANDLE_MODULES


def hidden_from_overrides(obj: object, *names: str) -> contextlib.AbstractContextManager[None]:
    """Keeps live memory out of a state that is being taken, if the user's methods may edit it."""
    return sharing_memory(is_sharing() and not is_overridden(obj, *names))


@contextlib.contextmanager
def all_policies_loaded(worker: object) -> Iterator[None]:
    """With more policies than `policy_map_capacity`, a look at each would evict those in use,
    and with them the episodes under way."""
    policies = getattr(worker, "policy_map", None)
    if policies is None or len(policies) <= policies.capacity:
        yield
        return
    capacity, in_use, policies.capacity = policies.capacity, list(policies._deque), sys.maxsize
    try:
        with rngs_preserved():
            list(policies.values())
        yield
    finally:
        for policy_id in (i for i in in_use if i in policies):
            policies[policy_id]  # which makes it the most recent
        policies.capacity = capacity
        while len(policies._deque) > capacity:
            policies._stash_least_used_policy()


def free_memory() -> int:
    """In bytes, within every limit on this process. Ray reads only the outermost cgroup's."""
    return min([int(estimate_available_memory()), *systems.room_in_cgroups()])


def is_inside(algorithm: Algorithm, method: str) -> bool:
    """Whether this thread is within a call of that method of the Algorithm's."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(f.f_code.co_name == method and f.f_locals.get("self") is algorithm for f in frames)


def calling_from_checkpoint() -> dict[str, Any] | None:
    """The arguments of a running stock `Algorithm.from_checkpoint`.

    On the old stack it reads the files itself and hands the new Algorithm only their content.
    Its frame is the one place to learn the folder, which holds the manifest and the buffer.
    """
    return _locals_of("from_checkpoint", Algorithm)


def restoring_from() -> object:
    """What a running stock `Trainable.restore` was given. It hands on only a local copy."""
    return (_locals_of("restore", Trainable) or {}).get("checkpoint_result")


def _locals_of(method: str, cls: type) -> dict[str, Any] | None:
    module = vars(sys.modules[cls.__module__])
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == method and frame.f_globals is module:
            return dict(frame.f_locals)
    return None
