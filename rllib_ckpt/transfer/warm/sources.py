"""The weights in whatever `warm_start` is given, and its arguments that say what goes where."""

import contextlib
import dataclasses
import fnmatch
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.files.records import Record, fields_of
from rllib_ckpt.reading.load import load
from rllib_ckpt.reading.releases import eras, roles
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, Policy, RLModule
from rllib_ckpt.serving import opening
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.weights import plain_name, some_names
from rllib_ckpt.storage.location import CheckpointPath, locate
from rllib_ckpt.storage.names import DEFAULT_ID

_STATE = ("wrappers", "connectors")  # which have a name only once they have state

Array = np.ndarray | torch.Tensor
Origin: TypeAlias = (
    CheckpointPath | Algorithm | RLModule | Policy | torch.nn.Module | Mapping[str, Any]
)
Modules = Mapping[str, str] | Iterable[str] | str | None
Settings: TypeAlias = dict[str, Any] | AlgorithmConfig | None
Names = Mapping[str, Iterable[str]]  # by module
Patterns = Iterable[str] | str | None
Rename = Mapping[str, str] | Callable[[str], str] | None


@dataclasses.dataclass
class Source:
    name: str
    weights: dict[str, dict[str, Array]]  # by module
    checkpoint: Checkpoint | None = None  # of RLlib, which may hold filters too
    algorithm: Algorithm | None = None
    networks: dict[str, RLModule] = dataclasses.field(default_factory=dict)  # if it is only those


@contextlib.contextmanager
def opened(origin: Origin, trusted: bool, config: Settings) -> Iterator[Source]:
    """Opens the source. No code of a file is run, unless it is `trusted`."""
    if isinstance(origin, Algorithm):
        with opening.opened(origin, config=config) as checkpoint:
            yield dataclasses.replace(_of_checkpoint(checkpoint), algorithm=origin)
    elif isinstance(origin, RLModule):
        networks = modules.by_id(origin)
        source = _of_data(f"the {type(origin).__name__}", networks)
        yield dataclasses.replace(source, networks=networks)
    elif isinstance(origin, Policy):
        with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
            name = f"the {type(origin).__name__}"
            with explained(f"Cannot take a snapshot of {name}"), rngs_preserved():
                origin.export_checkpoint(folder)
            with opened(folder, True, config) as source:
                yield dataclasses.replace(source, name=name)
    elif isinstance(origin, torch.nn.Module | Mapping):
        yield _of_data(f"the {type(origin).__name__}", origin)
    elif isinstance(origin, str | os.PathLike) or _is_tunes(origin):
        with contextlib.ExitStack() as stack:
            try:
                source = _of_checkpoint(
                    stack.enter_context(opening.opened(origin, trusted, config))
                )
            except eras.NotRLlibs:
                source = _of_data(str(locate(origin)), load(origin))
            yield source
    else:
        raise UsageError(
            "The source must be a checkpoint's path, an Algorithm, a module or a state dict, "
            f"not a {type(origin).__name__}."
        )


def _is_tunes(origin: object) -> bool:
    """Tells whether it is a Tune checkpoint, or what `Algorithm.save` returns."""
    return hasattr(getattr(origin, "checkpoint", origin), "filesystem")


def _of_checkpoint(checkpoint: Checkpoint) -> Source:
    ids = [checkpoint.named] if checkpoint.named in checkpoint.modules else checkpoint.modules
    weights = {key: _learned(checkpoint.modules[key].weights) for key in ids}
    return Source(str(checkpoint.folder), _nonempty(weights), checkpoint)


def _of_data(name: str, data: object) -> Source:
    """Reads one network, or several, as in `get_weights()` or `{"model": ..., "epoch": 3}`."""
    if isinstance(data, Mapping) and not any(_is_array(v) and v.ndim for v in data.values()):
        by_module = {str(key): value for key, value in data.items() if not _is_array(value)}
    else:
        by_module = {DEFAULT_ID: data}
    return Source(name, _nonempty({key: _learned(each) for key, each in by_module.items()}))


def _nonempty(weights: dict[str, dict[str, Array]]) -> dict[str, dict[str, Array]]:
    return {module_id: each for module_id, each in weights.items() if each}


def _learned(network: object) -> dict[str, Array]:
    found = {plain_name(name): v for name, v in _arrays(network, "", set())}
    return {
        name: value
        for name, value in found.items()
        if not roles.is_setting(name) and not roles.is_in_target_network(name)
    }


def _arrays(node: Any, name: str, around: set[int]) -> Iterator[tuple[str, Array]]:
    """Yields arrays by the names of a `state_dict()`, also of a pickled `nn.Module`'s record."""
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


