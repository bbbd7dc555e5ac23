"""Playing one episode, in a single-agent or a multi-agent env.

Each agent has its own `Policy`, which remembers its past.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tree
import xxhash
from gymnasium import Space

from rllib_ckpt.api import mapping
from rllib_ckpt.api.evaluating import opponents
from rllib_ckpt.api.evaluating.envs import check_actions, multi_agent_layer, space_of
from rllib_ckpt.api.evaluating.opponents import Opponent, RandomMoves, Saved, Scripted
from rllib_ckpt.api.evaluating.wrapping import Wrapping
from rllib_ckpt.api.text import warn
from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.records import name_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.serving import policy as serving
from rllib_ckpt.serving.classes import refusal
from rllib_ckpt.serving.networks import acting_ids, choose
from rllib_ckpt.serving.normalizing import pooled_normalizers
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.state.devices import Device
from rllib_ckpt.state.rng import rngs_preserved

Player = Policy | Scripted
_ALL = "__all__"
ByAgent = dict[Hashable, Any]


class Players:
    """Which policy plays which agent, in one episode at a time.

    Attributes:
        lineup: The policy of each agent that has acted so far, or None for the opponent.
        side: The agents that play against the opponent, if there is one.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        wrapping: Wrapping,
        policy_id: str | None,
        device: Device,
        opponent: Opponent | None = None,
    ) -> None:
        self.checkpoint, self.wrapping, self.device = checkpoint, wrapping, device
        is_plain = policy_id is not None or len(acting_ids(checkpoint)) == 1
        self._only = choose(checkpoint, policy_id) if is_plain else None
        self._opponent, self._sides = opponent, []
        if opponent:
            self._only = opponents.contender(checkpoint, policy_id)
            self._sides = opponents.sides_of(checkpoint, self._only, wrapping.env)
        self._built: dict[tuple[str | None, Hashable], Player] = {}
        self.begin_episode(0)

    def begin_episode(self, seed: int) -> None:
        self._seed = seed
        self.lineup: dict[Hashable, str | None] = {}
        self.side = self._sides[seed % len(self._sides)] if self._sides else None

    def of(self, agent: Hashable) -> Player:
        """The same one throughout an episode. None is the agent of a single-agent env."""
        if agent not in self.lineup:
            policy_id = None
            if self.side is None or agent in self.side:
                policy_id = choose(self.checkpoint, self._only or self._mapped(agent))
            if (policy_id, agent) not in self._built:
                self._built[policy_id, agent] = self._build(policy_id, agent)
            player = self._built[policy_id, agent]
            if any(player is self._built[who, other] for other, who in self.lineup.items()):
                raise UsageError(
                    "A loaded policy remembers one agent's past, and this opponent has to play "
                    "several. Give it as PATH or PATH:ID instead."
                )
            player.reset()
            for space in _sampled_spaces(player):
                space.seed(self._seed * 1000 + len(self.lineup))
            self.lineup[agent] = policy_id
        return self._built[self.lineup[agent], agent]

    def act(self, agent: Hashable, obs: Any, explore: bool, reward: float) -> Any:
        player = self.of(agent)
        if agent is None:
            return player.act(obs, explore, reward=reward)
        # The agents' spaces may differ, and a network knows only its own.
        with explained(f"{self.lineup[agent] or 'The opponent'} cannot play agent {agent!r}"):
            return player.act(obs, explore, reward=reward)

    def _build(self, policy_id: str | None, agent: Hashable) -> Player:
        if policy_id is not None:
            return self._load(Saved(self.checkpoint, policy_id), agent)
        assert self._opponent and self._only
        player, env = self._opponent.player, self.wrapping.env
        if player is None:
            space = space_of(env, agent, "action")
            ours = self.checkpoint.modules[self._only].action_space
            return RandomMoves(ours if space is None else space)
        if isinstance(player, Policy):
            check_actions(env, agent, player.action_space)
            return player
        return self._load(player, agent) if isinstance(player, Saved) else Scripted(player)

    def _load(self, saved: Saved, agent: Hashable) -> Policy:
        checkpoint, missing = saved.checkpoint, self.wrapping.missing
        pipeline = checkpoint.env_to_module
        known = getattr(pipeline.observation_space, "spaces", ()) if pipeline else ()
        is_known = agent is not None and agent in known
        actor = serving.build_actor(
            checkpoint, saved.policy_id, agent if is_known else None, self.device
        )
        check_actions(self.wrapping.env, agent, actor.action_space)
        if missing and checkpoint is not self.checkpoint:
            missing = pooled_normalizers(checkpoint)
        return Policy(serving.normalized(checkpoint, actor, missing))

    def _mapped(self, agent: Hashable) -> str | None:
        checkpoint = self.checkpoint
        if agent is None:
            return None
        function = mapping.function_of(checkpoint)
        if callable(function):
            return mapping.ask(checkpoint, function, agent, self._seed)
        if checkpoint.folder.trusted:
            raise refusal(name_of(function), "policy_mapping_fn", checkpoint)
        if agent in checkpoint.modules:
            warn(
                "Each agent is assumed to be played by the policy of its name. To ask the run's "
                "policy_mapping_fn instead, pass trusted=True (--trusted)."
            )
            return str(agent)
        raise UsageError(
            f"{checkpoint.folder} holds the policies {sorted(checkpoint.modules)}, and only its "
            "policy_mapping_fn tells which plays which agent. Pass trusted=True (--trusted) to run "
            "that code, policy_id (--policy) to let one policy play all agents, or opponent "
            "(--opponent) to measure one policy against another."
        )


