"""Who plays which agent: by a run's `policy_mapping_fn`, or by its record of that."""

import contextlib
import dataclasses
import itertools
import random
import types
from collections.abc import Callable, Hashable
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.files.records import fields_of, name_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import agents_of
from rllib_ckpt.rllib.ordering import EpisodeId
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.serving.classes import refusal
from rllib_ckpt.state.rng import rngs_preserved

# A function may draw lots, so it is asked many times for each agent.
_DRAWS = 64


def function_of(checkpoint: Checkpoint) -> Callable[..., str] | None:
    """Callable only if trusted. The old stack's worker has a later one than the config."""
    worker = fields_of(checkpoint.state.get("worker"))
    return worker.get("policy_mapping_fn") or checkpoint.config.get("policy_mapping_fn")


def episode_id(seed: int) -> EpisodeId:
    """Of a new-stack episode. Its hash, by which leagues seat players, goes by the seed alone."""
    return EpisodeId(f"{random.Random(seed).getrandbits(128):032x}")


@dataclasses.dataclass(frozen=True)
class Seating:
    """How a run seats its policies.

    Attributes:
        function: Callable only if it is trusted, and can run here.
        seats: By `str(agent)`, the policies that have played it under that function.
    """

    checkpoint: Checkpoint
    function: Any
    seats: dict[str, set[str]] = dataclasses.field(default_factory=dict)

    def policy_of(self, agent: Hashable, seed: int, episode: object = None) -> str:
        """In the real `episode` if there is one, or else in one with that seed."""
        if callable(self.function):
            with explained(f"The run's policy_mapping_fn fails for agent {agent!r}"):
                if episode is not None:
                    return self.function(agent, episode)
                return _ask(self.function, self.checkpoint.stack == "new", agent, seed)
        if len(played := self.seats.get(str(agent), set())) == 1:
            return next(iter(played))
        found = f"{sorted(played)} have played it" if played else "too few episodes are on record"
        raise self.refusal(
            f"Only the policy_mapping_fn of {self.checkpoint.folder} tells which of the policies "
            f"{sorted(self.checkpoint.modules)} plays agent {agent!r}, as {found}.",
            "policy_id (--policy) to let one policy play all agents, or opponent (--opponent) to "
            "measure one policy against another",
        )

    def sides(self, policy_id: str, agents: list[Hashable]) -> set[tuple[Hashable, ...]] | None:
        """The groups of agents that the policy plays in one episode. None if that is unknown."""
        if callable(self.function):
            is_new = self.checkpoint.stack == "new"
            with contextlib.suppress(Exception), rngs_preserved(seed=0):  # it needs a real episode
                return {
                    tuple(a for a in agents if _ask(self.function, is_new, a, seed) == policy_id)
                    for seed in range(_DRAWS)
                }
        if not all(str(agent) in self.seats for agent in agents):
            return None
        own = tuple(agent for agent in agents if policy_id in self.seats[str(agent)])
        if len(agents) == 2:
            return {(agent,) for agent in own}
        return {own} if all(len(self.seats[str(agent)]) == 1 for agent in own) else None

    def refusal(self, problem: str, or_else: str) -> Exception:
        if not self.checkpoint.folder.trusted:
            return UsageError(
                f"{problem} Pass trusted=True (--trusted) to run that code, or {or_else}."
            )
        return refusal(
            name_of(self.function), "policy_mapping_fn", self.checkpoint, f", or pass {or_else}"
        )


def modules_playing(function: object, agent: Hashable) -> set[str]:
    """By a `policy_mapping_fn` of the new stack. Empty if it cannot be asked."""
    try:
        with rngs_preserved(seed=0):
            return {_ask(function, True, agent, seed) for seed in range(_DRAWS)}
    except Exception:  # it is a record, needs a real episode, or has the old stack's signature
        return set()


def agents_mapped_by(runner: EnvRunner) -> set[tuple[object, str]]:
    """Agents with their policies, as far as the function tells outside a real episode."""
    is_new = compat.is_new_stack(runner.config)
    function = (runner.config if is_new else runner).policy_mapping_fn
    env = next(iter(runner_envs.sub_envs(runner)), None)
    agents = agents_of(getattr(env, "unwrapped", env))
    found = set()
    with rngs_preserved(), contextlib.suppress(Exception):
        function = pickler.loads(pickler.dumps(function))  # it may count its calls
        for seed, agent in itertools.product(range(_DRAWS), agents):
            with contextlib.suppress(Exception):
                found.add((agent, _ask(function, is_new, agent, seed, runner)))
    return found


def _ask(function: Any, is_new: bool, agent: Hashable, seed: int, worker: object = None) -> str:
    """Who plays `agent` in the episode with that seed."""
    if is_new:
        return function(agent, MultiAgentEpisode(episode_id(seed)))
    episode = types.SimpleNamespace(episode_id=seed, env_id=0, user_data={})
    return function(agent, episode, worker=worker)
