"""The new API stack's EnvRunners. All of this runs in a runner's process."""

import dataclasses
import inspect
from functools import partial
from typing import Any

import gymnasium as gym
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rllib_ckpt import schema
from rllib_ckpt.rllib import mapping, ordering
from rllib_ckpt.rllib.checkpointer import Digests, Trainable
from rllib_ckpt.rllib.envs.nesting import layers
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import (
    EnvRunner,
    RLModule,
    RLModuleSpec,
    StateDict,
)
from rllib_ckpt.rllib.user_state import changes, data, marks, scopes, three_way
from rllib_ckpt.rllib.user_state.three_way import Build, ThreeWay
from rllib_ckpt.state import attributes, renaming
from rllib_ckpt.state.convert import copy_of, pack
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.tree import map_leaves
from rllib_ckpt.state.weights import load_weights
from rllib_ckpt.storage.names import DEFAULT_ID

_EPISODE_FIELDS = (
    versions.EPISODES,
    "_cached_to_module",
    "_needs_initial_reset",
    "_shared_data",
    "_done_episodes_for_metrics",
    "_ongoing_episodes_for_metrics",
)


def start(runner: EnvRunner) -> None:
    modules.warm_up(runner)
    _first_config(runner)
    mapping.watch_episodes(runner)
    if options_of(runner.config).exact_resume and hasattr(runner, "_callbacks"):
        ordering.start(runner)


def has_mapping(runner: EnvRunner) -> bool:
    return runner.config.is_multi_agent


def capture(
    runner: EnvRunner, digests: Digests | None
) -> tuple[schema.RunnerStateOfStack, schema.RunnerOfStack]:
    acting = modules.of(runner)
    state: schema.RunnerStateOfStack = {
        "modules": {module_id: attributes.take(each) for module_id, each in acting.items()},
        **_capture_config(runner),
        "steps": versions.steps_sampled(runner),
    }
    for name, pipeline in connectors.pipelines_of(runner).items():
        state[name] = connectors.capture(pipeline)
    if digests is None:
        return state, {}
    inference_only = {module_id: each.inference_only for module_id, each in acting.items()}
    return state, {"inference_only": inference_only, "unshared": _unshared(acting, digests)}


def check(runner: EnvRunner, saved: schema.Runner) -> None:
    state: schema.RunnerState = saved["state"][0]
    for name, pipeline in connectors.pipelines_of(runner).items():
        connectors.match(pipeline, state[name], name)


def review(runner: EnvRunner, saved: schema.Runner) -> list[Finding]:
    """Returns what a curriculum has written. Other edits are told with the settings."""
    if (merge := _config_merge(runner, saved["state"][0])) is None:
        return []
    return [*merge.learned(), *(each for each in merge.findings if "saved" in each.detail)]


def restore(
    runner: EnvRunner, saved: schema.Runner, state: schema.RunnerState, moved: bool
) -> None:
    if _restore_config(runner, state) and vector_of(runner) is not None:
        runner.make_env()
    set_steps(runner, state["steps"])
    for module_id, each in saved.get("unshared", {}).items():
        if "spec" in each and module_id not in modules.of(runner):
            runner.module.add_module(module_id, pickler.loads(each["spec"]).build())
        if each["weights"] and module_id in (acting := modules.of(runner)):
            load_weights(acting[module_id], each["weights"])
    changes.put(scopes.of_runner(runner), state.get("changes"), moved)
    for name, pipeline in connectors.pipelines_of(runner).items():
        connectors.restore(pipeline, state[name], name, moved)
    for module_id, module in modules.of(runner).items():
        attributes.put(module, state["modules"].get(module_id, {}), moved)


def trainable(runner: EnvRunner) -> Trainable:
    return runner.config.policies_to_train


def set_trainable(runner: EnvRunner, which: Trainable) -> None:
    if not pickler.foreign_in(which):  # of which the Learner warns
        runner.config["policies_to_train"] = which


def vector_of(runner: EnvRunner) -> Any:
    return getattr(getattr(runner, "env", None), "unwrapped", None)


def sub_envs(runner: EnvRunner) -> list[Any]:
    vector = vector_of(runner)
    return [] if vector is None else list(getattr(vector, "envs", [vector]))


def env_maker(runner: EnvRunner) -> object:
    env = runner.config.env
    if not isinstance(env, str) or env in gym.registry:
        return env
    # Asking Tune would unpickle a creator, and reset its classes' data.
    kind = "multi" if runner.config.is_multi_agent else "single"
    found = getattr(gym.registry.get(f"rllib-{kind}-agent-env-v0"), "entry_point", None)
    if inspect.isfunction(found):  # RLlib's lambda around the creator
        found = inspect.getclosurevars(found).nonlocals.get("entry_point")
    return found.func if kind == "multi" and isinstance(found, partial) else found


def plays_at_build(runner: EnvRunner) -> bool:
    return runner.config.is_multi_agent and not runner.config.disable_env_checking


def explorers(runner: EnvRunner) -> list[object]:
    return [getattr(runner, "env", None), *(layers(env)[-1] for env in sub_envs(runner))]


def episode_holders(runner: EnvRunner) -> list[tuple[object, tuple[str, ...]]] | None:
    if not hasattr(runner, "_shared_data"):
        return None
    if runner._shared_data is None:  # some releases set it at the first reset
        vars(runner).setdefault(versions.EPISODES, [])
    return [(runner, _EPISODE_FIELDS)]


def outside(runner: EnvRunner) -> dict[str, object]:
    return {"runner": runner, "config": runner.config, "module": getattr(runner, "module", None)}


def restart_episodes(runner: EnvRunner) -> None:
    runner._needs_initial_reset = True


