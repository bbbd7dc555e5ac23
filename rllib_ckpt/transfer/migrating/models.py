"""The new stack's mapping, modules and connectors for the old stack's policies.

The layers are read off the policy itself. The old settings do not say them plainly: DQN changes
them, and some depend on each other.
"""

import dataclasses
import functools
import itertools
import math
import pkgutil
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule

from rllib_ckpt.errors import UsageError
from rllib_ckpt.evaluation.envs import multi_agent_layer
from rllib_ckpt.reading.files.records import Record, fields_of, name_of
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.view import Filter
from rllib_ckpt.rllib.envs.nesting import Env, agents_of
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.rllib.migrated import ClipRewards, FloatObservations, map_as_on_old_stack, map_to
from rllib_ckpt.rllib.ray_internals.compat import registered_env
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, Policy, PolicySpec
from rllib_ckpt.rllib.sac_catalogs import OldStackSACCatalog
from rllib_ckpt.serving import stock_classes
from rllib_ckpt.serving.opening import function_of
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.state.origins import is_stock
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.loading.config import make_connectors
from rllib_ckpt.transfer.loading.load_job import Job, trained_by
from rllib_ckpt.transfer.migrating.refusals import clipping, refusal

SHARED_ID = "shared_policy"
Episode = list[Any]  # one agent's observations

_PER_PART = re.compile(r"^(cnns|one_hot|flatten\.1)\.|^action_model\.post_fc_stack\.")
# RLlib takes any other by its name in `torch.nn`.
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "SiLU": "silu"}


# Which policy plays which agent


@dataclasses.dataclass
class Cast:
    module_ids: list[str]  # with those that start fresh
    mapping: Callable[..., str] | None  # None in a single-agent run, whose one agent is None
    playing: dict[Hashable, set[str]]  # by agent
    lacks_spaces: bool = False  # the env states no spaces by agent, as the old stack allowed
    played: dict[Hashable, list[Episode]] = dataclasses.field(default_factory=dict)  # by agent


def cast_of(job: Job, env: Env | None) -> Cast:
    checkpoint = job.checkpoint
    inner = multi_agent_layer(env) if env else None
    ids = [*checkpoint.modules, *job.policy_change.fresh]
    if ids == [DEFAULT_ID] and inner is None:
        return Cast(ids, None, {None: {DEFAULT_ID}})
    if inner is None:
        raise UsageError(
            f"The policies {ids} need their multi-agent env. Pass it as env=... (--env on the "
            "command line)."
        )
    agents = agents_of(inner) or list(inner.reset()[0])
    if ids == [DEFAULT_ID]:  # by which id the new stack tells a single-agent run
        ids, checkpoint.modules = [SHARED_ID], {SHARED_ID: checkpoint.modules[DEFAULT_ID]}
        job.notes.append(f"{DEFAULT_ID} plays several agents, and is now called {SHARED_ID}")
    function = job.overrides.get("policy_mapping_fn", function_of(checkpoint))
    mapping = functools.partial(map_to, ids[0]) if len(ids) == 1 else adapted(job, function, agents)
    playing = {agent: modules_playing(mapping, agent) for agent in agents}
    for agent, found in playing.items():
        if not found or not found <= set(ids):
            problem = f"gives {sorted(found, key=str)} for" if found else "fails for"
            raise UsageError(
                f"The policy_mapping_fn {problem} agent {agent!r}, and the policies are {ids}. "
                "Pass `policy_mapping_fn=lambda agent_id, episode, **kwargs: ...`."
            )
    actions = inner.action_spaces or getattr(inner.action_space, "spaces", None)
    has_spaces = isinstance(actions, dict) and set(agents) <= set(actions)
    return Cast(ids, mapping, playing, lacks_spaces=not (has_spaces and inner.possible_agents))


