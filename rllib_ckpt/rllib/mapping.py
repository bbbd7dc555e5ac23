"""The function that maps agents to modules: asking, saving, restoring and watching it.

A league's function often refers to the callback that made it, and reads and changes its state.
It is restored with the live callback if that state comes back too, and otherwise with a copy.
"""

import contextlib
import dataclasses
import random
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt import schema
from rllib_ckpt.rllib import settings
from rllib_ckpt.rllib.classes import combined
from rllib_ckpt.rllib.ordering import EpisodeId
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.user_state import baseline, scopes
from rllib_ckpt.state import attributes, bytecode
from rllib_ckpt.state.origins import is_a
from rllib_ckpt.state.rng import rngs_preserved

Seats = dict[Hashable, str]  # who plays each agent in one episode

_DRAWS = 64  # a function may draw lots, so it is asked many times for each agent


def ask(function: Any, agent: Hashable, seed: int, stack: str, worker: object = None) -> str:
    """Returns who plays the agent in a made-up episode, by a call in the manner of that stack."""
    if stack == "new":
        return function(agent, MultiAgentEpisode(episode_id(seed)))
    episode = types.SimpleNamespace(episode_id=seed, env_id=0, user_data={})
    return function(agent, episode, worker=worker)


def episode_id(seed: int) -> EpisodeId:
    """Returns a new-stack id whose hash, by which leagues seat players, goes by the seed alone."""
    return EpisodeId(f"{random.Random(seed).getrandbits(128):032x}")


def draws(
    function: object, agents: Sequence[Hashable], stack: str, worker: object = None
) -> list[Seats]:
    """Returns the seats of many episodes, and leaves the process's generators as they were.

    An agent is missing where the function fails. It may be a mere record, need a real episode, or
    have the other stack's signature.
    """
    found: list[Seats] = [{} for _ in range(_DRAWS)]
    with rngs_preserved(seed=0):
        for seed, seats in enumerate(found if callable(function) else ()):
            for agent in agents:
                with contextlib.suppress(Exception):
                    seats[agent] = ask(function, agent, seed, stack, worker)
    return found


def draws_in(runner: EnvRunner, agents: Sequence[Hashable]) -> list[Seats]:
    """Returns the `draws` of a copy of the runner's function, since it may count its calls."""
    with rngs_preserved():
        function = pickler.loads(pickler.dumps(live_function(runner)))
    return draws(function, agents, "old" if _has_own_function(runner) else "new", runner)


def modules_playing(function: object, agent: Hashable) -> set[str]:
    """Returns all that a new-stack function gives the agent, or nothing if it ever fails."""
    found = draws(function, [agent], "new")
    return {seats[agent] for seats in found} if all(found) else set()


def live_function(holder: Algorithm | EnvRunner) -> Callable[..., str]:
    return (holder if _has_own_function(holder) else holder.config).policy_mapping_fn


def _has_own_function(holder: Algorithm | EnvRunner) -> bool:
    """Tells whether it is a worker of the old stack. All others go by their config's function."""
    return hasattr(holder, "set_policy_mapping_fn")


def of_function(function: Callable[..., str]) -> schema.Mapping:
    described = settings.describe(function, objects=True)
    return {"described": described, "pickled": pickler.dumps(function)}


def capture(holder: Algorithm | EnvRunner) -> schema.Mapping:
    function, links = live_function(holder), _links(holder)
    saved = of_function(function)
    described = _described(function, links)
    if described == saved["described"] or not scopes.saves_unlisted(holder.config):
        return saved
    # It needs a copy of a callback if it names an attribute that the live one does not get back.
    excluded = {name for each in links.values() for name in attributes.excluded(each)}
    if excluded.isdisjoint(bytecode.names_in(function)):
        saved["described"], saved["linked"] = described, relinking.dumps(function, links)
    return saved


def restore(holder: Algorithm | EnvRunner, saved: schema.Mapping | None) -> None:
    """Keeps an equal function, since a copy would be cut off from the variables it reads."""
    if saved is None:
        return
    links = _links(holder) if "linked" in saved else {}
    if settings.is_same(saved["described"], _described(live_function(holder), links)):
        return
    algorithm = _algorithm_of(holder)
    is_rollback = algorithm is not None and compat.is_inside(algorithm, "train")
    if is_rollback or not scopes.saves_unlisted(holder.config):  # the callbacks stay as they are
        links = {}
    try:
        function = relinking.loads(saved.get("linked", saved["pickled"]), links, links.values())
    except relinking.MissingLink:  # also in a remote runner, which has had a copy all along
        function = pickler.loads(saved["pickled"])
    if not can_run(holder, function, "policy_mapping_fn"):
        return
    if _has_own_function(holder):
        holder.set_policy_mapping_fn(function)
    else:
        holder.config["policy_mapping_fn"] = function


def can_run(holder: object, saved: object, setting: str) -> bool:
    """Tells whether the saved value runs in this Python, and warns if the live one has to stay."""
    if function := pickler.foreign_in(saved):
        baseline.of(holder).warn(
            f"The config's {setting} is used, since the saved one needs {function}."
        )
    return function is None


def introduce(algorithm: Algorithm, runner: EnvRunner) -> None:
    """Makes the Algorithm known to its local runner, whose function may refer to its callbacks."""
    runner._ckpt_algorithm = weakref.ref(algorithm)


def links_with_function(runner: EnvRunner) -> dict[str, object]:
    """Returns the links for episodes under way, each of which holds the function it began with."""
    return {**_links(runner), "mapping": live_function(runner)}


def _links(holder: Algorithm | EnvRunner) -> dict[str, object]:
    if isinstance(holder, Algorithm):
        return scopes.by_class("algorithm/callbacks", scopes.callbacks_of(holder))
    algorithm = _algorithm_of(holder)
    shared = {} if algorithm is None else _links(algorithm)
    return shared | scopes.by_class("callbacks", scopes.callbacks_of(holder))


def _algorithm_of(holder: Algorithm | EnvRunner) -> Algorithm | None:
    found = vars(holder).get("_ckpt_algorithm", lambda: holder)()
    return found if isinstance(found, Algorithm) else None


def _described(function: Callable[..., str], links: relinking.Links) -> object:
    return settings.describe(function, objects=True, names=relinking.names_of(links))


# What only sampling shows: who plays each agent, and the order of the keys in what that one sees.
# Readers need both. The function is not asked, since a call may change what it does next.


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
    if is_a(runner, "MultiAgentEnvRunner"):
        runner._callbacks.insert(0, _Episodes())


def watch_loop(worker: EnvRunner) -> None:
    if loop := getattr(worker.sampler, "_env_runner_obj", None):
        loop.__class__ = combined(type(loop).__name__, _Loop, type(loop))


def capture_seen(runner: EnvRunner, saved: schema.Runner) -> None:
    seen, seats = _seen_by(runner), dict[str, list[str]]()
    for agent, policy_id in sorted({(str(a), str(p)) for a, p in seen.seats}):
        seats.setdefault(agent, []).append(policy_id)
    orders = {str(key): key_order(obs) for key, obs in seen.observations.items()}
    if seats:
        saved["seats"], saved["seated"] = seats, min(seen.episodes, 100)
    if orders := {key: order for key, order in (seen.key_order | orders).items() if order}:
        saved["key_order"] = dict(sorted(orders.items()))


def restore_seen(runner: EnvRunner, saved: schema.Runner, with_seats: bool) -> None:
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
    if seen.function is not (function := live_function(runner)):
        seen.function, seen.seats, seen.episodes = function, set(), 0
    return seen
