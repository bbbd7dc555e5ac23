"""Finding what the env's wrappers and the user's connectors have learned, saved or live.

What takes a runner or an env runs in its process.
"""

import copy
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rllib_ckpt import schema
from rllib_ckpt.reading.files.records import short_name
from rllib_ckpt.reading.releases.view import Checkpoint, sampling
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.envs import nesting, normalizers, wrappers
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.envs.wrappers import data_of
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.ray_types import Algorithm, ConnectorV2, EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state import changes, scopes
from rllib_ckpt.schema import Attributes
from rllib_ckpt.serving import saved_networks
from rllib_ckpt.serving.saved_networks import rebuilding
from rllib_ckpt.serving.stacks import new_pipelines
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.origins import package_of
from rllib_ckpt.state.rng import rngs_preserved

_TRIAL_STEPS = 3


class ConnectorState(NamedTuple):
    state: Any  # what its `get_state` gives
    attributes: Attributes


class Survey(NamedTuple):
    """A runner's wrappers and connectors."""

    normalizers: list[list[schema.Normalizer]]  # of each env
    episodic: dict[str, set[str] | None]  # of the user's wrappers that were tried out
    connectors: list[str]  # the user's
    data: dict[str, Attributes]  # of the user's wrappers and connectors, if it was asked for


# In a checkpoint. They go by their keys in `scopes`, such as "wrappers/Scale".


def saved_wrappers(checkpoint: Checkpoint) -> dict[str, schema.ChangedAttributes]:
    """Returns the user's wrappers whose state has changed."""
    saved = _saved_changes(checkpoint)
    entries = wrappers.users_entries(saved[0]) if saved else {}
    return {
        k: each for k, each in entries.items() if wrappers.is_wrapper(k) and schema.names_in(each)
    }


def state_of_wrappers(checkpoint: Checkpoint, keys: list[str]) -> schema.Packed | None:
    if not keys or not (saved := _saved_changes(checkpoint)):
        return None
    return {**saved[0], "objects": {key: saved[0]["objects"][key] for key in keys}}, saved[1]


