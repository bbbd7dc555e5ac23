"""Who plays the agents of an episode: the policy, and perhaps an opponent on the other side.

A side is one agent, or a team.
"""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.evaluation.envs import check_actions, multi_agent_layer, space_of
from rllib_ckpt.evaluation.wrapping import Wrapping
from rllib_ckpt.rllib.envs.nesting import Env, agents_of
from rllib_ckpt.serving import exported
from rllib_ckpt.serving.observations import ByAgent, Step, choices, flat_size
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.storage.location import CheckpointPath

RANDOM = "random"
Side = tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True)
class Opponent:
    name: str
    player: Any  # a `Policy`, a function, a `FileActor`, a checkpoint's `Saved`, or None for random


OpponentChoice = CheckpointPath | Policy | Callable[[Any], Any] | Opponent


class Scripted:
    """A function from an observation to an action, in a `Policy`'s place."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def act(self, obs: Any, explore: bool, reward: float, info: Any = None) -> Any:
        return self._function(obs)

    def reset(self) -> None:
        """Does nothing, as it has no past that we know of."""


class RandomMoves(Scripted):
    """Moves at random, and legally if the observation has a mask, so as not to forfeit the game."""

    def __init__(self, space: Space) -> None:
        super().__init__(self._draw)
        self.space = copy.deepcopy(space)  # the env's generator stays its own

    def _draw(self, obs: Any) -> Any:
        space = self.space
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return space.sample()
        sizes = choices(space)
        named = obs.items() if isinstance(obs, Mapping) else ()
        masks = [v for k, v in named if "mask" in str(k) and np.size(v) == sizes.sum()]
        if not masks:
            return space.sample()
        parts = np.split((np.ravel(masks[0]) > 0).astype(np.int8), np.cumsum(sizes)[:-1])
        if isinstance(space, spaces.Discrete):
            return space.sample(parts[0])
        return space.sample(tuple(parts))


Player = Policy | Scripted


class Players:
    """Lets each agent act with a player of its own, in one episode at a time.

    A file plays every agent that the opponent does not. A checkpoint has its own subclass.

    Attributes:
        lineup: The policy of each agent that has acted so far, or None for the opponent.
        side: The agents that play against the opponent, if there is one.
    """

    def __init__(
        self, wrapping: Wrapping, own: Any, opponent: Opponent | None, sides: list[Side]
    ) -> None:
        """Takes as `own` the measured policy's `FileActor`, or else what has its `action_space`."""
        self.wrapping, self.opponent, self._sides, self._own = wrapping, opponent, sides, own
        self._built: dict[tuple[str | None, Hashable], Player] = {}
        self._proposed: dict[bool, ByAgent] = {}  # of a side that acts jointly, by `_is_rival`
        self.begin_episode(0)

    def begin_episode(self, seed: int) -> None:
        self._seed, self._has_begun = seed, False
        self._earned: dict[Hashable, float] = {}  # by each agent since it has last acted
        self._seated: dict[Hashable, Player] = {}
        self.lineup: dict[Hashable, str | None] = {}
        self.side = self._sides[seed % len(self._sides)] if self._sides else None

    def act_all(self, step: Step, explore: bool) -> ByAgent:
        """Returns the action of each agent whose turn it is after `step`."""
        self._infos, self._has_begun, actions = step.infos, True, {}
        for agent, obs in step.observations.items():
            if step.terminateds.get(agent) or step.truncateds.get(agent):
                continue
            if (proposed := self._proposed.get(self._is_rival(agent))) is None:
                actions[agent] = self.act(agent, obs, explore, self._earned.pop(agent, 0.0))
            elif agent in proposed:
                actions[agent] = proposed[agent]
        return actions

    def observe(self, actions: ByAgent, step: Step, explore: bool) -> None:
        for agent, reward in step.rewards.items():
            self._earned[agent] = self._earned.get(agent, 0.0) + number(reward)
        if getattr(self.wrapping.env, "has_new_life", False) is True:  # see `atari.WholeGames`
            self.of(None).reset()

    def of(self, agent: Hashable) -> Player:
        """Returns an agent's player in this episode. None is the agent of a single-agent env."""
        if agent not in self._seated:
            policy_id = None if self._is_rival(agent) else self._policy_of(agent)
            if (policy_id, agent) not in self._built:
                self._built[policy_id, agent] = self._build(policy_id, agent)
            player = self._built[policy_id, agent]
            if any(player is other for other in self._seated.values()):
                raise UsageError(
                    "A loaded policy remembers one agent's past, and this opponent has to play "
                    "several. Give it as PATH or PATH:ID instead."
                )
            player.reset()
            self._seed_spaces(getattr(getattr(player, "_actor", None), "acting", player))
            self._seated[agent], self.lineup[agent] = player, policy_id
        return self._seated[agent]

    def act(self, agent: Hashable, obs: Any, explore: bool, reward: float) -> Any:
        player, info = self.of(agent), self._infos.get(agent)
        info = info if isinstance(info, dict) else {}
        if agent is None:
            return player.act(obs, explore, reward=reward, info=info)
        # The agents' spaces may differ, and a network knows only its own.
        with explained(f"{self.lineup[agent] or 'The opponent'} cannot play agent {agent!r}"):
            return player.act(obs, explore, reward=reward, info=info)

    def _is_rival(self, agent: Hashable) -> bool:
        return self.side is not None and agent not in self.side

    def _seed_spaces(self, owner: object) -> None:
        """Seeds the action space from which a random player draws."""
        for name in ("action_space", "action_space_for_sampling", "space"):
            if isinstance(space := getattr(owner, name, None), Space):
                space.seed(self._seed * 1000 + len(self.lineup))

    def _policy_of(self, agent: Hashable) -> str:
        return self._own.source["policy_id"]

    def _load(self, policy_id: str | None, agent: Hashable) -> Player:
        """Returns a player of that policy, or for None of the opponent's."""
        actor = self.opponent.player if self.opponent and not policy_id else self._own
        try:
            check_actions(self.wrapping.env, agent, actor.action_space)
        except UsageError:
            had = actor.about["task"]["agents"]  # None if its run had no other policy
            if had is None or agent is None or str(agent) in had or self.opponent:
                raise
            raise UsageError(
                f"{actor.source['path']} is one of several policies, and agent {agent!r} takes "
                f"other actions than its {actor.action_space}. Give that agent a player as "
                "opponent=... (--opponent), such as random or another file."
            ) from None
        if (only := actor.about["task"]["only"]) and str(agent) not in only:
            raise UsageError(
                f"{actor.source['path']} has the filter of agent {', '.join(only)}, and agent "
                f"{agent!r} had another. Let it play its own side (--side) against an opponent."
            )
        return Policy(actor.another())

    def _build(self, policy_id: str | None, agent: Hashable) -> Player:
        if policy_id is not None or not self.opponent:
            return self._load(policy_id, agent)
        player, env = self.opponent.player, self.wrapping.env
        if player is None:
            space = space_of(env, agent, "action")
            return RandomMoves(self._own.action_space if space is None else space)
        if isinstance(player, Policy):
            check_actions(env, agent, player.action_space)
            return player
        return Scripted(player) if callable(player) else self._load(None, agent)


