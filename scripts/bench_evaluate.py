"""`evaluate` against a loop over `policy.act`, and `--all` against separate evaluations.

    python scripts/bench_evaluate.py [--rounds 3]

Each pair is timed in turns, in one process that has done its imports. The figures are medians of
CPU time. `evaluate` is timed whole: it opens and verifies the checkpoint, builds and proves the
network, and makes the envs. The loop is given its policy and its env, and only plays.
"""

import functools
import time
from typing import Any

import gymnasium as gym
import numpy as np
from bench_serving import make_config
from timing import extra_memory, on_each_network, race, report

EPISODES, CHECKPOINTS = 32, 8


def loop(policy: Any, env: gym.Env) -> list[float]:
    returns = []
    for seed in range(EPISODES):
        (obs, _), total, done = env.reset(seed=seed), 0.0, False
        policy.reset()
        while not done:
            obs, reward, *ends, _ = env.step(policy.act(obs))
            total, done = total + float(reward), any(ends)
        returns.append(total)
    return returns


def slow_to_make() -> gym.Env:
    """Takes 0.2 s, as an env might that reads its data."""
    end = time.process_time() + 0.2
    while time.process_time() < end:
        pass
    return gym.make("Pendulum-v1")


def measure(stack: str, kind: str, run: str, rounds: int) -> None:
    import rllib_ckpt as rc

    config = make_config(stack, kind).env_runners(num_env_runners=0)
    algo = rc.enable(config, verify_every=0).build_algo()
    list(rc.Run(run, every=1, keep=CHECKPOINTS).train(algo, CHECKPOINTS if kind == "filter" else 1))
    algo.stop()

    ours = functools.partial(rc.evaluate, run, episodes=EPISODES)
    by_hand = functools.partial(loop, rc.load_policy(run), gym.make("Pendulum-v1"))
    np.testing.assert_allclose(ours().returns, by_hand(), rtol=1e-5)
    report(f"evaluate, {stack} stack, {kind}", *(t.cpu for t in race(rounds, ours, by_hand)))
    if kind == "filter":
        more = functools.partial(ours, episodes=10 * EPISODES)
        name = f"ten times the episodes, {stack} stack"
        report(name, *(t.cpu for t in race(rounds, more, ours)))
        report(f"{name}, memory", extra_memory(more), extra_memory(ours), unit="MB")
        measure_all(f"--all, {stack} stack", run, None, rounds)
        measure_all(f"--all, {stack} stack, an env that takes 0.2 s", run, slow_to_make, rounds)


def measure_all(name: str, run: str, env: Any, rounds: int) -> None:
    """Each checkpoint plays the default 10 episodes. Only `--all` has to find and check them."""
    import rllib_ckpt as rc
    from rllib_ckpt.cli import ranking
    from rllib_ckpt.storage.remembered import remembering

    options = dict.fromkeys(("env_config", "config", "opponent", "policy_id"))

    def together() -> list[Any]:
        with remembering():
            given = {"env": env, "fresh_env": False, "trusted": False}
            return ranking.rank(run, None, options | given)[0]

    ranked = together()

    def apart() -> list[Any]:
        return [rc.evaluate(each.checkpoint, env) for each in ranked]

    assert len(ranked) == CHECKPOINTS and ranked == apart()
    report(name, *(t.cpu for t in race(rounds, together, apart)))


if __name__ == "__main__":
    on_each_network(__doc__, measure)
