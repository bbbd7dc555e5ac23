"""What a check found."""

import dataclasses
import json
import textwrap
from typing import Any

from rllib_ckpt.errors import CheckpointError, printable, shortened
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.weights import some_names

_SHOWN = 10
_WIDTH = 200
_HOW_TO_SAVE = (
    "To save an attribute of your own, list its name in its class: "
    '`checkpoint_attributes = ("name",)`. If it need not be saved, as a logger or a cache, '
    "list it in `checkpoint_exclude`."
)
UNSAVED = "not saved"


@dataclasses.dataclass
class Report:
    """The result of `verify`. It prints as text, and is true if it is `ok`.

    Attributes:
        subject: What was checked.
        ok: Whether nothing differs.
        complete: Whether nothing was skipped but what the config leaves out of checkpoints.
        differences: Each has a `path`, `expected`, `found`, `size` and `detail`. In a check of an
            Algorithm, `expected` is the live value and `found` the restored one.
        notes: Differences that do not fail the check, such as an unsaved attribute that changed no
            output or update.
        skipped: What was not checked, and why.
        checked: What was, such as "state", "forward", "update" and "env".
        unchanged: The frozen modules or policies that a check during training did not compare
            again, since an earlier one passed them.
        seconds: How long it took.
        kept: The folder with a failed check's checkpoint and `report.json`, or None.
        needs_trust: Of files, whether `trusted=True` would check more.
        unproven: Of files, the networks that something else kept from their check, such as a class
            that does not import. A probe that was never recorded counts as neither.
        shares_damage: The checkpoints beside this one that link one of its damaged files.
        checkpoints: Of a folder of checkpoints, a report on each, newest first.
        newest_good: Of such a folder, the path of each trial's newest good checkpoint.
    """

    subject: str
    differences: list[Difference] = dataclasses.field(default_factory=list)
    notes: list[Difference] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)
    checked: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    kept: str | None = None
    checkpoints: list["Report"] = dataclasses.field(default_factory=list)
    newest_good: list[str] = dataclasses.field(default_factory=list)
    complete: bool = True
    unchanged: tuple[str, ...] = ()
    shares_damage: list[str] = dataclasses.field(default_factory=list)
    needs_trust: bool = False
    unproven: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def not_checked(self, what: str, why: str) -> None:
        self.skipped.append(f"{shortened(what, 140)}: {why}")
        self.complete = False

    def add(self, other: "Report") -> None:
        for name in ("differences", "notes", "skipped", "checked", "unchanged"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.complete &= other.complete

    def to_dict(self) -> dict[str, Any]:
        """Returns the attributes as plain data, with a dict for each difference and report."""
        lists = {
            name: [item.to_dict() for item in getattr(self, name)]
            for name in ("differences", "notes", "checkpoints")
        }
        return {"ok": self.ok, **vars(self), **lists}

    def to_json(self) -> str:
        """Returns `to_dict()` as strict JSON, in which NaN and Inf are strings."""
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        if self.checkpoints:
            best = [f"Newest good checkpoint: {printable(path)}" for path in self.newest_good]
            # The checkpoints' differences come first, and then those of Tune's own files.
            own = self.differences[sum(len(each.differences) for each in self.checkpoints) :]
            reports = self.checkpoints + ([Report(self.subject, own)] if own else [])
            return "\n".join([*map(str, reports), *(best or ["No checkpoint is good."])])
        checked = f" ({', '.join(self.checked)})" if self.checked else ""
        lines: list[str] = []
        for label, items in (("", self.differences), ("note: ", self.notes)):
            lines += [f"{label}{item}" for item in items[:_SHOWN]]
            lines += [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
        skipped = _by_reason(self.skipped)
        lines += [f"not checked: {shortened(reason, 700)}" for reason in skipped[:_SHOWN]]
        lines += [f"and {len(skipped) - _SHOWN} more"] if len(skipped) > _SHOWN else []
        if self.unchanged:
            names = some_names(self.unchanged)
            lines.append(f"not compared again, as frozen and unchanged since a check: {names}")
        if any(UNSAVED in item.detail for item in self.differences + self.notes):
            lines.append(_HOW_TO_SAVE)
        wrapper = textwrap.TextWrapper(_WIDTH, "  ", "      ", break_on_hyphens=False)
        head = f"{self.subject}: {self._verdict()}{shortened(checked, 120)}"
        lines = [head, *(part for line in lines for part in wrapper.wrap(line))]
        lines += [f"  Has the same damage, by a hard link: {path}" for path in self.shares_damage]
        if self.kept:
            lines.append(f"  The checkpoint and this report are in {self.kept}")
        return "\n".join(map(printable, lines))

    def _verdict(self) -> str:
        if count := len(self.differences):
            return f"FAILED, {count} {'difference' if count == 1 else 'differences'}"
        if self.complete:
            return "ok"
        return "ok so far, but NOT COMPLETE" if self.checked else "NOT CHECKED"


def _by_reason(skipped: list[str]) -> list[str]:
    """Returns one line for each reason. A league has the same one for each of its members."""
    subjects: dict[str, list[str]] = {}
    for line in skipped:
        what, colon, why = line.partition(": ")
        subjects.setdefault(colon + why if colon else line, []).append(what if colon else "")
    return [
        (each[0] if len(each) == 1 else f"{each[0]}, and {len(each) - 1} more") + why
        for why, each in subjects.items()
    ]


class CheckFailed(CheckpointError):
    """A restore would not give back the Algorithm that is training."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