def _sampled_spaces(player: Player) -> list[Space]:
    """A random opponent draws from its action space, which has a generator of its own."""
    if isinstance(player, Scripted):
        return [player.space] if isinstance(player, RandomMoves) else []
    actor: Any = getattr(player._actor, "inner", player._actor)
    owner = actor.module if hasattr(actor, "module") else actor.policy
    found = [getattr(owner, name, None) for name in ("action_space", "action_space_for_sampling")]
    return [space for space in found if isinstance(space, Space)]


@dataclasses.dataclass
class Episode:
    returns: dict[Hashable, float]  # by agent, which is None in a single-agent env
    length: int = 0
    lineup: dict[Hashable, str | None] = dataclasses.field(default_factory=dict)
    side: tuple[Hashable, ...] | None = None  # the agents that faced the opponent
    course: bytes = b""  # with several agents, a digest of all that they saw and did

    @property
    def total(self) -> float:
        return float(sum(r for a, r in self.returns.items() if not self.side or a in self.side))

    @property
    def lead(self) -> float:
        """Of the side's best agent over the opponent's best."""
        side = self.side or ()
        returns = {**dict.fromkeys(self.lineup, 0.0), **self.returns}
        ours = max((r for agent, r in returns.items() if agent in side), default=0.0)
        return ours - max((r for agent, r in returns.items() if agent not in side), default=0.0)


def play(
    wrapping: Wrapping,
    players: Players,
    seed: int,
    explore: bool,
    max_steps: int | None,
    show: Callable[[], None],
) -> Episode:
    """`show` is called for each state of the env. The process's generators stay as they were."""
    env, is_multi = wrapping.env, multi_agent_layer(wrapping.env) is not None
    episode = Episode(collections.defaultdict(float))
    players.begin_episode(seed)
    course = xxhash.xxh3_64()
    with rngs_preserved(seed), wrapping.episode():
        first, _ = env.reset(seed=seed)
        observations: ByAgent = first if is_multi else {None: first}
        earned: dict[Hashable, float] = {}  # by each agent since it has last acted
        is_over = False
        show()
        while not is_over and episode.length != max_steps:
            actions = {
                agent: players.act(agent, obs, explore, earned.pop(agent, 0.0))
                for agent, obs in observations.items()
            }
            if is_multi:
                for leaf in tree.flatten([*observations.values(), *actions.values()]):
                    course.update(np.asarray(leaf).tobytes())
            observations, rewards, is_over = (_step_all if is_multi else _step_one)(env, actions)
            for agent, reward in rewards.items():
                earned[agent] = earned.get(agent, 0.0) + _number(reward)
                episode.returns[agent] += wrapping.tap.reward if wrapping.tap else _number(reward)
            episode.length += 1
            show()
    episode.lineup, episode.side, episode.course = players.lineup, players.side, course.digest()
    return episode


def _step_one(env: Env, actions: ByAgent) -> tuple[ByAgent, ByAgent, bool]:
    obs, reward, terminated, truncated, _ = env.step(actions[None])
    return {None: obs}, {None: reward}, bool(terminated or truncated)


def _step_all(env: Env, actions: ByAgent) -> tuple[ByAgent, ByAgent, bool]:
    observations, rewards, terminated, truncated, _ = env.step(actions)
    going = {
        agent: obs
        for agent, obs in observations.items()
        if not terminated.get(agent) and not truncated.get(agent)
    }
    return going, rewards, bool(terminated.get(_ALL) or truncated.get(_ALL))


def _number(reward: Any) -> float:
    return float(np.asarray(reward).item())
