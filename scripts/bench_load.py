"""`load` against plain `pickle.load`, and `rllib-ckpt --help` against importing ray.rllib.

    python scripts/bench_load.py [--parameters 25000000] [--rounds 9]

Both sides of each ratio run interleaved, and the figures are medians of CPU time.
"""

import argparse
import gc
import pickle
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from loopback import confine


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def race(name: str, ours: Callable, stock: Callable, target: float | None, rounds: int) -> None:
    times: dict[Callable, list[float]] = {ours: [], stock: []}
    for index in range(rounds + 1):
        for run in (ours, stock) if index % 2 else (stock, ours):
            gc.collect()
            start = cpu_seconds()
            result = run()
            times[run].append(cpu_seconds() - start)
            del result
    mine, theirs = (statistics.median(each[1:]) for each in times.values())  # one warms up
    goal = f"target {target}" if target else "no target"
    print(f"{name:<44}{mine:7.3f} s against {theirs:7.3f} s: {mine / theirs:5.2f} ({goal})")


def save(folder: Path, parameters: int, ours: bool) -> None:
    """A PPO checkpoint with Adam state: 12 bytes a parameter."""
    from ray.rllib.algorithms.ppo import PPOConfig

    import rllib_ckpt

    width = int((parameters / 2) ** 0.5)  # the actor and the critic have one square layer each
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=8, minibatch_size=8, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [width, width], "vf_share_layers": False})
    )
    algorithm = (rllib_ckpt.enable(config, verify_every=0) if ours else config).build_algo()
    algorithm.train()
    algorithm.save_to_path(folder)
    algorithm.stop()


def unpickle(files: list[Path]) -> list:
    loaded = []
    for file in files:
        with file.open("rb") as stream:
            loaded.append(pickle.load(stream))
    return loaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=25_000_000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    confine()
    import numpy as np
    import ray

    from rllib_ckpt import load

    def run(*command: str) -> Callable:
        return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    ours = run(str(Path(sys.executable).with_name("rllib-ckpt")), "--help")
    stock = run(sys.executable, "-c", "import ray.rllib")
    race("--help / import ray.rllib", ours, stock, 0.3, min(options.rounds, 3))

    def bench(name: str, path: Path, target: float | None = 1.2) -> None:
        files = sorted(path.rglob("*.pkl")) if path.is_dir() else [path]
        size = sum(file.stat().st_size for file in files) / 1e6
        title = f"load, {name}, {size:.0f} MB"
        race(title, lambda: load(path), lambda: unpickle(files), target, options.rounds)

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        save(root / "stock", options.parameters, ours=False)
        save(root / "ours", options.parameters, ours=True)
        ray.shutdown()
        bench("stock checkpoint", root / "stock")
        bench("ours with checksums", root / "ours")
        arrays = [np.ones(options.parameters // 10, "float32") for _ in range(30)]
        (root / "arrays").write_bytes(pickle.dumps(arrays, 4))
        bench("one pickle of protocol 4", root / "arrays")
        # The worst case: the time goes into instructions, not into arrays.
        steps = [{"obs": np.ones(4, "float32"), "reward": 1.0} for _ in range(20_000)]
        (root / "steps").write_bytes(pickle.dumps(steps, 5))
        bench("20,000 tiny arrays", root / "steps", None)


if __name__ == "__main__":
    main()
