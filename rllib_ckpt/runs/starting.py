"""Which of a run's checkpoints a job goes on from, and on which line."""

from rllib_ckpt.errors import CheckpointError, StorageError, UsageError, logger, printable
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.catalog.lines import Line
from rllib_ckpt.reading.catalog.listing import Entry
from rllib_ckpt.storage import finding
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.names import is_segment
from rllib_ckpt.storage.reader import Source


def choose(
    folder: Location, own: list[Entry], buffers: bool, keep: int | None
) -> tuple[Entry, frozenset[str]]:
    """The newest whole one on the run's line, or else the newest that lacks only those segments.

    The `keep` newest go first, since one that has stayed as the best may be days older.
    """
    line, reasons = [entry for entry in reversed(own) if not entry.is_abandoned], list[str]()
    recent = keep + line[0].is_resume_point if keep and line else len(line)
    for group in line[:recent], line[recent:]:
        for entry in group:
            if not (faults := newest.faults(entry.place, buffers)):
                if reasons:
                    place = printable(entry.place)
                    logger.warning("Falling back to %s. %s", place, " ".join(reasons))
                return entry, frozenset()
            reasons.append(str(faults[0]))
        for entry in group:
            if "run" in entry.facts and (lost := _lost_segments(entry.place)):
                return entry, lost
    if left := [entry.place.name for entry in own if entry.is_abandoned]:
        reasons.append(f"A rollback has abandoned {left[-1]}. To go on from it, restore it first.")
    raise CheckpointError(f"No checkpoint in {folder} is good:", *reasons)


def line_from(line: Line, iteration: int, own: list[Entry], least: int = 0) -> Line:
    """For a state that lies on `line`. It forks if a checkpoint or branch `least` is newer."""
    places = [(Line.of(e.facts).branch, e.iteration) for e in own if "run" in e.facts]
    branch, last = max([(least, 0), *places])
    return line.forked(iteration, branch + 1) if (branch, last) > (line.branch, iteration) else line


def refuse_foreign(folder: Location, entries: list[Entry]) -> None:
    """In a folder that has none of a run's own."""
    if entries:
        place = entries[-1].place
        raise UsageError(
            f"{folder} holds {place.name}, which this run has not written, and a run resumes only "
            f"from its own checkpoints. To start from it, call `algo.restore({str(place)!r})` or "
            "`rllib_ckpt.warm_start` before the run, or give it as `restore` in a run file. To "
            "start afresh, move it into a subfolder or use another folder."
        )


def refuse_second_rollback(name: str, own: list[Entry]) -> None:
    """A script that restores a checkpoint does so again whenever a scheduler relaunches it."""
    head = next((entry for entry in reversed(own) if "run" in entry.facts), None)
    if head and head.facts["run"].get("goes_on") and head.facts["run"].get("began_with") == name:
        raise UsageError(
            f"The last job began by restoring {name} too, and was cut off at iteration "
            f"{head.iteration}. To go on from {head.place}, take the restore out of the script. "
            "To go back once more, call `run.resume(algo)` before the restore."
        )


def _lost_segments(checkpoint: Location) -> frozenset[str]:
    """None of them if anything else is wrong."""
    with finding.opened(checkpoint) as source:
        bad = {name for name in source.names if _is_bad(source, name)}
        is_confined = all(is_segment(name) and source.is_buffer(name) for name in bad)
        return frozenset(bad if is_confined and not source.facts.get("non_finite") else ())


def _is_bad(source: Source, name: str) -> bool:
    try:
        return bool(source.damage(name.__eq__))
    except StorageError as error:
        return bool(newest.as_fault(error))
