"""Which modules play an agent."""

from collections.abc import Hashable

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt.rllib.ordering import EpisodeId
from rllib_ckpt.state.rng import rngs_preserved

_EPISODES = 32  # for a function that draws lots


def modules_playing(mapping: object, agent: Hashable) -> set[str]:
    """By a `policy_mapping_fn` of the new stack. Empty if it cannot be asked."""
    if not callable(mapping):
        return set()
    episodes = (MultiAgentEpisode(EpisodeId(f"{n:032x}")) for n in range(_EPISODES))
    try:
        with rngs_preserved(seed=0):
            return {mapping(agent, episode) for episode in episodes}
    except Exception:  # it needs a real episode, or has the old stack's signature
        return set()
