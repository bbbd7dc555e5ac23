"""Unsaved arrays that the user's set-up code drew at random, such as a fixed projection.

Without a seed, a new process draws others. The twin is a copy, and so has the live run's own.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from rllib_ckpt.rllib.origins import is_users_class
from rllib_ckpt.state.tree import Path, attributes, leaves
from rllib_ckpt.verification import survey
from rllib_ckpt.verification.sides import Side

_SAMPLE = 256
_OTHER_BUILD = {"learner": "env_runner", "env_runner": "learner"}


@contextlib.contextmanager
def redrawn(twin: Side) -> Iterator[None]:
    """For the block that restores.

    A Learner and a runner each build the module, so each takes the other's draw: that is what a
    new build may give. One with no second build goes into `twin.doubts`, unless it is restored.
    """
    found = _candidates(twin)
    first = {path: [array.clone() for array in arrays] for path, arrays in found.items()}
    alone = []
    for path, arrays in found.items():
        other = first.get((_OTHER_BUILD.get(path[0]), *path[1:]), [])
        if [each.shape for each in other] == [each.shape for each in arrays]:
            _exchange(arrays, other)
        else:
            alone.append(path)
            disturb(arrays)
    marked = {path: [array.clone() for array in found[path]] for path in alone}
    yield
    after = survey.survey(twin) if alone else {}
    for path in (path for path in alone if path in after):
        held = {array.data_ptr() for array in arrays_in(after[path].value)}
        for array, mark, value in zip(found[path], marked[path], first[path], strict=True):
            if array.data_ptr() in held and torch.equal(array, mark):
                array.copy_(value)
                twin.doubts += [] if path in twin.doubts else [path]


def arrays_in(value: object, depth: int = 2) -> list[torch.Tensor]:
    """The float arrays in a value that look drawn, as tensors that share their memory."""
    found = []
    for _, leaf in leaves(value):
        if isinstance(leaf, survey.NOT_STATE):
            continue
        if isinstance(leaf, torch.nn.Module):
            found += arrays_in(list(leaf.parameters()))
        elif isinstance(leaf, np.ndarray) and leaf.dtype in (np.float32, np.float64):
            found += [torch.from_numpy(leaf)] if leaf.flags.carray else []
        elif torch.is_tensor(leaf) and not torch.nn.parameter.is_lazy(leaf):
            found += [leaf.detach()] if leaf.is_floating_point() and not leaf.is_sparse else []
        elif depth and is_users_class(type(leaf)):
            found += arrays_in(attributes(leaf), depth - 1)
    return list({array.data_ptr(): array for array in found if _looks_drawn(array)}.values())


def disturb(arrays: list[torch.Tensor]) -> None:
    for array in arrays:
        array.mul_(0.7)


def _candidates(twin: Side) -> dict[Path, list[torch.Tensor]]:
    """Those of the Algorithm and of callbacks are left out, as no stage of a check runs them."""
    found, seen = {}, set[int]()
    for path, slot in survey.survey(twin).items():
        if slot.kind is survey.Kind.UNSAVED and path[0] != "algorithm" and path[1] != "callbacks":
            arrays = [array for array in arrays_in(slot.value) if array.data_ptr() not in seen]
            seen.update(array.data_ptr() for array in arrays)
            if arrays:
                found[path] = arrays
    return found


def _exchange(arrays: list[torch.Tensor], others: list[torch.Tensor]) -> None:
    for array, other in zip(arrays, others, strict=True):
        # One constant may be held in two precisions.
        if not torch.allclose(array.float(), other.float(), rtol=2e-2, atol=1e-3):
            array.copy_(other)


def _looks_drawn(array: torch.Tensor) -> bool:
    """Numbers that people type have few digits, and those of a grid or a schedule are in order."""
    values = array.reshape(-1)[:_SAMPLE].double()
    if len(values.unique()) < 4 or (values.diff() >= 0).all() or (values.diff() <= 0).all():
        return False
    is_short = torch.isclose(values, values.round(decimals=4), rtol=2e-7, atol=0)
    return bool(is_short.double().mean() < 0.5)
