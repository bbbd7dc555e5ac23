"""What a run was evaluated on: its `evaluation_config`, and what a curriculum has made of that."""

import dataclasses
import functools
import io
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.evaluation.envs import EnvChoice, Recipe, is_built, updated
from rllib_ckpt.reading.files import formats
from rllib_ckpt.reading.files.records import fields_of, short_name
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.stacks.new_layouts import DEFAULT_CONNECTORS
from rllib_ckpt.reading.releases.view import Checkpoint, Connector
from rllib_ckpt.rllib import mapping, remote
from rllib_ckpt.rllib.envs import nesting, wrappers
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.pickling import relinking
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state import data, scopes
from rllib_ckpt.serving.opening import Seating, function_of
from rllib_ckpt.serving.saved_networks import acting_ids, rebuilding
from rllib_ckpt.serving.stacks import new_pipelines, serving_of
from rllib_ckpt.serving.stock_classes import real, refusal
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.tree import PLAIN

# The settings of an `evaluation_config` that bear on play. Any other is about sampling or learning.
_APPLIED = """env env_config normalize_actions clip_actions exploration_config model _model_config
    preprocessor_pref observation_fn""".split()  # noqa: SIM905
_REFUSED = """_rl_module_spec env_runner_cls observation_filter custom_preprocessor
    add_default_connectors_to_env_to_module_pipeline _disable_preprocessor_api
    add_default_connectors_to_module_to_env_pipeline _disable_action_flattening""".split()  # noqa: SIM905
_SEES_REWARDS = ("lstm_use_prev_reward", "attention_use_n_prev_rewards")
_MAPPING = "policy_mapping_fn"
# A function that draws lots can look fixed in fewer. A policy that never played may be a rare draw.
_FEW_EPISODES, _MANY_EPISODES = 8, 64
_DEEPEST = 16  # of the containers in a live env's data, which may lead in a circle


@dataclasses.dataclass(frozen=True)
class Evaluated:
    """A checkpoint as its run's evaluation saw it. It needs none of its files but the networks'.

    Attributes:
        checkpoint: With the evaluation's settings and connectors in place of those of training.
        runner: What was saved of the first runner that evaluates.
        worker: That runner's index, and the number of remote ones.
        has_own_env: Whether `runner` is one of training, and the evaluation has another env.
    """

    checkpoint: Checkpoint
    seating: Seating
    runner: schema.Runner | None = None
    worker: tuple[int, int] = (0, 0)
    has_own_env: bool = False


@dataclasses.dataclass(frozen=True)
class Task:
    """The env of one checkpoint, in which any other can play too.

    Attributes:
        env: The one that the caller gave.
        changes: The caller's changes to the `env_config`.
        is_fresh: Whether the env and its wrappers stay as they are built.
    """

    of: Evaluated
    env: EnvChoice | None
    env_config: dict[str, Any]
    changes: dict[str, Any]
    is_fresh: bool

    @property
    def is_built_by_caller(self) -> bool:
        return is_built(self.env)

    @functools.cached_property
    def recipe(self) -> Recipe:
        recipe = recipe_of(self.of.checkpoint, self.env_config)
        return dataclasses.replace(recipe, worker=self.of.worker)


def evaluated(
    checkpoint: Checkpoint, config: object = None, algorithm: Algorithm | None = None
) -> Evaluated:
    """Applies its evaluation's settings. It was read with `config`, and taken of `algorithm`."""
    given = setting_names.modernise(config)
    overrides = _overrides(checkpoint, given)
    has_own = bool(checkpoint.runners("eval")) or any(
        checkpoint.config.get(key) for key in ("evaluation_interval", "evaluation_num_env_runners")
    )
    has_own &= given.get("evaluation_config", {}) is not None
    count = checkpoint.config.get(f"{'evaluation_' * has_own}num_env_runners") or 0
    runners = checkpoint.runners("eval" if has_own else "train")

    played = _with(checkpoint, overrides)
    seating = _seating(checkpoint, runners, given, overrides, has_own)
    runner, env_config = next(iter(runners), None), _env_config(played, runners)
    if algorithm is not None and not checkpoint.extras:  # whose snapshot holds none of this
        env_config, function, runner = _look_at(algorithm, has_own)
        if _MAPPING not in given and (has_own or _MAPPING not in overrides):
            seating = Seating(checkpoint, function)
    if not has_own:  # the curriculum was that of training
        env_config = updated(env_config, overrides.get("env_config"))
    if "env_config" in given:
        env_config = {} if given["env_config"] is None else updated(env_config, given["env_config"])
    played.config["env_config"] = env_config
    has_own_env = not has_own and bool(overrides.get("env") or overrides.get("env_config"))
    return Evaluated(played, seating, runner, (min(count, 1), count), has_own_env)


def task_of(
    of: Evaluated, env: EnvChoice | None, changes: Mapping[str, Any] | None, is_fresh: bool
) -> Task:
    env_config = updated(of.checkpoint.config["env_config"], dict(changes or {}))
    for key, value in env_config.items():
        if isinstance(value, _Several):
            raise UsageError(
                f"The runners of {of.checkpoint.folder} each have their own {key!r} in env_config: "
                f"{value.values}. Choose one with env_config={{{key!r}: ...}} (--set {key}=VALUE)."
            )
    return Task(of, env, env_config, dict(changes or {}), is_fresh)


