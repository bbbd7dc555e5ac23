"""What both API stacks do to give a rebuilt network or connector all that a checkpoint holds.

That is its spaces, weights and filter, and in ours also the attributes of the user's classes. The
probe then shows whether the network gives the outputs that it gave at the save.
"""

import contextlib
import math
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.filter import MeanStdFilter, RunningStat
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rllib_ckpt import schema
from rllib_ckpt.errors import Misfit, UsageError, explained
from rllib_ckpt.reading.files.records import fields_of, has_users_class, name_of, short_name
from rllib_ckpt.reading.releases.view import Checkpoint, Filter, Module, with_later_constants
from rllib_ckpt.rllib.networks import probe
from rllib_ckpt.rllib.user_state import changes, scopes
from rllib_ckpt.serving.stock_classes import NeedsTrust, real, vetted_example
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.convert import unpack
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.weights import check_weights, load_weights
from rllib_ckpt.storage.names import KEY

# What may be built: with target networks and critics that were not saved, and some to spare.
_TIMES_SAVED, _SPARE_VALUES = 8, 2**24
_LEAST_VALUES = 1024  # what a tensor counts for, so that a million tiny layers are over too
_ADVICE = (
    "If the change is intended, pass config={'accept_changed_outputs': True} "
    "(--config accept_changed_outputs=true on the command line)."
)


class Oversized(Misfit):
    """The config asks for a network far larger than the saved weights."""


