"""A user's script, whose classes are pickled by value: `STACK FOLDER save|load`."""

import argparse
import json
import os
import sys

import gymnasium as gym
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from tests.configs import brief

STACK, FOLDER, JOB = sys.argv[1:]
KEY = os.environ["DEMO_TOKEN"]
HEADERS = {"Authorization": f"Bearer {KEY}"}
API_KEY, SECRET = f"made-up-typed-{JOB}", "banana" if JOB == "save" else None
args = argparse.Namespace(wandb_key=KEY, job=JOB)


def maker(login):
    def make(config):
        return gym.make("CartPole-v1") if login else None

    return make


class Notify(RLlibCallback):
    password, client = f"made-up-own-{JOB}", staticmethod(maker(KEY))

    def on_train_result(self, *, result, given=KEY, **kwargs):
        closed = self.client.__closure__[0].cell_contents
        same = {KEY, given, closed, args.wandb_key, HEADERS["Authorization"].split()[1]}
        result["uses"] = json.dumps([*same, API_KEY, self.password, SECRET, args.job])


if JOB == "save":
    algo = rc.enable(brief("PPO", STACK).callbacks(Notify), exact_resume=True).build_algo()
    assert algo.train()["checkpoint_check"]["ok"]
    algo.save(FOLDER)
    rc.load_algorithm(FOLDER, trusted=True).stop()
loaded = Algorithm.from_checkpoint(FOLDER)
print("uses", loaded.train()["uses"])
