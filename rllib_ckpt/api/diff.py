"""`diff`: where two states, algorithms or checkpoints differ."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.catalog.summary import weights_in
from rllib_ckpt.reading.contents import contents
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.storage.location import locate
from rllib_ckpt.verification.on_disk import as_difference


class _Side(NamedTuple):
    state: Any
    damage: Sequence[Difference] = ()
    weights: dict[str, Any] | None = None


def diff(a: object, b: object) -> list[Difference]:
    """Returns the differences between `a` and `b`, each with its path and size, or an empty list.

    Each is a path or URI of a checkpoint, an Algorithm, anything else with `get_state()` or
    `state_dict()`, or nested state. No code in a checkpoint is run. To be compared with a
    checkpoint or another Algorithm, an Algorithm is saved to a temporary folder.

    It compares types, dtypes, shapes and bits, also of configs, and embedded code by its name and
    instructions. Damage is a difference too. It ignores timers, the time and path of the save, ids
    that each process draws, the values that objects were built with, and the probe. Before Ray 2.53
    it also ignores a metric's history and the last update's losses, and takes a counter's total.

    Returns:
        For each difference its `path`, the value `expected` in `a` and that `found` in `b`, as
        `size` the largest absolute difference if there is one, and a `detail`.
    """
    # A state dict has no config, and other keys than a checkpoint.
    whole = all(_is_path(each) or _is_algorithm(each) for each in (a, b))
    return _differences(_side(a, whole), _side(b, whole))


def compared(a: str, b: str) -> tuple[bool | None, list[Difference]]:
    """Returns for two paths whether the weights are identical, if both have some, and the diff."""
    sides = _read(a, with_weights=True), _read(b, with_weights=True)
    weights: list[Any] = [each.weights for each in sides]
    if not all(weights):
        return None, _differences(*sides)
    if all(len(each) == 1 for each in weights):  # a module's folder or a file has no policy id
        weights = [list(each.values()) for each in weights]
    return not compare(*weights), _differences(*sides)


def _differences(a: _Side, b: _Side) -> list[Difference]:
    try:
        return [*a.damage, *b.damage, *compare(a.state, b.state)]
    except RecursionError:
        raise CheckpointError("The states nest too deeply to be compared.") from None


def _read(path: Any, with_weights: bool = False) -> _Side:
    with newest.opened(path, strict=False) as files:
        folder, detail = Folder(files), f"damage in {files}"
        state = contents(folder)
        damage = [as_difference(e, files.origin.name, detail) for e in newest.damage(folder)]
        networks = weights_in(folder) if with_weights else {}
    weights = {key: {n: _array(w) for n, w in each.items()} for key, each in networks.items()}
    return _Side(state, damage, weights)


def _array(weight: Any) -> Any:
    """Returns an array if it can, since one writer keeps as a tensor what another does not."""
    try:
        return weight.detach().numpy()
    except (AttributeError, TypeError, RuntimeError):  # no tensor, or one that numpy cannot hold
        return weight


def _side(source: Any, whole: bool) -> _Side:
    if _is_path(source):
        return _read(source)
    if _is_algorithm(source):
        return _Side(_state_of_algorithm(source, whole))
    for getter in ("get_state", "state_dict"):
        if callable(getattr(source, getter, None)):
            return _Side(getattr(source, getter)())
    return _Side(source)


def _state_of_algorithm(algorithm: Any, whole: bool) -> Any:
    # Not at the top: comparing files needs no ray.
    from rllib_ckpt.rllib.algorithm import AlgorithmMixin
    from rllib_ckpt.rllib.save import with_overrides
    from rllib_ckpt.rllib.stacks import stack_of

    if not whole:
        return stack_of(algorithm).whole_state(algorithm)
    # Through the files, so that an algorithm and its checkpoint have the same paths.
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as scratch:
        if isinstance(algorithm, AlgorithmMixin):  # never in the background
            with_overrides(algorithm, locate(scratch), durable=False)
        else:
            algorithm.save_checkpoint(scratch)
        return _read(scratch).state


def _is_path(value: object) -> bool:
    checkpoint = getattr(value, "checkpoint", value)  # of what `Algorithm.save` returns
    return isinstance(value, str | os.PathLike) or hasattr(checkpoint, "filesystem")


def _is_algorithm(value: object) -> bool:
    return hasattr(value, "save_checkpoint") and hasattr(value, "config")
