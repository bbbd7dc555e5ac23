"""Run the installed RLlib's example scripts with `enable`, and print a table of what works.

It exits with 1 if `enable` killed, hung or alarmed on any. See docs/contributing/sweep.md.
"""

import argparse
import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from loopback import confine
from sweep_catalog import EXAMPLES, not_run
from sweep_outcomes import TITLES, Outcome, Row, details, harmed, stock_fails, tables

# Imported before `confine()`, multiprocessing would clean up at exit after its folder is gone.
if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    # Idle workers, one for each logical CPU, take longer to start than most examples to train.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # or a busy machine starves the actors, which looks like a hang
    "DISPLAY": "",  # some scripts open a window if they can
}
# Each example's process is forked from one that has imported these, which spares it 7 seconds.
_PRELOADED = ["ray.rllib.algorithms", "torch._dynamo"]
_FORKS = multiprocessing.get_context("forkserver")


def sweep(name: str, stages: list[str], limit: float) -> Row:
    started = time.monotonic()
    row: Row = {}
    # One process does all stages. If it hangs or dies in one, another takes those that are left.
    while not stock_fails(row) and (left := [stage for stage in stages if stage not in row]):
        with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as folder:
            row |= _run(name, left, limit, Path(folder))
    statuses = "; ".join(f"{stage} {outcome.status}" for stage, outcome in row.items())
    print(f"{name} ({time.monotonic() - started:.0f} s): {statuses}", file=sys.stderr)
    print(details(name, row), end="", flush=True)
    return row


def _run(name: str, stages: list[str], limit: float, folder: Path) -> Row:
    """The outcomes up to the first stage that hangs or takes the process with it."""
    (folder / "log").touch()
    receiver, sender = _FORKS.Pipe(duplex=False)
    child = _FORKS.Process(target=_in_child, args=(name, stages, folder, sender))
    child.start()
    sender.close()
    process = psutil.Process(child.pid)
    # Collected as we go, because a dead child no longer leads to its descendants.
    started = {process}
    row: Row = {}
    deadline = time.monotonic() + limit
    try:
        while len(row) < len(stages) and not stock_fails(row):
            ready = receiver.poll(0.5)
            with contextlib.suppress(psutil.NoSuchProcess):
                started.update(process.children(recursive=True))
            if ready and (found := _received(receiver)):
                row |= found
                deadline = time.monotonic() + limit
            elif not child.is_alive():
                outcome = Outcome("crashed", f"exit code {child.exitcode}", _log_tail(folder))
                return row | {stages[len(row)]: outcome}
            elif time.monotonic() > deadline:
                process.send_signal(signal.SIGUSR1)  # makes it log where it is
                time.sleep(1)
                outcome = Outcome("hung", f"over {limit:g} s", _log_tail(folder))
                return row | {stages[len(row)]: outcome}
        return row
    finally:
        for each in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        child.join()


def _in_child(name: str, stages: list[str], folder: Path, sender: "Connection") -> None:
    os.chdir(folder)
    confine(str(folder))
    with open("log", "a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    multiprocessing.set_start_method(None, force=True)  # the default again, for async vector envs
    import sweep_stages

    for stage, outcome in sweep_stages.run(name, stages):
        sender.send({stage: outcome})
    # Stay, so that the parent finds all descendants before it ends them and this process.
    multiprocessing.parent_process().join()


def _received(receiver: "Connection") -> Row:
    try:
        return receiver.recv()
    except EOFError:
        return {}


def _log_tail(folder: Path) -> str:
    return "\n".join((folder / "log").read_text(errors="replace").splitlines()[-60:])


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="examples or their folders; all by default")
    parser.add_argument("--jobs", type=int, default=1, help="how many examples run at once")
    parser.add_argument("--stages", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--limit", type=float, default=180, help="seconds for each stage")
    arguments = parser.parse_args()
    if arguments.jobs < 1 or arguments.limit <= 0:
        parser.error("--jobs and --limit must be positive.")
    for name in arguments.names:
        if not _selected([name]):
            parser.error(f"{name} is not run. {not_run().get(name, 'There is no such example.')}")
    return arguments


def _selected(names: list[str]) -> list[str]:
    """A name is that of an example, with or without its folder, or that of a folder."""
    return [each for each in EXAMPLES if not names or {each, *each.split("/")} & set(names)]


def main() -> int:
    arguments = _arguments()
    confine()
    os.environ.update(_ENVIRONMENT)
    os.environ.pop("WANDB_API_KEY", None)  # with it, the scripts would log to wandb
    _FORKS.set_forkserver_preload(_PRELOADED)
    names = _selected(arguments.names)
    stages = [stage for stage in TITLES if stage in arguments.stages]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        found = pool.map(lambda name: sweep(name, stages, arguments.limit), names)
        rows = dict(zip(names, found, strict=True))
    print(tables(rows, stages, {} if arguments.names else not_run()))
    return 1 if any(map(harmed, rows.values())) else 0


if __name__ == "__main__":
    sys.exit(main())
