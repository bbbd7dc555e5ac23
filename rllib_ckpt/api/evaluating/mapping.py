"""Asking a run's `policy_mapping_fn`, outside the run."""

import random
import types
from collections.abc import Callable, Hashable

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt.errors import explained
from rllib_ckpt.reading.records import fields_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.ordering import EpisodeId


def function_of(checkpoint: Checkpoint) -> Callable[..., str] | None:
    """Callable only if trusted. The old stack's worker has a later one than the config."""
    worker = fields_of(checkpoint.state.get("worker"))
    return worker.get("policy_mapping_fn") or checkpoint.config.get("policy_mapping_fn")


def ask(checkpoint: Checkpoint, function: Callable[..., str], agent: Hashable, seed: int) -> str:
    """Who plays `agent` in the episode with that seed."""
    with explained(f"The run's policy_mapping_fn fails for agent {agent!r}"):
        if checkpoint.stack == "new":
            name = EpisodeId(f"{random.Random(seed).getrandbits(128):032x}")
            return function(agent, MultiAgentEpisode(name))
        episode = types.SimpleNamespace(episode_id=seed, env_id=0, user_data={})
        return function(agent, episode, worker=None)
