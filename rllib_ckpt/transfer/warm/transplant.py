"""Putting weights and what goes with them into every Learner and runner, or into none.

The migration uses it too. What takes a Learner, a runner or an env runs in its process.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rllib_ckpt import interrupts, schema
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import fields_of, short_name
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.roles import Shape, Shapes
from rllib_ckpt.reading.releases.view import Filter
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.envs import nesting, normalizers, wrappers
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.ray_types import Algorithm, ConnectorV2, EnvRunner, Holder
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.origins import package_of
from rllib_ckpt.state.weights import load_weights, plain_name
from rllib_ckpt.transfer.warm.warm_stacks import send_to_learners

Weights = dict[str, torch.Tensor]
Undo = list[Callable[[], object]]


class ConnectorState(NamedTuple):
    state: Any  # what its `get_state` gives
    attributes: schema.Attributes


@dataclasses.dataclass
class Transplant:
    weights: dict[str, Weights]  # by module
    filters: dict[Hashable, Filter]  # by the keys of `Stack.filters`
    # For the target networks of a module, if they are not to be copies of its `weights`.
    target_weights: dict[str, Weights] = dataclasses.field(default_factory=dict)
    normalizers: list[schema.Normalizer] = dataclasses.field(default_factory=list)
    wrappers: schema.Packed | None = None
    connectors: dict[str, ConnectorState] = dataclasses.field(default_factory=dict)


# What would fit


class Build(NamedTuple):
    """A live network, as far as it bears on what fits into it."""

    shapes: Shapes  # of what it learns, which leaves out its target networks
    activations: dict[int, str]


def builds(algorithm: Algorithm) -> dict[str, Build]:
    return stack_of(algorithm).on_learners(algorithm, _builds)[0]


def _builds(learner: Holder) -> dict[str, Build]:
    stack, found = stack_of(learner), {}
    for module_id, network in stack.networks(learner).items():
        copies = tuple(modules.online_prefixes(network))
        shapes = {
            name: tuple(value.shape)
            for name, value in _weights_of(network).items()
            if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
            if not name.startswith(copies) and not roles.is_setting(name)
        }
        settings = fields_of(stack.model_settings(learner, module_id))
        found[module_id] = Build(shapes, activations_in(settings))
    return found


def activations_in(settings: dict[str, Any]) -> dict[int, str]:
    """Returns the activation of the actor's first layer, by its weight's number of axes.

    `settings` is an old-stack policy's config or a new-stack model config.
    """
    model = fields_of(settings.get("model", settings))
    model = model | fields_of(settings.get("policy_model_config"))
    found = {}
    for axes, key, default in ((2, "fcnet_activation", "tanh"), (4, "conv_activation", "relu")):
        activation = model.get(key, default) or "linear"
        name = activation if isinstance(activation, str) else short_name(activation)
        found[axes] = f"{key}={name.lower().replace('swish', 'silu')!r}"
    return found


def filter_shapes(algorithm: Algorithm) -> dict[Hashable, list[Shape]]:
    found: dict[Hashable, list[Shape]] = {}
    for group in remote.runner_groups(algorithm).values():
        for shapes in remote.on_runners(group, _filter_shapes).values():
            found = shapes | found
    return found


def _filter_shapes(runner: EnvRunner) -> dict[Hashable, list[Shape]]:
    filters = stack_of(runner).filters(runner)
    return {key: Filter.read(each).shapes for key, each in filters.items()}


def own_connectors(both: Iterable[ConnectorV2 | None]) -> dict[str, Any]:
    found: scopes.Owners = {}
    for name, pipeline in zip(connectors.PIPELINES, both, strict=True):
        found |= scopes.of_pipeline(name, pipeline)
    return {key: each for key, each in found.items() if not isinstance(each, MeanStdFilter)}


def own_wrappers(env: Env) -> dict[str, Env]:
    found = wrappers.owners_among(nesting.nested(env)).items()
    return {k: v for k, v in found if wrappers.is_wrapper(k) and package_of(type(v)) != "gymnasium"}


# Putting it in


def apply(algorithm: Algorithm, transplant: Transplant) -> None:
    """Loads it, with or without `enable`. The caller has checked the shapes."""
    stack = stack_of(algorithm)
    with interrupts.held(), remote.as_checkpoint_error("Loading the weights"):
        remote.drain(algorithm)
        try:
            _send(algorithm, transplant)
        except BaseException:
            _everywhere(algorithm, _undo)
            raise
        finally:
            _everywhere(algorithm, _drop_undo_steps)
            if transplant.normalizers or transplant.wrappers:
                finish = partial(_finish_envs, were_reset=bool(transplant.wrappers))  # by `try_out`
                for group in remote.runner_groups(algorithm).values():
                    remote.on_runners(group, finish)
        names = {module_id: set(weights) for module_id, weights in transplant.weights.items()}
        stack.on_learners(algorithm, partial(_clear_moments, names=names))
        stack.sync_offline_evaluation(algorithm)


def put_connectors(
    both: Iterable[ConnectorV2 | None], states: dict[str, ConnectorState], undo: Undo
) -> None:
    """Loads the user's connectors in `both` pipelines, to the module and to the env."""
    for key, connector in own_connectors(both).items():
        if key in states:
            undo.append(_setting_back(connector))
            state, values = copy.deepcopy(states[key])
            if state:
                connector.set_state(state)
            _set(connector, values)


