"""The last episodes, over which the old stack averages the return that it reports.

Without them, the first returns after a resume would rest on a few episodes, and luck would pick a
run's best checkpoint. The new stack's are among its metrics, which stock saves.
"""

from numbers import Real

from ray.rllib.evaluation.metrics import RolloutMetrics

from rllib_ckpt import schema
from rllib_ckpt.reading.results import as_float
from rllib_ckpt.rllib.ray_types import Algorithm


def capture(algorithm: Algorithm) -> list[schema.PastEpisode]:
    """As plain data, which an agent's id and a custom metric need not be."""
    return [
        {
            "length": int(episode.episode_length),
            "reward": float(episode.episode_reward),
            "agents": [(str(a), p, float(r)) for (a, p), r in episode.agent_rewards.items()],
            "custom": {
                name: as_float(value)
                for name, value in episode.custom_metrics.items()
                if isinstance(name, str) and isinstance(value, Real)
            },
        }
        for episode in algorithm._episode_history
    ]


def put(algorithm: Algorithm, saved: list[schema.PastEpisode]) -> None:
    algorithm._episode_history = [
        RolloutMetrics(
            episode_length=each["length"],
            episode_reward=each["reward"],
            agent_rewards={(agent, policy): reward for agent, policy, reward in each["agents"]},
            custom_metrics=dict(each["custom"]),
        )
        for each in saved
    ]
