"""Saves and restores of RLlib's default net, alone and in a league, in CPU time against stock.

    python scripts/bench_sizes.py [--modules 40] [--rounds 15] [--stacks new old]

In a league one module trains, and in each episode it plays one of the others, which are frozen.
Each save goes to a new folder, after an iteration. Each restore finds the trained module
changed. A "first" save or restore finds every module changed.
"""

import argparse
import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import Cost, extra_memory, league_of, local_ray, race, report, wide_ppo


class Side:
    def __init__(self, config: Any, root: str) -> None:
        self.algorithm, self.root = config.build_algo(), root
        self.folders: list[str] = []
        self.train().save().train().save()

    def train(self) -> "Side":
        self.algorithm.train()
        return self.change()

    def change(self, only: str | None = "p0") -> "Side":
        """Edits weights. On the old stack, stock may crash if it trains on after a restore."""
        algorithm = self.algorithm
        if algorithm.config.enable_rl_module_and_learner:
            networks = dict(algorithm.learner_group._learner.module.items())
        else:
            networks = {name: each.model for name, each in algorithm.env_runner.policy_map.items()}
        for network in [networks[only]] if only in networks else networks.values():
            for weight in network.parameters():
                weight.data += 1e-3
        while len(self.folders) > 2:
            shutil.rmtree(self.folders.pop(0))
        return self

    def save(self) -> "Side":
        self.folders.append(folder := tempfile.mkdtemp(dir=self.root))
        is_new = self.algorithm.config.enable_rl_module_and_learner
        (self.algorithm.save_to_path if is_new else self.algorithm.save)(folder)
        return self

    def restore(self) -> "Side":
        self.algorithm.restore(self.folders[-1])
        return self

    def sizes(self) -> tuple[int, int]:
        """The last checkpoint's bytes that the one before it does not share, and all of them."""
        files = [each.stat() for each in Path(self.folders[-1]).rglob("*") if each.is_file()]
        return sum(f.st_size for f in files if f.st_nlink == 1), sum(f.st_size for f in files)


def measure(stack: str, modules: int, rounds: int) -> list[float]:
    """Returns our CPU time and extra memory for a save and for a restore."""
    import rllib_ckpt as rc

    def config() -> Any:
        return league_of(modules, stack) if modules > 1 else wide_ppo(None, stack)

    def compared(what: str, job: Callable[[Side], Side], after: Callable[[Side], Side]) -> Cost:
        theirs, mine = race(rounds, lambda: job(stock), lambda: job(ours), after=after)
        report(f"{stack}, {modules} module(s): {what}", mine.cpu, theirs.cpu)
        return mine

    with tempfile.TemporaryDirectory() as root:
        stock, ours = Side(config(), root), Side(rc.enable(config(), verify_every=0), root)
        save = compared("save", Side.save, Side.train)
        if modules > 1:
            report(f"{stack}, {modules} module(s): new bytes", *ours.sizes(), unit="MB")
        restore = compared("restore", Side.restore, Side.change)
        memory = [extra_memory(ours.save), extra_memory(ours.change().restore)]
        if modules > 1:
            compared("first save", Side.save, lambda side: side.change(None))
            compared("first restore", Side.restore, lambda side: side.change(None))
        for side in (stock, ours):
            side.algorithm.stop()
    return [save.cpu, restore.cpu, *memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--stacks", nargs="+", default=["new", "old"])
    parser.add_argument("--growth", action="store_true", help="also ten times the modules")
    options = parser.parse_args()
    with local_ray():
        for stack in options.stacks:
            measure(stack, 1, 4 * options.rounds)
            small = measure(stack, options.modules, options.rounds)
            if not options.growth:
                continue
            with contextlib.redirect_stdout(None):
                large = measure(stack, 10 * options.modules, 3)
            names = "save", "restore", "memory of a save", "memory of a restore"
            for name, a, b in zip(names, large, small, strict=True):
                unit = "MB" if "memory" in name else "ms"
                report(f"{stack}: ten times the modules, {name}", a, max(b, 1e-9), unit=unit)


if __name__ == "__main__":
    main()
