"""One periodic check against one iteration of default PPO on CartPole, in wall time.

python scripts/bench_check.py [--rounds 5]
"""

import argparse
import statistics
import time

from timing import local_ray, on_stack, report


def measure(stack: str, rounds: int) -> None:
    from ray.rllib.algorithms.ppo import PPOConfig

    import rllib_ckpt as rc

    config = on_stack(PPOConfig(), stack).environment("CartPole-v1")
    algorithm = rc.enable(config, verify_every=1).build_algo()
    checks, iterations = [], []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        check = algorithm.train()["checkpoint_check"]
        assert check["ok"] and not check["skipped"]
        checks.append(check["seconds"])
        iterations.append(time.perf_counter() - start - checks[-1])
    algorithm.stop()
    report(f"{stack}: first check / iteration", checks[0], iterations[0])
    medians = (statistics.median(each[1:]) for each in (checks, iterations))
    report(f"{stack}: later checks / iteration", *medians, target=0.02)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    with local_ray():
        for stack in ("new", "old"):
            measure(stack, parser.parse_args().rounds)
