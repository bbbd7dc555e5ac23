"""The networks in a Learner or a runner, on either API stack. This runs in their process."""

from typing import Any, NamedTuple, TypeAlias

import torch
from gymnasium import Space
from ray.rllib.core.rl_module.apis import TargetNetworkAPI

from rllib_ckpt.reading import roles
from rllib_ckpt.reading.records import fields_of, short_name
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.ray_types import EnvRunner, Learner
from rllib_ckpt.rllib.stacks import old_runners

Holder: TypeAlias = EnvRunner | Learner
Weights = dict[str, torch.Tensor]


class Build(NamedTuple):
    """What the weights of a network do not tell."""

    activation: str
    observation_space: Space  # on the old stack the env's, before the preprocessor


def activation_in(settings: dict[str, Any]) -> str:
    """Of the actor's MLP, by an old-stack policy's config or a new-stack model config."""
    model = fields_of(settings.get("model", settings)) | fields_of(
        settings.get("policy_model_config")
    )
    activation = model.get("fcnet_activation", "tanh") or "linear"
    name = activation if isinstance(activation, str) else short_name(activation)
    return name.lower().replace("swish", "silu")


def networks(holder: Holder) -> dict[str, torch.nn.Module]:
    if hasattr(holder, "policy_map"):
        return old_runners.networks(holder)
    return {i: each for i, each in modules.of(holder).items() if isinstance(each, torch.nn.Module)}


def shapes(holder: Holder) -> dict[str, roles.Shapes]:
    """Of what each network learns, which leaves out its target networks."""
    found: dict[str, roles.Shapes] = {}
    for module_id, network in networks(holder).items():
        copies = tuple(_target_prefixes(network).values())
        found[module_id] = {
            name: tuple(value.shape)
            for name, value in network.state_dict().items()
            if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
            if not name.startswith(copies) and not roles.is_setting(name)
        }
    return found


def builds(holder: Holder) -> dict[str, Build]:
    found, is_old = {}, hasattr(holder, "policy_map")
    for module_id, network in networks(holder).items():
        owner: Any = holder.policy_map[module_id] if is_old else network
        settings, space = owner.config if is_old else owner.model_config, owner.observation_space
        space = getattr(space, "original_space", space)
        found[module_id] = Build(activation_in(fields_of(settings)), space)
    return found


def with_target_networks(
    holder: Holder, module_id: str, weights: Weights, for_targets: Weights
) -> list[tuple[torch.nn.Module, Weights]]:
    """Each network that is to change, with its new weights. Both have the online names."""
    network = networks(holder)[module_id]
    if hasattr(holder, "policy_map"):
        targets = getattr(holder.policy_map[module_id], "target_models", None) or {}
        return [(network, weights), *((each, for_targets) for each in targets.values())]
    renamed = {
        target + name.removeprefix(online): value
        for online, target in _target_prefixes(network).items()
        for name, value in for_targets.items()
        if name.startswith(online)
    }
    return [(network, weights | renamed)]


def clear_moments(holder: Holder, names: dict[str, set[str]]) -> None:
    """What the optimizers have gathered for these parameters was about their earlier values."""
    for module_id, network in networks(holder).items():
        if hasattr(holder, "policy_map"):
            optimizers = getattr(holder.policy_map[module_id], "_optimizers", [])
        else:
            optimizers = holder._named_optimizers.values()
        for name, parameter in network.named_parameters(remove_duplicate=False):
            if name in names.get(module_id, ()):
                for optimizer in optimizers:
                    optimizer.state.pop(parameter, None)


def _target_prefixes(network: torch.nn.Module) -> dict[str, str]:
    """By the start of an online network's names, that of its target network's."""
    if not isinstance(network, TargetNetworkAPI):
        return {}
    try:
        pairs = network.get_target_network_pairs()
    except AttributeError:  # a runner's module has none
        return {}
    names = {id(each): f"{name}." for name, each in network.named_modules()}
    return {names[id(a)]: names[id(b)] for a, b in pairs if id(a) in names and id(b) in names}