def with_spaces_by_agent(job: Job, env: Any, cast: Cast) -> type:
    """Returns an env class in which each agent has the spaces of a policy that plays it."""
    if isinstance(env, str):
        env = registered_env(env) or pkgutil.resolve_name(":".join(env.rsplit(".", 1)))
    modules = job.checkpoint.modules
    players = {a: modules[min(ids & modules.keys() or modules)] for a, ids in cast.playing.items()}
    observations = {agent: module.observation_space for agent, module in players.items()}
    actions = {agent: module.action_space for agent, module in players.items()}
    job.notes.append(f"the env is given the agents {list(players)}, with their policies' spaces")

    class EnvWithSpacesByAgent(MultiAgentEnv):
        """Makes the user's own env. RLlib takes a class, and this one is pickled by value."""

        def __new__(cls, config: object = None) -> Any:
            made = env(config)
            inner = made.unwrapped
            inner.observation_spaces, inner.action_spaces = dict(observations), dict(actions)
            inner.possible_agents = list(observations)
            inner.agents = inner.agents or list(observations)
            return made

    return EnvWithSpacesByAgent


def filter_by_agent(job: Job, cast: Cast) -> dict[Hashable, str]:
    """Returns the policy whose saved filter each agent gets. The old stack keeps one per policy."""
    modules = {i: each for i, each in job.checkpoint.modules.items() if each.weights}
    filters: dict[str, Filter] = {i: each.filter for i, each in modules.items() if each.filter}
    if not filters:
        return {}
    if bare := [i for i in modules if i not in filters]:
        raise refusal(
            f"Policy {next(iter(filters))}", f"an observation filter that {bare[0]} lacks"
        )
    chosen = {}
    for agent, playing in cast.playing.items():
        if not (theirs := sorted(playing & filters.keys())):
            continue
        if not filters[theirs[0]].is_like(*(filters[i] for i in theirs[1:])):
            raise refusal(f"Agent {agent!r}", f"one observation filter for each of {theirs}")
        chosen[agent] = theirs[0]
    for policy_id, saved in filters.items():
        if not any(saved.is_like(filters[i]) for i in chosen.values()):
            raise refusal(f"Policy {policy_id}", "an observation filter and no agent to play")
    return chosen


def adapted(job: Job, function: Any, agents: list[Hashable]) -> Callable[..., str]:
    """Returns a `policy_mapping_fn` that the new stack can call."""
    if isinstance(function, Record) and not is_rllibs(function):
        advice = ", or pass `policy_mapping_fn=...` to `load_algorithm`"
        raise stock_classes.refusal(function.name, "policy_mapping_fn", job.checkpoint, advice)
    if all(modules_playing(function, agent) for agent in agents):
        return function
    return functools.partial(map_as_on_old_stack, function)


# Modules


@dataclasses.dataclass(frozen=True)
class _Layer:
    size: int
    activation: str
    conv_filter: list[Any] | None
    is_in_head: bool


def set_modules(job: Job, config: AlgorithmConfig, cast: Cast, policies: dict[str, Policy]) -> None:
    """Gives the config a module for each old policy, and for each that starts fresh."""
    specs = {i: _module_spec(i, policy) for i, policy in policies.items()}
    for spec in specs.values():
        spec.model_config |= fields_of(job.overrides.get("_model_config"))
    if cast.mapping is None:
        [spec] = specs.values()
        config.rl_module(model_config=spec.model_config)
        if spec.catalog_class:
            config.rl_module(rl_module_spec=RLModuleSpec(catalog_class=spec.catalog_class))
        return
    like_the_first = next(iter(specs.values()))
    for module_id in job.policy_change.fresh:
        specs[module_id] = RLModuleSpec(**vars(like_the_first))
    for module_id, module in job.checkpoint.modules.items():
        if module_id not in policies:
            name = module.cls if isinstance(module.cls, str) else name_of(module.cls)
            if not is_stock(name) or not name.endswith(".RandomPolicy"):
                raise refusal(f"Policy {module_id}", f"the class {name}, without a network")
            specs[module_id] = RLModuleSpec(RandomRLModule)
        specs[module_id].observation_space = as_seen(job, module.observation_space)
        specs[module_id].action_space = module.action_space
    trained = _trained_ids(job, cast)
    if trained is None and len(policies) < len(job.checkpoint.modules):
        trained = [*policies, *job.policy_change.fresh]
    config.multi_agent(
        policies={
            i: PolicySpec(None, specs[i].observation_space, specs[i].action_space)
            for i in cast.module_ids
        },
        policy_mapping_fn=cast.mapping,
        policies_to_train=trained,
    )
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))


