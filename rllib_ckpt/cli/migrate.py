"""`rllib-ckpt migrate`."""

import os
import sys
from typing import Any

import click
import yaml

from rllib_ckpt.cli import noise
from rllib_ckpt.cli.runfile import Loader
from rllib_ckpt.errors import UsageError, printable
from rllib_ckpt.reading.settings import merge


@click.command("migrate")
@click.argument("path")
@click.argument("out")
@click.option("--env", metavar="ID", help="A Gymnasium id, or the import path of a class.")
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Replace a setting, as in model.fcnet_activation=relu. Can be repeated.",
)
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code where it has any.")
def command(path: str, out: str, env: str | None, settings: tuple[str, ...], trusted: bool) -> None:
    """Move a checkpoint from RLlib's old API stack to the new one.

    The new policy is compared with the old one before the new folder OUT is written. PATH stays as
    it is.
    """
    overrides: dict[str, Any] = {"env": env} if env else {}
    for setting in settings:
        overrides = merge(overrides, _parsed(setting))
    noise.silence_ray()
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")  # the runners' start-up chatter
    from rllib_ckpt.api.migrating.migrate import migrate_to_folder

    if env or trusted:
        sys.path.append(os.getcwd())  # as for a script that lies there
    with noise.own_warnings_shown(), noise.native_log_hidden():
        proof = migrate_to_folder(path, out, overrides, trusted)
    click.echo(printable(f"Wrote {out}"))
    click.echo(printable(proof))


def _parsed(setting: str) -> dict[str, Any]:
    key, equals, text = setting.partition("=")
    if not key or not equals:
        raise UsageError(f"--set takes KEY=VALUE, not {setting!r}.")
    try:
        value = yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise UsageError(f"--set {key}: {text!r} is no YAML value.") from error
    for part in reversed(key.split(".")):
        value = {part: value}
    return value
