"""`rllib-ckpt export`."""

import tempfile
import warnings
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
@click.option("--wrappers", is_flag=True, help="Apply the statistics of normalising env wrappers.")
def command(
    path: str,
    out: Path,
    policy: str | None,
    agent: str | None,
    format: str | None,
    trusted: bool,
    wrappers: bool,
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
    if format == "rllib" and (policy or agent):
        raise UsageError("The rllib format holds every policy. Leave out --policy and --agent.")
    if wrappers and format not in ("onnx", "pt2"):
        raise UsageError(f"The {format} format has no place for wrappers. Use onnx or pt2.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning, module="rllib_ckpt")
        if format == "rllib":
            notes = _export_checkpoint(path, out.expanduser(), trusted)
        else:
            from rllib_ckpt.serving.export import export

            options = {"policy_id": policy, "agent_id": agent, "trusted": trusted}
            notes = export(path, out.expanduser(), format, wrappers=wrappers or None, **options)
    for line in (line for warning in caught for line in f"warning: {warning.message}".split("\n")):
        click.echo(printable(line), err=True)
    for line in [f"Wrote {out}", *notes]:
        click.echo(printable(line))


def _export_checkpoint(path: str, out: Path, trusted: bool) -> list[str]:
    from rllib_ckpt.api.load_algorithm import load_algorithm
    from rllib_ckpt.api.resuming.config import is_outdated
    from rllib_ckpt.api.resuming.job import Job
    from rllib_ckpt.reading import eras, newest
    from rllib_ckpt.serving.plain import export_plain

    with newest.opened(path) as source:
        checkpoint = eras.read(source, trusted=trusted, optimizers=False)
        if not is_outdated(Job(checkpoint, {})):
            return export_plain(checkpoint, out)
    if not trusted:
        raise UsageError(
            f"The installed RLlib cannot open {path} as it is. To convert it, its algorithm has "
            "to be built, which runs its code: pass --trusted if you trust it."
        )
    try:
        algorithm = load_algorithm(path)
    except UsageError as error:  # it asks for an override, which this command cannot pass
        raise UsageError(
            *error.args, "Do so in `load_algorithm`, save, and export that."
        ) from error
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        try:
            algorithm.save(folder)
        finally:
            algorithm.stop()
        with newest.opened(folder) as source:
            return export_plain(eras.read(source, trusted=True, optimizers=False), out)