class _SizeLimit(torch.overrides.TorchFunctionMode):
    """Raises before the memory is spent. torch's layers all get theirs from `torch.empty`."""

    def __init__(self, checkpoint: Checkpoint, saved: Module) -> None:
        sizes = [math.prod(getattr(value, "shape", ())) for value in saved.weights.values()]
        self.left = _TIMES_SAVED * (sum(sizes) + _LEAST_VALUES * len(sizes)) + _SPARE_VALUES
        self.message = (
            f"The saved weights do not fit the network of {checkpoint.folder}: they hold "
            f"{sum(sizes):,} values, and its settings ask for more than {self.left:,}."
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            self.left -= _LEAST_VALUES + func(*args, **kwargs | {"device": "meta"}).numel()
            if self.left < 0:
                raise Oversized(self.message)
        return func(*args, **kwargs)


@contextlib.contextmanager
def rebuilding(checkpoint: Checkpoint, what: str) -> Iterator[None]:
    """Leaves the random generators as they were, and names what failed."""
    with explained(f"Cannot rebuild {what} from {checkpoint.folder}"), rngs_preserved():
        yield


@contextlib.contextmanager
def building(checkpoint: Checkpoint, policy_id: str) -> Iterator[None]:
    """Adds to `rebuilding` that the network must not be far larger than its saved weights."""
    # The user's code may build more than it saves, such as an encoder.
    is_free, saved = is_users(checkpoint, policy_id), checkpoint.modules[policy_id]
    limit = contextlib.nullcontext() if is_free else _SizeLimit(checkpoint, saved)
    with rebuilding(checkpoint, f"the network of {policy_id!r}"), limit:
        yield


def acting_ids(checkpoint: Checkpoint) -> list[str]:
    """Leaves out the modules that only a Learner has, such as a curiosity model, unless all are."""
    # RLlib does not pass `learner_only` from a spec to its module.
    specs = fields_of(fields_of(checkpoint.config.get("_rl_module_spec")).get("rl_module_specs"))
    acting = [
        key
        for key, saved in checkpoint.modules.items()
        if not saved.kwargs.get("learner_only")
        and not fields_of(specs.get(key)).get("learner_only")
    ]
    return acting or list(checkpoint.modules)


def is_users(checkpoint: Checkpoint, policy_id: str) -> bool:
    """Tells whether building the network runs the user's code."""
    saved = checkpoint.modules[policy_id]
    code = [saved.cls, saved.kwargs.get("catalog_class"), saved.config.get("policy_class")]
    is_custom = has_users_class(code) or fields_of(saved.config.get("model")).get("custom_model")
    return checkpoint.folder.trusted and bool(is_custom)


def spaces_of(checkpoint: Checkpoint, saved: Module) -> tuple[Any, Any]:
    if saved.observation_space is None or saved.action_space is None:
        raise UsageError(
            f"{checkpoint.folder} does not hold the env's spaces. Pass "
            "config={'observation_space': ..., 'action_space': ...}."
        )
    return real((saved.observation_space, saved.action_space), "space", checkpoint)


def fill(checkpoint: Checkpoint, network: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Loads all of the weights and no others, unlike RLlib."""
    built = network.state_dict()
    weights = with_later_constants(weights, built)
    advice = "Pass the model settings that it was trained with as config={...}."
    check_weights(built, weights, f"the network of {checkpoint.folder}", advice)
    load_weights(network, weights)


def frozen_filter(saved: Filter | None, space: Space) -> MeanStdFilter:
    """Returns RLlib's filter for observations of `space`. Call it with `update=False`."""
    if saved is None:
        raise ValueError("the statistics of its MeanStdFilter are not in the checkpoint")
    shapes = tree.map_structure(_filtered_shape, get_base_struct_from_space(space))
    for found, shape in zip(saved.shapes, tree.flatten(shapes), strict=False):
        if shape is not None and found != tuple(shape):
            raise ValueError(f"its filter has shape {found}, not {tuple(shape.tolist())}")
    result = MeanStdFilter(())
    result.running_stats = tree.map_structure(lambda _: RunningStat(), shapes)
    saved.fill(result)
    result.shape, result.buffer = shapes, result.running_stats
    result.no_preprocessor = not isinstance(shapes, np.ndarray)  # nested, or skipped
    return result


def _filtered_shape(space: Space) -> np.ndarray | None:
    is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return None if is_index else np.array(space.shape, int)


def runner_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the state of a runner that samples. It is empty in a stock checkpoint."""
    return unpack(*runners[-1]["state"]) if (runners := checkpoint.runners()) else {}


def parsed_extras(kind: type[schema.Saved], state: dict[str, Any]) -> schema.Saved:
    schema.parse(kind, state[KEY], "A network's state")
    return unpack({KEY: state[KEY]}, state[KEY]["kinds"])[KEY]


def put_changes(
    checkpoint: Checkpoint,
    owners: scopes.Owners,
    links: dict[str, object],
    saved: schema.Changes | None,
) -> None:
    """Gives the user's objects the attributes that training has changed."""
    if saved is None:
        return
    if not checkpoint.folder.trusted:  # their attributes are caches, and not worth a refusal
        owners = {key: each for key, each in owners.items() if not vetted_example(name_of(each))}
    saved = changes.parsed(saved)
    objects = {key: each for key, each in saved["objects"].items() if key in owners}
    if any(map(schema.names_in, objects.values())) and not checkpoint.folder.trusted:
        raise NeedsTrust(
            f"{next(iter(objects))} has saved attributes, which only its own code can load. "
            "Pass trusted=True (--trusted) if you trust the checkpoint."
        )
    home = types.SimpleNamespace()
    scope = scopes.Scope(home, owners, saves_unlisted=True, links=lambda: links)
    changes.put(scope, {**saved, "objects": objects})


def recorded_probe(checkpoint: Checkpoint, policy_id: str) -> schema.Probe | None:
    """Returns the probe to replay, as a restore does on the live network. Stock saves none."""
    if not checkpoint.extras or checkpoint.config.get("accept_changed_outputs") is True:
        return None
    return checkpoint.extras["probes"].get(policy_id)


def refuse_differences(differences: list[Difference]) -> None:
    if differences:
        raise probe.ProbeError(differences, _ADVICE)


def assume_alone(checkpoint: Checkpoint, connector: object) -> None:
    """Notes a connector that may need the other agents, unless the caller calls it harmless."""
    if (name := short_name(connector)) not in checkpoint.config.get("harmless", ()):
        checkpoint.assumed.append(
            f"harmless ([{name!r}], if that connector needs nothing of the other agents)"
        )
