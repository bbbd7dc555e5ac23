"""Playing one episode, in a single-agent or a multi-agent env.

The agents of a new-stack run act together, through a `JointActor`. Any other agent has its own
`Policy`, which remembers its past.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import tree
import xxhash
from gymnasium import Space

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.evaluation import opponents
from rllib_ckpt.evaluation.env_state import Wrapping
from rllib_ckpt.evaluation.envs import check_actions, multi_agent_layer, space_of
from rllib_ckpt.evaluation.opponents import Opponent, RandomMoves, Saved, Scripted
from rllib_ckpt.evaluation.task import Evaluated
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import Env, agents_of
from rllib_ckpt.rllib.mapping import episode_id
from rllib_ckpt.serving.opening import Seating, choose, function_of, trained_ids
from rllib_ckpt.serving.policy import Policy, build_actor, normalized
from rllib_ckpt.serving.stacks.new_acting import (
    ByAgent,
    JointActor,
    Step,
    agents_known_to,
    has_users_connectors,
)
from rllib_ckpt.state.devices import Device
from rllib_ckpt.state.rng import rngs_preserved

Player = Policy | Scripted
_ALL = "__all__"


class Players:
    """Decides which policy plays which agent, in one episode at a time.

    Attributes:
        lineup: The policy of each agent that has acted so far, or None for the opponent.
        side: The agents that play against the opponent, if there is one.
    """

    def __init__(
        self,
        run: Evaluated | Checkpoint,
        wrapping: Wrapping,
        policy_id: str | None,
        device: Device,
        opponent: Opponent | None = None,
        side: Iterable[Hashable] | None = None,
    ) -> None:
        """Lets a bare checkpoint play as in training, each agent with a `Policy` of its own."""
        is_bare = not isinstance(run, Evaluated)
        if not isinstance(run, Evaluated):
            run = Evaluated(run, Seating(run, function_of(run)))
        self._run, self.checkpoint = run, run.checkpoint
        self.wrapping, self.device = wrapping, device
        only = opponents.only_policy(self.checkpoint) if policy_id is None else policy_id
        self._only = None if only is None else choose(self.checkpoint, only)
        self._opponent, self._sides = opponent, []
        if opponent:
            if policy_id is None and len(trained := trained_ids(self.checkpoint)) == 1:
                policy_id = trained[0]  # in self-play, that is the one to measure
            self._only = choose(self.checkpoint, policy_id)
            self._sides = opponents.sides_of(run, self._only, wrapping.env, side)
        self._built: dict[tuple[str | None, Hashable], Player] = {}
        # By whether it plays for the opponent.
        self._joint: dict[bool, tuple[Evaluated, JointActor]] = {}
        rival = opponent.player if opponent else None
        runs = {False: run, True: rival.run if isinstance(rival, Saved) else None}
        for is_rival, each in runs.items():
            if each and not is_bare and self._acts_jointly(each):
                self._joint[is_rival] = each, JointActor(each.checkpoint, device)
        self.begin_episode(0)

    def begin_episode(self, seed: int) -> None:
        self._seed, self._has_begun = seed, False
        self._earned: dict[Hashable, float] = {}  # by each agent since it has last acted
        self._seated: dict[Hashable, Player] = {}
        self.lineup: dict[Hashable, str | None] = {}
        self.side = self._sides[seed % len(self._sides)] if self._sides else None

    def act_all(self, step: Step, explore: bool) -> ByAgent:
        """Returns the action of each agent whose turn it is after `step`."""
        self._infos, self._proposed = step.infos, {}
        for is_rival, (run, actor) in self._joint.items():
            with explained(f"The policies of {run.checkpoint.folder} cannot play this env"):
                if not self._has_begun:
                    seat = functools.partial(self._seat_jointly, is_rival)
                    actor.begin(episode_id(self._seed), step, seat)
                self._proposed[is_rival] = actor.act(explore)
        self._has_begun, actions = True, {}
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
            self._earned[agent] = self._earned.get(agent, 0.0) + _number(reward)
        for is_rival, (run, actor) in self._joint.items():
            others = {a: each for a, each in actions.items() if self._is_rival(a) != is_rival}
            with explained(f"The policies of {run.checkpoint.folder} cannot play this env"):
                actor.observe(step, others, explore)
        if getattr(self.wrapping.env, "has_new_life", False) is True:  # see `envs.WholeGames`
            self.of(None).reset()

    def of(self, agent: Hashable) -> Player:
        """Returns an agent's player in this episode. None is the agent of a single-agent env."""
        if agent not in self._seated:
            policy_id = None
            if not self._is_rival(agent):
                policy_id = self._only
                if not policy_id and agent is not None:
                    policy_id = self._run.seating.policy_of(agent, self._seed)
                policy_id = choose(self.checkpoint, policy_id)
            if (policy_id, agent) not in self._built:
                self._built[policy_id, agent] = self._build(policy_id, agent)
            player = self._built[policy_id, agent]
            if any(player is other for other in self._seated.values()):
                raise UsageError(
                    "A loaded policy remembers one agent's past, and this opponent has to play "
                    "several. Give it as PATH or PATH:ID instead."
                )
            player.reset()
            self._seed_spaces(player if isinstance(player, Scripted) else player._actor.acting)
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

    def _acts_jointly(self, run: Evaluated) -> bool:
        """Tells whether the run's agents act together.

        Against an opponent they do so only for the user's connectors, as it needs stand-ins.
        """
        layer, known = multi_agent_layer(self.wrapping.env), agents_known_to(run.checkpoint)
        knows_all = layer is not None and known and known >= set(agents_of(layer))
        if not knows_all or self.wrapping.missing:
            return False
        return self._opponent is None or has_users_connectors(run.checkpoint)

    def _seat_jointly(self, is_rival: bool, agent: Hashable, episode: object) -> str:
        """Chooses an agent's module. One of the other side gets its usual one, and is overruled."""
        run, actor = self._joint[is_rival]
        is_own = self._is_rival(agent) == is_rival
        player = self._opponent.player if self._opponent else None
        policy_id = player.policy_id if is_rival and isinstance(player, Saved) else self._only
        if not is_own and isinstance(player, Saved) and player.run is self._run:
            policy_id = self._only if is_rival else player.policy_id
        elif policy_id is None or (not is_own and len(run.checkpoint.modules) > 1):
            policy_id = run.seating.policy_of(agent, self._seed, episode)
        policy_id = choose(run.checkpoint, policy_id)
        if is_own:
            check_actions(self.wrapping.env, agent, actor.action_spaces[agent])
            check_actions(self.wrapping.env, agent, run.checkpoint.modules[policy_id].action_space)
            self.lineup[agent] = None if is_rival else policy_id
        self._seed_spaces(actor.module(policy_id))
        return policy_id

    def _seed_spaces(self, owner: object) -> None:
        """Seeds the action space from which a random player draws."""
        for name in ("action_space", "action_space_for_sampling", "space"):
            if isinstance(space := getattr(owner, name, None), Space):
                space.seed(self._seed * 1000 + len(self.lineup))

    def _build(self, policy_id: str | None, agent: Hashable) -> Player:
        if policy_id is not None:
            return self._load(Saved(self._run, policy_id), agent)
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
        checkpoint, missing = saved.run.checkpoint, self.wrapping.missing
        is_known = agent in agents_known_to(checkpoint)
        actor = build_actor(checkpoint, saved.policy_id, agent if is_known else None, self.device)
        check_actions(self.wrapping.env, agent, actor.action_space)
        if missing and saved.run is not self._run:
            missing = checkpoint.normalizers()
        return Policy(normalized(checkpoint, actor, missing))


