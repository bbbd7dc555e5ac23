"""Putting weights and what goes with them into every Learner and runner, or into none.

It works on either API stack. What takes a `Holder` runs in that holder's process.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import ray
import torch

from rllib_ckpt import interrupts
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import fields_of, short_name
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.roles import Shape, Shapes
from rllib_ckpt.reading.releases.view import Filter
from rllib_ckpt.rllib import draining, remote
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, Learner
from rllib_ckpt.rllib.stacks import new, old_runners
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.weights import load_weights, plain_name
from rllib_ckpt.transfer.warm import learned, live_filters
from rllib_ckpt.transfer.warm.learned import Learned

Result = TypeVar("Result")
Holder: TypeAlias = EnvRunner | Learner
Weights = dict[str, torch.Tensor]


@dataclasses.dataclass
class Transplant:
    weights: dict[str, Weights]  # by module
    filters: dict[Hashable, Filter]  # by the keys of `live_filters.filters`
    # For the target networks of a module, if they are not to be copies of its `weights`.
    target_weights: dict[str, Weights] = dataclasses.field(default_factory=dict)
    learned: Learned = dataclasses.field(default_factory=Learned)


class Build(NamedTuple):
    """A live network, as far as it bears on what fits into it."""

    shapes: Shapes  # of what it learns, which leaves out its target networks
    activations: dict[int, str]


def builds(algorithm: Algorithm) -> dict[str, Build]:
    return _on_learning_side(algorithm, _builds)[0]


def filter_shapes(algorithm: Algorithm) -> dict[Hashable, list[Shape]]:
    found: dict[Hashable, list[Shape]] = {}
    for group in remote.runner_groups(algorithm).values():
        for shapes in remote.on_runners(group, live_filters.shapes).values():
            found = shapes | found
    return found


def apply(algorithm: Algorithm, transplant: Transplant) -> None:
    """The caller has checked the shapes. It works with and without `enable`."""
    with interrupts.held(), remote.as_checkpoint_error("Loading the weights"):
        draining.drain(algorithm)
        try:
            _send(algorithm, transplant)
        except BaseException:
            _everywhere(algorithm, _undo)
            raise
        finally:
            _everywhere(algorithm, _drop_undo_steps)
            for group in remote.runner_groups(algorithm).values():
                remote.on_runners(group, partial(learned.finish, learned=transplant.learned))
        names = {module_id: set(weights) for module_id, weights in transplant.weights.items()}
        _on_learning_side(algorithm, partial(_clear_moments, names=names))
        if compat.is_new_stack(algorithm.config):
            new.sync_offline_evaluation(algorithm)


def activations_in(settings: dict[str, Any]) -> dict[int, str]:
    """Of the actor's first layer, by its weight's number of axes.

    `settings` is an old-stack policy's config or a new-stack model config.
    """
    model = fields_of(settings.get("model", settings)) | fields_of(
        settings.get("policy_model_config")
    )
    found = {}
    for axes, key, default in ((2, "fcnet_activation", "tanh"), (4, "conv_activation", "relu")):
        activation = model.get(key, default) or "linear"
        name = activation if isinstance(activation, str) else short_name(activation)
        found[axes] = f"{key}={name.lower().replace('swish', 'silu')!r}"
    return found


def networks(holder: Holder) -> dict[str, torch.nn.Module]:
    if hasattr(holder, "policy_map"):
        return old_runners.networks(holder)
    return {i: each for i, each in modules.of(holder).items() if isinstance(each, torch.nn.Module)}


def _send(algorithm: Algorithm, transplant: Transplant) -> None:
    group, number = algorithm.learner_group, None
    if group is not None:
        shared = transplant if group.is_local else ray.put(transplant)
        number = remote.on_learners(group, partial(_put_in_learner, transplant=shared))[0]
        _put_filters(algorithm, transplant)
        central = [getattr(algorithm, name, None) for name in connectors.PIPELINES]
        learned.put_connectors(central, transplant.learned.connectors, _undo_steps(algorithm))
    for runners in remote.runner_groups(algorithm).values():
        remote.send(runners, partial(_put_in_runner, number=number), transplant)


def _put_in_learner(learner: Holder, transplant: Transplant | ray.ObjectRef) -> int:
    _put_weights(learner, remote.fetched(transplant))
    return learner._weights_seq_no


def _put_in_runner(runner: Holder, transplant: Transplant, number: int | None) -> None:
    """`number` is that of the Learner's last update. The old stack has none."""
    _put_weights(runner, transplant)
    _put_filters(runner, transplant)
    both = connectors.pipelines_of(runner).values()
    learned.put_connectors(both, transplant.learned.connectors, _undo_steps(runner))
    learned.put_wrappers(runner, transplant.learned, _undo_steps(runner))
    if number:  # or it would take earlier weights that are still on their way
        runner._weights_seq_no = number