def ready_made(given: OpponentChoice, trusted: bool) -> Opponent | None:
    """Returns the opponent, unless it is in a checkpoint."""
    if isinstance(given, Opponent):
        return given
    if isinstance(given, Policy):
        return Opponent("the given policy", given)
    if callable(given):
        return Opponent(getattr(given, "__name__", type(given).__name__), given)
    if exported.is_export(given):
        return Opponent(str(given), exported.load(given, trusted, "cpu"))
    return Opponent("random moves", None) if given == RANDOM else None


def seats_in(env: Env) -> list[Hashable]:
    # RLlib's PettingZoo wrappers have a set's order.
    agents = sorted(agents_of(multi_agent_layer(env)), key=str)
    if len(agents) < 2:
        raise UsageError(
            "An opponent needs a multi-agent env with at least two `possible_agents`, and this one "
            f"has {agents or 'none'}."
        )
    return agents


def named_side(agents: list[Hashable], given: Iterable[Hashable]) -> Side:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names = set(map(str, given if is_several else [given]))
    named = tuple(agent for agent in agents if str(agent) in names)
    if len(named) == len(names) and 0 < len(named) < len(agents):
        return named
    raise UsageError(f"side (--side) must be some of the agents {agents}, not {sorted(names)}.")


def best_fitting(env: Env, agents: list[Hashable], policy: Any) -> Side:
    fits, observations, actions = {}, policy.observation_space, policy.action_space
    for agent in agents:  # the actions count first, as a connector may resize the observations
        size = flat_size(space_of(env, agent, "observation"))
        fits[agent] = space_of(env, agent, "action") == actions, size == flat_size(observations)
    return tuple(agent for agent in agents if fits[agent] == max(fits.values()))


def number(reward: Any) -> float:
    return float(np.asarray(reward).item())
