"""Whether a value is data, and its pickle if it is."""

import copyreg
import dataclasses
import enum
import functools
import io
import pickle
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
import torch
import xxhash
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.evaluation.episode_v2 import EpisodeV2
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib import ray_types
from rllib_ckpt.rllib.origins import has_own_pickle_hooks, is_handle, is_ours, is_users_class
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.pickling.relinking import Links, Names
from rllib_ckpt.rllib.user_state import sharing
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.weights import digest_of

CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
LARGE = 64 << 20  # in bytes. No copy of a larger value is kept for a rollback.

_SMALLEST_APART = 1 << 16
_RLLIBS_OWN = (
    *(ray_types.Algorithm, ray_types.AlgorithmConfig, ray_types.Learner, ray_types.LearnerGroup),
    *(ray_types.EnvRunner, ray_types.EnvRunnerGroup, ray_types.Policy, ray_types.RLlibCallback),
    *(ray_types.ConnectorV2, MetricsLogger, SingleAgentEpisode, MultiAgentEpisode, EpisodeV2),
    *(gym.Env, gym.vector.VectorEnv),
)
# What a library's class raises from `__reduce_ex__` to say that it stands for something native.
_REFUSALS = (TypeError, ValueError, NotImplementedError, pickle.PicklingError)


class Obstacle(enum.Enum):
    HANDLE = "a handle"
    REFERENCE = "a reference"  # to one of RLlib's own objects
    SECRET = "a credential"
    FAULT = "data that does not pickle"


class NotData(Exception):
    def __init__(self, obstacle: Obstacle, culprit: str) -> None:
        super().__init__(f"{obstacle.value} ({culprit})")
        self.obstacle = obstacle


Values = torch.Tensor | np.ndarray
Memo = dict[int, tuple[int, object]]  # by id: an object's place in a pickle, and the object


@dataclasses.dataclass(frozen=True, eq=False)
class Dump:
    """Tensors and large arrays stay outside the pickle, and are stored like any other."""

    pickled: bytes
    tensors: list[Values]
    digest: bytes
    kinds: frozenset[type]  # of the objects in it, other than numbers, containers and arrays
    has_links: bool
    pickler: Any = None

    @functools.cached_property
    def memo(self) -> Memo:
        return self.pickler.memo.copy()

    @property
    def size(self) -> int:
        sizes = (t.numel() * t.itemsize if torch.is_tensor(t) else t.nbytes for t in self.tensors)
        return len(self.pickled) + sum(sizes)


def dump(
    value: object, names: Names, withheld: Collection[int] = (), with_secrets: bool = False
) -> Dump:
    """Raises `NotData`. The objects in `names` may occur inside `value`, and are only named.

    Credentials, and the objects whose ids are `withheld`, leave a gap.
    """

    def write(kind: type[_Strict]) -> tuple[_Strict, bytes]:
        (pickler := kind(file := io.BytesIO(), names)).withheld = set(withheld)
        pickler.with_secrets = with_secrets
        pickler.dump(value)
        return pickler, file.getvalue()

    pickler, pickled = _judged(write, _Careful if withheld else _Strict)
    if not withheld and not with_secrets and relinking.may_hold_secret(pickled):
        pickler, pickled = _judged(write, _Careful)
    digests = [xxhash.xxh3_128_digest(pickled)]
    for each in pickler.tensors:
        if torch.is_tensor(each) and each.is_meta:
            raise NotData(Obstacle.HANDLE, "a tensor without values")
        digests.append(digest_of_array(each))
    digest, kinds = xxhash.xxh3_128_digest(b"".join(digests)), frozenset(pickler.kinds)
    return Dump(pickled, pickler.tensors, digest, kinds, pickler.has_links, pickler)


def digest_of_array(array: Values) -> bytes:
    if torch.is_tensor(array):
        return digest_of(array)

    def digest() -> bytes:
        content = str(id(array)).encode() if is_fixed(array) else np.ascontiguousarray(array)
        return xxhash.xxh3_128_digest(np.frombuffer(content, np.uint8).data)

    is_small = array.nbytes < _SMALLEST_APART
    return digest() if is_small else sharing.current().once("digest", array, digest)


