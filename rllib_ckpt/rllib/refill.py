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
from rllib_ckpt.rllib.ray_internals import pickling
from rllib_ckpt.state import in_place
from rllib_ckpt.state.placement import is_tensor_at_home
from rllib_ckpt.state.tree import Path, leaves
from rllib_ckpt.storage import mapped, reader
from rllib_ckpt.storage.mapped import Copy, MappedFile
from rllib_ckpt.storage.names import KEY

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
        self._targets: dict[str, Targets] = {}
        self._files: dict[str, MappedFile] = {}
        self._taken: set[int] = set()  # the addresses of the tensors that stand in
        self._weights: list[Copy] = []
        self._optimizers: list[tuple[torch.optim.Optimizer, object, Copy]] = []

    def open(self, source: reader.Source, targets: dict[str, Targets]) -> None:
        """Maps and checks those of the files that are worth it."""
        self._targets, entries = targets, source.entries or {}
        sizes = {n: entries[n]["size"] for n in targets if "arrays" in entries.get(n, ())}
        large = sorted((n for n in sizes if sizes[n] >= SMALLEST_FILE), key=lambda n: -sizes[n])
        for name in large[:_MOST_FILES]:
            if file := source.mapped(name):
                self._files[name] = file
        mapped.in_threads(lambda each: source.check_mapped(*each), list(self._files.items()))

    def read(self, source: reader.Source, name: str) -> Any:
        """In place of `pickling.read`."""
        if name not in self._files:
            return pickling.read(source, name)
        file, entry = self._files[name], (source.entries or {})[name]
        pickled = reader.without_arrays(entry, file.read)
        in_file = [file.bytes[start : start + length] for start, length in entry["arrays"]]
        try:  # only to learn which array lies where
            outline = pickling.parse(source, name, io.BytesIO(pickled), in_file)
        except CheckpointError:  # an object may write to its arrays, and these are read-only
            outline = {}
        places, found = _places(outline, self._targets[name]), _arrays_by_address(outline)

        buffers, copies, standing_in = [], [], {}
        for (start, length), array in zip(entry["arrays"], in_file, strict=True):
            at = found.get(array.ctypes.data, {})
            memory = self._take(at, places, length)
            if memory is None:
                copies.append(Copy(file, start, memory := reader.aligned(length)))
            else:
                standing_in |= {path: places[path].tensor.detach() for path in at}
                self._defer(Copy(file, start, memory), places[next(iter(at))].optimizer)
            buffers.append(memory)
        mapped.copy_all(copies)
        state = pickling.parse(source, name, io.BytesIO(pickled), buffers)
        for path, tensor in standing_in.items():
            _set_leaf(state, path, tensor)
        return state

    def fill_weights(self) -> None:
        copies, self._weights = self._weights, []
        mapped.copy_all(copies)

    def require_unchanged(self) -> None:
        for file in self._files.values():
            file.require_unchanged()

    def fill_optimizers(self) -> None:
        # A load replaces `state`. An optimizer whose class has changed was not loaded.
        copies = [copy for each, before, copy in self._optimizers if each.state is not before]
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
        self, at: dict[Path, np.ndarray], places: dict[Path, _Place], length: int
    ) -> np.ndarray | None:
        """The live memory for one array, which lies `at` several paths if its tensor was tied."""
        if not at or not at.keys() <= places.keys():
            return None
        homes = {(places[path].tensor.data_ptr(), places[path].optimizer) for path in at}
        memories = [in_place.memory_for(array, places[path].tensor) for path, array in at.items()]
        fits = all(memory is not None and len(memory) == length for memory in memories)
        if len(homes) > 1 or not fits or (address := homes.pop()[0]) in self._taken:
            return None
        self._taken.add(address)
        return memories[0]

    def _defer(self, copy: Copy, optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer is None:
            self._weights.append(copy)
        else:
            self._optimizers.append((optimizer, optimizer.state, copy))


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


def _places(state: dict[str, Any], targets: Targets) -> dict[Path, _Place]:
    places = {
        (*prefix, *path): _Place(tensor, None)
        for prefix, module in targets.modules.items()
        for path, tensor in in_place.of_module(module).items()
    }
    if not (targets.optimizers and state.get(KEY)):
        return places
    for prefix, optimizer in targets.optimizers.items():
        for path, tensor in in_place.of_optimizer(optimizer).items():
            if is_tensor_at_home(state[KEY].get("kinds", {}), (*prefix, *path)):
                places[*prefix, *path] = _Place(tensor, optimizer)
    return places


def _arrays_by_address(state: object) -> dict[int, dict[Path, np.ndarray]]:
    found: dict[int, dict[Path, np.ndarray]] = defaultdict(dict)
    for path, leaf in leaves(state):
        if type(leaf) is np.ndarray:
            found[leaf.ctypes.data][path] = leaf
    return found


def _set_leaf(state: Any, path: Path, leaf: torch.Tensor) -> None:
    for key in path[:-1]:
        state = state[key]
    state[path[-1]] = leaf
