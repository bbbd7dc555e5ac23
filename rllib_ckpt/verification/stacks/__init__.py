"""All in which a check differs between RLlib's two API stacks.

Each stack is a module that has what `Stack` lists. *Learner*, *holder* and *member* mean what they
do in `rllib/stacks`.
"""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeAlias

from rllib_ckpt.rllib.as_built import AsBuilt
from rllib_ckpt.rllib.pickling.copies import Frozen
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    Holder,
    Learner,
    Policy,
    RLModule,
)
from rllib_ckpt.verification.playback import Spaces, Step
from rllib_ckpt.verification.stacks import new_checking, old_checking
from rllib_ckpt.verification.survey import Survey

Part: TypeAlias = Policy | Learner | RLModule  # what can be checked with no Algorithm around it


class Side(Protocol):
    """One of the two copies that the check process compares: the live side, or the twin."""

    algorithm: Algorithm  # None around a part that is checked alone
    learner: Holder  # or the Learner or Policy that is checked alone
    runner: EnvRunner  # the one that acts, or None in some offline runs

    def networks(self) -> dict[str, Any]:
        """Returns the networks that learn, by module or policy id."""

    def targets(self) -> list[Any]:
        """Returns the target networks that lie outside of those."""

    def optimizing(self) -> list[Learner | Policy]:
        """Returns the objects that have optimizers."""

    def survey(self) -> Survey:
        """Returns the whole state, read from attributes."""

    # Running it, which uses it up.

    def play(self, spaces: Spaces, steps: list[Step], explore: bool) -> tuple[dict[str, Any], Any]:
        """Plays an episode. Returns what the runner computed and sent the env, and its samples."""

    def played_inputs(self, samples: Frozen | None) -> dict[str, Any]:
        """Returns a batch for each network that has played."""

    def batches(self) -> dict[str, Any]:
        """Returns the last minibatch of each network."""

    def learn_from_samples(self, samples: Any, is_replayed: bool) -> dict[str, Any]:
        """Returns the losses of an update on what `play` gave, and what it leaves behind."""

    def learn_from_batches(self, batches: dict[str, Any]) -> dict[str, Any]:
        """Returns the same of an update on what `batches` gave."""

    # Making the twin.

    def build_anew(
        self, config: AlgorithmConfig, of_runner: AlgorithmConfig, spaces: Spaces
    ) -> tuple[Frozen, Frozen | None]:
        """Builds its holders again, and returns them as `as_built` would have kept them."""

    def build_network(self, name: str) -> Any:
        """Returns another build of one of `networks`."""

    def borrow_unsaved(self, live: Any) -> list[str]:
        """Takes the members that the config keeps out of checkpoints, and says so of each."""


class Stack(Protocol):
    def side(self, algorithm: Algorithm, learner: Holder | Part, runner: EnvRunner | None) -> Side:
        """Returns the side that is made of these copies. A part alone stands for the learner."""

    # Taking the snapshot.

    def last_steps(self, runner: EnvRunner) -> list[Step]:
        """Returns what each env returned last, before any connector changed it."""

    def env_spaces(self, runner: EnvRunner) -> Spaces:
        """Returns the spaces of the runner's envs, for `Side.play` and `Side.build_anew`."""

    def next_sync(self, algorithm: Algorithm, index: int) -> Callable[..., None] | None:
        """Returns what does RLlib's next sync to this runner, given a copy of each holder."""

    # Leaving frozen members out.

    def holders(self, algorithm: Algorithm, built: AsBuilt) -> list[Callable[[Any], Any]]:
        """Returns, for each holder that a check copies, what runs a job on it.

        The learner comes first. There are none if no member can be left out.
        """

    def members(self, holder: Holder) -> dict[str, Any]:
        """Returns them by id, and loads none: one in the object store is the bytes of its key."""

    def frozen(self, holder: Holder) -> dict[str, type]:
        """Returns the class of each member that the holder saves and does not train."""

    def places(self, holder: Holder, member: str) -> list[tuple[str, Hashable]]:
        """Returns where the holder may have something of a member's, and first the member itself.

        Each place is the path from the holder to a table, and a key.
        """

    def hide(self, view: Holder, listing: Callable[[Any], Any]) -> tuple[object, object]:
        """Gives a view another container of members, whose dicts have passed through `listing`.

        Returns the live container and the new one.
        """

    # Checking a part alone.

    def saver(self, part: Part) -> Callable[[str], object]:
        """Waits until the part is at rest, and returns what saves it into a folder."""

    def restore_part(self, part: Part, folder: str) -> None:
        """Restores what `saver` has saved."""

    def built_like(self, part: Part) -> Frozen:
        """Builds a second such part, and freezes it."""


def stack_of(x: Algorithm | Holder | Part) -> Stack:
    if isinstance(x, Policy):
        return old_checking
    if isinstance(x, Learner | RLModule) or compat.is_new_stack(x.config):
        return new_checking
    return old_checking
