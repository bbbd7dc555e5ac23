"""The `rllib-ckpt` command. Exit 0: fine, 1: a difference or damage, 2: wrong use.

Each subcommand is a module that defines `command`, and imports ray and torch only when it runs.
"""

import importlib
from typing import Any

import click

from rllib_ckpt.errors import CheckpointError, UsageError

_COMMANDS = ["train", "inspect", "verify", "diff", "export"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CheckpointError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=_Commands)
@click.version_option(package_name="rllib_ckpt")
def main() -> None:
    """Train with, inspect, verify, compare and export RLlib checkpoints."""
