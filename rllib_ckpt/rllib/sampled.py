"""What only sampling shows: which policy plays which agent, and the order of a Dict's keys.

Readers need both. The mapping function is not asked, since a call may change what it does next.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

from rllib_ckpt import schema
from rllib_ckpt.rllib import mapping
from rllib_ckpt.rllib.classes import combined
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import EnvRunner


@dataclasses.dataclass
class _Seen:
    function: object = None  # the mapping function that `seats` are of
    seats: set[tuple[Any, str]] = dataclasses.field(default_factory=set)
    episodes: int = 0  # that `seats` are of
    observations: dict[str, Any] = dataclasses.field(default_factory=dict)  # each policy's last
    key_order: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # as restored


class _Episodes(RLlibCallback):
    def on_sample_end(self, *, env_runner: EnvRunner, samples: Any, **kwargs: object) -> None:
        seen = _seen_by(env_runner)
        for episode in samples:
            if episode.agent_to_module_mapping_fn is seen.function:
                seen.seats.update((a, e.module_id) for a, e in episode.agent_episodes.items())
                seen.episodes += episode.env_t_started == 0


class _Loop:
    """A mixin for the old stack's sampling loop, where no callback sees the env's observations."""

    _worker: EnvRunner
    _active_episodes: dict[Any, Any]

    def _process_observations(self, unfiltered_obs: Any, **kwargs: Any) -> Any:
        result = super()._process_observations(unfiltered_obs, **kwargs)  # type: ignore[misc]
        seen, begun = _seen_by(self._worker), set()
        for policy_id, items in result[1].items():
            for item in items:
                episode = self._active_episodes.get(item.env_id)
                if episode is not None and episode.policy_mapping_fn is seen.function:
                    seen.seats.add((item.agent_id, policy_id))
                    if episode.length == 0:
                        begun.add(item.env_id)
                by_agent = unfiltered_obs.get(item.env_id)  # or the error of an env that failed
                if isinstance(by_agent, dict) and item.agent_id in by_agent:
                    seen.observations[policy_id] = by_agent[item.agent_id]
        seen.episodes += len(begun)
        return result


def watch_episodes(runner: EnvRunner) -> None:
    if compat.is_a(runner, "MultiAgentEnvRunner"):
        runner._callbacks.insert(0, _Episodes())


def watch_loop(worker: EnvRunner) -> None:
    if loop := getattr(worker.sampler, "_env_runner_obj", None):
        loop.__class__ = combined(type(loop).__name__, _Loop, type(loop))


def capture(runner: EnvRunner, saved: schema.Runner) -> None:
    seen, seats = _seen_by(runner), dict[str, list[str]]()
    for agent, policy_id in sorted({(str(a), str(p)) for a, p in seen.seats}):
        seats.setdefault(agent, []).append(policy_id)
    orders = {str(key): key_order(obs) for key, obs in seen.observations.items()}
    if seats:
        saved["seats"], saved["seated"] = seats, min(seen.episodes, 100)
    if orders := {key: order for key, order in (seen.key_order | orders).items() if order}:
        saved["key_order"] = dict(sorted(orders.items()))


def restore(runner: EnvRunner, saved: schema.Runner, with_seats: bool) -> None:
    """Puts back what was seen. The mapping function has to be restored first."""
    seen, seats = _seen_by(runner), saved.get("seats", {}) if with_seats else {}
    seen.seats = {(agent, each) for agent, policies in seats.items() for each in policies}
    seen.episodes = saved.get("seated", 0) if with_seats else 0
    seen.observations, seen.key_order = {}, dict(saved.get("key_order", {}))


def key_order(obs: object) -> list[str]:
    """Returns the dotted names of its keys, in the order in which the old stack joins the values.

    That is an OrderedDict's own order, and the sorted one for any other dict.
    """
    names: list[str] = []
    if isinstance(obs, Mapping):
        for key in obs if isinstance(obs, OrderedDict) else sorted(obs):
            names += [str(key), *(f"{key}.{inner}" for inner in key_order(obs[key]))]
    elif isinstance(obs, tuple | list):
        names += [name for item in obs for name in key_order(item)]
    return list(dict.fromkeys(names))


def _seen_by(runner: EnvRunner) -> _Seen:
    if (seen := vars(runner).get("_ckpt_seen")) is None:
        seen = runner._ckpt_seen = _Seen()
    if seen.function is not (function := mapping.live_function(runner)):
        seen.function, seen.seats, seen.episodes = function, set(), 0
    return seen
