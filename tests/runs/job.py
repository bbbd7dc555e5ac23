"""A user's script, which signals itself at a chosen moment. test_signals.py launches it."""

import contextlib
import functools
import itertools
import json
import os
import re
import sys
import threading
import time
import types

import psutil
import ray

import rllib_ckpt as rc
from rllib_ckpt.runs import run as loop
from tests.configs import tiny

ITERATIONS = 30
RETURN = "env_runners/episode_return_mean"
# The code whose calls count as moments of each kind of work.
PHASES = {
    "train": r"cartpole\.py",
    "save": r"storage/(commit\.py|files\.py (append|_cached|_direct))",
    "prune": r"unfinished\.py _delete_own_files",
}


def config_of(stack, runners=0, exact=True):
    config = tiny("PPO", stack, "filter", num_env_runners=runners)
    return rc.enable(config, verify_every=0, exact_resume=exact, background=stack == "old")


def signal_at(phase, moment, number, to_all=False):
    calls = itertools.count(1)

    @functools.cache
    def is_of_phase(code):
        return re.search(PHASES[phase], f"{code.co_filename} {code.co_name}")

    def count(frame, event, argument):
        code = frame.f_back.f_code if event == "call" and frame.f_back else frame.f_code
        if event in ("call", "c_call") and is_of_phase(code) and next(calls) == moment:
            for child in psutil.Process().children(recursive=True) * to_all:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.send_signal(number)
            os.kill(os.getpid(), number)

    sys.setprofile(count)
    threading.setprofile(count)


def main(address, folder, options, kill=None, every=2):
    ray.init(address, log_to_driver=False, include_dashboard=False)
    algorithm = config_of(**options).build_algo()
    run = rc.Run(folder, every=every, keep=2, best=RETURN)
    if kill:
        signal_at(*kill)
    # An iteration takes an hour by the loop's clock, so a kill may cost no more than one.
    loop.time = types.SimpleNamespace(
        monotonic=lambda: time.monotonic() + 3600 * algorithm.iteration
    )
    for result in run.train(algorithm, ITERATIONS if every == 2 else None):
        print("iteration", result["training_iteration"], flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
