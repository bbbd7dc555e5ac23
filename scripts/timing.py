"""What the benchmarks share: interleaved timing, peak memory, and a quiet local Ray."""

import argparse
import contextlib
import ctypes
import dataclasses
import gc
import itertools
import logging
import os
import random
import re
import resource
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from loopback import confine

Job = Callable[[], Any]
CHUNK = 1 << 19


@dataclasses.dataclass
class Cost:
    """Seconds. `cpu` includes the children that have ended."""

    cpu: float
    wall: float


def race(rounds: int, *jobs: Job, after: Callable[[Any], Any] = lambda _: None) -> list[Cost]:
    """Each job's median. They take turns, in rotating order, after one round to warm up.

    `after` gets each result, untimed.
    """
    costs: list[list[tuple[float, float]]] = [[] for _ in jobs]
    for turn in range(rounds + 1):
        for index in ((turn + offset) % len(jobs) for offset in range(len(jobs))):
            cpu, wall = cpu_seconds(), time.perf_counter()
            result = jobs[index]()
            costs[index].append((cpu_seconds() - cpu, time.perf_counter() - wall))
            after(result)
            del result
    return [Cost(*map(statistics.median, zip(*each[1:], strict=True))) for each in costs]


def extra_memory(job: Job, stays: list[int] | None = None) -> int:
    """By how many bytes the job raises this process's resident memory, at its peak. Linux only.

    What is left of that after the job is appended to `stays`.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = process_memory("VmHWM")
    job()
    peak = process_memory("VmHWM")
    if stays is not None:
        ctypes.CDLL(None).malloc_trim(0)
        stays.append(process_memory("VmRSS") - before)
    return peak - before


def report(name: str, ours: float, stock: float, unit: str = "ms") -> None:
    scale = {"ms": 1e3, "MB": 1e-6}[unit]
    figures = f"{ours * scale:10.2f} / {stock * scale:10.2f} {unit} = {ours / stock:6.3f}"
    print(f"{name:<60}{figures}", flush=True)


def into_new_folder(save: Callable[[str], Any], fsync: bool = False) -> Callable[[], str]:
    def job() -> str:
        save(folder := tempfile.mkdtemp())
        for path in [*Path(folder).rglob("*"), folder] if fsync else ():
            os.fsync(descriptor := os.open(path, os.O_RDONLY))
            os.close(descriptor)
        return folder

    return job


def raw_write(data: np.ndarray, folder: str) -> None:
    digest = xxhash.xxh3_128()
    with open(Path(folder, "raw"), "wb") as file:
        for start in range(0, len(data), CHUNK):
            digest.update(chunk := data[start : start + CHUNK].data)
            file.write(chunk)


def raw_read(size: int, folder: str) -> np.ndarray:
    digest, data = xxhash.xxh3_128(), np.empty(size + 64, np.uint8)
    data = data[-data.ctypes.data % 64 :]  # the kernel can be slow at copying to other addresses
    with open(Path(folder, "raw"), "rb") as file:
        for start in range(0, size, CHUNK):
            file.readinto(chunk := data[start : start + CHUNK].data)
            digest.update(chunk)
    return data


@contextlib.contextmanager
def local_ray() -> Iterator[None]:
    confine()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import ray
    import torch

    torch.set_num_threads(1)
    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


def on_each_network(description: str, measure: Callable[[str, str, str, int], None]) -> None:
    """Runs a script's `measure(stack, kind, unused path, rounds)` for each kind of network."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with local_ray():
        for stack, kind in itertools.product(["new", "old"], ["plain", "filter", "LSTM"]):
            with tempfile.TemporaryDirectory() as folder:
                measure(stack, kind, f"{folder}/saved", rounds)


def wide_ppo(parameters: int | None, stack: str = "new") -> Any:
    """PPO with that many parameters, or RLlib's default net. With Adam, each takes 12 bytes."""
    from ray.rllib.algorithms.ppo import PPOConfig

    # The actor and the critic have one square layer each.
    width = int((parameters / 2) ** 0.5) if parameters else 256
    model = {"fcnet_hiddens": [width, width], "vf_share_layers": False}
    config = on_stack(PPOConfig(), stack).environment("CartPole-v1").env_runners(num_env_runners=0)
    config.training(train_batch_size=8, minibatch_size=8, num_epochs=1)
    return config.rl_module(model_config=model) if stack == "new" else config.training(model=model)


def league_of(size: int, stack: str) -> Any:
    """One module trains, and in each episode it meets one of the others."""
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    def seat(agent: int, episode: Any, *args: Any, **kwargs: Any) -> str:
        return f"p{random.randrange(1, size)}" if agent else "p0"

    config = wide_ppo(None, stack).environment(MultiAgentCartPole, env_config={"num_agents": 2})
    return config.multi_agent(
        policies=[f"p{number}" for number in range(size)],
        policies_to_train=["p0"],
        policy_mapping_fn=seat,
        policy_map_capacity=size,
    )


def on_stack(config: Any, stack: str) -> Any:
    new = stack == "new"
    config.debugging(log_sys_usage=False)
    return config.api_stack(
        enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new
    )


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def process_memory(field: str, process: int | str = "self") -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])
