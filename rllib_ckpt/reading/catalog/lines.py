"""Which of a run's checkpoints lead to its present state, and which a rollback has abandoned.

A run begins on branch 0. Whenever it goes on from anything but its newest checkpoint, it begins a
branch with the next number. So the highest number is the present one, whatever the clocks say.
"""

import dataclasses
from collections.abc import Sequence

from rllib_ckpt.schema import Facts


@dataclasses.dataclass(frozen=True)
class Line:
    """A branch, and the branches before it, each with its last iteration that leads here."""

    branch: int = 0
    forks: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def of(facts: Facts) -> "Line":
        if "run" not in facts:
            return Line()
        forks = tuple((branch, last) for branch, last in facts["run"].get("forks", ()))
        return Line(facts["run"].get("branch", 0), forks)

    def forked(self, iteration: int, branch: int) -> "Line":
        earlier = tuple((each, min(last, iteration)) for each, last in self.forks)
        return Line(branch, (*earlier, (self.branch, iteration)))

    def branch_at(self, iteration: int) -> int:
        """Returns the branch that has trained that iteration."""
        return next((branch for branch, last in self.forks if iteration <= last), self.branch)

    def holds(self, facts: Facts) -> bool:
        """Tells whether that checkpoint of the same run lies on it."""
        branch, iteration = Line.of(facts).branch, facts.get("iteration", 0)
        return branch == self.branch or any(b == branch and iteration <= n for b, n in self.forks)


def abandoned(checkpoints: Sequence[Facts]) -> list[bool]:
    """Tells for each checkpoint whether its run has gone back to before it."""
    by_branch = sorted((each for each in checkpoints if "run" in each), key=_branch)
    present = {facts["run"]["id"]: Line.of(facts) for facts in by_branch}
    return ["run" in each and not present[each["run"]["id"]].holds(each) for each in checkpoints]


def _branch(facts: Facts) -> int:
    return facts["run"].get("branch", 0)