def set_weights(
    runner: EnvRunner, weights: StateDict, saved_mapping: schema.Mapping | None = None
) -> None:
    if getattr(runner, "module", None) is not None:
        runner._weights_seq_no = 0  # or it would ignore weights that are older than its own
        runner.set_state(dict(weights))
    mapping.restore(runner, saved_mapping)


def set_steps(runner: EnvRunner, steps: int) -> None:
    runner.set_state({NUM_ENV_STEPS_SAMPLED_LIFETIME: steps})


def check_some(runner: EnvRunner, weights: StateDict) -> list[str]:
    """Returns what to say of the weights that will not match."""
    if not modules.of(runner):
        return []
    leftovers = modules.check_some(runner.module, _by_module(runner, weights))
    return [each.message(owner) for owner, each in leftovers.items()]


def set_some(runner: EnvRunner, weights: StateDict) -> None:
    if modules.of(runner):
        modules.set_all(runner.module, _by_module(runner, weights))


def check_pipelines(runner: EnvRunner, saved: StateDict, strict: bool) -> None:
    for name, pipeline in connectors.pipelines_of(runner).items():
        if name in saved:
            connectors.prepare_by_name(pipeline, saved[name], name, strict)


def set_pipelines(runner: EnvRunner, saved: StateDict) -> None:
    for name, pipeline in connectors.pipelines_of(runner).items():
        if name in saved:
            connectors.prepare_by_name(pipeline, saved[name], name, strict=False)()


def _by_module(runner: EnvRunner, weights: StateDict) -> StateDict:
    if runner.config.is_multi_agent or DEFAULT_ID in weights:
        return weights
    return {DEFAULT_ID: weights}


def _unshared(acting: dict[str, RLModule], digests: Digests) -> dict[str, schema.Unshared]:
    """Returns the modules that the Learner lacks, or has with other weights.

    No sync fills an untrained module, so a league's opponent may be on the runners alone.
    """
    found: dict[str, schema.Unshared] = {}
    for module_id, module in acting.items():
        theirs = digests.get(module_id)
        if theirs is None or modules.differs(module, theirs):
            found[module_id] = {"weights": pack(dict(getattr(module, "state_dict", dict)()))[0]}
        if theirs is None:
            found[module_id]["spec"] = pickler.dumps(RLModuleSpec.from_module(module))
    return found


# The `env_config`, into which a curriculum writes before it makes new envs


@dataclasses.dataclass(frozen=True)
class _FirstConfig:
    values: StateDict
    build: Build | None  # None in a copy


def _first_config(runner: EnvRunner) -> _FirstConfig:
    if not isinstance(vars(runner).get("_ckpt_env_config"), _FirstConfig):
        values = _copied(dict(runner.config.env_config))
        runner._ckpt_env_config = _FirstConfig(values, _marked(values))
    return runner._ckpt_env_config


def _capture_config(runner: EnvRunner) -> schema.RunnerStateOfStack:
    now, first = dict(runner.config.env_config), _first_config(runner)
    changed = {
        key: value
        for key, value in now.items()
        if key not in first.values or _differ(key, first.values[key], value)
    }
    removed = [key for key in first.values if key not in now]
    if not changed and not removed:
        return {"env_config_edits": None}
    build = first.build or _marked(first.values)
    return {
        "env_config_edits": relinking.dumps((changed, removed), {}),
        "env_config_built": three_way.record(build, {"env_config": now}, ()),
    }


def _restore_config(runner: EnvRunner, state: schema.RunnerState) -> bool:
    """Returns whether the config is now another, so that the envs have to be made anew."""
    first, live = _first_config(runner).values, runner.config.env_config
    if edited := state.get("env_config_edits"):
        changed, removed = relinking.loads(edited, {}, [first, live], relinking.GAP)
        data.fill_gaps(changed, first, ())
        renaming.follow_folders(changed)
        wanted = {key: value for key, value in {**first, **changed}.items() if key not in removed}
    elif whole := state.get("env_config"):
        wanted = pickler.loads(whole)
    else:
        wanted = first if "env_config" in state or "env_config_edits" in state else live
    if merge := _config_merge(runner, state):
        merge.apply(merged := {"env_config": _copied(wanted)})
        wanted = merged["env_config"]
    pickler.refuse_foreign(
        wanted, "The saved env_config", "Restore it with that version of Python."
    )
    others = [key for key in wanted if key not in live or _differ(key, live[key], wanted[key])]
    if not others and live.keys() == wanted.keys():
        return False
    runner.config["env_config"] = {
        k: _copied(wanted[k]) if k in others else live[k] for k in wanted
    }
    return True


def _config_merge(runner: EnvRunner, state: schema.RunnerState) -> ThreeWay | None:
    if not (saved := state.get("env_config_built")):
        return None
    first = _first_config(runner)
    return ThreeWay("", saved, first.build or _marked(first.values))


def _marked(values: StateDict) -> Build:
    """Marks the config. All of it is a setting, so no difference in it is one of chance."""
    mark = marks.Marker().mark("env_config", values)
    return Build({"env_config": mark}, settings=mark.text, seed="any")


def _differ(key: object, a: object, b: object) -> bool:
    if a is b:
        return False
    then, now = (marks.Marker().mark(key, each) for each in (a, b))
    return (then.text, then.shape, then.kind) != (now.text, now.shape, now.kind)


def _copied(value: object) -> StateDict:
    """Copies what a curriculum may edit in place, but no code, handle or large data set."""

    def copied(_: object, leaf: object) -> object:
        return copy_of(leaf) if not callable(leaf) and data.pickles(leaf, {}, data.LARGE) else leaf

    return map_leaves(copied, value)
