"""The new API stack's EnvRunners. All of this runs in a runner's process."""

import inspect
from functools import partial
from typing import Any

import gymnasium as gym
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rllib_ckpt import schema
from rllib_ckpt.rllib import mapping, ordering, sampled
from rllib_ckpt.rllib.checkpointer import Digests, Trainable
from rllib_ckpt.rllib.envs.nesting import layers
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import other_python, pickler
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import (
    EnvRunner,
    Policy,
    RLlibCallback,
    RLModule,
    RLModuleSpec,
    StateDict,
)
from rllib_ckpt.rllib.stacks import env_config
from rllib_ckpt.rllib.user_state import changes, scopes
from rllib_ckpt.state import attributes
from rllib_ckpt.state.convert import pack
from rllib_ckpt.state.findings import Finding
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
    env_config.initial(runner)
    sampled.watch_episodes(runner)
    if options_of(runner.config).exact_resume and hasattr(runner, "_callbacks"):
        ordering.start(runner)


def add_callback(runner: EnvRunner, callback: RLlibCallback) -> None:
    if isinstance(getattr(runner, "_callbacks", None), list):
        runner._callbacks.insert(0, callback)


def loaded_policies(runner: EnvRunner) -> dict[str, Policy]:
    return {}


def has_mapping(runner: EnvRunner) -> bool:
    return runner.config.is_multi_agent


def capture(
    runner: EnvRunner, digests: Digests | None
) -> tuple[schema.RunnerStateOfStack, schema.RunnerOfStack]:
    acting = modules.of(runner)
    state: schema.RunnerStateOfStack = {
        "modules": {module_id: attributes.take(each) for module_id, each in acting.items()},
        **env_config.capture(runner),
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
    return env_config.review(runner, saved["state"][0])


def restore(
    runner: EnvRunner, saved: schema.Runner, state: schema.RunnerState, moved: bool
) -> None:
    if env_config.restore(runner, state) and vector_of(runner) is not None:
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
    if not other_python.found_in(which):  # of which the Learner warns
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
