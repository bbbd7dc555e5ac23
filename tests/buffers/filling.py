"""Replay buffers of a few megabytes, and ways to look at them and at their segments."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np

from rllib_ckpt.verification.judge import judge_buffer
from rllib_ckpt.verification.report import Report
from tests.configs import tiny

CAPACITY = 240


class Wide(gym.Env):
    """Observations of 16 kB."""

    observation_space = gym.spaces.Box(0, 1, (4096,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.length, self.t = (config or {}).get("length", 6), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.random(4096, np.float32), {}

    def step(self, action):
        self.t += 1
        return self.np_random.random(4096, np.float32), 1.0, self.t == self.length, False, {}


def wide(stack, capacity=CAPACITY, **settings):
    config = tiny("DQN", stack, **settings).environment(Wide)
    config.replay_buffer_config["capacity"] = capacity
    return config


def add_steps(algorithm, steps):
    for _ in range(steps // algorithm.config.get_rollout_fragment_length()):
        algorithm.local_replay_buffer.add(algorithm.env_runner.sample())


def full(build, config, **options):
    algorithm = build(config, 1, **options)
    add_steps(algorithm, CAPACITY + 24)
    return algorithm


def items_of(algorithm):
    buffer = algorithm.local_replay_buffer
    if hasattr(buffer, "episodes"):
        return buffer.episodes
    return buffer.replay_buffers["default_policy"]._storage


def observations(item):
    return item.observations.data if hasattr(item, "observations") else dict.get(item, "obs")


def assert_same_buffers(a, b):
    judge_buffer("buffer", a.local_replay_buffer, b.local_replay_buffer, report := Report(""))
    assert report.differences == [] and len(a.local_replay_buffer) > 0


def files_of(checkpoint):
    return sorted(Path(checkpoint).glob("local_replay_buffer/*"))


def linked_share(checkpoint):
    files = [file.stat() for file in files_of(checkpoint)]
    return sum(f.st_size for f in files if f.st_nlink > 1) / sum(f.st_size for f in files)


def rot(file):
    """As a failing disk does, it leaves the file's size and time."""
    before, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
