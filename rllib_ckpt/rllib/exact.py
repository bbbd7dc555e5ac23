"""What `exact_resume` adds: the envs, the episodes under way and the generators of each runner."""

import logging
import sys
from collections import deque
from typing import Any

from ray.rllib.evaluation.collectors.agent_collector import AgentCollector

from rllib_ckpt.errors import printable
from rllib_ckpt.rllib import compat, envs, modules, pickling
from rllib_ckpt.state.devices import to_device
from rllib_ckpt.state.rng import get_rngs, set_rngs

logger = logging.getLogger("rllib_ckpt")

_RUNNER_FIELDS = (
    compat.EPISODES,
    "_cached_to_module",
    "_needs_initial_reset",
    "_shared_data",
    "_done_episodes_for_metrics",
    "_ongoing_episodes_for_metrics",
)
_LOOP_FIELDS = ("_active_episodes", "_batch_builders")
_CONNECTOR_FIELDS = ("_states", "agent_collectors")
_VERSIONS = (*sys.version_info[:2], *compat.RAY)
_WHOLE = "complete_update"
_REBUILT = ("env_fns", "spec", "metadata")


class SamplerOutputs:
    """The old stack's sampling loop, with its undelivered outputs where they can be saved.

    Stock's is a generator, which hides them.
    """

    def __init__(self, loop: Any) -> None:
        self.loop, self.waiting = loop, deque[Any]()

    def __next__(self) -> Any:
        while not self.waiting:
            self.waiting.extend(self.loop.step())
        return self.waiting.popleft()


def warn(reason: str, said: set[str]) -> None:
    if reason not in said:
        said.add(reason)
        logger.warning(
            "exact_resume: a resumed run will not be bit-identical, because %s. "
            "Everything else is saved and restored.",
            printable(reason),
        )


def limits_of_config(algorithm: Any) -> list[str]:
    config = algorithm.config
    causes = {
        "sampling and learning are asynchronous": compat.is_asynchronous(algorithm),
        "the position in the offline data is not saved": config.input_ != "sampler",
        "RLlib compiles the whole update only after the first, and that rounds otherwise": (
            config.torch_compile_learner and config.torch_compile_learner_what_to_compile == _WHOLE
        ),
        "min_time_s_per_iteration lets the clock end an iteration (set it to 0)": bool(
            config.min_time_s_per_iteration
        ),
    }
    return [reason for reason, applies in causes.items() if applies]


def limit_of_runner(runner: Any) -> str | None:
    if compat.is_new_stack(runner.config) and not hasattr(runner, "_shared_data"):
        return f"{type(runner).__name__} does not keep its episodes where RLlib's runners do"
    return envs.why_not_saveable(runner, _outside(runner))


def get_runner(runner: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"rngs": get_rngs(), "versions": _VERSIONS}
    state["limit"] = limit_of_runner(runner)
    if state["limit"] is None and (vector := envs.vector_of(runner)) is not None:
        holders = _holders(runner)
        if compat.is_new_stack(runner.config) and runner._shared_data is None:
            vars(runner).setdefault(compat.EPISODES, [])  # some releases set it at the first reset
        for holder, names in holders:
            compat.require(holder, *names)
        # One pickle, since episodes, connectors and envs refer to each other.
        flight = {
            "fields": [
                {name: getattr(holder, name) for name in names} for holder, names in holders
            ],
            "vector": {k: v for k, v in vars(vector).items() if k not in _REBUILT},
            "spaces": [space._np_random for space in envs.sampled_spaces(runner)],
            "metrics": runner.metrics.get_state(),
            "unsent": {name: modules.unsent(module) for name, module in _modules(runner).items()},
        }
        try:
            state["flight"] = pickling.dumps(flight, _outside(runner))
        except Exception as error:
            state["limit"] = f"the envs or their episodes do not pickle ({error})"
    return state


def set_runner(runner: Any, state: dict[str, Any]) -> str | None:
    """Returns why the result is not exact, if it is not."""
    limit = state["limit"]
    if "flight" in state and state["versions"] != _VERSIONS:
        limit = "the envs and episodes were pickled by another version of Python or Ray"
    elif "flight" in state:
        try:
            _land(runner, pickling.loads(state["flight"], _outside(runner)))
        except Exception as error:  # too late to undo the restore, and all else is in place
            limit = f"the saved envs do not load ({error!r})"
    if limit:
        restart_episodes(runner)
    if runner.worker_index:  # a local runner shares the Algorithm's
        set_rngs(state["rngs"])
    return limit


def restart_episodes(runner: Any) -> None:
    if compat.is_new_stack(runner.config):
        runner._needs_initial_reset = True
    elif runner.sampler is not None:
        for holder, names in _holders(runner):
            for name in set(names) & {*_LOOP_FIELDS, *_CONNECTOR_FIELDS}:
                getattr(holder, name).clear()


def _land(runner: Any, flight: dict[str, Any]) -> None:
    replaced = [env for env in envs.sub_envs(runner) if env is not envs.vector_of(runner)]
    vars(envs.vector_of(runner)).update(flight["vector"])
    envs.close(replaced)
    for (holder, _), fields in zip(_holders(runner), flight["fields"], strict=True):
        for name, value in fields.items():
            setattr(holder, name, value)
    for space, generator in zip(envs.sampled_spaces(runner), flight["spaces"], strict=False):
        space._np_random = generator
    runner.metrics.set_state(flight["metrics"])
    for name, module in _modules(runner).items():
        if weights := flight["unsent"].get(name):
            module.load_state_dict(weights, strict=False)
    if getattr(runner, "_cached_to_module", None) and runner._device.type != "cpu":
        runner._cached_to_module = to_device(runner._cached_to_module, runner._device)


def _modules(runner: Any) -> dict[str, Any]:
    return modules.by_id(getattr(runner, "module", None))


def _holders(runner: Any) -> list[tuple[Any, tuple[str, ...]]]:
    """Each object that holds a part of the episodes under way, and in which attributes."""
    if compat.is_new_stack(runner.config):
        return [(runner, _RUNNER_FIELDS)]
    sampler = runner.sampler
    found: list[tuple[Any, tuple[str, ...]]] = [
        (runner, ("env",)),
        (sampler._env_runner_obj, _LOOP_FIELDS),
        (AgentCollector, ("_next_unroll_id",)),
    ]
    if isinstance(sampler._env_runner, SamplerOutputs):
        found.append((sampler._env_runner, ("waiting",)))
    for policy_id in sorted(runner.policy_map.keys()):
        for connector in runner.policy_map[policy_id].agent_connectors.connectors:
            if names := tuple(name for name in _CONNECTOR_FIELDS if hasattr(connector, name)):
                found.append((connector, names))
    return found


def _outside(runner: Any) -> dict[str, Any]:
    """What envs and episodes may refer to, and the restoring runner has its own of."""
    found = {"runner": runner, "config": runner.config}
    if compat.is_new_stack(runner.config):
        return {**found, "module": getattr(runner, "module", None)}
    for name in ("policy_map", "callbacks", "make_sub_env_fn", "async_env"):
        found[name] = getattr(runner, name)
    found["loop"] = getattr(runner.sampler, "_env_runner_obj", None)
    for policy_id, policy in runner.policy_map.items():
        parts = [policy, policy.config, policy.view_requirements, getattr(policy, "model", None)]
        parts += policy.agent_connectors.connectors
        found.update({f"{policy_id}/{position}": part for position, part in enumerate(parts)})
    return found
