"""What the attributes of the user's objects cost, on both stacks.

python scripts/bench_attributes.py history    a callback's list, against one pickle and its load
python scripts/bench_attributes.py scaling    its time and memory against those of a tenth
python scripts/bench_attributes.py constant   the build with a large constant, against stock's

Times are CPU times. That of a check includes the check process's.
"""

import argparse
import dataclasses
import functools
import gc
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from bench_check import _check, _check_process
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from timing import Job, extra_memory, local_ray, on_stack, race, report

import rllib_ckpt as rc


@dataclasses.dataclass
class Step:
    t: int
    reward: float


@dataclasses.dataclass(slots=True, frozen=True)
class SlottedStep:
    t: int
    reward: float


class Pair(NamedTuple):
    t: int
    reward: float


ITEMS = {
    "dataclass": lambda i: Step(i, i / 2),
    "slotted": lambda i: SlottedStep(i, i / 2),
    "namedtuple": lambda i: Pair(i, i / 2),
    "dict": lambda i: {"t": i, "reward": i / 2},
    "float": float,
    "array": lambda i: np.full(4, i, np.float32),
    "tensor": lambda i: torch.full((4,), float(i)),
}
CONSTANTS = {
    "module": lambda mb: torch.nn.Embedding.from_pretrained(torch.ones(mb << 10, 256)),
    "array": lambda mb: np.ones(mb << 17),
    "table": lambda mb: pd.DataFrame(np.ones((mb << 14, 8))),
}
SHARED: dict[str, Any] = {}


class History(RLlibCallback):
    def __init__(self) -> None:
        self.items: list[Any] = []


class Encoding(RLlibCallback):
    def __init__(self) -> None:
        self.constant = _shared()["constant"]


class Market(gym.Wrapper):
    def __init__(self, _: object) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.constant = _shared()["constant"]


def _shared() -> dict[str, Any]:
    return sys.modules["__main__"].SHARED  # RLlib would pickle a global with the class


def history(stack: str, options: argparse.Namespace) -> None:
    for kind in options.kinds or ITEMS:
        for jobs in _jobs(stack, kind, options.items):
            unit, *costs = _cpu_seconds(options.rounds, list(jobs.values()))
            for name, cost in zip(list(jobs)[1:], costs, strict=True):
                report(f"{stack}: {kind}, {name} / pickle", cost, unit)


def scaling(stack: str, options: argparse.Namespace) -> None:
    for kind in options.kinds or ITEMS:
        sizes = (_jobs(stack, kind, size) for size in (options.items, options.items // 10))
        for large, small in zip(*sizes, strict=True):
            for name in large:
                title, jobs = f"{stack}: {kind}, {name}, all / a tenth", [large[name], small[name]]
                report(title, *_cpu_seconds(options.rounds, jobs))
                report(title, *(max(extra_memory(job), 1) for job in jobs), unit="MB")


def constant(stack: str, options: argparse.Namespace) -> None:
    for kind in options.kinds or CONSTANTS:
        SHARED["constant"] = CONSTANTS[kind](options.megabytes)
        in_envs = _config(stack).environment(Market).env_runners(num_envs_per_env_runner=8)
        for place, config in (("callback", _config(stack).callbacks(Encoding)), ("envs", in_envs)):
            built: list[Any] = []
            configs = rc.enable(config.copy()), config
            jobs = [lambda c=c, built=built: built.append(_built(c)) for c in configs]
            ours, stock = race(options.rounds, *jobs, after=lambda _, b=built: b.pop().stop())
            report(f"{stack}: {kind} in {place}, build / stock's", ours.cpu, stock.cpu)
            more = extra_memory(jobs[0]) - extra_memory(jobs[1])
            size = options.megabytes << 20
            report(f"{stack}: {kind} in {place}, memory above stock's / size", more, size, "MB")
            for algorithm in built:
                algorithm.stop()


def _config(stack: str) -> Any:
    config = on_stack(PPOConfig(), stack).environment("CartPole-v1").env_runners(num_env_runners=0)
    config.training(train_batch_size=8, minibatch_size=8, num_epochs=1)
    model = {"fcnet_hiddens": [8]}
    return config.rl_module(model_config=model) if stack == "new" else config.training(model=model)


def _built(config: Any) -> Any:
    from rllib_ckpt.rllib.preparing import finish_build

    finish_build(algorithm := config.build_algo())
    return algorithm


def _jobs(stack: str, kind: str, size: int) -> Iterator[dict[str, Job]]:
    """Yields once the jobs on an Algorithm with a history, and then stops that."""
    from rllib_ckpt.rllib.user_state.scopes import callbacks_of

    config, folder = _config(stack).callbacks(History), tempfile.mkdtemp()
    holding, new = (rc.enable(config.copy(), verify_every=0).build_algo() for _ in range(2))
    holding.train()
    items, new_items = (
        next(c.items for c in callbacks_of(each) if isinstance(c, History))
        for each in (holding, new)
    )
    items += map(ITEMS[kind], range(size))
    holding.save(folder)

    def restore_into_new() -> None:
        new.restore(folder)
        assert len(new_items) == size
        new_items.clear()

    yield {
        "pickle": lambda: len(pickle.loads(pickle.dumps(items))),
        "save": functools.partial(holding.save, folder),
        "restore into a new one": restore_into_new,
        "restore into its holder": functools.partial(holding.restore, folder),
        "check": functools.partial(_check, holding),
    }
    holding.stop()
    new.stop()
    shutil.rmtree(folder)


def _cpu_seconds(rounds: int, jobs: list[Job]) -> list[float]:
    """Races the jobs, and adds to each what the check process has spent on it."""
    process, elsewhere = _check_process(), [list[float]() for _ in jobs]

    def watched(job: Job, spent: list[float]) -> None:
        before = sum(process.cpu_times()[:2])
        job()
        while process.status() == "running":  # it frees its copies after it has answered
            time.sleep(0.01)
        spent.append(sum(process.cpu_times()[:2]) - before)

    # Without the collection, a job would pay for the garbage of the one before.
    watches = map(functools.partial, [watched] * len(jobs), jobs, elsewhere)
    costs = race(rounds, *watches, after=lambda _: gc.collect())
    return [cost.cpu + np.median(more[1:]) for cost, more in zip(costs, elsewhere, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["history", "scaling", "constant"])
    parser.add_argument("--stacks", nargs="+", default=["new", "old"])
    parser.add_argument("--kinds", nargs="+")
    parser.add_argument("--items", type=int, default=60_000)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with local_ray():
        for each in arguments.stacks:
            globals()[arguments.what](each, arguments)
