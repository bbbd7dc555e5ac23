"""Looking into the objects, frames, registry and node of Ray, where it has no call for that."""

import abc
import contextlib
import selectors
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch
from ray._private.utils import estimate_available_memory
from ray._private.worker import global_worker
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.train._internal.session import _TrainingResult as TrainingResult  # noqa: F401
from ray.tune import Trainable
from ray.tune.registry import ENV_CREATOR, _global_registry
from ray.util.metrics import Metric

from rllib_ckpt import systems
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig
from rllib_ckpt.state.convert import is_sharing, sharing_memory
from rllib_ckpt.state.origins import is_a, is_overridden, is_pythons_handle
from rllib_ckpt.state.rng import rngs_preserved

# The base of our mixins. It tells a type checker that RLlib's class supplies the rest.
Mixin: Any = object
# Python changes an object's class only to one with the same root, and an Algorithm's is ABC.
AbstractMixin: Any = abc.ABC

_SUFFIX = "_rllib_ckpt"  # of our classes' names in Tune's registry
_HANDLES = (
    *(ray.actor.ActorHandle, ray.ObjectRef, ray.data.DataIterator, ray.data.Dataset),
    *(Algorithm, Metric, torch.Stream, torch.Event),
)


def is_new_stack(config: AlgorithmConfig) -> bool:
    return bool(config.enable_rl_module_and_learner)


def is_asynchronous(algorithm: Algorithm) -> bool:
    return is_a(algorithm, "IMPALA")


def is_handle(obj: object) -> bool:
    """Tells whether it belongs to the process, as a file or an actor does, and not to the run."""
    return is_handle_class(type(obj))


def is_handle_class(cls: type) -> bool:
    return issubclass(cls, _HANDLES) or is_pythons_handle(cls)


def hidden_from_overrides(obj: object, *names: str) -> contextlib.AbstractContextManager[None]:
    """Keeps live memory out of a state that is being taken, if the user's methods may edit it."""
    return sharing_memory(is_sharing() and not is_overridden(obj, *names))


@contextlib.contextmanager
def all_policies_loaded(worker: object) -> Iterator[None]:
    """Keeps all of a worker's policies in memory for the block.

    With more than `policy_map_capacity`, a look at each would evict those in use, and with them
    the episodes under way.
    """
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
    """Returns the bytes left within every limit. Ray reads only the outermost cgroup's."""
    return min([int(estimate_available_memory()), *systems.room_in_cgroups()])


def is_inside(algorithm: Algorithm, method: str) -> bool:
    """Tells whether this thread is within a call of that method of the Algorithm's."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(f.f_code.co_name == method and f.f_locals.get("self") is algorithm for f in frames)


def calling_from_checkpoint() -> dict[str, Any] | None:
    """Returns the arguments of a running stock `Algorithm.from_checkpoint`.

    On the old stack it reads the files itself and hands the new Algorithm only their content.
    Its frame is the one place to learn the folder, which holds the manifest and the buffer.
    """
    return _locals_of("from_checkpoint", Algorithm)


def restoring_from() -> object:
    """Returns what a running stock `Trainable.restore` was given. It hands on only a local copy."""
    return (_locals_of("restore", Trainable) or {}).get("checkpoint_result")


def _locals_of(method: str, cls: type) -> dict[str, Any] | None:
    module = vars(sys.modules[cls.__module__])
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == method and frame.f_globals is module:
            return dict(frame.f_locals)
    return None


def wait_for_death(until: threading.Event) -> None:
    """Waits for the end of the raylet, the process through which a driver reaches all of Ray.

    Behind Ray Client there is no raylet on this machine, and only `until` ends the wait.
    """
    address = getattr(global_worker.node, "raylet_socket_name", None)
    if address is None or not address.startswith("/") or not hasattr(socket, "AF_UNIX"):
        until.wait()
        return
    with socket.socket(socket.AF_UNIX) as connection, selectors.DefaultSelector() as selector:
        try:
            connection.connect(address)
        except (ConnectionRefusedError, FileNotFoundError):
            return
        # It sends nothing to a client that asks for nothing, so only its end makes this readable.
        selector.register(connection, selectors.EVENT_READ)
        while not until.is_set() and not selector.select(0.1):
            continue


def is_registered_env(name: str) -> bool:
    """Tells whether `tune.register_env` was given that name, without unpickling its maker."""
    return _global_registry.contains(ENV_CREATOR, name)


def registered_env(name: str) -> Callable[[Any], Any] | None:
    """Returns what `tune.register_env` was given. Asking starts no cluster."""
    return _global_registry.get(ENV_CREATOR, name) if is_registered_env(name) else None


class TuneName:
    """Gives one of our classes a `_name`, which Tune prefers to `__name__`.

    Our `PPO` would otherwise replace stock's for everyone who asks the registry for "PPO".
    """

    def __get__(self, instance: object, owner: type) -> str:
        if instance is not None or owner.__name__ not in ALGORITHMS:
            raise AttributeError("_name")
        return _Suffixed(owner.__name__ + _SUFFIX)


class _Suffixed(str):
    def __ne__(self, other: object) -> bool:
        # `Tuner.restore` asks this, and experiments of release 0.1 hold the bare name.
        return other not in (str(self), self.removesuffix(_SUFFIX))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)
