"""The subcommands that pass their options to one function of the API, and print its result."""

import json
import os
import sys
from typing import Any

import click

from rllib_ckpt.cli import noise, parsing
from rllib_ckpt.errors import UsageError, printable, shortened
from rllib_ckpt.reading.settings import merge

_COUNT = click.IntRange(min=1)


@click.command("verify")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code to replay its probe.")
def verify_command(path: str, as_json: bool, trusted: bool) -> None:
    """Check a checkpoint, or each one in a run's folder."""
    from rllib_ckpt.api.verify import verify

    noise.silence_ray()
    report = verify(path, trusted=trusted)
    click.echo(report.to_json() if as_json else report)
    raise SystemExit(0 if report.ok else 1)


@click.command("evaluate")
@click.argument("path")
@click.option("--env", metavar="ID", help="A Gymnasium id, a PettingZoo game, or module:function.")
@click.option("--episodes", metavar="N", type=_COUNT, default=10, show_default=True)
@click.option("--seed", metavar="S", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--explore", is_flag=True, help="Sample actions as in training.")
@click.option("--video", metavar="OUT", help="Write the first episode as .gif or .mp4.")
@click.option("--all", "ranks", is_flag=True, help="Rank all checkpoints on the same seeds.")
@click.option("--plot", metavar="OUT", help="Draw return against steps. Implies --all.")
@click.option("--policy", "policy_id", metavar="ID", help="The one policy that plays.")
@click.option(
    "--opponent", metavar="WHO", help="Who plays the other side: random, ID, PATH or PATH:ID."
)
@click.option("--max-steps", metavar="N", type=_COUNT, help="Cut longer episodes short.")
@click.option("--trusted", is_flag=True, help="Run the code that the checkpoint names.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def evaluate_command(
    path: str, video: str | None, ranks: bool, plot: str | None, as_json: bool, **options: Any
) -> None:
    """Play episodes with a checkpoint, and show its mean return.

    PATH is a checkpoint, or a run's folder for its newest good one. With --all, the video is of
    the winner, and the exit code is 1 if a checkpoint is damaged.
    """
    noise.silence_ray()
    from rllib_ckpt.api.evaluating import outcome
    from rllib_ckpt.api.evaluating.evaluate import evaluate
    from rllib_ckpt.cli import ranking
    from rllib_ckpt.storage import stamps

    if options["env"] or options["trusted"]:
        sys.path.append(os.getcwd())  # as for a script that lies there
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # or pygame complains on a server
        os.environ.setdefault(driver, "dummy")
    video_file = outcome.writable(video, "video") if video else None
    plot_file = outcome.writable(plot, "plot") if plot else None
    skipped: dict[str, str] = {}
    with noise.own_warnings_shown(), noise.stdout_kept_clean(as_json):
        if ranks or plot:
            with stamps.remembering():
                ranked, skipped = ranking.rank(path, video_file, options)
            report = {"checkpoints": [each.to_dict() for each in ranked], "skipped": skipped}
            text = ranking.text(path, ranked, skipped)
            if plot_file:
                outcome.plot(ranked, plot_file)
        else:
            evaluation = evaluate(path, video=video_file, **options)
            report, text = evaluation.to_dict(), str(evaluation)
    written = [printable(f"Wrote {file}") for file in (video, plot) if file]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join([text, *written]))
    if skipped:
        raise SystemExit(1)


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def diff_command(a: str, b: str, as_json: bool) -> None:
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
def export_command(path: str, out: str, wrappers: bool, **options: Any) -> None:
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
    if not key or not equals or key.count(".") > parsing.MAX_DEPTH:
        raise UsageError(f"--set takes KEY=VALUE, not {shortened(repr(setting))}.")
    if not text.strip(" "):
        raise UsageError(f"--set {key} has no value. Give one, or write null for none.")
    value = parsing.load(text, f"--set {key}")
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


ALL = verify_command, evaluate_command, diff_command, export_command, migrate_command