def saved_connectors(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Returns the connectors that have learned something, each with its changed attributes."""
    runner, found = saved_networks.runner_state(checkpoint), dict[str, list[str]]()
    objects = changes.parsed(runner["changes"])["objects"] if "changes" in runner else {}
    saved = checkpoint.env_to_module, checkpoint.module_to_env
    to_module = saved[0].connectors if saved[0] else []
    its_filter = next((each for each in to_module if each.is_filter), None)
    for name, pipeline in zip(connectors.PIPELINES, saved, strict=True):
        classes = []
        for each in pipeline.connectors if pipeline else ():
            classes.append(kind := short_name(each.cls))
            key = f"{name}/{kind}" + (f"#{n}" if (n := classes.count(kind)) > 1 else "")
            changed = schema.names_in(objects[key]) if key in objects else []
            changed += [n for e in runner.get(name, ()) if e["class"] == kind for n in e["kept"]]
            if (each.state or changed) and each is not its_filter:
                found[key] = changed
    return found


def state_of_connectors(checkpoint: Checkpoint, keys: list[str]) -> dict[str, ConnectorState]:
    """Rebuilds them as for serving, which needs a trusted checkpoint, and takes their state."""
    saved = checkpoint.env_to_module, checkpoint.module_to_env
    with rebuilding(checkpoint, "the connectors"):
        built = own_connectors(p and new_pipelines.build(checkpoint, p, "cpu") for p in saved)
    changed, found = saved_connectors(checkpoint), {}
    for key in keys:
        names = {name.partition(".")[0] for name in changed[key]}
        values = {name: getattr(built[key], name) for name in names}
        found[key] = ConnectorState(built[key].get_state(), values)
    return found


def _saved_changes(checkpoint: Checkpoint) -> schema.Packed | None:
    return next((r["wrappers"][0] for r in checkpoint.runners() if "wrappers" in r), None)


# In a live Algorithm


def own_connectors(both: Iterable[ConnectorV2 | None]) -> dict[str, Any]:
    found: scopes.Owners = {}
    for name, pipeline in zip(connectors.PIPELINES, both, strict=True):
        found |= scopes.of_pipeline(name, pipeline)
    return {key: each for key, each in found.items() if not isinstance(each, MeanStdFilter)}


def own_wrappers(env: Env) -> dict[str, Env]:
    found = wrappers.owners_among(nesting.nested(env)).items()
    return {k: v for k, v in found if wrappers.is_wrapper(k) and package_of(type(v)) != "gymnasium"}


def survey(algorithm: Algorithm, tried: Collection[str], with_data: bool) -> Survey:
    """Surveys the runners that sample, or those that evaluate if there are no others."""
    job, found = partial(_survey, tried=tried, with_data=with_data), list[Survey]()
    for group in remote.runner_groups(algorithm).values():
        found = sampling(remote.on_runners(group, job))
        if any(each.normalizers for each in found):
            break
    of_envs = [env for each in found for env in each.normalizers]
    return found[0]._replace(normalizers=of_envs) if found else Survey([], {}, [], {})


def _survey(runner: EnvRunner, tried: Collection[str], with_data: bool) -> Survey:
    own = own_connectors(connectors.pipelines_of(runner).values())
    found = runner_envs.on_each(runner, partial(_survey_env, tried=tried, with_data=with_data))
    first = found[0] if found else Survey([], {}, [], {})
    data = {key: data_of(each) for key, each in own.items() if with_data and not each.get_state()}
    of_envs = [env for each in found for env in each.normalizers]
    return Survey(of_envs, first.episodic, list(own), first.data | data)


def _survey_env(env: Env, tried: Collection[str], with_data: bool) -> Survey:
    own = own_wrappers(env)
    episodic = {key: _episodic_attributes(own[key]) for key in own if key in tried}
    data = {key: data_of(each) for key, each in own.items() if with_data}
    return Survey([normalizers.of(env)], episodic, [], data)


# Trying out a copy of a wrapper, to see which of its attributes an action can depend on


class _Echo(gym.Env):
    """Stands for what the wrapper wraps, and starts each episode alike."""

    def __init__(self, env: Env) -> None:
        spaces = copy.deepcopy((env.observation_space, env.action_space))
        self.observation_space, self.action_space = spaces
        self.first = self.obs = self.observation_space.sample()
        self.action = None

    def reset(self, **_: Any) -> Any:
        return copy.deepcopy(self.first), {}

    def step(self, action: Any) -> Any:
        self.obs, self.action = self.observation_space.sample(), action
        return copy.deepcopy(self.obs), 0.0, False, False, {}


def _episodic_attributes(wrapper: Env) -> set[str] | None:
    """Returns the attributes that steps change and a reset sets back, such as a stack of frames.

    None if no attribute matters, as it passes observations and actions on like a counter.
    """
    held = {id(each): each for each in vars(wrapper).values() if nesting.is_env(each)}
    if isinstance(wrapper, gym.RewardWrapper) or len(held) != 1:  # or an env made of others
        return None
    [(address, env)] = held.items()
    try:
        with rngs_preserved():
            inner = _Echo(env)
            copied = copy.deepcopy(wrapper, {address: inner})
            changed, start = compare(copied.reset()[0], inner.first), data_of(copied)
            for _ in range(_TRIAL_STEPS):
                action = inner.action_space.sample()
                changed += compare(copied.step(copy.deepcopy(action))[0], inner.obs)
                changed += compare(action, inner.action)
            end = data_of(copied)
            copied.reset()
    except Exception:  # it needs the real env
        return set()
    if not changed and not isinstance(wrapper, gym.ObservationWrapper | gym.ActionWrapper):
        return None
    again = data_of(copied)
    return {n for n, v in start.items() if compare(v, end.get(n)) and not compare(v, again.get(n))}
