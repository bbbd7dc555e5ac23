"""One value of the user's: whether it is data, which parts it has, and its pickle.

A handle or a credential inside data leaves a gap in the pickle, which a restore fills with what the
live value has there.
"""

import contextlib
import copyreg
import dataclasses
import enum
import functools
import io
import itertools
import pickle
import pickletools
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, cast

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
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.pickling.relinking import GAP, Links, Names
from rllib_ckpt.rllib.ray_internals.compat import is_handle
from rllib_ckpt.rllib.user_state import scopes, sharing
from rllib_ckpt.state.compare import digest_of
from rllib_ckpt.state.optimizers import fields_to_copy
from rllib_ckpt.state.origins import has_own_pickle_hooks, is_ours, is_users_class, package_of
from rllib_ckpt.state.reach import among, around, reachable, replace
from rllib_ckpt.state.tree import PLAIN, Path, attributes, per_class

CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
LARGE = 64 << 20  # in bytes. No copy of a larger value is kept for a rollback.
DEEPEST = 32  # levels of parts. What lies below is one leaf.

_SMALLEST_APART = 1 << 16
_BYTES_PER_QUESTION = 1000  # of a pickle, for which listing its objects takes as long
# Whether these are one object or two makes no difference.
_IMMUTABLE = (
    *(str, bytes, tuple, frozenset, range, enum.Enum, np.generic, np.dtype, torch.dtype),
    *(types.CodeType, types.CellType, *CODE),
)
_TENSOR = "tensor {}"  # the link to one that stays outside a pickle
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
Parts = dict[str, tuple[Any, Any]]  # by token: a key or an attribute's name, and its value
Contents = dict[Path, object]  # the objects in an attribute, by a path that begins with its name


@dataclasses.dataclass(frozen=True, eq=False)
class Dump:
    """A value's pickle. Tensors and large arrays stay outside it, and are stored like any other."""

    pickled: bytes
    tensors: list[Values]
    digest: bytes
    kinds: frozenset[type]  # of the objects in it, other than numbers, containers and arrays
    has_links: bool
    handles: Contents  # those that it has gaps for
    pickler: Any

    @functools.cached_property
    def memo(self) -> dict[int, tuple[int, object]]:
        """Gives each object in the pickle and its place there, by id."""
        return self.pickler.memo.copy()

    @functools.cached_property
    def mutable(self) -> dict[int, object]:
        """Gives the objects of which it matters whether another pickle holds them too, by id."""
        kinds = {type(obj) for _, obj in self.memo.values()}
        kinds = {kind for kind in kinds if not issubclass(kind, _IMMUTABLE)}
        return {address: obj for address, (_, obj) in self.memo.items() if type(obj) in kinds}

    def places(self, objects: dict[int, object]) -> dict[int, int]:
        """Returns, by id, the place of each of these objects that the pickle holds."""
        if "memo" in vars(self) or len(objects) * _BYTES_PER_QUESTION > len(self.pickled):
            return {address: self.memo[address][0] for address in self.memo.keys() & objects.keys()}
        found = zip(objects, map(_Recalling(self.pickler).place_of, objects.values()), strict=True)
        return {address: place for address, place in found if place is not None}

    @property
    def size(self) -> int:
        sizes = (t.numel() * t.itemsize if torch.is_tensor(t) else t.nbytes for t in self.tensors)
        return len(self.pickled) + sum(sizes)


class _Recalling(pickle.Pickler):
    """Asks another pickler's memo for single objects, since listing it costs as much as a pickle.

    An object that is in the memo is written as its place there. Any other is given up at once.
    """

    def __init__(self, other: Any) -> None:
        self.written: list[bytes] = []
        super().__init__(types.SimpleNamespace(write=self.written.append), protocol=2)
        self.memo, self.fast = other.memo, True  # a copy, to which nothing is added

    def place_of(self, obj: object) -> int | None:
        self.is_inside = False
        with contextlib.suppress(pickle.PicklingError):
            self.dump(obj)
            _, (opcode, place, _), *_ = pickletools.genops(self.written.pop())
            return cast(int, place) if opcode.name.endswith("BINGET") else None
        return None

    def persistent_id(self, obj: object) -> None:
        if self.is_inside:
            raise pickle.PicklingError
        self.is_inside = True

    def reducer_override(self, obj: object) -> Any:
        raise pickle.PicklingError


def dump_attribute(
    name: str, value: object, names: Names, built: Contents | None, with_secrets: bool
) -> Dump:
    """Pickles an attribute, with a gap for each handle that a restore will find again.

    It finds those whose holders are `built`. Without that argument, all of them count as built.
    """
    try:
        return dump({name: value}, names, with_secrets=with_secrets)
    except NotData as error:
        if error.obstacle is Obstacle.FAULT or not _is_split(value, (name,), built):
            raise
    return dump({name: value}, names, _handles_in(value, (name,), names, built), with_secrets)


