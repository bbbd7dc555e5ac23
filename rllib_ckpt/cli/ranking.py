"""`rllib-ckpt evaluate --all`: every checkpoint of a run, on the same task and seeds."""

import contextlib
import functools
import math
import posixpath
from pathlib import Path
from typing import Any

import numpy as np

from rllib_ckpt.errors import CheckpointError, Unavailable, UsageError, printable
from rllib_ckpt.evaluation import opponents
from rllib_ckpt.evaluation.evaluate import Evaluation, cancels_out, evaluate, task_text
from rllib_ckpt.evaluation.task import Task, evaluated, task_of
from rllib_ckpt.reading.catalog import listing, newest
from rllib_ckpt.reading.catalog.listing import Entry
from rllib_ckpt.serving.opening import opened
from rllib_ckpt.serving.spares import Spares
from rllib_ckpt.storage import finding
from rllib_ckpt.storage.location import Location, drafted, locate
from rllib_ckpt.tables import number, score, table


def rank(
    path: str, video: Path | None, options: dict[str, Any]
) -> tuple[list[Evaluation], dict[str, str]]:
    """Returns the evaluations, best first, and why others were not played. See `evaluate`."""
    place, options = locate(path), dict(options)
    with contextlib.closing(Spares()) as spares:
        play = functools.partial(_play, options=options, spares=spares)
        outcomes = newest.surviving(place, finding.checkpoints(place), play)
    if not outcomes:
        raise UsageError(f"{place} holds no checkpoint.")
    played = [(each, at) for at, each in outcomes.values() if isinstance(each, Evaluation)]
    skipped = {str(at): each for at, each in outcomes.values() if isinstance(each, str)}
    if not played:
        raise CheckpointError(f"No checkpoint in {path} is good:", *skipped.values())
    played.sort(key=lambda pair: -math.inf if math.isnan(pair[0].mean) else pair[0].mean)
    played.reverse()  # of equals, the later one has trained for longer
    film = functools.partial(evaluate, video=video, **{**options, "episodes": 1})
    while video and newest.settled(played[0][1], film) is None:
        if not (played := played[1:]):
            raise Unavailable(
                f"The run in {path} deleted each checkpoint before its video was made. Leave out "
                "--video, or let the run keep more checkpoints."
            )
    return [evaluation for evaluation, _ in played], skipped


def text(path: str, ranked: list[Evaluation], skipped: dict[str, str]) -> str:
    prefix = f"{locate(path)}/"
    rows = [["rank", "checkpoint", "iteration", "steps", "mean return", "standard error"]]
    rows[0] += ["won", "drawn", "lost"] if ranked[0].opponent else []
    for place, each in enumerate(ranked, 1):
        error = None if math.isnan(each.standard_error) else each.standard_error
        counts = number(each.iteration, "d"), number(each.steps)
        name = each.checkpoint.removeprefix(prefix)
        rows.append([str(place), name, *counts, score(each.mean), score(error)])
        if each.wins is not None and each.losses is not None:
            draws = len(each.returns) - each.wins - each.losses
            rows[-1] += map(str, (each.wins, draws, each.losses))
    notes = [f"Not played: {name.removeprefix(prefix)}: {why}" for name, why in skipped.items()]
    notes += [f"Task: {task_text(ranked[0].task)}", *_verdict(ranked)]
    return "\n".join([table(rows, left=[1]), "", *map(printable, notes)])


def _verdict(ranked: list[Evaluation]) -> list[str]:
    best, notes = ranked[0], []
    if any(map(cancels_out, ranked)) and all(
        math.isclose(e.mean, best.mean, abs_tol=1e-6) for e in ranked
    ):
        return ["This is no ranking, as the agents' returns cancel out. Pass --opponent."]
    if len(best.agent_returns) > 1 and not best.opponent:
        notes.append("A return is the sum over all agents. If they compete, pass --opponent.")
    if len(ranked) > 1 and ranked[1].mean == best.mean:
        notes.append("Of equal means, the later checkpoint comes first.")
    against = f" against {best.opponent}" if best.opponent else ""
    return [*notes, f"All played the same seeds{against}. The best is {best.checkpoint}"]


def _play(
    found: list[Location], options: dict[str, Any], spares: Spares
) -> dict[str, tuple[Location, Evaluation | str | None]]:
    """Returns by path each one's evaluation or its fault, or None if it is no agent."""

    def play(place: Location) -> Evaluation | str:
        if faults := newest.faults(place, buffers=False):
            return str(faults[0])
        with spares.turn():
            return evaluate(place, **options)

    entries = listing.settled_entries(found)
    outcomes: dict[str, tuple[Location, Evaluation | str | None]]
    outcomes = {entry.place.path: (entry.place, None) for entry in entries}
    # A lone module beside a run's checkpoints has no iteration and no env.
    agents = [entry for entry in entries if entry.iteration >= 0 or not entry.is_usable] or entries
    if not isinstance(options["env"], Task):  # the run may save more while these are played
        options |= _fixed(agents, options)
    for entry in agents:
        outcome = newest.settled(entry.place, play, lambda each: isinstance(each, Evaluation))
        if outcome is None:
            del outcomes[entry.place.path]
        else:
            fault = isinstance(outcome, str) and entry.problem
            outcomes[entry.place.path] = entry.place, fault or outcome
    return outcomes


def _fixed(entries: list[Entry], options: dict[str, Any]) -> dict[str, Any]:
    """Returns the newest one's task and opponent, for all to play.

    Each has its own stage of a curriculum, and its own weights under a policy's id, or none yet.
    """

    def find(place: Location) -> dict[str, Any] | None:
        if newest.faults(place, buffers=False):
            return None
        with opened(place, options["trusted"], options["config"]) as checkpoint:
            run, rival = evaluated(checkpoint, options["config"]), options["opponent"]
            return {
                "env": task_of(run, options["env"], options["env_config"], options["fresh_env"]),
                "opponent": rival and opponents.find(rival, run, options["policy_id"]),
            }

    latest_first = sorted(entries, key=lambda entry: entry.iteration, reverse=True)
    return next(filter(None, (newest.settled(entry.place, find) for entry in latest_first)), {})


def plot(evaluations: list[Evaluation], out: Path) -> None:
    """Draws a line for each trial, in a band of one standard error."""
    from matplotlib.figure import Figure

    has_steps = all(each.steps is not None for each in evaluations)
    trials: dict[str, list[tuple[float, float, float]]] = {}
    for each in evaluations:
        position = each.steps if has_steps else each.iteration
        point = position or 0, each.mean, each.standard_error
        trials.setdefault(posixpath.dirname(each.checkpoint), []).append(point)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for trial, points in trials.items():
        x, mean, error = np.array(sorted(points)).T
        label = printable(posixpath.basename(trial)).replace("$", r"\$")
        axes.plot(x, mean, marker="o", label=label)
        axes.fill_between(x, mean - error, mean + error, alpha=0.2)
    axes.set_xlabel("env steps" if has_steps else "iteration")
    axes.set_ylabel(f"mean return of {len(evaluations[0].returns)} episodes")
    axes.grid(alpha=0.3)
    if len(trials) > 1:
        axes.legend(fontsize="small")
    with drafted(out, f"plot{out.suffix.lower()}") as draft:
        figure.savefig(draft, dpi=150)
