"""`load` against plain `pickle.load`, and `rllib-ckpt --help` against importing ray.rllib.

    python scripts/bench_load.py [--parameters 25000000] [--rounds 9]

Both sides of each ratio run interleaved, and the figures are medians of CPU time.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import Job, local_ray, race, report, wide_ppo

import rllib_ckpt as rc


def save(folder: Path, parameters: int, ours: bool) -> None:
    config = wide_ppo(parameters)
    algorithm = (rc.enable(config, verify_every=0) if ours else config).build_algo()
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

    def run(*command: str) -> Job:
        return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def bench(name: str, path: Path) -> None:
        files = sorted(path.rglob("*.pkl")) if path.is_dir() else [path]
        size = sum(file.stat().st_size for file in files) / 1e6
        ours, stock = race(options.rounds, lambda: rc.load(path), lambda: unpickle(files))
        report(f"load, {name}, {size:.0f} MB", ours.cpu, stock.cpu)

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        with local_ray():
            save(root / "stock", options.parameters, ours=False)
            save(root / "ours", options.parameters, ours=True)
        command = run(str(Path(sys.executable).with_name("rllib-ckpt")), "--help")
        ours, stock = race(3, command, run(sys.executable, "-c", "import ray.rllib"))
        report("--help / import ray.rllib", ours.cpu, stock.cpu)
        bench("stock checkpoint", root / "stock")
        bench("ours with checksums", root / "ours")
        arrays = [np.ones(options.parameters // 10, "float32") for _ in range(30)]
        (root / "arrays").write_bytes(pickle.dumps(arrays, 4))
        bench("one pickle of protocol 4", root / "arrays")
        # The worst case: the time goes into instructions, not into arrays.
        steps = [{"obs": np.ones(4, "float32"), "reward": 1.0} for _ in range(20_000)]
        (root / "steps").write_bytes(pickle.dumps(steps, 5))
        bench("20,000 tiny arrays", root / "steps")


if __name__ == "__main__":
    main()