def recipe_of(checkpoint: Checkpoint, env_config: dict[str, Any] | None = None) -> Recipe:
    """Returns what makes its env, by default with the saved `env_config`."""
    config, folder = checkpoint.config, checkpoint.folder
    env_config = dict(fields_of(config.get("env_config"))) if env_config is None else env_config
    made_real = functools.partial(real, checkpoint=checkpoint)
    env, replaced = config.get("env"), folder.source.facts.get("replaced_envs", ())
    return Recipe(str(folder), folder.trusted, env, env_config, made_real, replaced=replaced)


def atari_wrapping(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Returns how its runners wrap an Atari game, if they do so unasked."""
    is_deepmind = checkpoint.config.get("preprocessor_pref", "deepmind") == "deepmind"
    if not (serving_of(checkpoint).wraps_atari and is_deepmind):
        return None
    model = next(iter(checkpoint.modules.values())).config.get("model") or {}
    release = tuple(map(int, (checkpoint.ray_version or "0").split(".")[:2]))
    return {
        "dim": model.get("dim", 84),
        "framestack": model.get("framestack", True) is True,
        "skips_by_id": release < (2, 3),  # whose ids told whether the env skips frames itself
    }


def read_pickle(checkpoint: Checkpoint, pickled: bytes, what: str) -> Any:
    """Reads a pickle within the checkpoint. It runs code only if that is trusted."""
    folder = checkpoint.folder
    name = f"{what} in {folder}"
    return formats.read(io.BytesIO(pickled), name, folder.findings, folder.trusted, nested=False)


@dataclasses.dataclass
class _Several:
    values: list[Any]


def _overrides(checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    """Returns what the `evaluation_config` changes, and refuses what cannot be applied here."""
    overrides = {}
    for key, value in fields_of(checkpoint.config.get("evaluation_config")).items():
        usual = checkpoint.config.get(key)
        is_same = value is usual or (isinstance(value, str | int | float) and value == usual)
        if not is_same and (key == "env_config" or key not in given):
            overrides[key] = value
    found = sorted(overrides.keys() & _REFUSED)
    if (cls := overrides.get("env_runner_cls")) is None or short_name(cls) == "RolloutWorker":
        found = [key for key in found if key != "env_runner_cls"]  # `enable` sets the outer one
    if set(overrides.get("policies") or ()) - checkpoint.modules.keys():
        found.append("policies")
    models = [fields_of(each.config.get("model")) for each in checkpoint.modules.values()]
    if "clip_rewards" in overrides and any(m.get(key) for m in models for key in _SEES_REWARDS):
        found.append("clip_rewards")
    if found:
        raise UsageError(
            f"The evaluation_config of {checkpoint.folder} has its own {found[0].strip('_')}, "
            "which only an Algorithm can apply: use `load_algorithm(path).evaluate()`. To play as "
            "in training, pass config={'evaluation_config': None} "
            "(--config evaluation_config=null)."
        )
    return overrides


def _with(checkpoint: Checkpoint, overrides: dict[str, Any]) -> Checkpoint:
    """Returns a copy that has the evaluation's settings and connectors."""
    changes = {key: overrides[key] for key in overrides.keys() & _APPLIED}
    config = setting_names.merge(checkpoint.config, changes)
    config["env_config"] = updated(checkpoint.config.get("env_config"), changes.get("env_config"))
    played = dataclasses.replace(checkpoint, config=config, modules={})
    for key, each in checkpoint.modules.items():
        own = setting_names.merge(each.config, changes)  # a Policy has a whole config
        played.modules[key] = dataclasses.replace(each, kwargs=dict(each.kwargs), config=own)
    serving_of(played).networks.configure(played, changes)
    for key in overrides.keys() & serving_of(played).connector_settings:
        _replace_connectors(played, key, overrides[key])
    return played


def _replace_connectors(checkpoint: Checkpoint, key: str, function: Any) -> None:
    """Gives it the evaluation's connectors, with the state of training's of the same class."""
    is_to_module = key == "_env_to_module_connector"
    checkpoint.config[key] = real(function, f"evaluation_config's {key.strip('_')}", checkpoint)
    with rebuilding(checkpoint, f"the evaluation's {key.strip('_')}"):
        both = new_pipelines.saved_or_default(checkpoint, next(iter(checkpoint.modules)))
        saved = both[not is_to_module]
        made = new_pipelines.made_by_config(checkpoint, saved, "cpu")
    states = {short_name(each.cls): each.state for each in saved.connectors}
    listed = [each for each in saved.connectors if short_name(each.cls) in DEFAULT_CONNECTORS]
    at = 0 if is_to_module else -2
    listed[at:at] = [Connector(each, (), {}, states.get(short_name(each), {})) for each in made]
    name = "env_to_module" if is_to_module else "module_to_env"
    setattr(checkpoint, name, dataclasses.replace(saved, connectors=listed))


def _seating(
    checkpoint: Checkpoint,
    runners: list[schema.Runner],
    given: dict[str, Any],
    overrides: dict[str, Any],
    has_own: bool,
) -> Seating:
    """Finds who plays whom. A league replaces the runners' function, so theirs is the last word."""
    if _MAPPING in given:
        return Seating(checkpoint, given[_MAPPING])
    saved = runners[0]["state"][0].get("mapping") if runners else None
    if saved is None or (_MAPPING in overrides and not has_own):
        latest = checkpoint.state.get("eval_policy_mapping_fn") if has_own else None
        return Seating(checkpoint, latest or overrides.get(_MAPPING) or function_of(checkpoint))
    assert checkpoint.extras
    seats: dict[str, set[str]] = {}
    episodes = 0
    for name in ("train", "eval"):  # the evaluation may not have played yet
        group = checkpoint.extras["runners"].get(name, {}).values()
        theirs = (each["state"][0].get("mapping") for each in group)
        if any(each and not compare(each["described"], saved["described"]) for each in theirs):
            for agent, policies in checkpoint.seats(name).items():
                seats.setdefault(agent, set()).update(policies)
            episodes += sum(each.get("seated", 0) for each in group)
    have_all_played = set(acting_ids(checkpoint)) <= set[str]().union(*seats.values())
    if episodes < (_FEW_EPISODES if have_all_played else _MANY_EPISODES):
        seats = {agent: policies for agent, policies in seats.items() if len(policies) > 1}
    return Seating(checkpoint, read_pickle(checkpoint, saved["pickled"], _MAPPING), seats)


def _env_config(checkpoint: Checkpoint, runners: list[schema.Runner]) -> dict[str, Any]:
    first = checkpoint.config["env_config"]
    configs = [_edited(checkpoint, first, each["state"][0]) for each in runners] or [first]
    found = {}
    for key in {key: None for config in configs for key in config}:
        values = [config.get(key) for config in configs]
        differ = any(each is not values[0] and compare(values[0], each) for each in values)
        found[key] = _Several(values) if differ else values[0]
    return found


def _edited(
    checkpoint: Checkpoint, first: dict[str, Any], state: schema.RunnerState
) -> dict[str, Any]:
    what = "curriculum's env_config"
    if whole := state.get("env_config"):
        return dict(fields_of(read_pickle(checkpoint, whole, what)))
    if not (edits := state.get("env_config_edits")):
        return first
    if checkpoint.folder.trusted:
        with explained(f"Cannot load the {what} of {checkpoint.folder}"):
            changed, removed = relinking.loads(edits, {}, [first], relinking.GAP)
        data.fill_gaps(changed, first, ())
    elif relinking.has_gaps(edits):
        raise refusal("a credential", what, checkpoint)
    else:
        changed, removed = read_pickle(checkpoint, edits, f"The {what}")
    return {key: value for key, value in {**first, **changed}.items() if key not in removed}


# What the runners of a live stock Algorithm hold, and its snapshot does not

_Seen = tuple[dict[str, Any], Any, schema.Runner | None]


def _look_at(algorithm: Algorithm, has_own_runners: bool) -> _Seen:
    """Returns the first evaluating runner's `env_config`, mapping function and env's data."""
    group = remote.runner_groups(algorithm).get("eval" if has_own_runners else "train")
    seen = remote.on_runners(group, _look).values()
    config = algorithm.evaluation_config if has_own_runners else algorithm.config
    return next(filter(None, seen), (dict(config.env_config), config.policy_mapping_fn, None))


def _look(runner: EnvRunner) -> _Seen | None:
    is_idle = not runner.worker_index and runner.config.num_env_runners
    if is_idle or not (found := runner_envs.on_each(runner, _as_if_saved)):
        return None
    saved: schema.Runner = {"state": ({"envs": []}, {}), "wrappers": found[:1]}
    return dict(runner.config.env_config), mapping.live_function(runner), saved


def _as_if_saved(env: Env) -> schema.Packed:
    """Returns all the data of its layers, since nothing tells which has changed since the build."""
    entries = {}
    for key, owner in wrappers.owners_among(nesting.nested(env)).items():
        if not isinstance(owner, type):
            values = scopes.own_values(owner)
            entries[key] = schema.ChangedAttributes(
                kind=type(owner).__name__,
                plain={name: value for name, value in values.items() if _is_data(value)},
                present=list(values),
                pieces=[],
                rebound=[],
                unchanged=[],
                removed=[],
                left_out={},
                lost={},
            )
    return wrappers.packed(entries)


def _is_data(value: Any, depth: int = 0) -> bool:
    """Tells whether it is numbers, texts and arrays, in containers or one object of the user's.

    Any other object may be a large table, or be shared between attributes, which copies are not.
    """
    if not depth and scopes.is_users_plain(value) and not nesting.is_env(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | deque):
        return depth < _DEEPEST and all(_is_data(each, depth + 1) for each in value)
    is_tensor = isinstance(value, torch.Tensor) and value.is_leaf  # deepcopy refuses any other
    return is_tensor or type(value) in PLAIN or isinstance(value, np.ndarray | np.generic)
