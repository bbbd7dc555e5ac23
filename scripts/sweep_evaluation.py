"""RLlib's own evaluation of an example, on the seeds that `evaluate` plays."""

import itertools
import random
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rllib_ckpt.rllib.mapping import episode_id
from rllib_ckpt.rllib.runners.runner_envs import sub_envs

EPISODES, MAX_STEPS = 3, 200


def evaluating(config: AlgorithmConfig) -> AlgorithmConfig:
    """With one env that is played greedily, in this process and only when it is asked for."""
    config = config.copy(copy_frozen=False)
    config.evaluation_parallel_to_training = False
    return config.evaluation(
        evaluation_interval=1000,
        evaluation_num_env_runners=0,
        evaluation_duration=EPISODES,
        evaluation_duration_unit="episodes",
        evaluation_config={
            "explore": False,
            "num_envs_per_env_runner": 1,
            "gym_env_vectorize_mode": "sync",
        },
    )


class Referee(RLlibCallback):
    """Gives the evaluation runner's episodes their seeds, ids and limit, and notes the returns."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, runner = algorithm, algorithm.eval_env_runner
        self._is_new = algorithm.config.enable_env_runner_and_connector_v2
        (env,) = sub_envs(runner)
        self._reset, self._step = env.reset, env.step
        env.reset, env.step = self._seeded_reset, self._limited_step
        self._rewind()
        if self._is_new:
            runner._callbacks.insert(0, self)
            # RLlib sends the filters of training only to remote evaluation runners.
            trained = algorithm.env_runner._env_to_module[MeanStdFilter]
            for connector, source in zip(
                runner._env_to_module[MeanStdFilter], trained, strict=True
            ):
                connector.set_state(source.get_state())
                connector._update_stats = False
        else:
            runner.callbacks.on_episode_created = self.on_episode_created
            for policy in runner.policy_map.values():
                policy.agent_connectors.in_eval()
                policy.config["explore"] = False  # one that a league has added has its own config

    def returns(self) -> list[float]:
        self._returns: list[float] = []
        if self._is_new:  # the old stack has already begun its next episode
            self._rewind()
        result = self._algorithm.evaluate()["env_runners"]
        return self._returns if self._is_new else result["hist_stats"]["episode_reward"][-EPISODES:]

    def on_episode_created(self, *, episode: Any, **kwargs: Any) -> None:
        if self._is_new:
            episode.id_ = episode_id(next(self._ids))
        else:
            episode.episode_id = next(self._ids)

    def on_episode_end(self, *, episode: Any, **kwargs: Any) -> None:
        self._returns.append(float(episode.get_return()))

    def _rewind(self) -> None:
        self._seeds, self._ids = (itertools.cycle(range(EPISODES)) for _ in range(2))

    def _seeded_reset(self, **kwargs: Any) -> Any:
        self._steps, seed = 0, next(self._seeds)
        for seeding in (random.seed, np.random.seed, torch.manual_seed):
            seeding(seed)
        return self._reset(seed=seed)

    def _limited_step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self._step(action)
        self._steps += 1
        if self._steps == MAX_STEPS:
            truncated = {**truncated, "__all__": True} if isinstance(truncated, dict) else True
        return obs, reward, terminated, truncated, info