def _trained_ids(job: Job, cast: Cast) -> Any:
    """Returns `policies_to_train`. After `add_policy`, the worker's is later than the config's."""
    checkpoint = job.checkpoint
    decides = trained_by(job.worker.get("is_policy_to_train"))
    is_saved = decides is not None and "policies_to_train" not in job.overrides
    chosen = decides if is_saved else checkpoint.config.get("policies_to_train")
    if chosen is None or len(cast.module_ids) == 1:
        return None
    chosen = stock_classes.real(chosen, "policies_to_train", checkpoint)
    try:
        saved = [
            i for i in checkpoint.modules if (chosen(i, None) if callable(chosen) else i in chosen)
        ]
    except Exception:  # it decides by the batch
        return chosen
    return [*saved, *job.policy_change.fresh]


def shapes_of(policy: Policy) -> roles.Shapes:
    return {name: tuple(value.shape) for name, value in policy.model.state_dict().items()}


def _module_spec(policy_id: str, policy: Policy) -> RLModuleSpec:
    shapes, subject = shapes_of(policy), f"Policy {policy_id}"
    paths = roles.paths_of(shapes)
    actor = paths.get("actor", {})
    if any(map(_PER_PART.search, shapes)):
        raise refusal(subject, "one network for each part of its observation")
    if "0" not in actor:
        raise refusal(subject, "no hidden layer")
    if "output" not in actor:
        raise refusal(subject, "no linear output layer (no_final_linear)")
    model = _encoder_and_head(_hidden_layers(policy.model, actor))
    if "lstm" in actor:
        model["use_lstm"], model["lstm_cell_size"] = True, policy.model.lstm.hidden_size
        model["max_seq_len"] = policy.config["model"]["max_seq_len"]
    if "critic" in paths:
        model["vf_share_layers"] = paths["critic"].get("0") == actor["0"]
    if not isinstance(policy.action_space, spaces.Discrete | spaces.MultiDiscrete):
        model["free_log_std"] = any(name.endswith(".log_std") for name in shapes)
        model["log_std_clip_param"] = math.inf  # the old stack does not clip it
    if "log_alpha" not in shapes or "conv_filters" in model:
        return RLModuleSpec(model_config=model)
    if "q" not in paths:
        raise refusal(subject, "a critic with one network for each part of its input")
    critic = _hidden_layers(policy.model, paths["q"])
    model["critic_hiddens"] = [layer.size for layer in critic]
    model["critic_activation"] = critic[0].activation
    return RLModuleSpec(model_config=model, catalog_class=OldStackSACCatalog)


def _hidden_layers(model: torch.nn.Module, path: dict[str, str]) -> list[_Layer]:
    layers = []
    for name in [name for place, name in path.items() if place.isdigit()]:
        # It lies in a Sequential, after its padding and before its activation.
        layer: Any = model.get_submodule(name)
        block = list(model.get_submodule(name.rpartition(".")[0]).children())
        activation = "linear" if block[-1] is layer else type(block[-1]).__name__
        size, conv_filter = len(layer.weight), None
        if isinstance(layer, torch.nn.Conv2d):
            padding = "valid" if block[0] is layer else "same"
            conv_filter = [size, list(layer.kernel_size), list(layer.stride), padding]
        activation = _ACTIVATIONS.get(activation, activation)
        layers.append(_Layer(size, activation, conv_filter, name.startswith("advantage_module.")))
    return layers


