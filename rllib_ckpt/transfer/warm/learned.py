"""What the env's wrappers and the user's connectors have learned: found, and put into live ones.

What takes a runner or an env runs in its process.
"""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rllib_ckpt import schema
from rllib_ckpt.reading.files.records import short_name
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.envs import nesting, normalizers, wrappers
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.envs.normalizers import KINDS
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.ray_types import Algorithm, ConnectorV2, EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import changes, ownership, scopes
from rllib_ckpt.schema import Attributes
from rllib_ckpt.serving import extras, pipelines
from rllib_ckpt.serving.networks import rebuilding
from rllib_ckpt.serving.normalizing import pooled, sampling_runners
from rllib_ckpt.state.origins import package_of
from rllib_ckpt.transfer.warm import filters
from rllib_ckpt.transfer.warm.trial import data_of, episodic_attributes

Undo = list[Callable[[], object]]


class ConnectorState(NamedTuple):
    state: Any  # what its `get_state` gives
    attributes: Attributes


@dataclasses.dataclass
class Learned:
    """Wrappers and connectors go by their keys in `scopes`, such as "wrappers/Scale"."""

    normalizers: dict[str, list[schema.Normalizer]] = dataclasses.field(default_factory=dict)
    wrappers: schema.Packed | None = None
    connectors: dict[str, ConnectorState] = dataclasses.field(default_factory=dict)


class Survey(NamedTuple):
    """A runner's wrappers and connectors."""

    normalizers: list[list[schema.Normalizer]]  # of each env
    episodic: dict[str, set[str] | None]  # of the user's wrappers that were tried out
    connectors: list[str]  # the user's
    data: dict[str, Attributes]  # of the user's wrappers and connectors, if it was asked for

    def pooled(self) -> list[schema.Normalizer]:
        return pooled(self.normalizers)


def survey(algorithm: Algorithm, tried: Collection[str], with_data: bool) -> Survey:
    """Of the runners that sample, or of those that evaluate if there are no others."""
    job, found = partial(_survey, tried=tried, with_data=with_data), list[Survey]()
    for group in remote.runner_groups(algorithm).values():
        answers = remote.on_runners(group, job)
        found = [each for index, each in answers.items() if index] or list(answers.values())
        if any(each.normalizers for each in found):
            break
    of_envs = [env for each in found for env in each.normalizers]
    return found[0]._replace(normalizers=of_envs) if found else Survey([], {}, [], {})


def saved_wrappers(checkpoint: Checkpoint) -> dict[str, schema.ChangedAttributes]:
    """The user's whose state has changed."""
    saved = _saved_changes(checkpoint)
    return {
        key: entry
        for key, entry in (changes.parsed(saved[0])["objects"].items() if saved else ())
        if key.startswith("wrappers/") and not hasattr(gym.wrappers, entry["kind"])
        if schema.names_in(entry)
    }


def state_of_wrappers(checkpoint: Checkpoint, keys: list[str]) -> schema.Packed | None:
    if not keys or not (saved := _saved_changes(checkpoint)):
        return None
    return {**saved[0], "objects": {key: saved[0]["objects"][key] for key in keys}}, saved[1]


