"""`diff`: where two states, algorithms or checkpoints differ."""

import os
import tempfile
from typing import Any

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading import newest
from rllib_ckpt.reading.contents import contents
from rllib_ckpt.reading.folders import Folder
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.storage.location import locate
from rllib_ckpt.verification.files import as_difference


def diff(a: object, b: object) -> list[Difference]:
    """The differences between `a` and `b`, each with its path and size. Empty if there is none.

    Each is a path or URI of a checkpoint, an Algorithm, anything else with `get_state()` or
    `state_dict()`, or nested state. `expected` is the value in `a` and `found` that in `b`.
    Configs are compared too, and timers are not. No code in a checkpoint is run.
    """
    damage: list[Difference] = []
    # A state dict has no config, and other keys than a checkpoint.
    whole = all(_is_path(each) or _is_algorithm(each) for each in (a, b))
    trees = [_tree(each, whole, damage) for each in (a, b)]
    try:
        return damage + compare(*trees)
    except RecursionError:
        raise CheckpointError("The states nest too deeply to be compared.") from None


def _tree(source: Any, whole: bool, damage: list[Difference]) -> Any:
    if _is_path(source):
        with newest.opened(source, strict=False) as files:
            folder, detail = Folder(files), f"damage in {files}"
            damage += [as_difference(e, files.origin.name, detail) for e in newest.damage(folder)]
            return contents(folder)
    if _is_algorithm(source) and whole:
        # Through the files, so that an algorithm and its checkpoint have the same paths.
        with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as scratch:
            _save(source, scratch)
            return _tree(scratch, whole, [])
    if _is_algorithm(source) and not source.config.enable_rl_module_and_learner:
        return source.__getstate__()
    for getter in ("get_state", "state_dict"):
        if callable(getattr(source, getter, None)):
            return getattr(source, getter)()
    return source


def _save(algorithm: Any, folder: str) -> None:
    # Not at the top: comparing files needs no ray.
    from rllib_ckpt.rllib.algorithm import AlgorithmMixin
    from rllib_ckpt.rllib.save import with_overrides

    if isinstance(algorithm, AlgorithmMixin):  # never in the background
        with_overrides(algorithm, locate(folder), durable=False)
    else:
        algorithm.save_checkpoint(folder)


def _is_path(value: object) -> bool:
    checkpoint = getattr(value, "checkpoint", value)  # of what `Algorithm.save` returns
    return isinstance(value, str | os.PathLike) or hasattr(checkpoint, "filesystem")


def _is_algorithm(value: object) -> bool:
    return hasattr(value, "save_checkpoint") and hasattr(value, "config")
