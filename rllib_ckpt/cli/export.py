"""`rllib-ckpt export`."""

from pathlib import Path

import click

from rllib_ckpt.errors import UsageError, printable

_FORMATS = ["onnx", "pt2", "safetensors", "rllib"]


@click.command("export")
@click.argument("path")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--policy", metavar="ID", help="Which policy, if there are several.")
@click.option("--agent", metavar="ID", help="Whose filter and spaces, if the agents' differ.")
@click.option("--format", type=click.Choice(_FORMATS), help="By default, from OUT's ending.")
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code where it has any.")
def command(
    path: str, out: Path, policy: str | None, agent: str | None, format: str | None, trusted: bool
) -> None:
    """Export a policy, or write a plain RLlib checkpoint.

    onnx and pt2 go from raw observation to env action, run without Ray, and are compared with
    load_policy before they are written. safetensors holds the weights. rllib, which an OUT with
    no ending means, is a checkpoint folder that needs only stock RLlib.
    """
    format = format or out.suffix.lower().removeprefix(".") or "rllib"
    if format not in _FORMATS:
        raise UsageError(
            f"Cannot tell the format from the ending of {out}. "
            f"Use .onnx, .pt2 or .safetensors, or give --format {'|'.join(_FORMATS)}."
        )
    if format == "rllib":
        if policy or agent:
            raise UsageError("The rllib format holds every policy. Leave out --policy and --agent.")
        from rllib_ckpt.serving.plain import export_plain

        notes = export_plain(path, out.expanduser(), trusted)
    else:
        from rllib_ckpt.serving.export import export

        options = {"policy_id": policy, "agent_id": agent, "trusted": trusted}
        notes = export(path, out.expanduser(), format, **options)
    for line in [f"Wrote {out}", *notes]:
        click.echo(printable(line))
