"""A user's script: self-play at PettingZoo's tic-tac-toe. test_self_play_job.py launches it."""

import os
import sys

import numpy as np
import ray
from pettingzoo.classic import tictactoe_v3
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv
from ray.tune import register_env
from torch import nn

import rllib_ckpt as rc


class Masked(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(18, 8), nn.Tanh())
        self.pi, self.vf = nn.Linear(8, 9), nn.Linear(8, 1)

    def _forward(self, batch, **kwargs):
        logits = self.pi(self.body(batch["obs"]["observation"].float()))
        return {"action_dist_inputs": logits.masked_fill(batch["obs"]["action_mask"] == 0, -1e9)}

    def compute_values(self, batch, embeddings=None):
        return self.vf(self.body(batch["obs"]["observation"].float())).squeeze(-1)


def seating(opponents):
    def mapping(agent, episode, **kwargs):
        is_main = agent == f"player_{hash(episode.id_) % 2 + 1}"
        return "main" if is_main else str(np.random.choice(opponents))

    return mapping


class SelfPlay(RLlibCallback):
    def __init__(self):
        super().__init__()
        self.opponents = ["first"]

    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        for agent, own in episode.agent_episodes.items():
            if episode.module_for(agent) == "main":
                metrics_logger.log_value("win_rate", float(own.get_return() > 0), window=20)

    def on_train_result(self, *, algorithm, **kwargs):
        if algorithm.iteration % 3:
            return
        self.opponents.append(name := f"main_v{len(self.opponents)}")
        main = algorithm.get_module("main")
        algorithm.add_module(
            name,
            RLModuleSpec.from_module(main),
            new_agent_to_module_mapping_fn=seating(list(self.opponents)),
            new_should_module_be_updated=["main"],
        )
        algorithm.set_state({"learner_group": {"learner": {"rl_module": {name: main.get_state()}}}})


def config():
    register_env("tictactoe", lambda _: PettingZooEnv(tictactoe_v3.env()))
    specs = {name: RLModuleSpec(Masked) for name in ("main", "first")}
    made = (
        PPOConfig()
        .environment("tictactoe")
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=64, minibatch_size=16, num_epochs=1, lr=0.05)
        .debugging(seed=1, log_sys_usage=False)
        .callbacks(SelfPlay)
        .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
        .multi_agent(
            policies=set(specs), policy_mapping_fn=seating(["first"]), policies_to_train=["main"]
        )
    )
    return rc.enable(made, exact_resume=True)


def main(address, folder, number=0, iteration=0):
    ray.init(address, log_to_driver=False, include_dashboard=False)
    run = rc.Run(folder, every=2, keep=2, best="env_runners/win_rate")
    for result in run.train(config().build_algo(), iterations=8):
        if result["training_iteration"] == int(iteration):
            os.kill(os.getpid(), int(number))


if __name__ == "__main__":
    main(*sys.argv[1:])