def _put_weights(holder: Holder, transplant: Transplant) -> None:
    for module_id in transplant.weights.keys() & networks(holder).keys():
        for network, weights in _with_target_networks(holder, module_id, transplant):
            weights = {plain_name(name): value for name, value in weights.items()}
            before = {name: v for name, v in _weights_of(network).items() if name in weights}
            _undo_steps(holder).append(partial(load_weights, network, copy_of(before)))
            load_weights(network, {name: weights[name] for name in before})


def _put_filters(holder: Holder, transplant: Transplant) -> None:
    for key, live in live_filters.filters(holder).items():
        if key in transplant.filters:
            _undo_steps(holder).append(partial(vars(live).update, dict(vars(live))))
            live_filters.fill(live, transplant.filters[key], compat.is_new_stack(holder.config))


def _undo_steps(holder: Holder) -> list[Callable[[], object]]:
    return vars(holder).setdefault("_ckpt_undo_steps", [])


def _undo(holder: Holder) -> None:
    for step in reversed(_undo_steps(holder)):
        step()


def _drop_undo_steps(holder: Holder) -> None:
    vars(holder).pop("_ckpt_undo_steps", None)


def _everywhere(algorithm: Algorithm, job: remote.Job[None]) -> None:
    job(algorithm)
    for group in remote.runner_groups(algorithm).values():
        remote.on_runners(group, job)
    if algorithm.learner_group is not None:
        with contextlib.suppress(CheckpointError):  # a dead Learner holds nothing
            remote.on_learners(algorithm.learner_group, job)


def _on_learning_side(algorithm: Algorithm, job: remote.Job[Result]) -> list[Result]:
    if algorithm.learner_group is not None:
        return remote.on_learners(algorithm.learner_group, job)
    with compat.all_policies_loaded(algorithm.env_runner):
        return [job(algorithm.env_runner)]


def _builds(holder: Holder) -> dict[str, Build]:
    found, is_old = {}, hasattr(holder, "policy_map")
    for module_id, network in networks(holder).items():
        copies = tuple(modules.online_prefixes(network))
        shapes = {
            name: tuple(value.shape)
            for name, value in _weights_of(network).items()
            if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
            if not name.startswith(copies) and not roles.is_setting(name)
        }
        owner: Any = holder.policy_map[module_id] if is_old else network
        settings = owner.config if is_old else owner.model_config
        found[module_id] = Build(shapes, activations_in(fields_of(settings)))
    return found


def _weights_of(network: torch.nn.Module) -> Weights:
    return {plain_name(name): value for name, value in network.state_dict().items()}


def _with_target_networks(
    holder: Holder, module_id: str, transplant: Transplant
) -> list[tuple[torch.nn.Module, Weights]]:
    """Each network that is to change, with its new weights."""
    network, weights = networks(holder)[module_id], transplant.weights[module_id]
    for_targets = transplant.target_weights.get(module_id, weights)  # by the online names too
    if hasattr(holder, "policy_map"):
        targets = getattr(holder.policy_map[module_id], "target_models", None) or {}
        return [(network, weights), *((each, for_targets) for each in targets.values())]
    renamed = {
        target + name.removeprefix(online): value
        for target, online in modules.online_prefixes(network).items()
        for name, value in for_targets.items()
        if name.startswith(online)
    }
    return [(network, weights | renamed)]


def _clear_moments(holder: Holder, names: dict[str, set[str]]) -> None:
    """What the optimizers have gathered for these parameters was about their earlier values."""
    for module_id, network in networks(holder).items():
        if hasattr(holder, "policy_map"):
            optimizers = getattr(holder.policy_map[module_id], "_optimizers", [])
        else:
            optimizers = holder._named_optimizers.values()
        for name, parameter in network.named_parameters(remove_duplicate=False):
            if plain_name(name) in names.get(module_id, ()):
                for optimizer in optimizers:
                    optimizer.state.pop(parameter, None)
