"""Restores: ours, with checksums and probe, against stock and the raw limit.

    python scripts/bench_restore.py [--parameters 25000000] [--rounds 7] [--cases warm saved ...]

The raw limit maps each file of a copy of our checkpoint, hashes it, and copies each large array
into a tensor that it already has, in one thread. "saved" is right after a save, "cold" with no
file in the page cache, "fresh" into an Algorithm whose optimizer has no state yet, and "memory" is
`set_state` of a state in memory.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import mmap
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from timing import Cost, extra_memory, local_ray, race, report, wide_ppo

CASES = ["warm", "saved", "cold", "fresh", "memory", "scaling", "small"]


@dataclasses.dataclass
class Side:
    """One contestant, with a folder of its own. As a job it returns itself, for `race`."""

    save: Callable[[str], Any]
    restore: Callable[[str], Any]
    folder: str
    algorithm: Any = None

    def __call__(self) -> "Side":
        self.restore(self.folder)
        return self

    def files(self) -> list[Path]:
        return sorted(Path(self.folder).rglob("*.pkl"))

    def save_again(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.save(self.folder)

    def uncache(self) -> None:
        for file in self.files():
            os.fsync(descriptor := os.open(file, os.O_RDONLY))
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)

    def forget_optimizers(self) -> None:
        if self.algorithm.config.enable_rl_module_and_learner:
            optimizers = self.algorithm.learner_group._learner._named_optimizers.values()
        else:
            optimizers = self.algorithm.get_policy()._optimizers
        for optimizer in optimizers:
            optimizer.state.clear()


def raw_restore(folder: str, memory: dict[tuple[str, int], np.ndarray]) -> None:
    """`memory` is filled in the first round, which is not counted."""
    import torch

    for name, entry in json.loads(Path(folder, "rllib_ckpt.json").read_text())["files"].items():
        with Path(folder, name).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        xxhash.xxh3_128(mapped)
        for index, (start, length) in enumerate(entry.get("arrays", [])):
            if (name, index) not in memory:
                memory[name, index] = torch.empty(length, dtype=torch.uint8).numpy()
            memory[name, index][:] = np.frombuffer(mapped, np.uint8, length, start)


@contextlib.contextmanager
def sides(stack: str, parameters: int | None) -> Iterator[tuple[Side, Side, Side, int]]:
    """Stock, ours, the raw limit, and the size of the state."""
    import rllib_ckpt as rc

    theirs = wide_ppo(parameters, stack).build_algo()
    mine = rc.enable(wide_ppo(parameters, stack), verify_every=0).build_algo()
    with tempfile.TemporaryDirectory() as root:
        save = theirs.save_to_path if stack == "new" else theirs.save
        stock = Side(save, theirs.restore, f"{root}/stock", theirs)
        ours = Side(mine.save, mine.restore, f"{root}/ours", mine)
        raw = Side(mine.save, functools.partial(raw_restore, memory={}), f"{root}/raw")
        for algorithm in (theirs, mine):
            algorithm.train()
        for side in (stock, ours, raw):
            side.save_again()
        os.sync()  # or stock's files would be written out during the first rounds
        yield stock, ours, raw, sum(file.stat().st_size for file in ours.files())
    for algorithm in (theirs, mine):
        algorithm.stop()


def after_saves(rounds: int, *contestants: Side) -> list[Cost]:
    """As `race`, with nothing between a side's save and its timed restore."""

    def once(side: Side) -> Cost:
        between = iter([side.save_again, lambda: None])
        return race(1, side, after=lambda _: next(between)())[0]

    costs = zip(*([once(side) for side in contestants] for _ in range(rounds)), strict=True)
    median = statistics.median
    return [Cost(median(c.cpu for c in each), median(c.wall for c in each)) for each in costs]


def show(name: str, stock: Cost, ours: Cost, raw: Cost | None = None) -> None:
    report(f"{name}, wall / stock", ours.wall, stock.wall)
    report(f"{name}, CPU / stock", ours.cpu, stock.cpu)
    if raw:
        report(f"{name}, CPU / raw limit", ours.cpu, raw.cpu)
        report(f"{name}, wall / raw limit", ours.wall, raw.wall)


def measure(stack: str, parameters: int | None, rounds: int, cases: list[str]) -> list[float]:
    """Returns our CPU time, wall time and extra memory, warm."""
    with sides(stack, parameters) as (stock, ours, raw, size):
        name = f"{stack}, {size / 1e6:.0f} MB:"
        warm, memory = race(rounds, stock, ours, raw), extra_memory(ours)
        if "warm" in cases:
            show(f"{name} warm", *warm)
            report(f"{name} extra memory / state", memory, size, unit="MB")
            report(f"{name} stock's", extra_memory(stock), size, unit="MB")
        if "saved" in cases:
            show(f"{name} after a save", *after_saves(rounds, stock, ours, raw))
        if "cold" in cases:
            show(f"{name} not cached", *race(rounds, stock, ours, raw, after=Side.uncache))
        if "fresh" in cases:
            show(f"{name} fresh", *race(rounds, stock, ours, after=Side.forget_optimizers))
        if "memory" in cases:
            show(f"{name} set_state", *race(rounds, set_state(stock()), set_state(ours())))
    return [warm[1].cpu, warm[1].wall, memory]


def set_state(side: Side) -> Callable[[], None]:
    algorithm = side.algorithm
    if algorithm.config.enable_rl_module_and_learner:
        state = algorithm.get_state()
        return lambda: algorithm.set_state(state)
    state = algorithm.__getstate__()
    return lambda: algorithm.__setstate__(state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=25_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--stacks", nargs="+", default=["new", "old"])
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    options = parser.parse_args()
    with local_ray():
        for stack in options.stacks:
            large = measure(stack, options.parameters, options.rounds, options.cases)
            if "scaling" in options.cases:
                tenth = measure(stack, options.parameters // 10, options.rounds, [])
                for name, a, b in zip(("CPU", "wall", "memory"), large, tenth, strict=True):
                    unit = "MB" if name == "memory" else "ms"
                    report(f"{stack}: ten times the parameters, {name}", a, max(b, 1e-9), unit=unit)
            if "small" in options.cases:
                measure(stack, None, 5 * options.rounds, ["warm"])


if __name__ == "__main__":
    main()