def _is_split(holder: object, path: Path, built: Contents | None) -> bool:
    return can_be_split(holder) and (built is None or built.get(path) is holder)


def _handles_in(holder: object, path: Path, names: Names, built: Contents | None) -> Contents:
    found, names = Contents(), {**names, id(holder): "holder"}
    for key, part in (parts_of(holder) or {}).values():
        if type(part) in PLAIN or id(part) in names:
            continue
        try:
            dump(part, names, with_secrets=True)
        except NotData as error:
            if error.obstacle is Obstacle.FAULT:
                raise
            if _is_split(part, (*path, key), built) and len(path) < DEEPEST:
                found |= _handles_in(part, (*path, key), names, built)
            else:
                found[(*path, key)] = part
    return found


def dump(
    value: object, names: Names, handles: Contents | None = None, with_secrets: bool = False
) -> Dump:
    """Pickles a value, or raises `NotData`. The objects in `names` are only named.

    Credentials and the `handles` leave a gap.
    """
    handles = handles or {}

    def write(kind: type[_Strict]) -> tuple[_Strict, bytes]:
        pickler = kind(file := io.BytesIO(), names)
        pickler.withheld, pickler.with_secrets = set(map(id, handles.values())), with_secrets
        pickler.dump(value)
        return pickler, file.getvalue()

    pickler, pickled = _judged(write, _Careful if handles else _Strict)
    if not handles and not with_secrets and relinking.may_hold_secret(pickled, pickler.code):
        pickler, pickled = _judged(write, _Careful)
    digests = [xxhash.xxh3_128_digest(pickled)]
    for each in pickler.tensors:
        if torch.is_tensor(each) and each.is_meta:
            raise NotData(Obstacle.HANDLE, "a tensor without values")
        digests.append(digest_of_array(each))
    digest, kinds = xxhash.xxh3_128_digest(b"".join(digests)), frozenset(pickler.kinds)
    return Dump(pickled, pickler.tensors, digest, kinds, pickler.has_links, handles, pickler)


def digest_of_array(array: Values) -> bytes:
    """Returns a digest of the elements. A large array is read once, however many hold it."""
    if torch.is_tensor(array):  # a restore changes tensors in more places than it notes
        if array.numel() < _SMALLEST_APART or sharing.current().is_restore:
            return digest_of(array)
    elif array.nbytes < _SMALLEST_APART:
        return digest_of(array)
    elif is_fixed(array):
        return xxhash.xxh3_128_digest(str(id(array)).encode())
    return sharing.current().once("digest", array, lambda: digest_of(array))