def _send(algorithm: Algorithm, transplant: Transplant) -> None:
    number = send_to_learners(algorithm, _put_weights, transplant)
    # An Algorithm may hold the filters and connectors into which those of its runners are merged.
    _put_filters(algorithm, transplant)
    central = [getattr(algorithm, name, None) for name in connectors.PIPELINES]
    put_connectors(central, transplant.connectors, _undo_steps(algorithm))
    for runners in remote.runner_groups(algorithm).values():
        remote.send(runners, partial(_put_in_runner, number=number), transplant)


def _put_in_runner(runner: EnvRunner, transplant: Transplant, number: int | None) -> None:
    _put_weights(runner, transplant)
    _put_filters(runner, transplant)
    undo = _undo_steps(runner)
    put_connectors(connectors.pipelines_of(runner).values(), transplant.connectors, undo)
    if transplant.normalizers or transplant.wrappers:
        undo.append(partial(runner_envs.on_each, runner, _undo))
        job = partial(_put_in_env, statistics=transplant.normalizers, saved=transplant.wrappers)
        runner_envs.on_each(runner, job)
    if number:  # or it would take earlier weights that are still on their way
        runner._weights_seq_no = number


def _put_weights(holder: Holder, transplant: Transplant) -> None:
    stack = stack_of(holder)
    for module_id in transplant.weights.keys() & stack.networks(holder).keys():
        network, weights = stack.networks(holder)[module_id], transplant.weights[module_id]
        for_targets = transplant.target_weights.get(module_id, weights)  # by the online names too
        inside = {
            target + name.removeprefix(online): value
            for target, online in modules.online_prefixes(network).items()
            for name, value in for_targets.items()
            if name.startswith(online)
        }
        _load(network, weights | inside, _undo_steps(holder))
        for target_network in stack.target_networks(holder, module_id):
            _load(target_network, for_targets, _undo_steps(holder))


def _load(network: torch.nn.Module, weights: Weights, undo: Undo) -> None:
    weights = {plain_name(name): value for name, value in weights.items()}
    before = {name: value for name, value in _weights_of(network).items() if name in weights}
    undo.append(partial(load_weights, network, copy_of(before)))
    load_weights(network, {name: weights[name] for name in before})


def _weights_of(network: torch.nn.Module) -> Weights:
    return {plain_name(name): value for name, value in network.state_dict().items()}


def _put_filters(holder: EnvRunner | Algorithm, transplant: Transplant) -> None:
    stack = stack_of(holder)
    for key, live in stack.filters(holder).items():
        if key in transplant.filters:
            _undo_steps(holder).append(partial(vars(live).update, dict(vars(live))))
            transplant.filters[key].fill(live, stack.NO_CLIP)


def _put_in_env(env: Env, statistics: list[schema.Normalizer], saved: schema.Packed | None) -> None:
    paired = normalizers.paired(env, statistics)
    pairs = [(wrapper, each) for wrapper, each in paired if wrapper is not None and each]
    _undo_steps(env).extend(_setting_back(wrapper) for wrapper, _ in pairs)
    if saved:
        _undo_steps(env).extend(map(_setting_back, own_wrappers(env).values()))
        if "_ckpt_data" not in vars(nesting.innermost(env)):  # it was built without `enable`
            wrappers.record(env, wrappers.Setup())
        wrappers.try_out(env, saved)
        wrappers.put(env, saved)
    for wrapper, each in pairs:  # last, since they learn from a reset
        normalizers.fill(wrapper, each)


def _finish_envs(runner: EnvRunner, were_reset: bool) -> None:
    """Lets the runner go on, once its envs have their state or that is undone."""
    runner_envs.on_each(runner, _drop_undo_steps)
    if were_reset and runner_envs.sub_envs(runner):
        stack_of(runner).runners.restart_episodes(runner)


def _clear_moments(learner: Holder, names: dict[str, set[str]]) -> None:
    """Drops what the optimizers have gathered about the earlier values of these parameters."""
    stack = stack_of(learner)
    for module_id, network in stack.networks(learner).items():
        optimizers = stack.optimizers(learner, module_id)
        for name, parameter in network.named_parameters(remove_duplicate=False):
            if plain_name(name) in names.get(module_id, ()):
                for optimizer in optimizers:
                    optimizer.state.pop(parameter, None)


# Undoing it. An Algorithm, a Learner, a runner and an env each keep their own steps.


def _undo_steps(holder: object) -> Undo:
    return vars(holder).setdefault("_ckpt_undo_steps", [])


def _undo(holder: object) -> None:
    steps = _undo_steps(holder)
    while steps:
        steps.pop()()


def _drop_undo_steps(holder: object) -> None:
    vars(holder).pop("_ckpt_undo_steps", None)


def _everywhere(algorithm: Algorithm, job: remote.Job[None]) -> None:
    job(algorithm)
    for group in remote.runner_groups(algorithm).values():
        remote.on_runners(group, job)
    with contextlib.suppress(CheckpointError):  # a dead Learner holds nothing
        stack_of(algorithm).on_learners(algorithm, job)


def _setting_back(owner: object) -> Callable[[], None]:
    return partial(_set, owner, wrappers.data_of(owner))


def _set(owner: object, values: schema.Attributes) -> None:
    for name, value in values.items():
        scopes.set_own(owner, name, value)
