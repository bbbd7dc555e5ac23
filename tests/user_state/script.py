"""A user's script: `python -m tests.user_state.script STACK FOLDER ADDRESS ITERATIONS EDIT...`.

It prints what it has after the resume and after training, and is killed at its last iteration.
"""

import json
import os
import signal
import sys

import gymnasium as gym
import numpy as np
import ray
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state.scopes import callbacks_of
from tests.configs import brief, optimizer_of, weights_of

STACK, FOLDER, ADDRESS, ITERATIONS, *EDITS = sys.argv[1:]
PATIENCE = 50 if "constant" in EDITS else 5


def wrong(action):
    return -1.0


def fixed(action):
    return 2.0


class Climb(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.level, self.reward = 0, fixed if "reward" in EDITS else wrong

    def reset(self, *, seed=None, options=None):
        return np.ones(1, "f"), {}

    def step(self, action):
        self.level += 1
        return np.ones(1, "f"), self.reward(action), True, False, {}


class Plateau(RLlibCallback):
    def __init__(self):
        self.watch = {"patience": PATIENCE, "waited": 0}

    def on_train_result(self, **kwargs):
        self.watch["waited"] += 1


def facts(algorithm):
    first = next(value for name, value in weights_of(algorithm).items() if value.shape == (8, 1))
    steps = [int(each["step"]) for each in optimizer_of(algorithm).state.values()]
    levels = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: [env.unwrapped.level for env in runner_envs.sub_envs(runner)]
    )
    return {
        "iteration": algorithm.iteration,
        "watch": callbacks_of(algorithm)[-1].watch,
        "first layer": first.flatten().tolist(),
        "tensors": len(weights_of(algorithm)),
        "optimizer steps": max(steps, default=0),
        "level": max(level for each in levels for level in each),
    }


def main():
    ray.init(ADDRESS, log_to_driver=False)
    config, options = brief("PPO", STACK).environment(Climb), {}
    config.callbacks(type("Stall" if "renamed" in EDITS else "Watch", (Plateau,), {}))
    config.reporting(metrics_num_episodes_for_smoothing=1)
    if "renamed" in EDITS:
        options["renamed"] = {"Watch": "Stall"}
    if "layer" in EDITS and STACK == "new":
        config.rl_module(model_config={"fcnet_hiddens": [8, 8], "head_fcnet_hiddens": [8]})
        options["start_fresh"] = ["encoder.*.net.mlp.2"]
    elif "layer" in EDITS:
        config.training(model={"fcnet_hiddens": [8, 8]})
        options["start_fresh"] = ["_hidden_layers.1", "_value_branch_separate.1"]
    if "runners" in EDITS:
        config.env_runners(num_env_runners=1)
    algorithm = rc.enable(config, exact_resume=True, verify_every=0, **options).build_algo()
    (run := rc.Run(FOLDER, every=1)).resume(algorithm)
    print(json.dumps(facts(algorithm)))
    for result in run.train(algorithm, int(ITERATIONS) + 1):
        if algorithm.iteration == int(ITERATIONS):
            found = {**facts(algorithm), "return": result["env_runners"]["episode_return_mean"]}
            print(json.dumps(found), flush=True)
            algorithm.step = lambda: os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
