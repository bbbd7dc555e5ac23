"""`rllib-ckpt evaluate`."""

import json
import os
from typing import Any

import click

from rllib_ckpt.cli import noise, parsing
from rllib_ckpt.errors import printable

_COUNT = click.IntRange(min=1)


@click.command("evaluate")
@click.argument("path")
@click.option("--env", metavar="ID", help="A Gymnasium id, a PettingZoo game, or module:function.")
@click.option("--set", "env_config", metavar="KEY=VALUE", multiple=True, help="Change env_config.")
@click.option("--fresh-env", is_flag=True, help="Leave the env and its wrappers as they are built.")
@click.option("--config", metavar="KEY=VALUE", multiple=True, help="Replace a saved setting.")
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
@click.option("--side", metavar="AGENT", multiple=True, help="An agent that faces the opponent.")
@click.option("--max-steps", metavar="N", type=_COUNT, help="Cut longer episodes short.")
@click.option("--trusted", is_flag=True, help="Run the code that the checkpoint names.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    path: str, video: str | None, ranks: bool, plot: str | None, as_json: bool, **options: Any
) -> None:
    """Play episodes with a checkpoint, and show its mean return.

    PATH is a checkpoint, or a run's folder for its newest good one. With --all, the video is of
    the winner, and the exit code is 1 if a checkpoint is damaged.
    """
    noise.silence_ray()
    from rllib_ckpt.cli import ranking
    from rllib_ckpt.evaluation import outcome
    from rllib_ckpt.evaluation.evaluate import evaluate
    from rllib_ckpt.storage import remembered

    for name, flag in (("env_config", "--set"), ("config", "--config")):
        options[name] = parsing.assignments(options[name], flag) or None
    options["side"] = options["side"] or None
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # or pygame complains on a server
        os.environ.setdefault(driver, "dummy")
    video_file = outcome.writable(video, "video") if video else None
    plot_file = outcome.writable(plot, "plot") if plot else None
    skipped: dict[str, str] = {}
    with noise.own_warnings_shown(), noise.stdout_kept_clean(as_json):
        if ranks or plot:
            with remembered.remembering():
                ranked, skipped = ranking.rank(path, video_file, options)
            checkpoints = [each.to_dict() for each in ranked]
            report = {"task": ranked[0].task, "checkpoints": checkpoints, "skipped": skipped}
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