def _encoder_and_head(layers: list[_Layer]) -> dict[str, Any]:
    """Returns a model config. An encoder has one kind of layer, and the head takes what follows."""

    def kind(layer: _Layer) -> tuple[bool, str, bool]:
        return layer.conv_filter is None, layer.activation, layer.is_in_head

    first = layers[0]
    encoder = list(itertools.takewhile(lambda layer: kind(layer) == kind(first), layers))
    model: dict[str, Any] = {}
    if first.conv_filter:
        model["conv_filters"] = [layer.conv_filter for layer in encoder]
        model["conv_activation"] = first.activation
    else:
        model["fcnet_hiddens"] = [layer.size for layer in encoder]
        model["fcnet_activation"] = first.activation
    if head := layers[len(encoder) :]:
        model["head_fcnet_hiddens"] = [layer.size for layer in head]
        model["head_fcnet_activation"] = head[0].activation
    return model


# Connectors


def set_connectors(job: Job, config: AlgorithmConfig, cast: Cast) -> None:
    """Gives the config connectors in the place of the old preprocessor and filter."""
    modules, many = job.checkpoint.modules.values(), {"multi_agent": cast.mapping is not None}
    shaping: list[tuple] = []
    if _needs_flattening(job):
        if any(_is_image(module.observation_space) for module in modules):
            raise refusal("The run", "policies that take images beside others that take no Box")
        # In later releases it is a partial, which a checkpoint could not name.
        flatten = getattr(FlattenObservations, "func", FlattenObservations)
        shaping = [(flatten, (), many)]
    elif any(module.observation_space.dtype.kind != "f" for module in modules):
        shaping = [(FloatObservations, (), {})]
    filtering: list[tuple] = []
    asked, has_filter = job.overrides.get("observation_filter"), any(m.filter for m in modules)
    if asked and has_filter == (asked == "NoFilter"):
        raise UsageError("The weights were trained with the saved observation_filter, so leave it.")
    if saved := next((module.filter for module in modules if module.filter), None):
        options = {"de_mean_to_zero": saved.demean, "de_std_to_one": saved.destd}
        filtering = [(MeanStdFilter, (), many | options | {"clip_by_value": saved.clip or np.inf})]
    # The old filter came after the preprocessor, which leaves a Box as it is.
    are_boxes = all(isinstance(module.observation_space, spaces.Box) for module in modules)
    recipes = filtering + shaping if are_boxes else shaping + filtering
    if recipes:
        config.env_runners(env_to_module_connector=functools.partial(make_connectors, recipes))


def set_clipping(job: Job, config: AlgorithmConfig) -> None:
    """Clips the rewards in a connector, as the new stack has `clip_rewards` and ignores it."""
    found = {clipping(job, each) for each in job.checkpoint.modules.values() if each.weights}
    if found == {False}:
        return
    obstacles = {
        "differs between its policies": len(found) > 1,
        "cannot be applied to the sums of n_step > 1": getattr(config, "n_step", 1) != 1,
        "cannot be joined with your learner_connector": config["_learner_connector"],
    }
    advice = "`clip_rewards=False` (--set clip_rewards=false), with an env that clips them"
    job.refuse_lost([(f"clip_rewards {why}", advice) for why, holds in obstacles.items() if holds])
    [limit] = found
    recipes = [(ClipRewards, (), {"limit": None if limit == "sign" else limit})]
    config["_learner_connector"] = functools.partial(make_connectors, recipes)


def as_seen(job: Job, space: Space) -> Space:
    """Returns the space as a module sees it, after the connectors."""
    if _needs_flattening(job):
        return spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float32)
    return spaces.Box(-np.inf, np.inf, space.shape, np.float32)


def _is_image(space: Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3


def _needs_flattening(job: Job) -> bool:
    """Tells whether any observation is neither a vector of floats nor an image."""
    for module in job.checkpoint.modules.values():
        space = module.observation_space
        is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        if not (is_vector and np.issubdtype(space.dtype, np.floating)) and not _is_image(space):
            return True
    return False
