"""Saves and restores: ours, with checksums and probe, against stock and the raw limit.

    python scripts/bench_save.py [--parameters 25000000] [--rounds 7]

Every save goes to a new folder. The raw limit writes or reads as many bytes, with their checksum.
"""

import argparse
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from timing import (
    extra_memory,
    into_new_folder,
    local_ray,
    race,
    raw_read,
    raw_write,
    report,
    wide_ppo,
)


def without_fsync(algorithm: Any) -> Callable[[str], None]:
    """As we save under Tune, which then copies the files."""
    from rllib_ckpt.rllib import save
    from rllib_ckpt.storage.location import locate

    return lambda folder: save.with_overrides(algorithm, locate(folder), durable=False)


def measure(stack: str, parameters: int | None, rounds: int, full: bool) -> list[float]:
    """Returns our CPU time and extra memory, for a save and for a restore."""
    import rllib_ckpt as rc

    stock = wide_ppo(parameters, stack).build_algo()
    ours = rc.enable(wide_ppo(parameters, stack), verify_every=0).build_algo()
    for algorithm in (stock, ours):
        algorithm.train()
    saves = [stock.save_to_path if stack == "new" else stock.save, ours.save]
    folders = [into_new_folder(save)() for save in saves]
    size = sum(file.stat().st_size for file in Path(folders[0]).rglob("*.pkl"))
    data = np.ones(size, np.uint8)
    saves.append(lambda folder: raw_write(data, folder))
    folders.append(into_new_folder(saves[2])())
    name = f"{stack}, {size / 1e6:.0f} MB:"
    target = 0.6 if full else None if parameters else 1.5

    jobs = [*map(into_new_folder, saves), into_new_folder(without_fsync(ours))]
    jobs.append(into_new_folder(saves[0], fsync=True))
    plain, save, raw, unflushed, flushed = race(rounds, *jobs, after=shutil.rmtree)
    report(f"{name} save, CPU", save.cpu, plain.cpu, target)
    report(f"{name} save, CPU, neither with fsync", unflushed.cpu, plain.cpu)
    report(f"{name} save, wall, neither with fsync", unflushed.wall, plain.wall)
    report(f"{name} save, wall, both with fsync", save.wall, flushed.wall)
    report(f"{name} raw write, CPU", raw.cpu, plain.cpu)

    jobs = [lambda: stock.restore(folders[0]), lambda: ours.restore(folders[1])]
    theirs, restore, raw = race(rounds, *jobs, lambda: raw_read(size, folders[2]))
    report(f"{name} restore, CPU", restore.cpu, theirs.cpu, target)
    report(f"{name} restore, wall", restore.wall, theirs.wall)
    report(f"{name} raw read, CPU", raw.cpu, theirs.cpu)

    def uncached(_: Any) -> None:
        for file in (file for folder in folders for file in Path(folder).rglob("*.pkl")):
            os.fsync(descriptor := os.open(file, os.O_RDONLY))
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)

    if full:
        theirs, cold = race(rounds, *jobs, after=uncached)
        report(f"{name} restore, files not cached, CPU", cold.cpu, theirs.cpu)
        report(f"{name} restore, files not cached, wall", cold.wall, theirs.wall)

    memory = [extra_memory(lambda save=save: save(tempfile.mkdtemp())) for save in saves[:2]]
    memory += map(extra_memory, jobs)
    if full:
        report(f"{name} save, extra memory / state", memory[1], size, 0.25, "MB")
        report(f"{name} stock's", memory[0], size, unit="MB")
        report(f"{name} restore, extra memory / stock's", memory[3], memory[2], unit="MB")
        later = rc.enable(ours.config, background=True).build_algo()
        later.train()

        def wait(folder: str) -> None:
            later._ckpt.writer.wait()
            shutil.rmtree(folder)

        stall, plain = race(rounds, *map(into_new_folder, (later.save, saves[0])), after=wait)
        report(f"{name} background save, stall", stall.wall, plain.wall, 0.25)
        later.stop()
    for algorithm in (stock, ours):
        algorithm.stop()
    return [save.cpu, restore.cpu, memory[1], memory[3]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=25_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--stacks", nargs="+", default=["new", "old"])
    options = parser.parse_args()
    with local_ray():
        for stack in options.stacks:
            large = measure(stack, options.parameters, options.rounds, full=True)
            with contextlib.redirect_stdout(None):
                small = measure(stack, options.parameters // 10, options.rounds, full=False)
            names = "save, CPU", "restore, CPU", "save, memory", "restore, memory"
            for name, a, b in zip(names, large, small, strict=True):
                unit = "ms" if "CPU" in name else "MB"
                report(f"{stack}: ten times the parameters, {name}", a, max(b, 1e-9), 10, unit)
            measure(stack, None, 5 * options.rounds, full=False)


if __name__ == "__main__":
    main()
