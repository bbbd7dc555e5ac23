"""Saves: ours, with checksums and probe, against stock and the raw limit.

    python scripts/bench_save.py [--parameters 25000000] [--rounds 7]

Every save goes to a new folder. The raw limit of a save writes as many bytes through the page
cache, with their checksum. That of a background save copies them in memory, in one thread.
"""

import argparse
import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from timing import extra_memory, into_new_folder, local_ray, race, raw_write, report, wide_ppo


def without_fsync(algorithm: Any) -> Callable[[str], None]:
    """As we save under Tune, which then copies the files."""
    from rllib_ckpt.rllib import save
    from rllib_ckpt.storage.location import locate

    return lambda folder: save.with_overrides(algorithm, locate(folder), durable=False)


def measure(stack: str, parameters: int | None, rounds: int) -> list[float]:
    """Returns our CPU time, stall and extra memory."""
    import rllib_ckpt as rc

    stock = wide_ppo(parameters, stack).build_algo()
    ours = rc.enable(wide_ppo(parameters, stack), verify_every=0).build_algo()
    later = rc.enable(wide_ppo(parameters, stack), verify_every=0, background=True).build_algo()
    for algorithm in (stock, ours, later):
        algorithm.train()
    stock_save = stock.save_to_path if stack == "new" else stock.save
    with tempfile.TemporaryDirectory() as folder:
        stock_save(folder)
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.pkl"))
    data, copy = np.ones(size, np.uint8), np.ones(size, np.uint8)
    name = f"{stack}, {size / 1e6:.0f} MB:"

    def clean_up(folder: str) -> None:
        later._ckpt.writer.wait()
        shutil.rmtree(folder)

    saves = [stock_save, ours.save, without_fsync(ours), lambda folder: raw_write(data, folder)]
    jobs = [*map(into_new_folder, saves), into_new_folder(stock_save, fsync=True)]
    plain, save, unflushed, raw, flushed = race(rounds, *jobs, after=clean_up)
    report(f"{name} save, CPU", save.cpu, plain.cpu)
    report(f"{name} save, CPU, neither with fsync", unflushed.cpu, plain.cpu)
    report(f"{name} save, wall, neither with fsync", unflushed.wall, plain.wall)
    report(f"{name} save, wall, both with fsync", save.wall, flushed.wall)
    report(f"{name} raw write, CPU", raw.cpu, plain.cpu)

    saves = [stock_save, later.save, lambda _: np.copyto(copy, data)]
    plain, stall, raw = race(rounds, *map(into_new_folder, saves), after=clean_up)
    report(f"{name} background save, stall", stall.wall, plain.wall)
    report(f"{name} raw copy, wall", raw.wall, plain.wall)

    with tempfile.TemporaryDirectory() as folder:
        memory = extra_memory(lambda: ours.save(f"{folder}/ours"))
        report(f"{name} save, extra memory / state", memory, size, unit="MB")
        report(f"{name} stock's", extra_memory(lambda: stock_save(folder)), size, unit="MB")
    for algorithm in (stock, ours, later):
        algorithm.stop()
    return [save.cpu, stall.wall, memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=25_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--stacks", nargs="+", default=["new", "old"])
    options = parser.parse_args()
    with local_ray():
        for stack in options.stacks:
            large = measure(stack, options.parameters, options.rounds)
            with contextlib.redirect_stdout(None):
                small = measure(stack, options.parameters // 10, options.rounds)
            for name, a, b in zip(("CPU", "stall", "memory"), large, small, strict=True):
                unit = "MB" if name == "memory" else "ms"
                report(f"{stack}: ten times the parameters, {name}", a, max(b, 1e-9), unit=unit)
            measure(stack, None, 5 * options.rounds)


if __name__ == "__main__":
    main()
