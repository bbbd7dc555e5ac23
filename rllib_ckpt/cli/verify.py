"""`rllib-ckpt verify`."""

import click


@click.command("verify")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code to replay its probe.")
def command(path: str, as_json: bool, trusted: bool) -> None:
    """Check a checkpoint, or each one in a run's folder."""
    from rllib_ckpt.api.verify import verify
    from rllib_ckpt.cli.noise import silence_ray

    silence_ray()
    report = verify(path, trusted=trusted)
    click.echo(report.to_json() if as_json else report)
    raise SystemExit(0 if report.ok else 1)
