"""The training loop of `rllib-ckpt train`."""

import contextlib
import logging
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from rllib_ckpt.errors import UsageError, printable
from rllib_ckpt.reading import newest
from rllib_ckpt.rllib.ray_internals.remote import as_checkpoint_error
from rllib_ckpt.storage.location import Location
from rllib_ckpt.verification.callback import RESULT_KEY

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def starting_point(folder: Location, resume: bool) -> Location | None:
    if resume:
        with _log_on_console():
            return newest.find(folder)
    if any(entry.base_name.startswith("checkpoint_") for entry in folder.entries()):
        raise taken(folder)
    return None


def taken(folder: Location) -> UsageError:
    return UsageError(f"{folder} already holds a run. Add --resume, or give another --output.")


def train(
    config: AlgorithmConfig,
    run: dict[str, Any],
    folder: Location,
    start: Location | None,
    stop: threading.Event,
) -> None:
    with _log_on_console():
        with as_checkpoint_error(f"Building {run['algorithm']}"):
            algorithm = config.build_algo()
        try:
            if folder.is_local:  # where a failed check leaves its evidence
                with contextlib.suppress(OSError):
                    os.rmdir(algorithm.logdir)
                algorithm._logdir = folder.path
            if start is not None:
                algorithm.restore(start)
                say(f"Resumed from {start} at iteration {algorithm.iteration}.")
            saved = _iterate(algorithm, run, folder, stop)
        finally:
            algorithm.stop()
    ending = "Stopped" if stop.is_set() else "Done"
    say(f"{ending} at iteration {algorithm.iteration}." + (f" Saved to {saved}" if saved else ""))


def say(text: str) -> None:
    console.print(printable(text))


def line(result: dict[str, Any], label: str = "") -> Text:
    """One iteration: its steps, its return and its check."""
    sources = result.get("env_runners"), result.get("evaluation", {}).get("env_runners")
    mean = next(
        (s["episode_return_mean"] for s in sources if s and "episode_return_mean" in s), None
    )
    shown = "-" if mean is None or math.isnan(mean) else f"{mean:.1f}"
    steps = int(result.get("num_env_steps_sampled_lifetime", 0))
    text = Text(f"{label}iteration {result['training_iteration']:>3}  steps {steps:>7}  ")
    text.append(f"return {shown:>7}")
    if check := result.get(RESULT_KEY):
        verdict, colour = "ok", "green"
        if not check["ok"]:
            verdict, colour = f"FAILED: {check['first_difference']}", "red"
        elif not check["complete"]:
            verdict, colour = "NOT COMPLETE", "yellow"
        text.append(f"  check {verdict} ({check['seconds']:.2f} s)", colour)
    return text


def _iterate(
    algorithm: Algorithm, run: dict[str, Any], folder: Location, stop: threading.Event
) -> Location | None:
    last, saved = run["iterations"], None
    columns = run["algorithm"], BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console) as progress:
        bar = progress.add_task("", total=last, completed=algorithm.iteration)
        done = algorithm.iteration >= last or stop.is_set()
        while not done:
            console.print(line(algorithm.train()))
            progress.advance(bar)
            done = algorithm.iteration >= last or stop.is_set()
            if done or algorithm.iteration % run["checkpoint_every"] == 0:
                algorithm.save(saved := folder / f"checkpoint_{algorithm.iteration:06d}")
    return saved


@contextlib.contextmanager
def _log_on_console() -> Iterator[None]:
    """Our warnings, above the progress bar."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(record.getMessage(), style="yellow")

    logger = logging.getLogger("rllib_ckpt")
    logger.addHandler(handler := Handler(logging.WARNING))
    try:
        yield
    finally:
        logger.removeHandler(handler)