def is_fixed(array: np.ndarray) -> bool:
    """Tells whether an array is large and cannot change, like a mapped data set. It is not read."""
    while isinstance(array.base, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not array.flags.writeable and array.nbytes > LARGE


def is_foreign(obj: object) -> bool:
    """Tells whether an object belongs to the process or to RLlib, and is not looked into."""
    kind = type(obj)
    return issubclass(kind, np.memmap) or _is_machinery(kind) or is_handle(obj)


def can_be_split(value: object) -> bool:
    """Tells whether a value can be saved without the handles in it.

    A library's object that holds a handle is one itself, as is a list of handles.
    """
    kind: type = type(value)
    if isinstance(value, dict | types.SimpleNamespace):
        return True
    runs_code = has_own_pickle_hooks(kind) or hasattr(kind, "__del__")
    return is_users_class(kind) and not runs_code and not is_foreign(value)


def load(
    pickled: bytes, tensors: list[Any], links: Links, near: Iterable[object]
) -> tuple[Any, dict[int, object]]:
    """Returns the value, and the objects in it by their places in the pickle."""
    numbered = {_TENSOR.format(position): tensor for position, tensor in enumerate(tensors)}
    unpickler: Any = relinking.Unpickler(pickled, {**links, **numbered}, near, GAP)
    return unpickler.load(), unpickler.memo.copy()


def fill_gaps(loaded: dict[str, Any], live: dict[str, Any], foreign: Collection[int]) -> None:
    """Gives each gap what is at its place in `live`. Any other goes, or is None in a list."""
    _fill_gaps(loaded, live, set(foreign), 0)
    close_gaps(loaded, foreign)


def close_gaps(loaded: object, foreign: Collection[int]) -> None:
    holders = around(loaded, {id(GAP)}, foreign)
    replace(loaded, holders, lambda _, value: None if value is GAP else value)


def _fill_gaps(loaded: object, live: object, seen: set[int], depth: int) -> None:
    if id(loaded) in seen or depth > DEEPEST or (parts := parts_of(loaded)) is None:
        return
    seen.add(id(loaded))
    lives = parts_of(live) or {}
    is_lacking = False
    for token, (key, part) in parts.items():
        there = lives.get(token, (key, None))[1]
        is_lacking |= part is GAP and there is None
        if part is GAP and token not in lives and live is not None:
            remove_part(loaded, key)
        elif part is GAP or (type(part) in (list, tuple) and any(x is GAP for x in part) and there):
            set_part(loaded, key, there)
        elif type(part) not in PLAIN:
            _fill_gaps(part, there, seen, depth + 1)
    for token, (key, part) in parts.items() if is_lacking else ():
        if isinstance(part, bool) and token in lives:  # it may say that the handle is open
            set_part(loaded, key, lives[token][1])


def set_gradient(tensor: torch.Tensor, gradient: torch.Tensor) -> None:
    """Gives a loaded tensor its gradient. Pickles name this function."""
    tensor.grad = gradient.to(tensor.device)


def pickles(
    value: object,
    names: Names,
    limit: int | None = None,
    refused: Callable[[object], bool] = is_handle,
) -> bool:
    """Tells whether a value pickles with its state and without a handle. Its hooks are trusted."""
    try:
        _judged(lambda: _Lenient(_Counter(limit), names, refused).dump(value))
    except NotData:
        return False
    return True


def _judged(write: Callable[..., Any], *args: object) -> Any:
    """Runs a pickler, and turns its failure into `NotData`."""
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
    """Pickles all but handles, and objects whose pickle lacks their state."""

    def __init__(
        self, file: object, names: Names, refused: Callable[[object], bool] = is_handle
    ) -> None:
        super().__init__(file, names)
        self.refused = refused
        self._ordinary: set[type] = set()  # one instance has shown that all pickle by themselves

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in self._ordinary and id(obj) not in self.names:
            try:
                return obj.__reduce_ex__(5)
            except _REFUSALS:
                pass  # it is judged like a first one
        return self._reduce(obj)

    def _reduce(self, obj: Any) -> Any:
        kind: type = type(obj)
        lacks_state = getattr(kind, "__getstate__", None) is gym.utils.EzPickle.__getstate__
        if id(obj) not in self.names and (self.refused(obj) or lacks_state):
            raise NotData(Obstacle.HANDLE, kind.__name__)
        reduced = super().reducer_override(obj)
        is_special = issubclass(kind, (*CODE, torch.Tensor)) or kind in self.dispatch_table
        if reduced is NotImplemented and not is_special and not _has_hooks(kind):
            self._ordinary.add(kind)
        return reduced


class _Strict(_Lenient):
    """Refuses all that is not data, and keeps tensors and large arrays out of the pickle."""

    def __init__(self, file: object, names: Names) -> None:
        super().__init__(file, names)
        self.tensors: list[Values] = []
        self.kinds: set[type] = set()
        self.has_links = False
        self._searched: dict[int, object] = {}  # for handles, of which they have none

    def _reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray and (obj.nbytes < _SMALLEST_APART or obj.dtype.kind not in "biufc"):
            return obj.__reduce_ex__(5)
        if issubclass(kind, np.generic):  # of which there may be millions
            return obj.__reduce_ex__(5)
        if id(obj) in self.names:
            self.has_links = True
            return super()._reduce(obj)
        if id(obj) in self.of_generators:
            return super()._reduce(obj)
        is_method = kind is types.MethodType
        if is_method and getattr(type(obj.__self__), obj.__name__, None) is obj.__func__:
            return getattr, (obj.__self__, obj.__name__)  # and not a copy of its code
        if _is_machinery(kind):
            raise NotData(Obstacle.REFERENCE, kind.__name__)
        if kind in (torch.Tensor, torch.nn.Parameter, np.ndarray):
            self.tensors.append(obj if getattr(obj, "is_leaf", True) else obj.detach())
            link = relinking.linked, (_TENSOR.format(len(self.tensors) - 1),)
            gradient = getattr(self.tensors[-1], "grad", None)
            return link if gradient is None else (*link, gradient, None, None, set_gradient)
        self.kinds.add(kind)
        if issubclass(kind, torch.optim.Optimizer):
            return copyreg.__newobj__, (kind,), fields_to_copy(obj)  # type: ignore[attr-defined]
        if kind is np.memmap or self._hides_handle(obj):
            raise NotData(Obstacle.HANDLE, kind.__name__)
        reduced = super()._reduce(obj)
        if reduced is NotImplemented and _may_be_native(kind) and kind not in self.dispatch_table:
            try:
                return obj.__reduce_ex__(5)
            except _REFUSALS:
                raise NotData(Obstacle.HANDLE, kind.__name__) from None
        return reduced

    def _hides_handle(self, obj: object) -> bool:
        """Tells whether loading a copy would open a file anew, or dropping one remove it."""
        kind: type = type(obj)
        if isinstance(getattr(kind, "__del__", None), types.FunctionType):
            return True
        if not _has_hooks(kind):
            return False
        inside = reachable(obj, is_end=lambda x: id(x) in self.names or id(x) in self._searched)
        self._searched |= {id(each): each for _, each in inside}
        return any(is_handle(each) for _, each in inside)


class _Careful(relinking.Withholding, _Strict):
    """Pickles as `_Strict` does and leaves gaps, at the cost of a call for each value."""


@per_class
def _has_hooks(kind: type) -> bool:
    """Tells whether the user's code pickles it. A frozen dataclass's only lists its slots."""
    hooks = (getattr(kind, name, None) for name in ("__getstate__", "__setstate__"))
    is_made = {*map(package_of, hooks)} == {"dataclasses"} and not kind.__dictoffset__
    is_made &= (kind.__reduce__, kind.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__)
    return has_own_pickle_hooks(kind) and not is_made


def _may_be_native(kind: type) -> bool:
    # An iterator that does not pickle is data all the same: it knows where it stands.
    return not issubclass(kind, (type, types.FunctionType, Iterator)) and not is_users_class(kind)


def _is_machinery(kind: type) -> bool:
    """Tells whether it is RLlib's or ours, but for our ordered sets and episode ids."""
    return issubclass(kind, _RLLIBS_OWN) or (is_ours(kind) and not issubclass(kind, set | str))


# The parts of a value


def parts_of(value: Any, most: int | None = None) -> Parts | None:
    """Returns the keys and values of a dict or of a plain object, by token. None for a leaf.

    Of a dict, it returns the first `most`.
    """
    kind: Any = type(value)
    if issubclass(kind, dict):
        if not _are_lasting(copied := dict.copy(value)):
            return None
        items: list[tuple[Any, Any]] = list(itertools.islice(copied.items(), most))
    elif isinstance(value, torch.optim.Optimizer):
        items = list(enumerate(value.param_groups))
    elif _is_plain(kind):
        fields = {name: getattr(kind, name) for name in _defaults_of(kind)} | attributes(value)
        items = [item for item in fields.items() if not _is_wiring(value, item[0])]
    else:
        return None
    return {_token(key): (key, item) for key, item in items}


def set_part(holder: Any, key: object, value: object) -> None:
    if isinstance(holder, dict):
        holder[key] = value
    elif isinstance(holder, torch.optim.Optimizer):
        holder.param_groups[key] = value  # type: ignore[call-overload]
    else:
        object.__setattr__(holder, str(key), value)


def remove_part(holder: Any, key: object) -> None:
    if isinstance(holder, dict):
        del holder[key]
    elif key in attributes(holder):  # and not a default of its class
        object.__delattr__(holder, str(key))


def _token(key: object) -> str:
    """Returns what stands for a dict's key in a path."""
    return key if type(key) is str else f"[{key.item() if isinstance(key, np.generic) else key!r}]"


def _are_lasting(keys: Collection[object]) -> bool:
    kinds = set(map(type, keys))
    if not all(issubclass(kind, tuple | enum.Enum | np.generic) for kind in kinds - PLAIN):
        return False
    inner = list(itertools.chain.from_iterable(among(keys, kinds, (tuple,))))
    return not inner or _are_lasting(inner)


@per_class
def _defaults_of(kind: type) -> list[str]:
    found = map(scopes.class_data, scopes.users_classes(kind))
    return [name for each in found for name, value in each.items() if type(value) in PLAIN]


def _is_plain(kind: type) -> bool:
    if kind is types.SimpleNamespace:
        return True
    has_fields = kind.__dictoffset__ or hasattr(kind, "__slots__")
    if kind.__new__ is not object.__new__ or not has_fields:
        return False
    hooks = ("__getstate__", "__reduce__", "__reduce_ex__")
    is_hooked = any(hook in vars(base) for base in kind.__mro__[:-1] for hook in hooks)
    return not is_hooked or is_users_class(kind) or issubclass(kind, torch.nn.Module)


def _is_wiring(obj: object, name: str) -> bool:
    """Tells whether an attribute is ours, or one of torch's that differ between its releases."""
    is_torchs = isinstance(obj, torch.nn.Module) and ("_hook" in name or name.endswith("_set"))
    return is_torchs or name.startswith("_ckpt")
