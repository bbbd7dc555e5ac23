"""Restores large arrays from their files straight into the memory that the live tensors have.

1. `begin` maps the files, and `Refill.read` gives a state in which each such tensor stands in for
   its saved array.
2. `fill_weights` comes first in the commit, after the undo has copied the old weights.
3. The state is set as any other. For a tensor that stands in, that changes nothing, as long as
   `load_state_dict` is torch's own, which only copies or keeps what it is given.
4. `fill_optimizers` comes once nothing else can fail. So their state, which nothing has looked at
   until then, needs no undo.

A frozen network that has the saved bytes already is left alone: neither copied nor filled.

The user's own `set_state` would see the old values in step 3, so it gets ordinary copies. No state
ever refers to a file. A `holder` is the Learner or the central worker, in whose process this runs.
"""

import dataclasses
import functools
import io
import itertools
import operator
import pickle
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.state.convert import is_tensor_at_home
from rllib_ckpt.state.tree import Path, leaves
from rllib_ckpt.state.weights import has_already, is_torchs_own, loads_plainly
from rllib_ckpt.storage import mapped, reader
from rllib_ckpt.storage.files import aligned, in_threads
from rllib_ckpt.storage.mapped import Copy, MappedFile
from rllib_ckpt.storage.names import KEY

SMALLEST_FILE = 1 << 22  # below which a plain read is quicker
_MOST_FILES = 64  # each stays open to the end
_KEPT = {("numpy", "dtype"), *(("collections", n) for n in ("OrderedDict", "defaultdict", "deque"))}
_OPTIMIZER_METHODS = ("state_dict", "load_state_dict", "__setstate__")
_OPTIMIZER_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


@dataclasses.dataclass(frozen=True)
class Targets:
    """The live objects that one file is for, by the paths of their states in it."""

    modules: dict[Path, object] = dataclasses.field(default_factory=dict)
    optimizers: dict[Path, torch.optim.Optimizer] = dataclasses.field(default_factory=dict)


class _Place(NamedTuple):
    tensor: torch.Tensor
    optimizer: torch.optim.Optimizer | None  # None for a weight


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for the array that is a pickle's out-of-band buffer number `index`."""

    index: int
    dtype: np.dtype
    shape: tuple[int, ...]
    order: str


class Refill:
    """Holds one holder's mapped files during a restore, and the copies that are still to make."""

    def __init__(self) -> None:
        self.files: dict[str, MappedFile] = {}
        self.places: dict[str, dict[Path, _Place]] = {}  # by file
        self.weights: list[Copy] = []
        self.optimizers: list[tuple[_Place, Copy]] = []
        self.left_alone: set[str] = set()  # the ids of modules or policies
        self._taken: set[int] = set()  # the addresses of the tensors that stand in

    def read(self, source: reader.Source, name: str) -> Any:
        """Reads a file as `pickler.read` does, but leaves out what a live tensor will take."""
        if name not in self.files:
            return pickler.read(source, name)
        file, entry = self.files[name], (source.entries or {})[name]
        pickled = reader.without_arrays(entry, file.read)
        saved = _outline(pickled)
        kinds = saved[KEY].get("kinds") if isinstance(saved.get(KEY), dict) else None
        places = {  # but for optimizer leaves that our extras record as another kind or device
            path: place
            for path, place in self.places[name].items()
            if place.optimizer is None or (kinds is not None and is_tensor_at_home(kinds, path))
        }
        slots: dict[int, dict[Path, _Slot]] = defaultdict(dict)
        for path, leaf in leaves(saved):
            if isinstance(leaf, _Slot):
                slots[leaf.index][path] = leaf
        buffers, copies = [], []
        standing_in: list[Path] = []
        for index, (start, length) in enumerate(entry["arrays"]):
            if (memory := self._take(slots[index], places, length)) is None:
                copies.append(Copy(file, start, memory := aligned(length)))
            else:
                place = places[next(iter(slots[index]))]
                if place.optimizer is None:
                    self.weights.append(Copy(file, start, memory))
                else:
                    self.optimizers.append((place, Copy(file, start, memory)))
                standing_in += slots[index]
            buffers.append(memory)
        mapped.copy_all(copies)
        state = pickler.parse(source, name, io.BytesIO(pickled), buffers)
        for path in standing_in:
            parent = functools.reduce(operator.getitem, path[:-1], state)
            parent[path[-1]] = places[path].tensor.detach()
        return state

    def leave_alone(self, member_id: str, name: str, network: Any, weights: object) -> bool:
        """Notes and tells whether a network has the `weights` that were read from a file."""
        waiting = [each for each in self.weights if each.file is self.files.get(name)]
        if not has_already(network, weights) or not mapped.are_done(waiting):
            return False
        self.weights = [each for each in self.weights if each.file is not self.files.get(name)]
        self.left_alone.add(member_id)
        return True

    def _take(
        self, paths: dict[Path, _Slot], places: dict[Path, _Place], length: int
    ) -> np.ndarray | None:
        """Returns the live memory for one array, which has several paths if its tensor was tied."""
        if not paths or not paths.keys() <= places.keys():
            return None
        homes = {(places[path].tensor.data_ptr(), places[path].optimizer) for path in paths}
        if len(homes) > 1 or (address := homes.pop()[0]) in self._taken:
            return None
        for path, slot in paths.items():
            try:
                live = places[path].tensor.numpy()
            except (TypeError, RuntimeError):  # a dtype that numpy lacks, or a lazy conjugate
                return None
            is_alike = (live.dtype, live.shape, "C") == (slot.dtype, slot.shape, slot.order)
            if not is_alike or live.nbytes != length:
                return None
        self._taken.add(address)
        return live.reshape(-1).view(np.uint8)