@dataclasses.dataclass
class Episode:
    returns: dict[Hashable, float]  # by agent, which is None in a single-agent env
    length: int = 0
    lineup: dict[Hashable, str | None] = dataclasses.field(default_factory=dict)
    side: tuple[Hashable, ...] | None = None  # the agents that faced the opponent
    actions: list[ByAgent] = dataclasses.field(default_factory=list)  # if they were asked for
    course: bytes = b""  # with several agents, a digest of all that they saw and did

    @property
    def total(self) -> float:
        return float(sum(r for a, r in self.returns.items() if not self.side or a in self.side))

    @property
    def lead(self) -> float:
        """The lead of the side's best agent over the opponent's best."""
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
    keeps_actions: bool = False,
) -> Episode:
    """Plays an episode, and calls `show` for each state. The process's generators stay the same."""
    env, is_multi = wrapping.env, multi_agent_layer(wrapping.env) is not None
    episode = Episode(collections.defaultdict(float))
    players.begin_episode(seed)
    course = xxhash.xxh3_64()
    with rngs_preserved(seed), wrapping.episode():
        first, info = env.reset(seed=seed)
        step = (
            Step(copy.deepcopy(first), {}, {}, {}, info)
            if is_multi
            else Step({None: first}, {}, {}, {}, {None: info})
        )
        show()
        while not _is_over(step) and episode.length != max_steps:
            actions = players.act_all(step, explore)
            if keeps_actions:
                episode.actions.append(copy.deepcopy(actions))
            if is_multi:
                for leaf in tree.flatten([*step.observations.values(), *actions.values()]):
                    course.update(np.asarray(leaf).tobytes())
            step = _step(env, actions)
            for agent, reward in step.rewards.items():
                episode.returns[agent] += wrapping.tap.reward if wrapping.tap else _number(reward)
            players.observe(actions, step, explore)
            episode.length += 1
            show()
    episode.lineup, episode.side, episode.course = players.lineup, players.side, course.digest()
    return episode


def rewards_of(wrapping: Wrapping, seed: int, actions: list[ByAgent]) -> list[ByAgent]:
    """Returns the rewards of the same actions once more, as far as the episode goes."""
    found = []
    with rngs_preserved(seed), wrapping.episode():
        wrapping.env.reset(seed=seed)
        for each in copy.deepcopy(actions):
            step = _step(wrapping.env, each)
            found.append({**step.rewards, _ALL: _is_over(step)})
            if _is_over(step):
                break
    return found


def _step(env: Env, actions: ByAgent) -> Step:
    """Steps and copies: a connector may write into an observation, and an env reuse its dicts."""
    if None in actions:
        obs, reward, terminated, truncated, info = env.step(actions[None])
        return Step(
            {None: obs}, {None: reward}, {_ALL: terminated}, {_ALL: truncated}, {None: info}
        )
    observations, *rest = env.step(actions)
    return Step(copy.deepcopy(observations), *map(dict, rest))


def _is_over(step: Step) -> bool:
    return bool(step.terminateds.get(_ALL) or step.truncateds.get(_ALL))


def _number(reward: Any) -> float:
    return float(np.asarray(reward).item())
