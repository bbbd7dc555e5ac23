"""What `exact_resume` costs on each simulator, against playing the bare env, in CPU time.

python scripts/bench_simulators.py [--steps 1000] [--rounds 5]
"""

import argparse

import gymnasium as gym
from timing import race, report

from rllib_ckpt.rllib.envs import snapshot

# By id: the arguments.
SIMULATORS = {
    "HalfCheetah-v5": {},
    "LunarLander-v3": {},
    "BipedalWalker-v3": {},
    "ale_py:ALE/Pong-v5": {"frameskip": 1},
}


def play(env: gym.Env, steps: int) -> None:
    """One episode, which goes on past its end, so that each simulator plays as many steps."""
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        env.step(env.action_space.sample())


def measure(name: str, steps: int, rounds: int) -> None:
    bare, watched, restored = (gym.make(name, **SIMULATORS[name]) for _ in range(3))
    snapshot.watch(watched)
    snapshot.watch(restored)
    play(watched, steps)
    saved = snapshot.dumps(watched)
    stock, stepping, saving, restoring = race(
        rounds,
        lambda: play(bare, steps),
        lambda: play(watched, steps),
        lambda: snapshot.dumps(watched),
        lambda: snapshot.loads(restored, *saved),
    )
    for title, cost in {"steps": stepping, "save": saving, "restore": restoring}.items():
        report(f"{name}: {title} / {steps} bare steps", cost.cpu, stock.cpu)
    print(f"{name}: {sum(map(len, saved)) / 1e3:.0f} kB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for each in SIMULATORS:
        measure(each, arguments.steps, arguments.rounds)
