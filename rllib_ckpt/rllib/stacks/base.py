"""All in which saves and restores differ between RLlib's two API stacks."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import torch

from rllib_ckpt import schema
from rllib_ckpt.rllib.checkpointer import (
    Commit,
    FromStock,
    RestorePlan,
    RestoreRequest,
    SaveRequest,
)
from rllib_ckpt.rllib.fitting import Moves
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, StateDict
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.reader import Source

# By module or policy, the digest of each weight.
Digests = dict[str, dict[str, bytes]]
# Objects, each with the names of the attributes that matter.
Holders = list[tuple[object, tuple[str, ...]]]
# Which modules or policies are trained. None means all.
Trainable = Collection[str] | Callable[..., bool] | None
OfStack = tuple[schema.RunnerStateOfStack, schema.RunnerOfStack]
Reviewed = tuple[RestorePlan, list[Finding], dict[str, Moves]]


class Runners(Protocol):
    """These run in the runner's process."""

    def start(self, runner: EnvRunner) -> None:
        """Once it is built."""

    def capture(self, runner: EnvRunner, digests: Digests | None) -> OfStack: ...

    def check(self, runner: EnvRunner, saved: schema.Runner) -> None:
        """Raises unless `restore` would take it."""

    def review(self, runner: EnvRunner, saved: schema.Runner) -> list[Finding]:
        """What `restore` would do with that which only this stack has."""

    def restore(
        self, runner: EnvRunner, saved: schema.Runner, state: schema.RunnerState, moved: bool
    ) -> None:
        """`state` is that of `saved`, unpacked."""

    def trainable(self, runner: EnvRunner) -> Trainable: ...

    def set_trainable(self, runner: EnvRunner, which: Trainable) -> None: ...

    def networks(self, runner: EnvRunner) -> dict[str, torch.nn.Module]:
        """Those with which it acts, by module or policy."""

    def vector_of(self, runner: EnvRunner) -> Any:
        """The object that steps all of the runner's envs, or None if it has none."""

    def episode_holders(self, runner: EnvRunner) -> Holders | None:
        """Where the episodes under way lie. None for a runner that keeps them in its own way."""

    def outside(self, runner: EnvRunner) -> dict[str, object]:
        """What envs and episodes may refer to, and the restoring runner has its own of."""

    def restart_episodes(self, runner: EnvRunner) -> None:
        """The next sample begins with a reset of each env."""


class Stack(Protocol):
    """These run in the Algorithm's process."""

    NAME: Literal["new", "old"]
    COMPONENTS: tuple[str, ...]  # the keys of RLlib's state that the stack restores
    NETWORKS: str  # the one of those that holds the networks
    WRITES_ITSELF: str | None  # the one that `write` fetches, so that it makes no detour

    @property
    def runners(self) -> Runners: ...

    def capture(
        self, algorithm: Algorithm, request: SaveRequest
    ) -> tuple[schema.Networks, Digests | None]:
        """The digests name a multi-agent Learner's modules or the policies, empty if they train."""

    def without_updates(self, algorithm: Algorithm) -> AbstractContextManager[object]:
        """For a save by another thread, whose files must hold the weights that its probe saw."""

    def trained_digests(self, algorithm: Algorithm) -> Digests:
        """Of the networks for which `capture` gives none."""

    def write(self, algorithm: Algorithm, sink: Sink, state: StateDict) -> None: ...

    def read(
        self, algorithm: Algorithm, source: Source, request: RestoreRequest, in_place: bool
    ) -> StateDict:
        """With `in_place`, live tensors may stand in for large arrays, as `refill.py` says."""

    def on_learners(self, algorithm: Algorithm, job: Callable[[object], None]) -> None:
        """Runs `job` on each Learner, or on the worker whose policies learn."""

    def from_stock(self, algorithm: Algorithm, source: Source, state: StateDict) -> FromStock: ...

    def as_component(self, component: str, state: StateDict) -> StateDict:
        """An Algorithm's state that holds only this component's."""

    def members(self, algorithm: Algorithm, plan: RestorePlan) -> tuple[list[str], list[str]]:
        """The ids of the saved modules or policies, and of the live ones."""

    def review(self, algorithm: Algorithm, plan: RestorePlan) -> Reviewed:
        """Fits a whole state's networks and optimizers to the live ones, and changes nothing."""

    def prepare(self, algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
        """Does all that can be checked, and changes nothing. The result fills RLlib's slots."""

    def replay(self, algorithm: Algorithm, probes: dict[str, schema.Probe]) -> list[Difference]: ...

    def restore_rngs(self, algorithm: Algorithm, networks: schema.Networks) -> list[str]:
        """Those of the other processes that learn. Returns why the result is not exact."""

    def hold(self, algorithm: Algorithm) -> StateDict:
        """The networks' part of the state that undoes a restore."""

    def release(self, algorithm: Algorithm) -> None:
        """Drop what `read`, `prepare` and `hold` have left with the objects that learn."""

    def record_baselines(self, algorithm: Algorithm) -> None:
        """Of the objects that learn, once the user's set-up code is done with them."""

    def catch_up(self, algorithm: Algorithm) -> Callable[[EnvRunner], None]:
        """What gives a runner that missed a restore the networks as they are now."""

    def set_weights(self, algorithm: Algorithm, weights: StateDict) -> None: ...
