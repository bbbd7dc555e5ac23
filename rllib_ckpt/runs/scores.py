"""A job's view of the metric `best`: how it comes, and which values would be among the best."""

from rllib_ckpt.reading.catalog import listing
from rllib_ckpt.reading.catalog.listing import Entry
from rllib_ckpt.reading.releases import results
from rllib_ckpt.reading.releases.results import Numbers
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.runs.folder import RunFolder
from rllib_ckpt.runs.retention import Retention
from rllib_ckpt.schema import Facts
from rllib_ckpt.storage.location import Location

# RLlib's metrics of training, which the first results lack until there is something to report.
_OF_TRAINING = ("env_runners/", "learners/", "info/")


class Scores:
    """The values of the metric `best`, if the run has one.

    Attributes:
        has_come: Whether it has had a value.
        is_sparse: Whether it comes only now and then, so that `every` may miss its best.
    """

    def __init__(self, algorithm: Algorithm, folder: RunFolder, retention: Retention) -> None:
        self._folder, self._retention = folder, retention
        self._name = results.modern(retention.best or "")
        self.is_sparse = self._name.startswith(results.EVALUATION)
        self.has_come = False
        self._leading: list[float] | None = None  # the scores on disk, the best first
        watch = checkpointer_of(algorithm).watch
        self._noted = watch(algorithm.metrics, self._name) if self._name else {}

    @property
    def is_logged(self) -> bool:
        """Whether it comes through the Algorithm's own logger."""
        return self._noted.get(self._name, False)

    def go_by(self, retention: Retention) -> None:
        """Takes another retention that has the same `best`."""
        if retention != self._retention:
            self._retention, self._leading = retention, None

    def recall(self, facts: Facts) -> None:
        """Takes over what earlier jobs have found out."""
        if self._name and "run" in facts and facts["run"]["best"] == self._retention.best:
            self.is_sparse |= facts["run"].get("sparse", False)
            self._noted[self._name] |= facts["run"].get("logged", False)
            self.has_come |= self._score(facts["run"]["metrics"]) is not None

    def see(self, numbers: Numbers) -> None:
        if self._score(numbers) is not None:
            self.has_come = True
        elif self._name and (self.has_come or not self._name.startswith(_OF_TRAINING)):
            self.is_sparse = True

    def is_new_best(self, numbers: Numbers) -> bool:
        """Tells whether a result beats one of the `keep_best`."""
        if (score := self._score(numbers)) is None:
            return False
        count, held = self._retention.keep_best, self._leading
        if held is None:
            held = self._leading = [e.score(self._retention.best) or 0.0 for e in self._ranked()]
        if len(held) < count:
            return True
        return score > held[count - 1] if self._retention.mode == "max" else score < held[count - 1]

    def is_best(self, checkpoint: Location) -> bool:
        return any(entry.place.path == checkpoint.path for entry in self._ranked()[:1])

    def forget(self) -> None:
        """Forgets the scores on disk, when the folder's checkpoints have changed."""
        self._leading = None

    def _score(self, numbers: Numbers) -> float | None:
        best = self._retention.best
        return results.value_of(best, results.finite(numbers)) if best else None

    def _ranked(self) -> list[Entry]:
        return ranked(self._folder.own_entries(), self._retention)


def ranked(entries: list[Entry], retention: Retention) -> list[Entry]:
    """Ranks the entries by `best`, or else by what the run was given."""
    if retention.best:
        return listing.best_first(entries, retention.best, retention.mode)
    metric = listing.recorded_metric(entries)
    return listing.best_first(entries, *metric) if metric else []
