"""The weights in whatever `warm_start` is given."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading import eras, newest, roles
from rllib_ckpt.reading.load import load
from rllib_ckpt.reading.records import Record, fields_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.ray_types import Algorithm, Policy, RLModule
from rllib_ckpt.serving.live import viewed
from rllib_ckpt.storage.location import CheckpointPath
from rllib_ckpt.storage.names import DEFAULT_ID

Array = np.ndarray | torch.Tensor
Origin: TypeAlias = (
    CheckpointPath | Algorithm | RLModule | Policy | torch.nn.Module | Mapping[str, Any]
)


@dataclasses.dataclass
class Source:
    name: str
    weights: dict[str, dict[str, Array]]  # by module
    checkpoint: Checkpoint | None = None  # of RLlib, which may hold filters too


@contextlib.contextmanager
def opened(origin: Origin) -> Iterator[Source]:
    """No code of a file is run."""
    if isinstance(origin, Algorithm):
        with viewed(origin) as checkpoint:
            yield _of_checkpoint(checkpoint)
    elif isinstance(origin, RLModule):
        yield _of_data(f"the {type(origin).__name__}", modules.by_id(origin))
    elif isinstance(origin, Policy):
        yield _of_data(f"the {type(origin).__name__}", getattr(origin, "model", None))
    elif isinstance(origin, torch.nn.Module | Mapping):
        yield _of_data(f"the {type(origin).__name__}", origin)
    elif isinstance(origin, str | os.PathLike) or _is_tunes(origin):
        with newest.opened(origin, buffers=False) as files:
            try:
                source = _of_checkpoint(eras.read(files, optimizers=False))
            except eras.NotRLlibs:
                source = _of_data(str(files), load(origin))
            yield source
    else:
        raise UsageError(
            "The source must be a checkpoint's path, an Algorithm, a module or a state dict, "
            f"not a {type(origin).__name__}."
        )


def _is_tunes(origin: object) -> bool:
    """A Tune checkpoint, or what `Algorithm.save` returns."""
    return hasattr(getattr(origin, "checkpoint", origin), "filesystem")


def _of_checkpoint(checkpoint: Checkpoint) -> Source:
    weights = {key: _learned(module.weights) for key, module in checkpoint.modules.items()}
    return Source(str(checkpoint.folder), _nonempty(weights), checkpoint)


def _of_data(name: str, data: object) -> Source:
    """One network, or several by name, as in `get_weights()` or `{"model": ..., "epoch": 3}`."""
    if isinstance(data, Mapping) and not any(_is_array(v) and v.ndim for v in data.values()):
        by_module = {str(key): value for key, value in data.items() if not _is_array(value)}
    else:
        by_module = {DEFAULT_ID: data}
    return Source(name, _nonempty({key: _learned(each) for key, each in by_module.items()}))


def _nonempty(weights: dict[str, dict[str, Array]]) -> dict[str, dict[str, Array]]:
    return {module_id: each for module_id, each in weights.items() if each}


def _learned(network: object) -> dict[str, Array]:
    # Compiling a model puts a prefix on its names.
    found = {name.removeprefix("_orig_mod."): v for name, v in _arrays(network, "", set())}
    return {
        name: value
        for name, value in found.items()
        if not roles.is_setting(name) and not roles.is_in_target_network(name)
    }


def _arrays(node: Any, name: str, around: set[int]) -> Iterator[tuple[str, Array]]:
    """With the names of a `state_dict()`, also in the record of a pickled `nn.Module`."""
    if _is_array(node):
        yield name, np.asarray(node) if isinstance(node, np.generic) else node
        return
    parts: Mapping[Any, Any] = {}
    if isinstance(node, torch.nn.Module):
        parts = node.state_dict()
    elif isinstance(node, Record) and "_parameters" in node.fields:
        kinds = ("_parameters", "_buffers", "_modules")
        parts = {k: v for kind in kinds for k, v in fields_of(node.fields.get(kind)).items()}
    elif isinstance(node, Mapping) and "param_groups" not in node:
        parts = node
    if id(node) not in around:
        for key, part in parts.items():
            yield from _arrays(part, f"{name}.{key}" if name else str(key), around | {id(node)})


def _is_array(value: object) -> bool:
    is_numpy = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    return is_numpy or torch.is_tensor(value)
