"""Each public call and command once, on a small and a large checkpoint, in CPU seconds.

    python scripts/bench_calls.py [--stacks new old] [--sizes small large] [--commands]

The small one is SAC on Pendulum, with its default nets. The large one is a league of 12 LSTMs with
an observation filter. Calls that share a process have their imports behind them after the first.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from timing import cpu_seconds, league_of, local_ray, on_stack


def config_of(size: str, stack: str) -> Any:
    from ray.rllib.algorithms.sac import SACConfig
    from ray.rllib.connectors.env_to_module import MeanStdFilter

    if size == "small":
        config = on_stack(SACConfig(), stack).environment("Pendulum-v1")
        if stack == "old":
            config.replay_buffer_config["type"] = "MultiAgentPrioritizedReplayBuffer"
        return config.reporting(min_time_s_per_iteration=0).training(
            num_steps_sampled_before_learning_starts=99
        )
    model = {"fcnet_hiddens": [700, 700], "use_lstm": True, "max_seq_len": 4}
    config = league_of(12, stack)
    if stack == "old":
        return config.training(model=model).env_runners(observation_filter="MeanStdFilter")
    return config.rl_module(model_config=model).env_runners(
        env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=True)
    )


def calls(size: str, stack: str, root: str) -> dict[str, Callable[[], Any]]:
    import rllib_ckpt as rc

    algorithm = rc.enable(config_of(size, stack), verify_every=0).build_algo()
    algorithm.train()
    a, b, state = f"{root}/checkpoint_1", f"{root}/checkpoint_2", {}
    which: dict[str, Any] = {"trusted": True, "policy_id": "p0" if size == "large" else None}
    run = rc.Run(f"{root}/run")
    return {
        "stock's build": lambda: config_of(size, stack).build_algo().stop(),
        "enable and build": lambda: rc.enable(config_of(size, stack)).build_algo().stop(),
        "save": partial(algorithm.save, a),
        "train": algorithm.train,
        "second save": partial(algorithm.save, b),
        "preview": partial(rc.preview, algorithm, a),
        "restore": partial(algorithm.restore, a),
        "get_state": lambda: state.update(algorithm.get_state()),
        "set_state": partial(algorithm.set_state, state),
        "Run.save": partial(run.save, algorithm),
        "Run.resume": partial(run.resume, algorithm),
        "verify of the Algorithm": partial(rc.verify, algorithm),
        "verify of a folder": partial(rc.verify, a),
        "load": partial(rc.load, a),
        "inspect": partial(rc.inspect, a),
        "diff": partial(rc.diff, a, b),
        "load_policy": partial(rc.load_policy, a, **which),
        "evaluate": partial(rc.evaluate, a, **which),
        "export to rllib": partial(rc.export, a, f"{root}/stock", "rllib", trusted=True),
        "export to ONNX": partial(rc.export, a, f"{root}/policy.onnx", **which),
        "load_policy of ONNX": partial(rc.load_policy, f"{root}/policy.onnx"),
        "warm_start": partial(rc.warm_start, algorithm, b, trusted=True),
        "from_checkpoint": lambda: type(algorithm).from_checkpoint(a).stop(),
        "load_algorithm": lambda: rc.load_algorithm(a, trusted=True).stop(),
        "stop": algorithm.stop,
    }


def commands(size: str, stack: str, root: str) -> dict[str, Callable[[], Any]]:
    a, b = f"{root}/checkpoint_1", f"{root}/checkpoint_2"
    which = ["--trusted", *(["--policy", "p0"] if size == "large" else [])]
    lines = [["list", root], ["inspect", a], ["diff", a, b], ["verify", a], ["evaluate", a, *which]]
    lines.append(["export", a, f"{root}/command.onnx", *which])
    if stack == "old":
        lines.append(["migrate", a, f"{root}/migrated", "--trusted"])
    program = os.path.join(os.path.dirname(sys.executable), "rllib-ckpt")

    def run(*line: str) -> None:
        done = subprocess.run([*line], capture_output=True, text=True)
        if done.returncode > ("diff" in line):
            raise RuntimeError(done.stderr.strip()[-300:])

    jobs = {f"rllib-ckpt {line[0]}": partial(run, program, *line) for line in lines}
    return {"import ray.rllib": partial(run, sys.executable, "-c", "import ray.rllib"), **jobs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", nargs="+", default=["new", "old"])
    parser.add_argument("--sizes", nargs="+", default=["small", "large"])
    parser.add_argument("--commands", action="store_true")
    options = parser.parse_args()
    with local_ray():
        for stack, size in ((stack, size) for stack in options.stacks for size in options.sizes):
            with tempfile.TemporaryDirectory() as root:
                jobs = calls(size, stack, root)
                for name, job in (
                    jobs | (commands(size, stack, root) if options.commands else {})
                ).items():
                    start, problem = cpu_seconds(), ""
                    try:
                        job()
                    except Exception as error:
                        problem = f"  failed: {error}"
                    print(
                        f"{stack}, {size}: {name:<28}{cpu_seconds() - start:7.3f} s{problem}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
