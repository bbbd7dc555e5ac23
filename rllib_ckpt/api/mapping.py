"""Asking a run's `policy_mapping_fn`, outside a real episode."""

import contextlib
import random
import types
from collections.abc import Callable, Hashable

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt.errors import CheckpointError, explained
from rllib_ckpt.reading.records import fields_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.components import envs
from rllib_ckpt.rllib.ordering import EpisodeId
from rllib_ckpt.rllib.ray_internals import compat, pickling
from rllib_ckpt.rllib.ray_types import EnvRunner
from rllib_ckpt.rllib.simulators.nesting import agents_of
from rllib_ckpt.state.rng import rngs_preserved

# A function may draw lots, so it is asked many times for each agent.
_EPISODES = 32
_DRAWS = 64


def function_of(checkpoint: Checkpoint) -> Callable[..., str] | None:
    """Callable only if trusted. The old stack's worker has a later one than the config."""
    worker = fields_of(checkpoint.state.get("worker"))
    return worker.get("policy_mapping_fn") or checkpoint.config.get("policy_mapping_fn")


def episode_id(seed: int) -> EpisodeId:
    """Of a new-stack episode. Its hash, by which leagues seat players, goes by the seed alone."""
    return EpisodeId(f"{random.Random(seed).getrandbits(128):032x}")


def ask(checkpoint: Checkpoint, function: Callable[..., str], agent: Hashable, seed: int) -> str:
    """Who plays `agent` in the episode with that seed."""
    with explained(f"The run's policy_mapping_fn fails for agent {agent!r}"):
        if checkpoint.stack == "new":
            return function(agent, MultiAgentEpisode(episode_id(seed)))
        episode = types.SimpleNamespace(episode_id=seed, env_id=0, user_data={})
        return function(agent, episode, worker=None)


def modules_playing(function: object, agent: Hashable) -> set[str]:
    """By a `policy_mapping_fn` of the new stack. Empty if it cannot be asked."""
    if not callable(function):
        return set()
    episodes = (MultiAgentEpisode(episode_id(n)) for n in range(_EPISODES))
    try:
        with rngs_preserved(seed=0):
            return {function(agent, episode) for episode in episodes}
    except Exception:  # it needs a real episode, or has the old stack's signature
        return set()


def sides_played(checkpoint: Checkpoint, policy_id: str, agents: list[Hashable]) -> list[tuple]:
    """The agents that the policy plays together, where it does not play all of them."""
    function = function_of(checkpoint)
    if not callable(function):
        return []
    try:
        with rngs_preserved(seed=0):
            drawn = {
                tuple(a for a in agents if ask(checkpoint, function, a, seed) == policy_id)
                for seed in range(_DRAWS)
            }
    except CheckpointError:  # it needs a real episode
        return []
    return sorted((side for side in drawn if 0 < len(side) < len(agents)), key=str)


def agents_mapped_by(runner: EnvRunner) -> set[tuple[object, str]]:
    """Agents with their policies, as far as the function tells outside a real episode."""
    is_new = compat.is_new_stack(runner.config)
    function = (runner.config if is_new else runner).policy_mapping_fn
    env = next(iter(envs.sub_envs(runner)), None)
    agents = agents_of(getattr(env, "unwrapped", env))
    found = set()
    with rngs_preserved(), contextlib.suppress(Exception):
        function = pickling.loads(pickling.dumps(function))  # it may count its calls
        for agent in agents * _DRAWS:
            with contextlib.suppress(Exception):
                if is_new:
                    found.add((agent, function(agent, MultiAgentEpisode())))
                else:  # the id is what its mapping functions mostly read of an episode
                    episode = types.SimpleNamespace(episode_id=random.getrandbits(32))
                    found.add((agent, function(agent, episode, worker=runner)))
    return found
