"""Restoring large arrays from their files straight into the memory that the live tensors have.

1. `Refill.read` gives a state in which each such tensor stands in for its saved array.
2. `fill_weights` comes first in the commit, after the undo has copied the old weights.
3. The state is set as any other. For a tensor that stands in, that changes nothing.
4. `fill_optimizers` comes once nothing else can fail. So their state, which nothing has looked at
   until then, needs no undo.

The user's own `set_state` would see the old values in step 3, so it gets ordinary copies. No state
ever refers to a file.
"""

import dataclasses
import io
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.state import in_place
from rllib_ckpt.state.in_place import Slot, outline
from rllib_ckpt.state.placement import is_tensor_at_home
from rllib_ckpt.state.tree import Path, leaves
from rllib_ckpt.storage import mapped, reader
from rllib_ckpt.storage.mapped import Copy, MappedFile
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.storage.threads import in_threads
from rllib_ckpt.storage.writing import aligned

SMALLEST_FILE = 1 << 22  # below which a plain read is quicker
_MOST_FILES = 64  # each stays open to the end


@dataclasses.dataclass(frozen=True)
class Targets:
    """The live objects that one file is for, by the paths of their states in it."""

    modules: dict[Path, object] = dataclasses.field(default_factory=dict)
    optimizers: dict[Path, torch.optim.Optimizer] = dataclasses.field(default_factory=dict)


class _Place(NamedTuple):
    tensor: torch.Tensor
    optimizer: torch.optim.Optimizer | None  # None for a weight


class Refill:
    """Of one Learner, or of the old stack's central worker, during one restore."""

    def __init__(self) -> None:
        self._places: dict[str, dict[Path, _Place]] = {}
        self._files: dict[str, MappedFile] = {}
        self._taken: set[int] = set()  # the addresses of the tensors that stand in
        self._weights: list[Copy] = []
        self._optimizers: list[tuple[_Place, Copy]] = []

    def open(self, source: reader.Source, targets: dict[str, Targets]) -> None:
        """Maps and checks the large files of which live tensors can take at least half.

        For any other, as for an optimizer that has no state yet, a plain read is quicker.
        """
        for name in [name for name in large_files(source) if name in targets][:_MOST_FILES]:
            places = _places(targets[name])
            room = sum(place.tensor.nbytes for place in places.values())
            if 2 * room >= (source.entries or {})[name]["size"] and (file := source.mapped(name)):
                self._files[name], self._places[name] = file, places
        in_threads(lambda each: source.check_mapped(*each), list(self._files.items()))

    def read(self, source: reader.Source, name: str) -> Any:
        """In place of `pickling.read`."""
        if name not in self._files:
            return pickler.read(source, name)
        file, entry = self._files[name], (source.entries or {})[name]
        pickled = reader.without_arrays(entry, file.read)
        saved = outline(pickled)
        slots, places = _slots_by_index(saved), _fitting(self._places[name], saved)
        buffers, copies = [], []
        standing_in: list[Path] = []
        for index, (start, length) in enumerate(entry["arrays"]):
            paths = slots.get(index, {})
            memory = self._take(paths, places, length)
            if memory is None:
                copies.append(Copy(file, start, memory := aligned(length)))
            else:
                self._defer(Copy(file, start, memory), places[next(iter(paths))])
                standing_in += paths
            buffers.append(memory)
        mapped.copy_all(copies)
        state = pickler.parse(source, name, io.BytesIO(pickled), buffers)
        for path in standing_in:
            _set_leaf(state, path, places[path].tensor.detach())
        return state

    def fill_weights(self) -> None:
        copies, self._weights = self._weights, []
        mapped.copy_all(copies)

    def require_unchanged(self) -> None:
        for file in self._files.values():
            file.require_unchanged()

    def fill_optimizers(self) -> None:
        # One that still has the very tensors was not loaded, as when its class has changed.
        optimizers = {place.optimizer for place, _ in self._optimizers if place.optimizer}
        kept = {id(t) for each in optimizers for t in in_place.of_optimizer(each).values()}
        copies = [copy for place, copy in self._optimizers if id(place.tensor) not in kept]
        try:
            mapped.copy_all(copies)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. The disk has failed since the file was checked, and the restore is half "
                "done. Restore again before you train."
            ) from error

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _take(
        self, paths: dict[Path, Slot], places: dict[Path, _Place], length: int
    ) -> np.ndarray | None:
        """The live memory for one array, which has several paths if its tensor was tied."""
        if not paths or not paths.keys() <= places.keys():
            return None
        homes = {(places[path].tensor.data_ptr(), places[path].optimizer) for path in paths}
        memories = [in_place.memory_for(slot, places[path].tensor) for path, slot in paths.items()]
        fits = all(memory is not None and len(memory) == length for memory in memories)
        if len(homes) > 1 or not fits or (address := homes.pop()[0]) in self._taken:
            return None
        self._taken.add(address)
        return memories[0]

    def _defer(self, copy: Copy, place: _Place) -> None:
        if place.optimizer is None:
            self._weights.append(copy)
        else:
            self._optimizers.append((place, copy))


def large_files(source: reader.Source) -> list[str]:
    """Those that are worth mapping, the largest first."""
    sizes = {name: e["size"] for name, e in (source.entries or {}).items() if "arrays" in e}
    return sorted((n for n in sizes if sizes[n] >= SMALLEST_FILE), key=lambda n: -sizes[n])


# `holder` is the Learner or the central worker, in whose process these run.


def begin(holder: object, source: reader.Source, targets: dict[str, Targets]) -> Refill:
    """`targets` is by file."""
    end(holder)
    refill = vars(holder)["_ckpt_refill"] = Refill()
    refill.open(source, targets)
    return refill


def fill_weights(holder: object) -> None:
    _of(holder).fill_weights()


def require_unchanged(holder: object) -> None:
    _of(holder).require_unchanged()


def fill_optimizers(holder: object) -> None:
    _of(holder).fill_optimizers()


def end(holder: object) -> None:
    _of(holder).close()
    vars(holder).pop("_ckpt_refill", None)


def _of(holder: object) -> Refill:
    return vars(holder).get("_ckpt_refill") or Refill()


def _places(targets: Targets) -> dict[Path, _Place]:
    places = {
        (*prefix, *path): _Place(tensor, None)
        for prefix, module in targets.modules.items()
        for path, tensor in in_place.of_module(module).items()
    }
    for prefix, optimizer in targets.optimizers.items():
        for path, tensor in in_place.of_optimizer(optimizer).items():
            places[(*prefix, *path)] = _Place(tensor, optimizer)
    return places


def _fitting(places: dict[Path, _Place], saved: dict[str, Any]) -> dict[Path, _Place]:
    """An optimizer's leaf comes back as the kind that our extras record, which may be another."""
    extras = saved.get(KEY)
    kinds = extras.get("kinds") if isinstance(extras, dict) else None
    return {
        path: place
        for path, place in places.items()
        if place.optimizer is None or (kinds is not None and is_tensor_at_home(kinds, path))
    }


def _slots_by_index(saved: dict[str, Any]) -> dict[int, dict[Path, Slot]]:
    found: dict[int, dict[Path, Slot]] = defaultdict(dict)
    for path, leaf in leaves(saved):
        if isinstance(leaf, Slot):
            found[leaf.index][path] = leaf
    return found


def _set_leaf(state: Any, path: Path, leaf: torch.Tensor) -> None:
    for key in path[:-1]:
        state = state[key]
    state[path[-1]] = leaf