# What goes where


def full_name(module_id: str, name: str) -> str:
    return name if module_id == DEFAULT_ID else f"{module_id}/{name}"


def module_pairs(modules: Modules, targets: Collection[str], source: Source) -> dict[str, str]:
    """Returns the source's module for each of the target's that is to be loaded."""
    sources = list(source.weights)
    if not sources:
        raise UsageError(f"{source.name} holds no weights.")
    if modules is None:
        ids = [each for each in targets if each in sources] or list(targets)
    else:
        ids = _listed("modules", modules)
    pairs = {each: sources[0] if len(sources) == 1 else each for each in ids}
    if isinstance(modules, Mapping):
        pairs = dict(modules)
    if pairs and pairs.keys() <= set(targets) and set(pairs.values()) <= set(sources):
        return pairs
    raise UsageError(
        f"The target has the modules {list(targets)}, and {source.name} has {sources}. "
        "Say which goes where, as modules={target's id: source's id}"
        + ("." if modules is None else f", which {modules!r} does not.")
    )


class Selection:
    """The patterns of `only` and `skip`. Each also takes in all below the name that it matches."""

    def __init__(self, only: Patterns, skip: Patterns) -> None:
        self._only = None if only is None else _listed("only", only)
        self.skip = [] if skip is None else _listed("skip", skip)

    def takes(self, module_id: str, name: str) -> bool:
        is_wanted = self._only is None or _matches(self._only, module_id, name)
        return is_wanted and not self.skips(module_id, name)

    def skips(self, module_id: str, name: str) -> bool:
        return _matches(self.skip, module_id, name)

    def check(self, targets: Names, sources: Names) -> None:
        """Refuses a mistyped pattern, which would load what was to stay, or the reverse."""
        for patterns, known in ((self._only or [], [targets]), (self.skip, [targets, sources])):
            listed = [(i, name) for each in known for i, names in each.items() for name in names]
            for pattern in patterns:
                is_of_state = patterns is self.skip and pattern.startswith(_STATE)
                if not is_of_state and not any(_matches([pattern], *each) for each in listed):
                    mine = [full_name(i, name) for i, names in targets.items() for name in names]
                    raise UsageError(
                        f"{pattern!r} in `{'skip' if patterns is self.skip else 'only'}` matches "
                        f"no name of the target. It has: {some_names(mine)}."
                    )


def _matches(patterns: list[str], module_id: str, name: str) -> bool:
    return any(
        fnmatch.fnmatchcase(spelling, widened)
        for pattern in patterns
        for spelling in (name, f"{module_id}/{name}")
        for widened in (pattern, f"{pattern.rstrip('./')}[./]*")
    )


def renamed(names: Collection[str], rename: Rename) -> dict[str, str]:
    """Maps the name that each of the source's weights is to go by to the name that it has."""
    if callable(rename):
        new_names = [rename(name) for name in names]
    elif isinstance(rename, Mapping):
        new_names = [_with_prefix_replaced(name, rename) for name in names]
    elif rename is None:
        new_names = list(names)
    else:
        raise UsageError(f"rename must be a dict or a function, not {rename!r}.")
    # A weight that was renamed takes the place of one that has that name already.
    pairs = sorted(zip(new_names, names, strict=True), key=lambda pair: pair[0] != pair[1])
    return dict(pairs)


def check_rename(rename: Rename, weights: Iterable[Mapping[str, Array]]) -> None:
    if not isinstance(rename, Mapping):
        return
    names = [name for each in weights for name in each]
    for old, new in rename.items():
        if not isinstance(old, str) or not isinstance(new, str):
            raise UsageError(f"rename must map names to names, not {old!r} to {new!r}.")
        if not any(_starts_with(name, _parts(old)) for name in names):
            raise UsageError(
                f"rename goes from the source's names to the target's, and the source has no "
                f"{old!r}. It has: {some_names(names)}."
            )


def _with_prefix_replaced(name: str, rename: Mapping[str, str]) -> str:
    for old in sorted(rename, key=len, reverse=True):
        if _starts_with(name, _parts(old)):
            return ".".join([*_parts(rename[old]), *name.split(".")[len(_parts(old)) :]])
    return name


def _parts(prefix: str) -> list[str]:
    """Splits a prefix, so that "body", "body." and "body.*" mean the same."""
    return [part for part in prefix.rstrip("*").split(".") if part]


def _starts_with(name: str, parts: list[str]) -> bool:
    return name.split(".")[: len(parts)] == parts


def _listed(argument: str, given: Iterable[str] | str) -> list[str]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) for each in listed):
        raise UsageError(f"{argument} must be a string or a list of strings, not {given!r}.")
    return listed
