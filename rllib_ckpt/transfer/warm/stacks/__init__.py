"""What differs between RLlib's two API stacks in a warm start, beyond `rllib/stacks/`."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, Protocol

import numpy as np

from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, Learner
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.schema import Probe
from rllib_ckpt.transfer.warm.stacks import new_starting, old_starting


class Starting(Protocol):
    """A `view` or a `network` is given as a function, since making it takes time and may fail."""

    def seating(
        self, config: AlgorithmConfig, view: Callable[[], Checkpoint]
    ) -> dict[Hashable, set[str]]:
        """Returns the modules that may play each agent, where the agents have their own filters."""

    def filters_before(
        self, module_id: str, keys: Collection[Hashable], seats: list[Hashable]
    ) -> dict[Hashable, Hashable]:
        """Returns the `keys` of the filters behind which a module acts, each with its agent."""

    def how_to_add_a_filter(self, config: AlgorithmConfig) -> str: ...

    def advice_on_misfits(self, source_names: Iterable[str]) -> list[str]: ...

    def with_key_order(
        self, checkpoint: Checkpoint, module_id: str, algorithm: Algorithm | None
    ) -> Checkpoint:
        """Returns a checkpoint that tells the order of a Dict's keys, if the env can show it."""

    def input_positions(
        self, view: Callable[[], Checkpoint], module_id: str, algorithm: Algorithm | None
    ) -> np.ndarray | None:
        """Returns where the module takes each value of `FlattenObservations`. None: in order."""

    def probe_of(self, network: Callable[[], Any]) -> Probe | None:
        """Probes a source that is a lone RLModule, if this stack's networks take its inputs."""

    def send_to_learners(
        self, algorithm: Algorithm, function: Callable[[Learner, Any], None], value: object
    ) -> int | None:
        """Runs `function` on what learns and is no runner. Returns the last update's number."""


def starting_of(subject: Algorithm | Checkpoint) -> Starting:
    name = subject.stack if isinstance(subject, Checkpoint) else stack_of(subject).NAME
    if name == "new":
        return new_starting
    return old_starting
