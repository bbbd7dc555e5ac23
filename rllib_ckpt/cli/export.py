"""`rllib-ckpt export`."""

from typing import Any

import click

from rllib_ckpt.cli import noise
from rllib_ckpt.errors import printable


@click.command("export")
@click.argument("path")
@click.argument("out")
@click.option("--policy", "policy_id", metavar="ID", help="Which policy, if there are several.")
@click.option(
    "--agent", "agent_id", metavar="ID", help="Whose filter and spaces, if the agents' differ."
)
@click.option(
    "--format",
    type=click.Choice(["onnx", "pt2", "safetensors", "rllib"]),
    help="By default, from OUT's ending.",
)
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code where it has any.")
@click.option("--wrappers", is_flag=True, help="Apply the statistics of normalising env wrappers.")
@click.option("--details", is_flag=True, help="Add probabilities, values or Q-values as outputs.")
def command(path: str, out: str, wrappers: bool, **options: Any) -> None:
    """Export a policy, or write a plain RLlib checkpoint.

    onnx and pt2 go from raw observation to env action, run without Ray, and are compared with
    load_policy before they are written. safetensors holds the weights. rllib, which an OUT with
    no ending means, is a checkpoint folder that needs only stock RLlib.
    """
    noise.silence_ray()
    from rllib_ckpt.api.export import export

    with noise.own_warnings_shown():
        notes = export(path, out, wrappers=wrappers or None, **options)
    for line in [f"Wrote {out}", *notes]:
        click.echo(printable(line))
