"""What a check costs, on both stacks.

python scripts/bench_check.py iteration   one check against an iteration of default PPO on CartPole
python scripts/bench_check.py memory      its extra memory against the state, at the peak and after
python scripts/bench_check.py league      a check of many frozen modules against one of a tenth
python scripts/bench_check.py scaling     its time and memory against those of a tenth
"""

import argparse
import ctypes
import functools
import gc
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from timing import (
    Job,
    extra_memory,
    league_of,
    local_ray,
    on_stack,
    process_memory,
    race,
    report,
    wide_ppo,
)


def iteration(stack: str, options: argparse.Namespace) -> None:
    from ray.rllib.algorithms.ppo import PPOConfig

    import rllib_ckpt as rc

    config = on_stack(PPOConfig(), stack).environment("CartPole-v1")
    algorithm = rc.enable(config, verify_every=1).build_algo()
    checks, iterations = [], []
    for _ in range(options.rounds + 1):
        start = time.perf_counter()
        check = algorithm.train()["checkpoint_check"]
        assert check["ok"] and not check["skipped"]
        checks.append(check["seconds"])
        iterations.append(time.perf_counter() - start - checks[-1])
    algorithm.stop()
    report(f"{stack}: first check / iteration", checks[0], iterations[0])
    medians = (statistics.median(each[1:]) for each in (checks, iterations))
    report(f"{stack}: later checks / iteration", *medians)


def memory(stack: str, options: argparse.Namespace) -> None:
    import rllib_ckpt as rc

    algorithm, state = _trained(wide_ppo(options.parameters, stack)), 12 * options.parameters
    idle = _check_process().memory_full_info()
    report(f"{stack}: idle check process, its own / resident", idle.uss, idle.rss, unit="MB")
    with tempfile.TemporaryDirectory() as folder:
        algorithm.save(folder)
        jobs = {
            "periodic check": functools.partial(_check, algorithm),
            "verify(algorithm)": lambda: _require_green(rc.verify(algorithm)),
            "check of Tune's save": functools.partial(_check, algorithm, folder),
        }
        for name, job in jobs.items():
            rounds = [(_extra_memory(job), _left_by(job)) for _ in range(2)]
            peak, left = map(max, zip(*rounds, strict=True))
            report(f"{stack}: {name}, peak / state", peak, state, unit="MB")
            report(f"{stack}: {name}, afterwards / state", left, state, unit="MB")
    algorithm.stop()


def league(stack: str, options: argparse.Namespace) -> None:
    sizes = options.modules, options.modules // 10
    algorithms = [_trained(league_of(size, stack)) for size in sizes]
    names = f"{sizes[0]} / {sizes[1]} modules"
    costs = []
    for algorithm in algorithms:
        start = time.perf_counter()
        _check(algorithm)
        costs.append(time.perf_counter() - start)
        algorithm.train()
    report(f"{stack}: first check, {names}", *costs)
    jobs = [functools.partial(_check, algorithm) for algorithm in algorithms]
    large, small = race(options.rounds, *jobs, after=lambda algorithm: algorithm.train())
    report(f"{stack}: later checks, {names}", large.wall, small.wall)
    for algorithm in algorithms:
        algorithm.stop()


def scaling(stack: str, options: argparse.Namespace) -> None:
    sizes = options.parameters, options.parameters // 10
    algorithms = [_trained(wide_ppo(size, stack)) for size in sizes]
    jobs = [functools.partial(_check, algorithm) for algorithm in algorithms]
    large, small = race(options.rounds, *jobs)
    report(f"{stack}: time, all / a tenth", large.wall, small.wall)
    report(f"{stack}: peak memory, all / a tenth", *map(_extra_memory, jobs), unit="MB")
    for algorithm in algorithms:
        algorithm.stop()


def _trained(config: Any) -> Any:
    import rllib_ckpt as rc

    _check_process()
    algorithm = rc.enable(config, verify_every=0).build_algo()
    algorithm.train()
    return algorithm


@functools.cache
def _check_process() -> psutil.Process:
    """Once it is warm."""
    import rllib_ckpt as rc

    (algorithm := rc.enable(wide_ppo(None)).build_algo()).train()
    algorithm.stop()
    return next(p for p in psutil.Process().children() if "verification" in " ".join(p.cmdline()))


def _extra_memory(job: Job) -> int:
    """The sum of the peaks in this process and in the check process."""
    time.sleep(1)  # in which that frees the last check's copies
    process = _check_process()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before = process_memory("VmHWM", process.pid)
    return extra_memory(job) + process_memory("VmHWM", process.pid) - before


def _check(algorithm: Any, saved: str | None = None) -> Any:
    """As the callback runs it during training, and for a checkpoint that goes to Tune."""
    from rllib_ckpt.verification.check import check

    _require_green(check(algorithm, with_buffers=False, saved=saved))
    return algorithm


def _require_green(found: Any) -> None:
    assert found.ok and found.complete, found


def _left_by(job: Job) -> int:
    """The resident memory that the job adds to both processes for good."""

    def resident() -> int:
        time.sleep(1)
        return process_memory("VmRSS") + process_memory("VmRSS", _check_process().pid)

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident()
    job()
    return resident() - before


if __name__ == "__main__":
    parts = {each.__name__: each for each in (iteration, memory, league, scaling)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    parser.add_argument("--stack", choices=["new", "old"], help="by default, both")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parameters", type=int, default=25_000_000)
    parser.add_argument("--modules", type=int, default=200)
    options = parser.parse_args()
    with local_ray():
        for part in [options.part] if options.part else parts:
            for stack in [options.stack] if options.stack else ["new", "old"]:
                parts[part](stack, options)