def saved_connectors(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """The new stack's that have learned something, each with the attributes that have changed."""
    runner, found = extras.runner_state(checkpoint), dict[str, list[str]]()
    objects = changes.parsed(runner["changes"])["objects"] if "changes" in runner else {}
    saved = checkpoint.env_to_module, checkpoint.module_to_env
    for name, pipeline in zip(connectors.PIPELINES, saved, strict=True):
        classes = []
        for each in pipeline.connectors if pipeline else ():
            classes.append(kind := short_name(each.cls))
            key = f"{name}/{kind}" + (f"#{n}" if (n := classes.count(kind)) > 1 else "")
            changed = schema.names_in(objects[key]) if key in objects else []
            changed += [n for e in runner.get(name, ()) if e["class"] == kind for n in e["kept"]]
            if (each.state or changed) and each is not filters.connector_in(checkpoint):
                found[key] = changed
    return found


def state_of_connectors(checkpoint: Checkpoint, keys: list[str]) -> dict[str, ConnectorState]:
    """From connectors that are rebuilt as for serving, which takes a trusted checkpoint."""
    saved = checkpoint.env_to_module, checkpoint.module_to_env
    with rebuilding(checkpoint, "the connectors"):
        built = _own_connectors(p and pipelines.build(checkpoint, p, "cpu") for p in saved)
    changed, found = saved_connectors(checkpoint), {}
    for key in keys:
        names = {name.partition(".")[0] for name in changed[key]}
        values = {name: getattr(built[key], name) for name in names}
        found[key] = ConnectorState(built[key].get_state(), values)
    return found


def put_connectors(
    both: Iterable[ConnectorV2 | None], states: dict[str, ConnectorState], undo: Undo
) -> None:
    """`both` are the pipelines to the module and to the env."""
    for key, connector in _own_connectors(both).items():
        if key in states:
            undo.append(partial(_set, connector, data_of(connector)))
            state, values = copy.deepcopy(states[key])
            if state:
                connector.set_state(state)
            _set(connector, values)


def put_wrappers(runner: EnvRunner, learned: Learned, undo: Undo) -> None:
    if not learned.normalizers and not learned.wrappers:
        return
    undo.append(partial(runner_envs.on_each, runner, _undo_in_env))
    runner_envs.on_each(runner, partial(_put_in_env, learned=learned))


def finish(runner: EnvRunner, learned: Learned) -> None:
    """After `put_wrappers`, or after it was undone."""
    if learned.normalizers or learned.wrappers:
        runner_envs.on_each(runner, _drop_undo_steps)
    if learned.wrappers and runner_envs.sub_envs(runner):  # they were tried out with a reset
        stack_of(runner).runners.restart_episodes(runner)


def _survey(runner: EnvRunner, tried: Collection[str], with_data: bool) -> Survey:
    own = _own_connectors(connectors.pipelines_of(runner).values())
    found = runner_envs.on_each(runner, partial(_survey_env, tried=tried, with_data=with_data))
    first = found[0] if found else Survey([], {}, [], {})
    data = {key: data_of(each) for key, each in own.items() if with_data and not each.get_state()}
    of_envs = [env for each in found for env in each.normalizers]
    return Survey(of_envs, first.episodic, list(own), first.data | data)


def _survey_env(env: Env, tried: Collection[str], with_data: bool) -> Survey:
    own = _own_wrappers(env)
    episodic = {key: episodic_attributes(own[key]) for key in own if key in tried}
    data = {key: data_of(each) for key, each in own.items() if with_data}
    return Survey([normalizers.of(env)], episodic, [], data)


def _saved_changes(checkpoint: Checkpoint) -> schema.Packed | None:
    return next((r["wrappers"][0] for r in sampling_runners(checkpoint) if "wrappers" in r), None)


def _own_connectors(both: Iterable[ConnectorV2 | None]) -> dict[str, Any]:
    found: scopes.Owners = {}
    for name, pipeline in zip(connectors.PIPELINES, both, strict=True):
        found |= scopes.of_pipeline(name, pipeline)
    return {key: each for key, each in found.items() if not isinstance(each, MeanStdFilter)}


def _own_wrappers(env: Env) -> dict[str, Env]:
    nested = nesting.nested(env)
    found = [each for path, each in nested.items() if nesting.holds_others(path, nested)]
    found = [each for each in found if package_of(type(each)) not in ("gymnasium", "pettingzoo")]
    return scopes.by_class("wrappers", found)


def _put_in_env(env: Env, learned: Learned) -> None:
    undo: Undo = env.__dict__.setdefault("_ckpt_undo_steps", [])
    if learned.wrappers:
        undo += [partial(_set, each, data_of(each)) for each in _own_wrappers(env).values()]
    running: list[tuple[Env, Any, schema.Normalizer]] = []
    for of, saved in learned.normalizers.items():
        kind, name = KINDS[of]
        live = [each for each in reversed(nesting.nested(env).values()) if isinstance(each, kind)]
        for wrapper, each in zip(live, saved, strict=False):
            undo.append(partial(_set, wrapper, data_of(wrapper)))
            running.append((wrapper, getattr(wrapper, name), each))
    if learned.wrappers:
        if "_ckpt_data" not in vars(nesting.innermost(env)):  # it was built without `enable`
            wrappers.record(env, wrappers.Setup(saves_unlisted=True, settings={}))
        wrappers.try_out(env, learned.wrappers, saves_unlisted=True)
        wrappers.put(env, learned.wrappers, saves_unlisted=True)
    for wrapper, statistics, each in running:  # last, since they learn from a reset
        statistics.mean, statistics.var = np.array(each["mean"]), np.array(each["variance"])
        statistics.count, wrapper.epsilon = each["count"], each["epsilon"]


def _undo_in_env(env: Env) -> None:
    for step in reversed(vars(env).get("_ckpt_undo_steps", ())):
        step()


def _drop_undo_steps(env: Env) -> None:
    env.__dict__.pop("_ckpt_undo_steps", None)


def _set(owner: object, values: Attributes) -> None:
    for name, value in values.items():
        ownership.set_own(owner, name, value)
