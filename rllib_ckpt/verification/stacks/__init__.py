"""All in which a check differs between RLlib's two API stacks.

Each stack is a module that has what `Stack` lists. *Learner*, *holder* and *member* mean what they
do in `rllib/stacks`.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from rllib_ckpt.rllib.as_built import AsBuilt
from rllib_ckpt.rllib.pickling.copies import Frozen
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    ConnectorV2,
    EnvRunner,
    Holder,
    Learner,
    LearnerGroup,
    Policy,
    RLModule,
)
from rllib_ckpt.verification.playback import Script, Spaces, Step
from rllib_ckpt.verification.stacks import new_checking, old_checking
from rllib_ckpt.verification.survey import Survey

Part: TypeAlias = Policy | Learner | RLModule  # what can be checked with no Algorithm around it


class Side(Protocol):
    """One of the two copies that the check process compares: the live side, or the twin."""

    algorithm: Algorithm  # None around a part that is checked alone
    runner: EnvRunner  # the one that acts, or None in some offline runs

    def networks(self) -> dict[str, Any]:
        """Returns the networks that learn, by module or policy id."""

    def acting(self) -> dict[str, Any]:
        """Returns the runner's own copies of those networks."""

    def targets(self) -> list[Any]:
        """Returns the target networks that lie outside of those."""

    def optimizing(self) -> list[Learner | Policy]:
        """Returns the objects that have optimizers."""

    def survey(self) -> Survey:
        """Returns the whole state, read from attributes."""

    # Running it, which uses it up.

    def warm_up(self) -> None:
        """Fills the caches whose first use draws random numbers."""

    def play(self, script: Script) -> tuple[dict[str, Any], Any]:
        """Returns what the runner computed and sent to the env, and its samples."""

    def played_inputs(self, samples: Frozen | None) -> dict[str, Any]:
        """Returns a batch for each network that has played."""

    def batches(self) -> dict[str, Any]:
        """Returns the last minibatch of each network."""

    def needs_episode(self) -> bool:
        """Returns whether an update on those would leave some of the user's code untried."""

    def learn_from_samples(self, samples: Any, is_replayed: bool) -> dict[str, Any]:
        """Returns the losses of an update on what `play` gave, and what it leaves behind."""

    def learn_from_batches(self, batches: dict[str, Any]) -> dict[str, Any]:
        """Returns the same of an update on what `batches` gave."""

    # Of the live side.

    def catch_up(self, sync: Any, shares: bool) -> None:
        """Gives the runner what `Stack.next_sync` returned, and the weights that learn."""

    def build_anew(
        self, config: AlgorithmConfig, of_runner: AlgorithmConfig, spaces: Spaces
    ) -> tuple[Frozen, Frozen | None]:
        """Builds its holders again, and returns them as `as_built` would have kept them."""

    # Of the twin.

    def join(self, group: LearnerGroup | None) -> None:
        """Gives the Algorithm its LearnerGroup, with the side's Learner in it."""

    def build_network(self, name: str) -> Any:
        """Returns another build of one of `networks`."""

    def match_scalers(self, live: Any) -> None:
        """Takes the live side's GradScalers, and scrambles their state."""

    def borrow_unsaved(self, live: Any) -> list[str]:
        """Takes the members that the config keeps out of checkpoints, and says so of each."""


class Stack(Protocol):
    def side(self, algorithm: Algorithm, learner: Holder | Part, runner: EnvRunner | None) -> Side:
        """Returns the side that is made of these copies. A part alone stands for the learner."""

    # Taking the snapshot.

    def spared(self, holder: Holder) -> Holder:
        """Returns it, or a view of it with copies of what stock's save would change."""

    def pipelines(self, algorithm: Algorithm) -> list[ConnectorV2]:
        """Returns the connector pipelines whose arguments stock's checkpoints hold."""

    def last_steps(self, runner: EnvRunner) -> list[Step]:
        """Returns what each env returned last, before any connector changed it."""

    def env_spaces(self, runner: EnvRunner) -> Spaces:
        """Returns the spaces of the runner's envs, for `Side.play` and `Side.build_anew`."""

    def next_sync(self, algorithm: Algorithm, index: int) -> Any:
        """Returns what RLlib's next sync would send to this runner, apart from weights."""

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

    def built_like(self, part: Part) -> AbstractContextManager[Part]:
        """Builds a second such part, which lasts for the block."""


def stack_of(x: Algorithm | Holder | Part) -> Stack:
    if isinstance(x, Policy):
        return old_checking
    if isinstance(x, Learner | RLModule) or compat.is_new_stack(x.config):
        return new_checking
    return old_checking
