"""`rllib-ckpt evaluate --all`: every checkpoint of a run, on the same seeds."""

import math
from pathlib import Path
from typing import Any

from rllib_ckpt.api.evaluating import opponents
from rllib_ckpt.api.evaluating.evaluate import evaluate
from rllib_ckpt.api.evaluating.outcome import Evaluation, cancels_out
from rllib_ckpt.api.text import number, score, table
from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.reading import listing, newest
from rllib_ckpt.reading.listing import Entry
from rllib_ckpt.serving.policy import opened
from rllib_ckpt.storage.location import locate


def rank(
    path: str, video: Path | None, options: dict[str, Any]
) -> tuple[list[Evaluation], dict[str, str]]:
    """The best first, and why each of the others was not played. `options` are `evaluate`'s."""
    played, skipped = [], {}
    entries = _agents(listing.entries_at(locate(path)))
    if options["opponent"] is not None:
        options = {**options, "opponent": _fixed_opponent(entries, options)}
    for entry in entries:
        if not entry.place.exists():
            continue  # a live run has pruned it meanwhile
        if faults := newest.faults(entry.place, buffers=False):
            skipped[str(entry.place)] = entry.problem or str(faults[0])
        else:
            played.append((evaluate(entry.place, **options), entry.place))
    if not played:
        raise CheckpointError(f"No checkpoint in {path} is good:", *skipped.values())
    played.sort(key=lambda pair: -math.inf if math.isnan(pair[0].mean) else pair[0].mean)
    played.reverse()  # of equals, the later one has trained for longer
    if video:
        evaluate(played[0][1], video=video, **{**options, "episodes": 1})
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
    notes += _verdict(ranked)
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


def _fixed_opponent(entries: list[Entry], options: dict[str, Any]) -> opponents.Opponent | None:
    """One for all, since a policy's id means other weights in each checkpoint, or none yet."""
    for entry in sorted(entries, key=lambda entry: entry.iteration, reverse=True):
        if entry.place.exists() and not newest.faults(entry.place, buffers=False):
            with opened(entry.place, options["trusted"]) as checkpoint:
                return opponents.find(options["opponent"], checkpoint, options["policy_id"])
    return None


def _agents(entries: list[Entry]) -> list[Entry]:
    """A lone module that lies beside a run's checkpoints has no iteration, and names no env."""
    return [e for e in entries if e.iteration >= 0 or not e.is_usable] or entries
