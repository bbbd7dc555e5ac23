"""`preview`: what a restore would do."""

from rllib_ckpt.errors import UsageError, printable
from rllib_ckpt.rllib import restore
from rllib_ckpt.rllib.algorithm import AlgorithmMixin
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.state.findings import Finding, Outcome, rows
from rllib_ckpt.storage.location import CheckpointPath
from rllib_ckpt.tables import table


class Preview:
    """What a restore would do. Each list holds names, as `renamed` and `start_fresh` take them.

    Attributes:
        restored: What comes from the checkpoint.
        edited: What the script has changed, and so comes from there.
        new: What keeps the value that the build gave it.
        dropped: What was saved, and has no place in this run.
        refusal: The error that the restore would raise, or "".
    """

    def __init__(self, findings: list[Finding], refusal: str) -> None:
        self._findings = findings
        self.refusal = refusal
        self.restored = self._names("restored")
        self.edited = self._names("edited")
        self.new = self._names("new")
        self.dropped = self._names("dropped")

    def _names(self, outcome: Outcome) -> list[str]:
        return list(dict.fromkeys(each.name for each in self._findings if each.outcome == outcome))

    def __repr__(self) -> str:
        order = ["edited", "new", "dropped", "restored"]
        found = sorted(rows(self._findings), key=lambda row: order.index(row[0]))
        text = table([["outcome", "name", "detail"], *map(list, found)], left=range(3))
        return f"{text}\n\n{self.refusal}" if self.refusal else text


def preview(algo: Algorithm, path: CheckpointPath) -> Preview:
    """Tells what `algo.restore(path)` would do, and changes nothing. The result prints as a table.

    It has the lists of names `restored`, `edited`, `new` and `dropped`, and as `refusal` the error
    that the restore would raise, or "". It does not compare the networks' outputs, so a restore may
    still fail on those, as after a change of the activation.

    Like a restore, it unpickles the checkpoint, so pass only one that you trust.
    """
    if not isinstance(algo, AlgorithmMixin):
        raise UsageError(
            f"preview takes an Algorithm that was built from an enabled config, not a "
            f"{type(algo).__name__}. Call `rllib_ckpt.enable(config).build_algo()`."
        )
    found, refusal = restore.preview(algo, path)
    return Preview(found, "\n  ".join(map(printable, refusal)))
