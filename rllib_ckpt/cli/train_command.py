"""`rllib-ckpt train`."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from rllib_ckpt.cli import noise
from rllib_ckpt.errors import UsageError
from rllib_ckpt.runs.stopping import Stop, listening


@click.command("train")
@click.argument("config_file", metavar="CONFIG.yaml")
@click.option("--iterations", type=click.IntRange(min=1), help="The total over all launches.")
@click.option("--output", metavar="DIR", help="The run's folder.  [default: runs/CONFIG]")
@click.option(
    "--resume", is_flag=True, help="Go on from the newest good checkpoint, if there is one."
)
@click.option("--verbose", is_flag=True, help="Show Ray's own log.")
def command(
    config_file: str, iterations: int | None, output: str | None, resume: bool, verbose: bool
) -> None:
    """Train from a YAML file, with checked checkpoints.

    \b
    The file's keys, with their defaults:
      algorithm, env        Required. A Gymnasium id or a class's import path.
      api_stack             new, or old
      iterations, stop      10, or no limit if there is a stop
      checkpoint_every      5
      keep, keep_best, keep_every, best, mode    As for Run
      restore               A checkpoint to start from, or to go back to
      enable, config        The options of enable, and RLlib's settings
      optimizer             A class and its arguments
      pbt                   trials (4), perturbation_interval (2), mutations

    Modules are looked for in the current folder first. A file for `rllib train` or Tune is read
    too, if it describes one run. It gets the old API stack if it has a setting that only that one
    reads, such as `model`. Without --resume, a folder that holds a run is an error.

    Ctrl-C, SIGTERM and SIGUSR1 end the iteration and save. A PBT run saves only Tune's state, so
    its trials go back to their last checkpoints. The exit code is then 0 for Ctrl-C, and otherwise
    128 plus the signal's number. A check that is not complete does not change the exit code.
    """
    if not verbose:
        noise.silence_ray()
    with (
        listening() as stop,
        contextlib.nullcontext() if verbose else noise.native_log_hidden(),
    ):
        try:
            _train(config_file, iterations, output, resume, verbose, stop)
        except KeyboardInterrupt:
            if stop.is_urgent or stop.number is None:
                raise


def _train(
    config_file: str,
    iterations: int | None,
    output: str | None,
    resume: bool,
    verbose: bool,
    stop: Stop,
) -> None:
    from rllib_ckpt.cli import runfile
    from rllib_ckpt.storage import locks
    from rllib_ckpt.storage.location import locate

    run = runfile.read(config_file)
    run["iterations"] = iterations or run["iterations"]
    folder = locate(output or os.path.join("runs", Path(config_file).stem))
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--output {folder} is a file, not a folder.")

    from rllib_ckpt.cli import configuring, loop, pbt

    config = configuring.build(run, config_file)
    runner: Any = pbt if "pbt" in run else loop
    with locks.on_run(folder), loop.log_on_console():
        if not resume and runner.holds_run(folder):
            raise UsageError(
                f"{folder} already holds a run. Add --resume, or give another --output."
            )
        for note in run["notes"]:
            loop.say(note)
        if stop.number is not None:
            raise stop.exit()
        with _ray(config, run, verbose):
            stop.install()
            runner.train(config, run, folder, resume, stop)


@contextlib.contextmanager
def _ray(config: Any, run: dict[str, Any], verbose: bool) -> Iterator[None]:
    """Starts a local Ray with a logical CPU for every actor, so that no config waits for ever."""
    import ray
    import torch

    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options: dict[str, Any] = {"log_to_driver": verbose}
    if "RAY_ADDRESS" not in os.environ:
        wanted = config.algo_class.default_resource_request(config.to_dict()).required_resources
        if wanted.get("GPU", 0) > (gpus := torch.cuda.device_count()):
            raise UsageError(f"The config asks for {wanted['GPU']:g} GPUs, and there are {gpus}.")
        cpus = int(wanted["CPU"] + 0.999) * run.get("pbt", {}).get("trials", 1)
        cpus = max(cpus + 4 * config.is_offline, os.cpu_count() or 1)
        options |= {"address": "local", "num_cpus": cpus, "include_dashboard": False}
    try:
        ray.init(**options)
    except SystemExit:  # from Ray's own handler, which has SIGTERM meanwhile
        raise SystemExit(128 + signal.SIGTERM) from None
    try:
        yield
    finally:
        ray.shutdown()
