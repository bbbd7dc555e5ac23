"""What the sweep found, and its Markdown."""

import dataclasses
import textwrap

TITLES = {
    "stock": "Stock trains",
    "enabled": "Enabled",
    "restores": "Restores and trains on",
    "serves": "Serves",
    "evaluates": "Evaluates as RLlib",
    "ships": "Plays as ONNX",
    "resumes": "Resumes exactly",
}


@dataclasses.dataclass
class Outcome:
    status: str
    # For the table: the first difference's path, or the error's first line.
    summary: str = ""
    details: str = ""

    @property
    def passed(self) -> bool:
        return self.status in ("yes", "green")

    def cell(self) -> str:
        if not self.summary:
            return self.status
        summary = self.summary.replace("|", "/").replace("`", "'")
        return f"{self.status}: `{textwrap.shorten(summary, 110, placeholder=' ...')}`"


Row = dict[str, Outcome]


def stock_fails(row: Row) -> bool:
    return "stock" in row and not row["stock"].passed


def harmed(row: Row) -> bool:
    """Whether `enable` killed, hung or alarmed on a run."""
    statuses = {row[stage].status for stage in ("enabled", "restores") if stage in row}
    return bool(statuses & {"red", "crashed", "hung"})


def tables(rows: dict[str, Row], stages: list[str], not_run: dict[str, str]) -> str:
    trained = {name: row for name, row in rows.items() if not stock_fails(row)}
    body = [[f"`{name}`", *(row[s].cell() for s in stages)] for name, row in trained.items()]
    if body:
        counts = [sum(row[stage].passed for row in trained.values()) for stage in stages]
        body.append([f"Passed, of {len(trained)}", *map(str, counts)])
    failing = [[f"`{n}`", row["stock"].cell()] for n, row in rows.items() if stock_fails(row)]
    left_alone = [[f"`{name}`", reason] for name, reason in not_run.items()]
    parts = [
        (["Example", *(TITLES[stage] for stage in stages)], body),
        (["Stock does not train", "Outcome"], failing),
        (["Not run", "Reason"], left_alone),
    ]
    return "\n\n".join(_table(head, lines) for head, lines in parts if lines)


def details(name: str, row: Row) -> str:
    return "".join(
        f"### {name}, {stage}: {outcome.status}\n\n```text\n{outcome.details.strip()}\n```\n\n"
        for stage, outcome in row.items()
        if not outcome.passed
    )


def _table(head: list[str], body: list[list[str]]) -> str:
    head_line, *lines = (f"| {' | '.join(cells)} |" for cells in [head, *body])
    return "\n".join([head_line, "|---" * len(head) + "|", *lines])
