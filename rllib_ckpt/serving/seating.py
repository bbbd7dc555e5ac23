"""Who plays which agent: by a run's `policy_mapping_fn`, or by its record of that."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.files.records import fields_of, name_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib import mapping
from rllib_ckpt.rllib.envs.nesting import agents_of
from rllib_ckpt.rllib.ray_types import EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.serving.stock_classes import refusal


def function_of(checkpoint: Checkpoint) -> Callable[..., str] | None:
    """Returns the run's function, which is callable only if it is trusted."""
    # The old stack's worker has a later one than the config.
    worker = fields_of(checkpoint.state.get("worker"))
    return worker.get("policy_mapping_fn") or checkpoint.config.get("policy_mapping_fn")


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
        """Returns who plays the agent in the real `episode`, or else in one with that seed."""
        if callable(self.function):
            with explained(f"The run's policy_mapping_fn fails for agent {agent!r}"):
                if episode is not None:
                    return self.function(agent, episode)
                return mapping.ask(self.function, agent, seed, self.checkpoint.stack)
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
        """Returns the groups of agents that the policy plays in one episode, or None if unknown."""
        draws = mapping.draws(self.function, agents, self.checkpoint.stack)
        if callable(self.function) and all(seats.keys() == set(agents) for seats in draws):
            return {tuple(a for a in agents if seats[a] == policy_id) for seats in draws}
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


def agents_mapped_by(runner: EnvRunner) -> set[tuple[object, str]]:
    """Returns agents with their policies, as far as the function tells outside a real episode."""
    env = next(iter(runner_envs.sub_envs(runner)), None)
    agents = agents_of(getattr(env, "unwrapped", env))
    with contextlib.suppress(Exception):
        return {pair for seats in mapping.draws_in(runner, agents) for pair in seats.items()}
    return set()  # the function does not pickle
