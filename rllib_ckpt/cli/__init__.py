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
from rllib_ckpt.errors import CheckpointError, UsageError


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


_ALL = (
    train_command.command,
    commands.list_command,
    commands.inspect_command,
    commands.verify_command,
    commands.evaluate_command,
    commands.diff_command,
    commands.export_command,
    commands.migrate_command,
)


@click.group(cls=_Commands, commands=list(map(_importing_from_here, _ALL)))
@click.version_option(package_name="rllib_ckpt")
def main() -> None:
    """Train with, list, inspect, verify, evaluate, diff, export and migrate RLlib checkpoints."""