def is_fixed(array: np.ndarray) -> bool:
    """A large array that nothing can write to, such as a mapped data set, is not even read."""
    while isinstance(array.base, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not array.flags.writeable and array.nbytes > LARGE


def is_foreign(obj: object) -> bool:
    """Whether it belongs to the process or to RLlib, and is not looked into."""
    kind = type(obj)
    return issubclass(kind, (*_RLLIBS_OWN, np.memmap)) or is_handle(obj) or _is_machinery(kind)


def is_named_method(value: object) -> TypeGuard[types.MethodType]:
    """Whether it is a bound method that its object gives again under that name."""
    if type(value) is not types.MethodType:
        return False
    return getattr(type(value.__self__), value.__name__, None) is value.__func__


def load(
    pickled: bytes, tensors: list[Any], links: Links, near: Iterable[object]
) -> tuple[Any, dict[int, object]]:
    """The value, and the objects in it by their places in the pickle."""
    numbered = {_tensor_name(position): tensor for position, tensor in enumerate(tensors)}
    unpickler: Any = relinking.Unpickler(pickled, {**links, **numbered}, near, relinking.GAP)
    return unpickler.load(), unpickler.memo.copy()


def set_gradient(tensor: torch.Tensor, gradient: torch.Tensor) -> None:
    """Pickles name this function."""
    tensor.grad = gradient.to(tensor.device)


def pickles(
    value: object,
    names: Names,
    limit: int | None = None,
    refused: Callable[[object], bool] = is_handle,
) -> bool:
    """Whether it pickles, with its state and without a handle. Its own hooks are trusted."""
    try:
        _judged(lambda: _Lenient(_Counter(limit), names, refused).dump(value))
    except NotData:
        return False
    return True


def _judged(write: Callable[..., Any], *args: object) -> Any:
    try:
        return pickler.steadily(write)(*args)
    except NotData:
        raise
    except Exception as error:
        if pickler.is_churn(error):
            raise CheckpointError(
                f"A thread keeps changing an attribute while it is saved ({error}). Hold that "
                "thread back during a save, or name the attribute in `checkpoint_exclude`."
            ) from error
        raise NotData(Obstacle.FAULT, f"{type(error).__name__}: {error}"[:200]) from None


class _Counter:
    def __init__(self, limit: int | None) -> None:
        self.limit, self.size = limit, 0

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        self.size += memoryview(data).nbytes
        if self.limit is not None and self.size > self.limit:
            raise MemoryError(f"larger than {self.limit} bytes")


class _Lenient(relinking.Pickler):
    def __init__(
        self, file: object, names: Names, refused: Callable[[object], bool] = is_handle
    ) -> None:
        super().__init__(file, names)
        self.refused = refused

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if id(obj) not in self.names and (self.refused(obj) or _keeps_only_arguments(kind)):
            raise NotData(Obstacle.HANDLE, kind.__name__)
        return super().reducer_override(obj)


class _Strict(_Lenient):
    def __init__(self, file: object, names: Names) -> None:
        super().__init__(file, names)
        self.tensors: list[Values] = []
        self.kinds: set[type] = set()
        self.has_links = False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, np.generic):  # of which there may be millions
            return NotImplemented
        if kind is np.ndarray and (obj.nbytes < _SMALLEST_APART or obj.dtype.kind not in "biufc"):
            return NotImplemented
        if id(obj) in self.names:
            self.has_links = True
            return super().reducer_override(obj)
        if id(obj) in self.of_generators:
            return super().reducer_override(obj)
        if is_named_method(obj):
            return getattr, (obj.__self__, obj.__name__)  # and not a copy of its code
        if issubclass(kind, _RLLIBS_OWN) or _is_machinery(kind):
            raise NotData(Obstacle.REFERENCE, kind.__name__)
        if kind in (torch.Tensor, torch.nn.Parameter, np.ndarray):
            self.tensors.append(obj if getattr(obj, "is_leaf", True) else obj.detach())
            link = relinking.linked, (_tensor_name(len(self.tensors) - 1),)
            gradient = getattr(self.tensors[-1], "grad", None)
            return link if gradient is None else (*link, gradient, None, None, set_gradient)
        self.kinds.add(kind)
        if issubclass(kind, torch.optim.Optimizer):
            # Its own pickling drops attributes, and a scheduler binds `step` to the original.
            fields = {name: value for name, value in vars(obj).items() if name != "step"}
            return copyreg.__newobj__, (kind,), fields  # type: ignore[attr-defined]
        if kind is np.memmap or self._hides_handle(obj):
            raise NotData(Obstacle.HANDLE, kind.__name__)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented and _may_be_native(kind) and kind not in self.dispatch_table:
            try:
                return obj.__reduce_ex__(5)
            except _REFUSALS:
                raise NotData(Obstacle.HANDLE, kind.__name__) from None
        return reduced

    def _hides_handle(self, obj: object) -> bool:
        """Loading such an object would open its file anew, and dropping one would remove it."""
        kind: type = type(obj)
        if isinstance(getattr(kind, "__del__", None), types.FunctionType):
            return True
        if not has_own_pickle_hooks(kind):
            return False
        inside = reachable(obj, is_end=lambda each: id(each) in self.names)
        return any(is_handle(each) for _, each in inside)


class _Careful(relinking.Withholding, _Strict):
    pass


def _may_be_native(kind: type) -> bool:
    """An iterator that does not pickle is data all the same: it knows where it stands."""
    return not issubclass(kind, (type, types.FunctionType, Iterator)) and not is_users_class(kind)


def _is_machinery(kind: type) -> bool:
    return is_ours(kind) and not issubclass(kind, set)  # but for the sets that keep an order


def _tensor_name(position: int) -> str:
    return f"tensor {position}"


def _keeps_only_arguments(cls: type) -> bool:
    return getattr(cls, "__getstate__", None) is gym.utils.EzPickle.__getstate__
