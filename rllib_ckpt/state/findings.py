"""What a restore does with one thing that the checkpoint or the script has, and how it says so."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

Outcome = Literal["restored", "edited", "new", "dropped"]

_SHOWN = 8  # reasons in an error
_LOGGED = 40  # entries under one heading


class Finding(NamedTuple):
    outcome: Outcome
    name: str  # as `renamed` and `start_fresh` take it
    detail: str = ""
    refusal: str = ""  # why the restore raises instead, and what to do
    # What lifts the refusal. The error joins those of all findings into one argument each.
    renamed: tuple[tuple[str, str], ...] = ()
    start_fresh: tuple[str, ...] = ()
    was: str = ""  # the saved name, if it is another
    group: str = ""  # stands for several findings that are alike, such as a layer's
    quiet: bool = False  # an unchanged script has it too, so it is not logged
    is_doubtful: bool = False  # it is restored, and the user may have expected the script's value


def rows(findings: Iterable[Finding]) -> list[tuple[Outcome, str, str]]:
    """Returns the outcome, name and detail of each, with one row for a group."""
    found: dict[tuple[Outcome, str, str], list[Finding]] = {}
    for each in dict.fromkeys(findings):
        detail = ", ".join(filter(None, [each.was and f"was {each.was}", each.detail]))
        found.setdefault((each.outcome, each.group or each.name, detail), []).append(each)
    return [
        (outcome, name if len(alike) > 1 else alike[0].name, detail)
        for (outcome, name, detail), alike in found.items()
    ]


def summary(findings: Iterable[Finding]) -> str:
    """Returns one line on all that differs, or an empty one."""
    told = rows(
        each
        for each in findings
        if not each.quiet and (each.outcome != "restored" or each.was or each.is_doubtful)
    )
    headings = {
        "edited": "Where code or settings differ, the script's are used",
        "restored": "From the checkpoint",
        "new": "New",
        "dropped": "Dropped",
    }
    parts = []
    for wanted, heading in headings.items():
        entries = [_entry(name, detail) for outcome, name, detail in told if outcome == wanted]
        if entries:
            parts.append(f"{heading}: {'; '.join(first_few(entries, _LOGGED))}.")
    return " ".join(["This run differs from the checkpoint's.", *parts]) if parts else ""


def refusal(
    findings: Iterable[Finding], renamed: Mapping[str, str], start_fresh: Iterable[str]
) -> list[str]:
    """Returns the lines of the error, if any. Its arguments to paste include the given ones."""
    refused = [each for each in findings if each.refusal]
    if not refused:
        return []
    reasons = first_few(list(dict.fromkeys(each.refusal for each in refused)))
    pairs = {old: new for each in refused for old, new in each.renamed}
    globs = [glob for each in refused for glob in each.start_fresh]
    arguments = [f"renamed={ {**renamed, **pairs}!r}"] if pairs else []
    arguments += [f"start_fresh={list(dict.fromkeys([*start_fresh, *globs]))!r}"] if globs else []
    lines = ["The checkpoint does not fit this run, so nothing was restored:", *reasons]
    if arguments:
        lines.append(
            "Build it with the model settings and spaces that it was saved with. Or, if the "
            f"change is meant, give `enable` this: {', '.join(arguments)}"
        )
    return lines


def _entry(name: str, detail: str) -> str:
    if " -> " in detail:
        return f"{name} ({detail})"
    return f"{name}: {detail}" if detail else name


def first_few(entries: list[str], count: int = _SHOWN) -> list[str]:
    more = [f"and {len(entries) - count} more"] if len(entries) > count else []
    return [*entries[:count], *more]
