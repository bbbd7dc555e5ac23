"""Which policy plays which agent. Each agent has its own `Policy`, which remembers its past."""

import warnings
from collections.abc import Hashable
from typing import Any

from gymnasium import Space

from rllib_ckpt.api import mapping
from rllib_ckpt.api.evaluating import opponents
from rllib_ckpt.api.evaluating.envs import check_actions, space_of
from rllib_ckpt.api.evaluating.opponents import Opponent, RandomMoves, Saved, Scripted
from rllib_ckpt.api.evaluating.sides import sides_of
from rllib_ckpt.api.evaluating.wrapping import Wrapping
from rllib_ckpt.errors import UsageError, printable
from rllib_ckpt.reading.records import name_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.serving import policy as serving
from rllib_ckpt.serving.classes import refusal
from rllib_ckpt.serving.networks import acting_ids, choose
from rllib_ckpt.serving.normalizing import pooled_normalizers
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.state.devices import Device

Player = Policy | Scripted


class Players:
    """Those of one episode at a time.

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
            self._sides = sides_of(checkpoint, self._only, wrapping.env)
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
        return Policy(serving.normalized(actor, missing))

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
            message = (
                "Each agent is assumed to be played by the policy of its name. To ask the run's "
                "policy_mapping_fn instead, pass trusted=True (--trusted)."
            )
            warnings.warn(printable(message), stacklevel=2)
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
