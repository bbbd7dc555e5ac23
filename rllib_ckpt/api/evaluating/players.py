"""Which policy plays which agent. Each agent has its own `Policy`, which remembers its past."""

import random
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from gymnasium import Space
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt.api.evaluating.envs import check_actions
from rllib_ckpt.api.evaluating.wrapping import Wrapping
from rllib_ckpt.errors import UsageError, explained, printable
from rllib_ckpt.reading.records import fields_of, name_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.ordering import EpisodeId
from rllib_ckpt.serving import policy as serving
from rllib_ckpt.serving.classes import refusal
from rllib_ckpt.serving.networks import acting_ids, choose
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.state.devices import Device


class Players:
    def __init__(
        self,
        checkpoint: Checkpoint,
        wrapping: Wrapping,
        policy_id: str | None,
        device: Device,
    ) -> None:
        self.checkpoint, self.wrapping, self.device = checkpoint, wrapping, device
        is_plain = policy_id is not None or len(acting_ids(checkpoint)) == 1
        self._only = choose(checkpoint, policy_id) if is_plain else None
        self._built: dict[tuple[str, Hashable], Policy] = {}
        self._playing: dict[Hashable, Policy] = {}
        self._seed = 0

    def begin_episode(self, seed: int) -> None:
        self._playing, self._seed = {}, seed

    def of(self, agent: Hashable) -> Policy:
        """The same one throughout an episode. None is the agent of a single-agent env."""
        if agent not in self._playing:
            key = choose(self.checkpoint, self._only or self._mapped(agent)), agent
            if key not in self._built:
                self._built[key] = self._build(*key)
            policy = self._built[key]
            policy.reset()
            for space in _sampled_spaces(policy):
                space.seed(self._seed * 1000 + len(self._playing))
            self._playing[agent] = policy
        return self._playing[agent]

    def _build(self, policy_id: str, agent: Hashable) -> Policy:
        pipeline = self.checkpoint.env_to_module
        known = getattr(pipeline.observation_space, "spaces", ()) if pipeline else ()
        is_known = agent is not None and agent in known
        actor = serving.build_actor(
            self.checkpoint, policy_id, agent if is_known else None, self.device
        )
        check_actions(self.wrapping.env, agent, actor.action_space)
        return Policy(serving.normalized(actor, self.wrapping.missing))

    def _mapped(self, agent: Hashable) -> str | None:
        checkpoint = self.checkpoint
        if agent is None:
            return None
        mapping = self._mapping()
        if callable(mapping):
            with explained(f"The run's policy_mapping_fn fails for agent {agent!r}"):
                if checkpoint.stack == "new":
                    name = EpisodeId(f"{random.Random(self._seed).getrandbits(128):032x}")
                    return mapping(agent, MultiAgentEpisode(name))
                episode = types.SimpleNamespace(episode_id=self._seed, env_id=0, user_data={})
                return mapping(agent, episode, worker=None)
        if checkpoint.folder.trusted:
            raise refusal(name_of(mapping), "policy_mapping_fn", checkpoint)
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
            "that code, or policy_id (--policy) to let one policy play all agents."
        )

    def _mapping(self) -> Callable[..., str] | None:
        """The old stack's worker has a later one than the config, after `add_policy`."""
        worker = fields_of(self.checkpoint.state.get("worker"))
        return worker.get("policy_mapping_fn") or self.checkpoint.config.get("policy_mapping_fn")


def _sampled_spaces(policy: Policy) -> list[Space]:
    """A random opponent draws from its action space, which has a generator of its own."""
    actor: Any = getattr(policy._actor, "inner", policy._actor)
    owner = actor.module if hasattr(actor, "module") else actor.policy
    found = [getattr(owner, name, None) for name in ("action_space", "action_space_for_sampling")]
    return [space for space in found if isinstance(space, Space)]
