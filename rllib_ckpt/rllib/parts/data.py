"""Whether a value is data, and its pickle if it is."""

import copyreg
import dataclasses
import enum
import io
import pickle
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
import torch
import xxhash
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.evaluation.episode_v2 import EpisodeV2
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_ckpt.rllib import ray_types
from rllib_ckpt.rllib.ray_internals import relinking
from rllib_ckpt.rllib.ray_internals.origins import has_own_pickle_hooks, is_handle
from rllib_ckpt.rllib.ray_internals.pickling import steadily
from rllib_ckpt.rllib.ray_internals.relinking import Links, Names
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.weights import digest_of

_RLLIBS_OWN = (
    *(ray_types.Algorithm, ray_types.AlgorithmConfig, ray_types.Learner, ray_types.LearnerGroup),
    *(ray_types.EnvRunner, ray_types.EnvRunnerGroup, ray_types.Policy, ray_types.RLlibCallback),
    *(ray_types.ConnectorV2, MetricsLogger, SingleAgentEpisode, MultiAgentEpisode, EpisodeV2),
    *(gym.Env, gym.vector.VectorEnv),
)


class Obstacle(enum.Enum):
    HANDLE = "a handle"  # or anything else that does not pickle
    REFERENCE = "a reference"  # to one of RLlib's own objects, or to code


class NotData(Exception):
    def __init__(self, obstacle: Obstacle, culprit: str) -> None:
        super().__init__(f"{obstacle.value} ({culprit})")
        self.obstacle = obstacle


@dataclasses.dataclass(frozen=True)
class Dump:
    """The tensors stay outside the pickle, so that they are stored and placed like any other."""

    pickled: bytes | None  # None if the value is larger than the limit
    tensors: list[torch.Tensor]
    digest: bytes
    kinds: frozenset[type]  # of the objects in it, other than numbers, containers and arrays
    found: frozenset[int]  # the ids of those objects in it that were sought


@steadily
def dump(
    value: object, names: Names, limit: int | None = None, sought: Collection[int] = ()
) -> Dump:
    """Raises `NotData`. The objects in `names` may occur inside `value`, and are only named."""
    pickler = _Strict(sink := _Sink(limit), names)
    _pickle(pickler, value)
    for tensor in pickler.tensors:
        sink.size += tensor.numel() * tensor.element_size()
        try:
            sink.hash.update(digest_of(tensor))
        except RuntimeError:  # such as a meta tensor, which has no values
            raise NotData(Obstacle.HANDLE, "a tensor whose values cannot be read") from None
    pickled = None if sink.is_full else sink.kept.getvalue()
    found = frozenset(pickler.memo.copy().keys() & sought if sought and pickled else ())
    return Dump(pickled, pickler.tensors, sink.hash.digest(), frozenset(pickler.kinds), found)


def is_named_method(value: object) -> TypeGuard[types.MethodType]:
    """Whether it is a bound method that its object gives again under that name."""
    if type(value) is not types.MethodType:
        return False
    return getattr(type(value.__self__), value.__name__, None) is value.__func__


def load(pickled: bytes, tensors: list[torch.Tensor], links: Links, near: Iterable[object]) -> Any:
    numbered = {_tensor_name(position): tensor for position, tensor in enumerate(tensors)}
    return relinking.loads(pickled, {**links, **numbered}, near)


def pickles(
    value: object,
    names: Names,
    limit: int | None = None,
    refused: Callable[[object], bool] = is_handle,
) -> bool:
    """Whether it pickles, with its state and without a handle. Its own hooks are trusted."""
    try:
        steadily(lambda: _pickle(_Lenient(_Counter(limit), names, refused), value))()
    except NotData:
        return False
    return True


def _pickle(pickler: pickle.Pickler, value: object) -> None:
    try:
        pickler.dump(value)
    except NotData:
        raise
    except Exception as error:
        raise NotData(Obstacle.HANDLE, str(error) or type(error).__name__) from None


class _Sink:
    def __init__(self, limit: int | None) -> None:
        self.limit, self.size = limit, 0
        self.hash, self.kept = xxhash.xxh3_128(), io.BytesIO()

    @property
    def is_full(self) -> bool:
        return self.limit is not None and self.size > self.limit

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        raw = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.size += len(raw)
        self.hash.update(raw)
        if not self.is_full:
            self.kept.write(raw)


class _Counter:
    def __init__(self, limit: int | None) -> None:
        self.limit, self.size = limit, 0

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        self.size += memoryview(data).nbytes
        if self.limit is not None and self.size > self.limit:
            raise MemoryError(f"larger than {self.limit} bytes")


class _Lenient(relinking.Pickler):
    def __init__(
        self, file: _Sink | _Counter, names: Names, refused: Callable[[object], bool] = is_handle
    ) -> None:
        super().__init__(file, names)
        self.refused = refused

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if id(obj) not in self.names and (self.refused(obj) or _keeps_only_arguments(kind)):
            raise NotData(Obstacle.HANDLE, kind.__name__)
        return super().reducer_override(obj)


class _Strict(_Lenient):
    def __init__(self, file: _Sink, names: Names) -> None:
        super().__init__(file, names)
        self.tensors: list[torch.Tensor] = []
        self.kinds: set[type] = set()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray or issubclass(kind, np.generic):  # of which there may be millions
            return NotImplemented
        if id(obj) in self.names:
            return super().reducer_override(obj)
        if is_named_method(obj) and id(obj.__self__) in self.names:
            return getattr, (obj.__self__, obj.__name__)  # and not a copy of its code
        if issubclass(kind, _RLLIBS_OWN):
            raise NotData(Obstacle.REFERENCE, kind.__name__)
        if kind in (torch.Tensor, torch.nn.Parameter):
            self.tensors.append(obj if obj.is_leaf else obj.detach())
            return relinking.linked, (_tensor_name(len(self.tensors) - 1),)
        self.kinds.add(kind)
        if issubclass(kind, torch.optim.Optimizer):
            # Its own pickling drops attributes, and a scheduler binds `step` to the original.
            fields = {name: value for name, value in vars(obj).items() if name != "step"}
            return copyreg.__newobj__, (kind,), fields  # type: ignore[attr-defined]
        if self._hides_handle(obj):
            raise NotData(Obstacle.HANDLE, kind.__name__)
        return super().reducer_override(obj)

    def _hides_handle(self, obj: object) -> bool:
        """Loading such an object would open its file anew, and dropping one would remove it."""
        kind: type = type(obj)
        if isinstance(getattr(kind, "__del__", None), types.FunctionType):
            return True
        if not has_own_pickle_hooks(kind):
            return False
        inside = reachable(obj, is_end=lambda each: id(each) in self.names)
        return any(is_handle(each) for _, each in inside)


def _tensor_name(position: int) -> str:
    return f"tensor {position}"


def _keeps_only_arguments(cls: type) -> bool:
    return getattr(cls, "__getstate__", None) is gym.utils.EzPickle.__getstate__
