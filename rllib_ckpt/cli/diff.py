"""`rllib-ckpt diff`."""

import json

import click


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(a: str, b: str, as_json: bool) -> None:
    """Show where two checkpoints differ, and by how much.

    Configs are compared too, and timers are not. No code in either is run. Exits with 1 if they
    differ.
    """
    from rllib_ckpt.api.diff import diff

    differences = diff(a, b)
    if as_json:
        report = {"equal": not differences, "differences": [d.to_dict() for d in differences]}
        click.echo(json.dumps(report, indent=2, default=str))
    else:
        for difference in differences:
            click.echo(str(difference))
        count = len(differences)
        click.echo(f"{count or 'No'} difference{'s' * (count != 1)}.")
    if differences:
        raise SystemExit(1)
