"""What `Run.train` adds to a run, and how much work a kill would cost it."""

import itertools
import shutil
import statistics
import tempfile
import time

from timing import local_ray, report, wide_ppo

SECONDS = 40


def measure(stack: str, parameters: int | None, steps: int) -> None:
    import rllib_ckpt as rc

    config = wide_ppo(parameters, stack).training(train_batch_size=steps, minibatch_size=steps)
    algorithm, name = rc.enable(config, verify_every=0).build_algo(), f"{stack}, {steps} steps"
    name += f", {parameters or 'default'} parameters"
    saves = []
    for _ in range(5):
        algorithm.train()
        began = time.perf_counter()
        algorithm.save(folder := tempfile.mkdtemp())
        saves.append(time.perf_counter() - began)
        shutil.rmtree(folder)
    with tempfile.TemporaryDirectory() as folder:
        run, trained, heads = rc.Run(folder, every=10**9), [], {}
        for result in run.train(algorithm):
            trained.append(result["time_this_iter_s"])
            if len(trained) == 3:  # after the two saves that time a save
                began = time.perf_counter()
            if len(trained) > 3:
                (job,) = algorithm._ckpt.jobs.values()
                heads.setdefault(job.head.name, now := time.perf_counter())
                if now - began > SECONDS and len(heads) > 2:
                    break
        algorithm.stop()
    report(f"{name}: the loop / its iterations", now - began, sum(trained[3:]))
    longest = max(b - a for a, b in itertools.pairwise(heads.values()))
    report(f"{name}: between saves / a save", longest, statistics.median(saves))
    report(f"{name}: an iteration / a save", *map(statistics.median, (trained, saves)))


if __name__ == "__main__":
    with local_ray():
        for stack in ("new", "old"):
            for parameters, steps in (None, 64), (None, 4000), (5_000_000, 256):
                measure(stack, parameters, steps)
