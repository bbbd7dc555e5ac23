"""The subcommands that pass their options to one function of the API, and print its result."""

import json
import os
from typing import Any

import click

from rllib_ckpt.cli import noise, parsing
from rllib_ckpt.errors import UsageError, printable
from rllib_ckpt.serving.export.file_formats import FORMATS

_WEIGHTS = {
    True: "The weights are identical.",
    False: "The weights differ.",
    None: "The weights cannot be compared: one side has none that can be read.",
}


@click.command("verify")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code to replay its probe.")
def verify_command(path: str, as_json: bool, trusted: bool) -> None:
    """Check a checkpoint, or each one in a run's folder.

    Exits with 1 if a check fails or a probe cannot run, and with 2 if only --trusted is missing.
    """
    from rllib_ckpt.api.verify import verify

    noise.silence_ray()
    report = verify(path, trusted=trusted)
    click.echo(report.to_json() if as_json else report)
    if not report.ok or report.unproven:
        raise SystemExit(1)
    if report.needs_trust:
        raise UsageError(
            f"The files of {report.subject} are sound, but checking its networks runs the code "
            "that it names. Pass --trusted if you trust it."
        )


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def diff_command(a: str, b: str, as_json: bool) -> None:
    """Say whether two checkpoints have the same weights, and show all that differs.

    Configs are compared too, and timers are not. No code in either is run. Exits with 1 if they
    differ.
    """
    from rllib_ckpt.api.diff import compared

    same_weights, differences = compared(a, b)
    if as_json:
        report = {
            "weights_identical": same_weights,
            "equal": not differences,
            "differences": [each.to_dict() for each in differences],
        }
        click.echo(json.dumps(report, indent=2, default=str))
    else:
        click.echo(_WEIGHTS[same_weights])
        for difference in differences:
            click.echo(str(difference))
        count = len(differences)
        click.echo(f"{count or 'No'} difference{'s' * (count != 1)}.")
    if differences:
        raise SystemExit(1)


@click.command("export")
@click.argument("path")
@click.argument("out")
@click.option("--policy", "policy_id", metavar="ID", help="Which policy, if there are several.")
@click.option(
    "--agent", "agent_id", metavar="ID", help="Whose filter and spaces, if the agents' differ."
)
@click.option(
    "--format",
    type=click.Choice(list(FORMATS)),
    help="By default, from OUT's ending.",
)
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code where it has any.")
@click.option(
    "--wrappers/--no-wrappers",
    default=None,
    help="Whether to apply the saved statistics of normalising env wrappers. With them the export "
    "takes what the bare env gives, and without them what the wrapped env gives.",
)
@click.option(
    "--config",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="A setting that the checkpoint lacks, as in model.fcnet_activation=relu. Can be repeated.",
)
@click.option("--details", is_flag=True, help="Add probabilities, values or Q-values as outputs.")
def export_command(path: str, out: str, settings: tuple[str, ...], **options: Any) -> None:
    """Export a policy, or write a plain RLlib checkpoint.

    onnx and pt2 go from raw observation to env action, run without Ray, and are compared with
    load_policy before they are written. safetensors holds the weights. rllib, which an OUT with
    no ending means, is a checkpoint folder that needs only stock RLlib.
    """
    config = parsing.assignments(settings, "--config") or None
    noise.silence_ray()
    from rllib_ckpt.api.export import export

    with noise.own_warnings_shown():
        notes = export(path, out, config=config, **options)
    for line in [f"Wrote {out}", *notes]:
        click.echo(printable(line))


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
def migrate_command(
    path: str, out: str, env: str | None, settings: tuple[str, ...], trusted: bool
) -> None:
    """Move a checkpoint from RLlib's old API stack to the new one.

    The new policy is compared with the old one before the new folder OUT is written. PATH stays as
    it is.
    """
    overrides = ({"env": env} if env else {}) | parsing.assignments(settings, "--set")
    noise.silence_ray()
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")  # the runners' start-up chatter
    from rllib_ckpt.transfer.migrating.migrate import migrate_to_folder

    with noise.own_warnings_shown(), noise.native_log_hidden():
        proof = migrate_to_folder(path, out, overrides, trusted)
    click.echo(printable(f"Wrote {out}"))
    click.echo(printable(proof))


ALL = verify_command, diff_command, export_command, migrate_command