def large_files(source: reader.Source) -> list[str]:
    """Returns the files that are worth mapping, the largest first."""
    sizes = {name: e["size"] for name, e in (source.entries or {}).items() if "arrays" in e}
    return sorted((n for n in sizes if sizes[n] >= SMALLEST_FILE), key=lambda n: -sizes[n])


def begin(holder: object, source: reader.Source, targets: dict[str, Targets]) -> Refill:
    """Maps and checks the large files of which live tensors can take at least half.

    For any other, as for an optimizer that has no state yet, a plain read is quicker.
    """
    end(holder)
    refill = vars(holder)["_ckpt_refill"] = Refill()
    for name in [name for name in large_files(source) if name in targets][:_MOST_FILES]:
        places = _places(targets[name])
        room = sum(place.tensor.nbytes for place in places.values())
        if 2 * room >= (source.entries or {})[name]["size"] and (file := source.mapped(name)):
            refill.files[name], refill.places[name] = file, places
    in_threads(lambda each: source.check_mapped(*each), list(refill.files.items()))
    return refill


def left_alone(holder: object) -> set[str]:
    return _of(holder).left_alone


def fill_weights(holder: object) -> None:
    refill = _of(holder)
    copies, refill.weights = refill.weights, []
    mapped.copy_all(copies)


def require_unchanged(holder: object) -> None:
    for file in _of(holder).files.values():
        file.require_unchanged()


def fill_optimizers(holder: object) -> None:
    waiting = _of(holder).optimizers
    # One that still has the very tensors was not loaded, as when its class has changed.
    optimizers = {place.optimizer for place, _ in waiting if place.optimizer}
    kept = {id(tensor) for each in optimizers for tensor in _moments(each).values()}
    try:
        mapped.copy_all([copy for place, copy in waiting if id(place.tensor) not in kept])
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. The disk has failed since the file was checked, and the restore is half "
            "done. Restore again before you train."
        ) from error


def end(holder: object) -> None:
    for file in _of(holder).files.values():
        file.close()
    vars(holder).pop("_ckpt_refill", None)


def _of(holder: object) -> Refill:
    return vars(holder).get("_ckpt_refill") or Refill()


def _places(targets: Targets) -> dict[Path, _Place]:
    """Returns the live tensors that can be filled, by their paths in the saved state."""
    places: dict[Path, _Place] = {}
    for prefix, module in targets.modules.items():
        if loads_plainly(module):
            weights = module.state_dict().items()
            places |= {(*prefix, key): _Place(t, None) for key, t in weights if _is_block(t)}
    for prefix, optimizer in targets.optimizers.items():
        for path, tensor in _moments(optimizer).items():
            places[(*prefix, *path)] = _Place(tensor, optimizer)
    return places


def _moments(optimizer: torch.optim.Optimizer) -> dict[Path, torch.Tensor]:
    """Returns the tensors that can be filled, by their paths in its `state_dict`."""
    if not is_torchs_own(optimizer, _OPTIMIZER_METHODS, _OPTIMIZER_HOOKS):
        return {}
    return {
        ("state", index, key): value
        for index, entry in optimizer.state_dict()["state"].items()
        if type(entry) is dict
        for key, value in entry.items()
        if _is_block(value)
    }


def _is_block(value: object) -> bool:
    """Tells whether it is all of a block of CPU memory, and so overlaps no other in part."""
    if type(value) is not torch.Tensor or value.device.type != "cpu":
        return False
    is_dense = value.layout == torch.strided and value.is_contiguous()
    return is_dense and value.nbytes == value.untyped_storage().nbytes()


def _outline(pickled: bytes) -> dict[Any, Any]:
    """Returns the state's containers, plain values and slots. Empty if that cannot be told."""
    try:
        found = _Outliner(io.BytesIO(pickled), buffers=itertools.count()).load()
    except Exception:  # the real load says what is wrong with it, if anything is
        return {}
    return found if isinstance(found, dict) else {}


class _Outliner(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy.") and name == "_frombuffer":
            return _slot
        if (module, name) == ("numpy", "ndarray"):
            return _constructed
        return super().find_class(module, name) if (module, name) in _KEPT else _Skipped


def _slot(buffer: object, dtype: np.dtype, shape: tuple[int, ...], order: str, *_: object) -> Any:
    return _Slot(buffer, dtype, shape, order) if isinstance(buffer, int) else _Skipped


def _constructed(
    shape: tuple[int, ...],
    dtype: np.dtype,
    buffer: object,
    offset: int,
    strides: object,
    order: str,
) -> Any:
    return _slot(buffer, dtype, shape, order or "K")


def _ignore(*_: object) -> None:
    return None


class _TakingItems(type):
    __setitem__ = _ignore


class _Skipped(metaclass=_TakingItems):
    """Stands for any other class, function or object, and takes whatever pickle does to it."""

    __setstate__ = append = extend = add = staticmethod(_ignore)

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return cls
