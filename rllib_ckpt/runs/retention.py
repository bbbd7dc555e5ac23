"""Which of a run's numbered checkpoints stay."""

import dataclasses
import itertools
from collections.abc import Callable

from rllib_ckpt.errors import UsageError, whole_number
from rllib_ckpt.reading.catalog import listing
from rllib_ckpt.reading.catalog.listing import Entry, Mode


@dataclasses.dataclass(frozen=True)
class Retention:
    """The arguments of `Run` that have these names."""

    keep: int | None = None
    best: str | None = None
    mode: Mode = "max"
    keep_best: int = 1
    keep_every: int | None = None

    def __post_init__(self) -> None:
        for name in ("keep", "keep_every"):
            if (value := getattr(self, name)) is not None:
                vars(self)[name] = whole_number(name, value, least=1, or_else=", or None")
        vars(self)["keep_best"] = whole_number("keep_best", self.keep_best, least=1)
        if self.best is not None and not (isinstance(self.best, str) and self.best):
            raise UsageError(f"best must be None or the name of a metric, not {self.best!r}.")
        if self.mode not in ("max", "min"):
            raise UsageError(f"mode must be 'max' or 'min', not {self.mode!r}.")
        if self.keep_best > 1 and self.best is None:
            raise UsageError("keep_best must come with `best`, the metric that tells the best.")

    def is_milestone(self, iteration: int) -> bool:
        return self.keep_every is not None and iteration % self.keep_every == 0

    def ranked(self, entries: list[Entry]) -> list[Entry]:
        """Ranks the entries by `best`, or else by what the run was given."""
        metric = (self.best, self.mode) if self.best else listing.recorded_metric(entries)
        return listing.best_first(entries, *metric) if metric else []

    def expendable(
        self, own: list[Entry], iteration: int, is_good: Callable[[Entry], bool]
    ) -> list[Entry]:
        """Returns the checkpoints to delete, of the run's `own`, which come oldest first."""
        if self.keep is None or len(own) <= self.keep:
            return []
        ranked, keep_best = self.ranked(own), self.keep_best
        if self.best and not ranked:
            return []  # any of them may be the one that the user wants

        def first(entries: list[Entry], count: int) -> list[Entry]:
            """Returns the first entries and the first good ones.

            A damaged or diverged one takes no good one's place, and may still be of use.
            """
            return [*entries[:count], *itertools.islice(filter(is_good, entries), count)]

        # Later ones are left from before a fallback or a rollback, and have no newer one yet.
        kept = [e for e in own if e.iteration > iteration or self.is_milestone(e.iteration)]
        line = {e.iteration: e for e in own if e.iteration <= iteration and not e.is_abandoned}
        kept += first(list(line.values())[::-1], self.keep)
        # A job without `best` must not cost the run its best.
        if not self.best and (recorded := listing.recorded_metric(own)):
            records = [e.facts["run"] for e in own if e.facts["run"]["best"] == recorded[0]]
            keep_best = records[-1].get("keep_best", 1)
        kept += first(ranked, keep_best)
        names = {entry.place.name for entry in kept}
        return [entry for entry in own if entry.place.name not in names]
