"""`warm_start`: weights from anywhere into a new run."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.files.records import Record, fields_of
from rllib_ckpt.reading.load import load
from rllib_ckpt.reading.releases import eras, roles, tensorflow
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.networks.modules import by_id
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, Policy, RLModule
from rllib_ckpt.schema import Parent
from rllib_ckpt.serving import opening
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.weights import plain_name
from rllib_ckpt.storage.location import CheckpointPath, locate
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.warm import carrying, transplant, warm_proof
from rllib_ckpt.transfer.warm.plan import (
    Array,
    Modules,
    Patterns,
    Plan,
    Rename,
    Selection,
    Source,
    WarmStartReport,
)

_PARENTS = 100  # in a manifest. A league may warm-start an opponent in each iteration.

Origin: TypeAlias = (
    CheckpointPath | Algorithm | RLModule | Policy | torch.nn.Module | Mapping[str, Any]
)
Settings: TypeAlias = dict[str, Any] | AlgorithmConfig | None


def warm_start(
    target: Algorithm,
    source: Origin,
    *,
    modules: Modules = None,
    only: Patterns = None,
    skip: Patterns = None,
    rename: Rename = None,
    agent_id: Hashable = None,
    config: Settings = None,
    trusted: bool = False,
    accept_changed_outputs: bool = False,
) -> WarmStartReport:
    """Loads weights into `target`, with what was learned about the observations that they take.

    Weights match by name, and those of RLlib's own networks also by role, across algorithms and
    API stacks. Target networks follow, and every Learner and runner has the result. No counter,
    schedule or optimizer state is taken over, and the target's optimizers forget the loaded
    parameters. SAC's temperature is a weight only on the old stack. If it raises, `target` is as it
    was.

    With the actor's first layer come the observation filter, Gymnasium's normalising wrappers, and
    the state of your own connectors and of your wrappers that change observations or actions. The
    target's episodes then start anew. Of a source without `enable`, your own classes give only a
    connector's `get_state()`, and a stock checkpoint shows no wrappers at all.

    A module that gets all that its actions depend on must act as the source's does, on random
    observations. If the source is your code and is not trusted, its probe and settings are compared
    instead, and of a lone RLModule only the network is. A partial load that includes the first
    layer of one of RLlib's networks needs the same activation. Bare weights are not compared.

    Args:
        target: A built Algorithm, with or without `enable`.
        source: The path of a checkpoint or a file of weights. Or an Algorithm, a module, a policy
            or a state dict. A dict of networks, as from `get_weights()`, has a module for each key.
        modules: The source's module for each of the target's, as in `{"opponent": "main"}`, or a
            list of the target's ids to load. By default they match by id, and a source's only
            module goes into all if none does.
        only: Glob patterns for the target's tensors that are to be loaded, such as "encoder.*" or
            "p1/pi.*". "pi" means the same as "pi.*". A pattern that matches nothing is an error.
        skip: Glob patterns for what is not, which may also be "observation_filter",
            "wrappers.<class>" or "connectors.<class>".
        rename: From the start of the source's names to that of the target's, as in
            `{"body": "encoder"}`, or a function from one whole name to the other. A TensorFlow
            model of yours needs it for each array. Eager mode's are named "0", "1" and so on.
            Kernels get torch's order of axes, but Keras flattens an image by pixel, so a target
            that does so by channel needs its next layer's columns reordered.
        agent_id: The source's agent whose filter is to be loaded, where several could be.
        config: Settings of the source that its checkpoint does not record, as in `load_policy`.
        trusted: Whether to import and run the code that a checkpoint names.
        accept_changed_outputs: Whether to load weights with which the target acts otherwise.

    Returns:
        The lists `loaded` and `untouched` of the target's names, `unused` of the source's, and the
        dict `sources` from each loaded name to the source's. In a multi-agent run, a name starts
        with `module/`. Target networks are left out. It prints as a table.

    Raises:
        CheckpointError: Something does not fit, the target would not act as the source does,
            nothing matches, or the source cannot be read.
    """
    versions.require(versions.FOR_TOOLS)
    if not isinstance(target, Algorithm):
        raise UsageError(
            f"The target must be a built Algorithm, not a {type(target).__name__}. "
            "It comes first: warm_start(config.build_algo(), source)."
        )
    selection = Selection(only, skip)
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(_opened(source, trusted, config, rename))
        plan = Plan(target, opened, selection, stack)
        plan.add_weights(modules, rename)
        carrying.add_filters(plan, agent_id)
        carrying.add_learned(plan)
        plan.check()
        is_chosen = any(each is not None for each in (only, skip, rename))
        for target_id in () if accept_changed_outputs else plan.transplant.weights:
            warm_proof.prove(plan, target_id, is_chosen)
    transplant.apply(target, plan.transplant)
    if hasattr(target, "_ckpt"):
        checkpointer_of(target).note_new_weights()
        origins = checkpointer_of(target).origins
        iteration = opened.checkpoint.iteration if opened.checkpoint else None
        parent: Parent = {"path": opened.name, "iteration": iteration}
        earlier = [each for each in origins.get("warm_started_from", []) if each != parent]
        origins["warm_started_from"] = [*earlier, parent][-_PARENTS:]
    return plan.report()


# The weights in whatever is given


@contextlib.contextmanager
def _opened(origin: Origin, trusted: bool, config: Settings, rename: Rename) -> Iterator[Source]:
    """Opens the source. No code of a file is run, unless it is `trusted`."""
    # A Tune checkpoint, or what `Algorithm.save` returns.
    is_tunes = hasattr(getattr(origin, "checkpoint", origin), "filesystem")
    if isinstance(origin, Algorithm):
        with opening.opened(origin, config=config) as checkpoint:
            yield dataclasses.replace(_of_checkpoint(checkpoint), algorithm=origin)
    elif isinstance(origin, RLModule):
        networks = by_id(origin)
        source = _of_data(f"the {type(origin).__name__}", networks)
        yield dataclasses.replace(source, networks=networks)
    elif isinstance(origin, Policy):
        with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
            name = f"the {type(origin).__name__}"
            with explained(f"Cannot take a snapshot of {name}"), rngs_preserved():
                origin.export_checkpoint(folder)
            with _opened(folder, True, config, rename) as source:
                yield dataclasses.replace(source, name=name)
    elif isinstance(origin, torch.nn.Module | Mapping):
        yield _of_data(f"the {type(origin).__name__}", origin)
    elif isinstance(origin, str | os.PathLike) or is_tunes:
        with contextlib.ExitStack() as stack:
            try:
                checkpoint = stack.enter_context(opening.opened(origin, trusted, config))
                source = _of_checkpoint(checkpoint)
            except eras.NotRLlibs:
                source = _of_data(str(locate(origin)), load(origin))
            except tensorflow.NotConverted as error:
                if rename is None:
                    raise
                source = _of_checkpoint(error.checkpoint)
            yield source
    else:
        raise UsageError(
            "The source must be a checkpoint's path, an Algorithm, a module or a state dict, "
            f"not a {type(origin).__name__}."
        )


def _of_checkpoint(checkpoint: Checkpoint) -> Source:
    ids = [checkpoint.named] if checkpoint.named in checkpoint.modules else checkpoint.modules
    weights = {i: _learned(checkpoint.modules[i].weights, checkpoint.framework) for i in ids}
    return Source(str(checkpoint.folder), {i: w for i, w in weights.items() if w}, checkpoint)


def _of_data(name: str, data: object) -> Source:
    """Reads one network, or several, as in `get_weights()` or `{"model": ..., "epoch": 3}`."""
    if isinstance(data, Mapping) and not any(_is_array(v) and v.ndim for v in data.values()):
        by_module = {str(key): value for key, value in data.items() if not _is_array(value)}
    else:
        by_module = {DEFAULT_ID: data}
    weights = {key: _learned(each) for key, each in by_module.items()}
    return Source(name, {i: w for i, w in weights.items() if w})


def _learned(network: object, framework: str = "torch") -> dict[str, Array]:
    found = {plain_name(name): v for name, v in _arrays(network, "", set())}
    return {
        name: roles.from_keras(value) if framework != "torch" or "/kernel" in name else value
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
