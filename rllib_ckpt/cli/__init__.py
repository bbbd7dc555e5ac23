"""The `rllib-ckpt` command. Exit 0: fine, 1: a difference or damage, 2: wrong use.

A subcommand imports numpy, ray and torch only when it runs, so that `--help` is quick.
"""

import functools
import io
import os
import sys
from typing import Any

import click

from rllib_ckpt.cli import commands, train_command
from rllib_ckpt.errors import CheckpointError, UsageError, printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # On Windows a pipe takes cp1252 or the like, which lacks most characters of a name.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except CheckpointError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


def _importing_from_here(command: click.Command) -> click.Command:
    """Lets a command that is asked to run the user's code find it in the current folder."""
    run: Any = command.callback

    @functools.wraps(run)
    def callback(**options: Any) -> Any:
        if options.get("trusted") or options.get("env"):
            sys.path.insert(0, os.getcwd())
        return run(**options)

    command.callback = callback
    return command


def _with_best(command: click.Command, *paths: str) -> click.Command:
    """Adds `--best`, which puts its best checkpoint in the place of each run's folder."""
    run: Any = command.callback

    @functools.wraps(run)
    def callback(best: bool, **options: Any) -> Any:
        from rllib_ckpt.reading.catalog.listing import best_in
        from rllib_ckpt.serving.exported import is_export

        takes_all = options.get("ranks") or options.get("plot")
        if best and takes_all:
            raise UsageError("--best takes one checkpoint, and --all and --plot take all.")
        for name in paths:
            path = options[name]
            wants_checkpoint = command.name != "evaluate" or best or takes_all
            if wants_checkpoint and os.path.isfile(path) and is_export(path):
                raise UsageError(f"{path} is an export, and no checkpoint. `evaluate` plays it.")
            if best:
                options[name], why = best_in(path)
                click.echo(printable(f"The best, by {why}, is {options[name]}"), err=True)
        return run(**options)

    help = "Take a run's best checkpoint, which `list` marks, and not its newest."
    command.params.append(click.Option(["--best"], is_flag=True, help=help))
    command.callback = callback
    return command


_ALL = (
    train_command.command,
    commands.list_command,
    _with_best(commands.inspect_command, "path"),
    _with_best(commands.verify_command, "path"),
    _with_best(commands.evaluate_command, "path"),
    _with_best(commands.diff_command, "a", "b"),
    _with_best(commands.export_command, "path"),
    _with_best(commands.migrate_command, "path"),
)


@click.group(cls=_Commands, commands=list(map(_importing_from_here, _ALL)))
@click.version_option(package_name="rllib_ckpt")
def main() -> None:
    """Train with, list, inspect, verify, evaluate, diff, export and migrate RLlib checkpoints."""
