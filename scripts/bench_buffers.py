"""Saves and restores of DQN with its default replay buffer, full: ours, stock and the raw limit.

    python scripts/bench_buffers.py new|old [--env images|cartpole] [--scale 1] [--rounds 5]

Ours is the whole `save` or `restore`, with a tiny network. Stock does not save the new stack's
buffer, so "stock" pickles the buffer's `get_state()` into a file. The raw limit writes or reads as
many bytes, with their checksum. All three flush what they write. At scale 1 the buffer holds about
500 MB of images, or 100,000 steps of CartPole.
"""

import argparse
import copy
import gc
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from timing import (
    extra_memory,
    into_new_folder,
    local_ray,
    on_stack,
    race,
    raw_read,
    raw_write,
    report,
)

# The old stack keeps each image twice, as `obs` and as `new_obs`.
STEPS = {("images", "new"): 18_000, ("images", "old"): 9_000}
CHANGED = 0.02


class Noise(gym.Env):
    """Stacked frames of 28 kB, in episodes of 50 to 250 steps."""

    observation_space = gym.spaces.Box(0, 1, (42, 42, 4), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config: Any = None) -> None:
        self.left = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(50, 250))
        return self.frames(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.left -= 1
        return self.frames(), 1.0, self.left == 0, False, {}

    def frames(self) -> np.ndarray:
        return self.np_random.random((42, 42, 4), np.float32)


def dqn(stack: str, env: str, steps: int) -> Any:
    """Each `train` adds 2% of the capacity, and updates the priorities of a batch."""
    from ray.rllib.algorithms.dqn import DQNConfig

    import rllib_ckpt as rc

    config = on_stack(DQNConfig(), stack).debugging(seed=0)
    config.environment(Noise if env == "images" else "CartPole-v1")
    config.env_runners(rollout_fragment_length=int(CHANGED * steps))
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    config.training(store_buffer_in_checkpoints=True, num_steps_sampled_before_learning_starts=0)
    config.replay_buffer_config["capacity"] = steps
    model = {"conv_filters": [[2, [6, 6], 6], [2, [7, 7], 1]], "fcnet_hiddens": [8]}
    if stack == "new":
        config.rl_module(model_config={**model, "head_fcnet_hiddens": [8]})
    else:
        config.training(model=model, hiddens=[8])
    return rc.enable(config, verify_every=0).build_algo()


def fill(algorithm: Any) -> None:
    """With copies of real samples under other ids, since playing them all takes minutes."""
    samples = algorithm.env_runner.sample()
    for turn in range(round(1.1 / CHANGED)):
        fresh = copy.deepcopy(samples)
        if isinstance(fresh, list):
            for episode in fresh:
                episode.id_ = f"{episode.id_[:24]}{turn:08d}"
        else:
            fresh.as_multi_agent()["default_policy"]["eps_id"] += turn
        algorithm.local_replay_buffer.add(fresh)
    algorithm.train()


def measure(stack: str, env: str, steps: int, rounds: int) -> None:
    from rllib_ckpt.rllib.buffers import buffer_saving

    algorithm = dqn(stack, env, steps)
    fill(algorithm)
    name = f"{stack}, {len(algorithm.local_replay_buffer):,} steps:"

    def stock_save(folder: str) -> None:
        with open(Path(folder, "stock"), "wb") as file:
            pickle.dump(algorithm.local_replay_buffer.get_state(), file, 5)

    def stock_restore(folder: str) -> None:
        with open(Path(folder, "stock"), "rb") as file:
            algorithm.local_replay_buffer.set_state(pickle.load(file))

    def empty(_: object = None) -> None:
        algorithm.local_replay_buffer = buffer_saving.empty_like(algorithm, "local_replay_buffer")
        gc.collect()

    # Memory comes first, before other work has left freed pages to reuse.
    ours = tempfile.mkdtemp()
    save_memory = extra_memory(lambda: algorithm.save(ours))
    size = sum(file.stat().st_size for file in Path(ours).rglob("*.pkl"))
    report(f"{name} save, extra memory / buffer", save_memory, size, unit="MB")
    over_full = extra_memory(lambda: algorithm.restore(ours))
    report(f"{name} restore over a full one, extra memory", over_full, size, unit="MB")
    empty()
    stays: list[int] = []
    peak = extra_memory(lambda: algorithm.restore(ours), stays)
    report(f"{name} restore, memory beyond what stays", peak - stays[0], size, unit="MB")
    report(f"{name} restore, memory that stays", stays[0], size, unit="MB")

    new_bytes = []

    def next_save(folder: str) -> None:
        algorithm.save(folder)
        files = (file.stat() for file in Path(folder).rglob("*") if file.is_file())
        new_bytes.append(sum(file.st_size for file in files if file.st_nlink == 1))

    def full_save(folder: str) -> None:
        algorithm._ckpt.linkable = None
        algorithm.save(folder)

    def save_and_train(folder: str) -> None:
        shutil.rmtree(folder)
        algorithm.save(ours)
        algorithm.train()

    data = np.ones(size, np.uint8)
    jobs = [into_new_folder(next_save), into_new_folder(full_save)]
    others = stock_save, lambda folder: raw_write(data, folder)
    jobs += [into_new_folder(save, fsync=True) for save in others]
    algorithm.train()
    later, full, stock, raw = race(rounds, *jobs, after=save_and_train)
    report(f"{name} full save / stock, wall", full.wall, stock.wall)
    report(f"{name} full save / stock, CPU", full.cpu, stock.cpu)
    report(f"{name} full save / raw limit, wall", full.wall, raw.wall)
    report(f"{name} next save / full save, wall", later.wall, full.wall)
    report(f"{name} next save, most new bytes", max(new_bytes), size, unit="MB")

    algorithm.save(ours)
    theirs, plain = jobs[2](), jobs[3]()
    empty()
    jobs = [lambda: algorithm.restore(ours), lambda: stock_restore(theirs)]
    restore, stock, raw = race(rounds, *jobs, lambda: raw_read(size, plain), after=empty)
    report(f"{name} restore / stock, wall", restore.wall, stock.wall)
    report(f"{name} restore / raw limit, wall", restore.wall, raw.wall)
    algorithm.stop()
    for folder in (ours, theirs, plain):
        shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", choices=["new", "old"])
    parser.add_argument("--env", choices=["images", "cartpole"], default="images")
    parser.add_argument("--scale", type=float, default=1, help="A factor for the capacity.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    steps = int(options.scale * STEPS.get((options.env, options.stack), 100_000))
    with local_ray():
        measure(options.stack, options.env, steps, options.rounds)


if __name__ == "__main__":
    main()
