"""The training loop of `rllib-ckpt train`, which is `Run`'s."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from rllib_ckpt.cli.runfile import NO_LIMIT
from rllib_ckpt.errors import printable
from rllib_ckpt.reading.releases import results
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.remote import as_checkpoint_error
from rllib_ckpt.runs import limits
from rllib_ckpt.runs.retention import Retention
from rllib_ckpt.runs.run import Run
from rllib_ckpt.runs.stopping import Stop
from rllib_ckpt.storage import finding
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.names import NUMBERED, RESUME_POINT
from rllib_ckpt.verification.callback import RESULT_KEY

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


class _CommandsRun(Run):
    def begin(self, algorithm: Algorithm, resume: bool) -> None:
        """Resumes before `train`, for the progress bar.

        Without --resume, the folder holds no run.
        """
        job = self._job_by_hand(algorithm)
        if resume:
            job.start()
        else:
            job.join_to_save()


def holds_run(folder: Location) -> bool:
    found = finding.checkpoints(folder) if folder.exists() else []
    names = NUMBERED, RESUME_POINT
    return any(c.parent.path == folder.path and c.name.startswith(names) for c in found)


def train(
    config: AlgorithmConfig, file: dict[str, Any], folder: Location, resume: bool, stop: Stop
) -> None:
    retention = {key: file[key] for key in vars(Retention()) if key in file}
    run = _CommandsRun(folder, file["checkpoint_every"], **retention)
    with as_checkpoint_error(f"Building {file['algorithm']}"):
        algorithm = config.build_algo()
    try:
        if folder.is_local:  # where a failed check leaves its evidence
            with contextlib.suppress(OSError):
                os.rmdir(algorithm.logdir)
            algorithm._logdir = folder.path
        if "restore" in file:
            algorithm.restore(file["restore"])
        run.begin(algorithm, resume)
        before = algorithm.iteration
        reason = _iterate(run, algorithm, file)
    finally:
        if stop.number in (None, signal.SIGINT) and not stop.is_urgent:
            algorithm.stop()
        else:  # the signal may have ended Ray too, and a call to its actors would hang
            checkpointer_of(algorithm).stop()
    if stop.number is not None:
        raise stop.exit()
    saved = f" Saved to {run.latest}" if algorithm.iteration > before else ""
    say(f"Done at iteration {algorithm.iteration}{reason}.{saved}")
    if "best" in file and (best := run.best):
        say(f"The best is {best}")


def say(text: str) -> None:
    console.print(printable(text))


def line(result: dict[str, Any], label: str = "") -> Text:
    """Returns the line for one iteration: its steps, its return and its check."""
    progress = results.progress(results.numbers(result))
    shown = f"{progress['episode_return']:.1f}" if "episode_return" in progress else "-"
    steps = progress.get("steps", 0)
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


@contextlib.contextmanager
def log_on_console() -> Iterator[None]:
    """Shows our progress and warnings above the progress bar."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            style = "yellow" if record.levelno > logging.INFO else None
            console.print(record.getMessage(), style=style)

    logger = logging.getLogger("rllib_ckpt")
    logger.addHandler(handler := Handler(logging.INFO))
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _iterate(run: Run, algorithm: Algorithm, file: dict[str, Any]) -> str:
    """Returns which limit of `stop` has ended it, if one has."""
    last, stop = None if file["iterations"] == NO_LIMIT else file["iterations"], file["stop"]
    columns = file["algorithm"], BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with (
        Progress(*columns, console=console) as progress,
        contextlib.closing(run.train(algorithm, last, stop)) as iterations,
    ):
        bar = progress.add_task("", total=last, completed=algorithm.iteration)
        for result in iterations:
            console.print(line(result))
            progress.advance(bar)
    name = limits.reached(stop, checkpointer_of(algorithm).outcome.reported())
    return f", as {name} has reached {stop[name]:g}" if name else ""
