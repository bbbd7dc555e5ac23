"""`rllib-ckpt list`."""

import json
from typing import Any

import click

from rllib_ckpt.errors import printable
from rllib_ckpt.tables import number, score, table

_AGES = (("d", 86400), ("h", 3600), ("min", 60))
_SIZES = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
_UNCHECKED = "Unchecked goes by file names and sizes. `rllib-ckpt verify` checks the contents."
_TIE = (
    "All checkpoints have the same value of that metric, so it does not rank them. "
    "`rllib-ckpt evaluate --all` ranks them by playing. Add --opponent if the returns cancel out."
)


@click.command("list")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(path: str, as_json: bool) -> None:
    """List the checkpoints of a run, trial or experiment.

    It hashes the newest, the best and a few more, and only those are "ok". Of the others it
    compares the files' sizes; `verify` checks them all. Exits with 1 if a checkpoint is damaged.
    """
    from rllib_ckpt.reading.catalog.overview import overview

    found = overview(path)
    click.echo(json.dumps(found) if as_json else _text(found))
    if any(row["health"] == "damaged" for row in found["checkpoints"]):
        raise SystemExit(1)


def _text(found: dict[str, Any]) -> str:
    rows = found["checkpoints"]
    titles = ["checkpoint", "iteration", "steps", "return", "score", "size", "age", "health", ""]
    lines = [titles, *map(_cells, rows)]
    if all(row["score"] == row["return"] for row in rows):
        lines = [line[:4] + line[5:] for line in lines]
    count = len(lines[0])
    notes = [f"{row['name']}: {row['problem']}" for row in rows if row["problem"]]
    if any(row["best"] for row in rows):
        extreme = "highest" if found["mode"] == "max" else "lowest"
        notes.append(f"The best has the {extreme} {found['best_by'] or 'return'} in training.")
        if len(scores := [row["score"] for row in rows if row["score"] is not None]) > 1:
            notes += [_TIE] if max(scores) - min(scores) < 1e-9 else []
    if any(row["health"] == "unchecked" for row in rows):
        notes.append(_UNCHECKED)
    text = table(lines, left=(0, count - 2, count - 1))
    return "\n".join([text, "", *map(printable, notes)]).rstrip("\n")


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["name"],
        number(row["iteration"], "d"),
        number(row["steps"]),
        score(row["return"]),
        score(row["score"]),
        _size(row["size"]),
        _age(row["age"]),
        row["health"],
        ", ".join(mark for mark in ("newest", "best", "abandoned") if row[mark]),
    ]


def _size(size: int) -> str:
    unit, scale = next((pair for pair in _SIZES if size >= pair[1]), ("B", 1))
    return f"{size / scale:.{int(scale > 1)}f} {unit}"


def _age(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, scale = next((pair for pair in _AGES if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds / scale:.0f} {unit}"
