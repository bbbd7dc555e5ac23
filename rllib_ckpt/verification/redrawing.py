"""The unsaved values that the user's set-up code drew at random, such as a fixed projection.

The twin is a copy of this run's build, and so has them right, where another build would not.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from rllib_ckpt.rllib.as_built import AsBuilt
from rllib_ckpt.rllib.origins import is_users_class
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.user_state import ownership
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN, Path, attributes, leaves
from rllib_ckpt.verification import survey
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.stacks import Side
from rllib_ckpt.verification.unchanged import kept_for

_SAMPLE = 256


@contextlib.contextmanager
def redrawn(twin: Side, built: AsBuilt, doubts: list[Path]) -> Iterator[None]:
    """Gives the twin other such values, for the block that restores.

    A network can be built by itself, so the twin's takes what another build has drawn. Any other
    array that looks drawn goes into `doubts`, unless it is restored or a seed fixes it.
    """
    rebuilt = _redraw_networks(twin, built)
    found = _candidates(twin, without=rebuilt)
    first = {path: [array.clone() for array in arrays] for path, arrays in found.items()}
    for arrays in found.values():
        disturb(arrays)
    marked = {path: [array.clone() for array in arrays] for path, arrays in found.items()}
    yield
    after = twin.survey() if found else {}
    for path in (path for path in found if path in after):
        held = {array.data_ptr() for array in arrays_in(after[path].value)}
        for array, mark, value in zip(found[path], marked[path], first[path], strict=True):
            if array.data_ptr() in held and torch.equal(array, mark):
                array.copy_(value)
                if path not in doubts:
                    doubts.append(path)


def arrays_in(value: object, depth: int = 2) -> list[torch.Tensor]:
    """Returns the float arrays in a value that look drawn, as tensors that share their memory."""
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
        array.mul_(-0.7)  # a hash may read only the signs


def _redraw_networks(twin: Side, built: AsBuilt) -> set[int]:
    """Returns the ids of the attribute holders in the networks that could be built again."""
    holders, known = set(), kept_for(built.token)
    for name, network in twin.networks().items():
        if name not in known:
            known[name] = _draw_again(twin, name, built.seconds)
        if (drawn := known[name]) is None:
            continue
        for each in (network, twin.acting().get(name)):
            slots, values = dict(survey.of_network(each, ())), thaw(drawn)
            holders |= {id(slot.holder) for slot in slots.values()}
            for path in values.keys() & slots.keys():
                survey.replace(slots[path], path, values)
    return holders


def _draw_again(twin: Side, name: str, seconds: float) -> Frozen | None:
    """Returns the unsaved attributes in which two builds differ, or None if it builds none."""
    network = twin.networks()[name]
    layers = network.modules() if isinstance(network, torch.nn.Module) else []
    if not any(is_users_class(type(layer)) for layer in layers):
        return None
    builds, mine, is_seeded = [], _unsaved(network), twin.algorithm.config.seed is not None
    for seed in (1, 1 if is_seeded else 2):
        mirror.afresh(seconds)
        try:
            with OnCpu(), rngs_preserved(seed):
                builds.append(_unsaved(twin.build_network(name)))
        except Exception:
            return None  # which leaves it to the doubts
    values = {}
    for path in survey.differences(*builds).keys() & mine.keys():
        for build in builds:
            if path in build and survey.differences({path: mine[path]}, {path: build[path]}):
                values[path] = build[path].value
    return freeze(values)


def _unsaved(network: object) -> survey.Survey:
    slots = survey.of_network(network, ())
    return {path: slot for path, slot in slots if slot.kind is survey.Kind.UNSAVED}


def _candidates(twin: Side, without: set[int]) -> dict[Path, list[torch.Tensor]]:
    """Returns the arrays that look drawn, in what a check runs and `without` does not list."""
    found, seen = {}, set[int]()
    is_seeded = twin.algorithm.config.seed is not None
    for path, slot in twin.survey().items():
        holder: type = type(slot.holder)
        if type(slot.value) in PLAIN:
            continue
        if is_seeded and not ownership.makes_unseeded_generator(holder):
            continue
        is_run = survey.is_run(path)
        if slot.kind is survey.Kind.UNSAVED and is_run and id(slot.holder) not in without:
            arrays = [array for array in arrays_in(slot.value) if array.data_ptr() not in seen]
            seen.update(array.data_ptr() for array in arrays)
            if arrays:
                found[path] = arrays
    return found


def _looks_drawn(array: torch.Tensor) -> bool:
    # Numbers that people type have few digits, and those of a grid or a schedule are in order.
    values = array.reshape(-1)[:_SAMPLE].double()
    if len(values.unique()) < 4 or (values.diff() >= 0).all() or (values.diff() <= 0).all():
        return False
    is_short = torch.isclose(values, values.round(decimals=4), rtol=2e-7, atol=0)
    return bool(is_short.double().mean() < 0.5)
