"""What a good checkpoint is, for `verify`, `inspect`, `diff` and the choice of the newest."""

import posixpath
import re

import numpy as np

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading import eras
from rllib_ckpt.reading.folders import Folder
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.state.tree import leaves, path_text
from rllib_ckpt.storage import finding, names
from rllib_ckpt.storage.manifest import DamageError

_EARLY = re.compile(r"checkpoint|(module|policy)_state\.\w+")  # Ray 1.x, or one network
_IN_COMPONENT = {names.CONSTRUCTOR: re.escape(names.CONSTRUCTOR), "state.pkl": r"(\w+_)?state\.\w+"}
_BOUND = re.compile(r"mask|_const$")  # among the weights, and infinite on purpose


class NonFinite(DamageError):
    def __str__(self) -> str:
        return f"{self.folder} has NaN or Inf in {self.file}."


def faults(folder: Folder, buffers: bool = True) -> list[CheckpointError]:
    """Why this is no checkpoint to go on from, with or without its replay `buffers`."""
    source = folder.source
    if _is_hollow(folder):
        return [DamageError.missing(folder.source, names.ALGORITHM_STATE)]
    found = damage(folder, buffers)
    weights = source.facts.get("non_finite", [])
    if not found and not source.facts:
        weights = _non_finite(eras.describe(folder, optimizers=False))
    return found + [NonFinite(source, name, "finite weights", "NaN or Inf") for name in weights]


def damage(folder: Folder, buffers: bool = True) -> list[CheckpointError]:
    """What is missing or changed. Without a manifest, all that RLlib writes must be, and open."""
    found: list[CheckpointError] = [*folder.source.damage(buffers=buffers)]
    if found or folder.source.facts:
        return found
    try:
        _require_components(folder)
        folder.everything()
        checkpoint = eras.describe(folder)
    except CheckpointError as error:
        return [error]
    if checkpoint and checkpoint.era == "component tree":
        samples = checkpoint.config.get("input_") == "sampler"
        if samples and not (checkpoint.env_to_module and checkpoint.module_to_env):
            return [DamageError(folder.source, "env_runner", "its connectors", "no such folder")]
    return []


def require_files(folder: Folder) -> None:
    """As far as names tell, for a checkpoint without a manifest."""
    if _is_hollow(folder):
        raise DamageError.missing(folder.source, names.ALGORITHM_STATE)
    _require_components(folder)


def _is_hollow(folder: Folder) -> bool:
    """Whether a save or a copy stopped before the first of the files that tell a checkpoint."""
    source = folder.source
    is_checkpoint = finding.holds(source.place, names.ALGORITHM, names.COMPONENT, _EARLY)
    return not is_checkpoint and not source.is_one_file


def _require_components(folder: Folder) -> None:
    if folder.source.is_one_file:
        return
    if folder.first(names.INFO) and not folder.first(r"policy_state\.\w+"):
        folder.need(names.ALGORITHM_STATE)
    for name in folder.names:
        if re.fullmatch(r"checkpoint-\d+\.tune_metadata", name):
            if (state := name.removesuffix(".tune_metadata")) not in folder.names:
                raise DamageError.missing(folder.source, state)
        elif names.NEW_STACK.fullmatch(name) and names.is_rllib_file(name):
            component = posixpath.dirname(name)
            for file, pattern in _IN_COMPONENT.items():
                if not folder.first(pattern, under=component):
                    raise DamageError.missing(folder.source, posixpath.join(component, file))


def _non_finite(checkpoint: Checkpoint | None) -> list[str]:
    weights = {key: m.weights for key, m in checkpoint.modules.items()} if checkpoint else {}
    return [
        path_text(path)
        for path, value in leaves(weights)
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if np.isnan(value).any() or (np.isinf(value).any() and not _BOUND.search(str(path[-1])))
    ]
