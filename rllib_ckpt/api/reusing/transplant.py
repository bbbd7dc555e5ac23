"""Putting weights and filters into every Learner and runner of an Algorithm, or into none."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import ray

from rllib_ckpt import interrupts
from rllib_ckpt.api.reusing import live_filters, live_networks
from rllib_ckpt.api.reusing.live_networks import Holder, Weights
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.roles import Shape, Shapes
from rllib_ckpt.reading.view import Filter
from rllib_ckpt.rllib.ray_internals import compat, draining, remote
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.stacks import new
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.weights import load_weights

Result = TypeVar("Result")


@dataclasses.dataclass
class Transplant:
    weights: dict[str, Weights]  # by module
    filters: dict[Hashable, Filter]  # by the keys of `live_filters.filters`
    # For the target networks of a module, if they are not to be copies of its `weights`.
    target_weights: dict[str, Weights] = dataclasses.field(default_factory=dict)


def weight_shapes(algorithm: Algorithm) -> dict[str, Shapes]:
    return _on_learning_side(algorithm, live_networks.shapes)[0]


def builds(algorithm: Algorithm) -> dict[str, live_networks.Build]:
    return _on_learning_side(algorithm, live_networks.builds)[0]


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
        _on_learning_side(algorithm, partial(live_networks.clear_moments, names=_names(transplant)))
        if compat.is_new_stack(algorithm.config):
            new.sync_offline_evaluation(algorithm)


def _send(algorithm: Algorithm, transplant: Transplant) -> None:
    group, number = algorithm.learner_group, None
    if group is not None:
        shared = transplant if group.is_local else ray.put(transplant)
        number = remote.on_learners(group, partial(_put_in_learner, transplant=shared))[0]
        _put_filters(algorithm, transplant, is_new_stack=True)
    for runners in remote.runner_groups(algorithm).values():
        remote.send(runners, partial(_put_in_runner, number=number), transplant)


def _put_in_learner(learner: Holder, transplant: Transplant | ray.ObjectRef) -> int:
    _put_weights(learner, remote.fetched(transplant))
    return learner._weights_seq_no


def _put_in_runner(runner: Holder, transplant: Transplant, number: int | None) -> None:
    """`number` is that of the Learner's last update. The old stack has none."""
    _put_weights(runner, transplant)
    _put_filters(runner, transplant, is_new_stack=number is not None)
    if number:  # or it would take earlier weights that are still on their way
        runner._weights_seq_no = number


def _put_weights(holder: Holder, transplant: Transplant) -> None:
    for module_id in transplant.weights.keys() & live_networks.networks(holder).keys():
        online = transplant.weights[module_id]
        targets = transplant.target_weights.get(module_id, online)
        for network, weights in live_networks.with_target_networks(
            holder, module_id, online, targets
        ):
            before = {name: v for name, v in network.state_dict().items() if name in weights}
            _undo_steps(holder).append(partial(load_weights, network, copy_of(before)))
            load_weights(network, {name: weights[name] for name in before})


def _put_filters(holder: Holder, transplant: Transplant, is_new_stack: bool) -> None:
    for key, live in live_filters.filters(holder).items():
        if key in transplant.filters:
            _undo_steps(holder).append(partial(vars(live).update, dict(vars(live))))
            live_filters.fill(live, transplant.filters[key], is_new_stack)


def _names(transplant: Transplant) -> dict[str, set[str]]:
    return {module_id: set(weights) for module_id, weights in transplant.weights.items()}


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
