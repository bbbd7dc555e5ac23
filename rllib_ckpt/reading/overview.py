"""What `rllib-ckpt list` shows, as plain data."""

import time
from typing import Any

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading import listing
from rllib_ckpt.reading.listing import Entry
from rllib_ckpt.storage import finding
from rllib_ckpt.storage.location import CheckpointPath, Location, locate


def overview(path: CheckpointPath) -> dict[str, Any]:
    """Each trial has a newest checkpoint, and all together have one best."""
    entries = entries_at(place := locate(path))
    recorded = listing.recorded_metric(entries)
    metric, mode = recorded or (None, "max")
    best = listing.best_first(entries, metric, mode)[:1]
    usable = listing.by_trial(entry for entry in entries if entry.is_usable)
    newest, now = {trial[-1].place.path for trial in usable}, time.time()
    rows = []
    for entry in entries:
        saved_at = entry.facts.get("saved_at")
        rows.append(
            {
                "name": _name_below(place, entry.place),
                "path": str(entry.place),
                "iteration": entry.facts.get("iteration"),
                "steps": entry.facts.get("steps"),
                "return": entry.score(None),
                "score": entry.score(metric),
                "size": entry.size,
                "age": None if saved_at is None else round(max(now - saved_at, 0), 3),
                "health": entry.health,
                "problem": entry.problem or None,
                "newest": entry.place.path in newest,
                "best": bool(best) and entry is best[0],
            }
        )
    return {"path": str(place), "best_by": metric, "mode": mode, "checkpoints": rows}


def entries_at(place: Location) -> list[Entry]:
    if not (found := finding.checkpoints(place)):
        raise UsageError(f"{place} holds no checkpoint.")
    return listing.entries(found)


def _name_below(place: Location, checkpoint: Location) -> str:
    is_below = checkpoint.path.startswith(f"{place.path}/")
    return checkpoint.path.removeprefix(f"{place.path}/") if is_below else checkpoint.name
