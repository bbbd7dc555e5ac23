"""All in which RLlib's two API stacks differ. `new.py` and `old.py` each have what `Stack` lists.

A *learner* is a Learner, or on the old stack the central worker, whose policies learn. A *holder*
is a learner or a runner, and its *members* are its RLModules or policies.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import torch
from ray.rllib.utils.filter import MeanStdFilter

from rllib_ckpt import schema
from rllib_ckpt.rllib.checkpointer import (
    Commit,
    Digests,
    FromStock,
    RestorePlan,
    RestoreRequest,
    SaveRequest,
    Trainable,
)
from rllib_ckpt.rllib.fitting import Moves
from rllib_ckpt.rllib.layout import Names
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    Holder,
    Policy,
    StateDict,
)
from rllib_ckpt.rllib.remote import Job, Result
from rllib_ckpt.rllib.stacks import new, old
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.names import CONSTRUCTOR
from rllib_ckpt.storage.reader import Source


class Runners(Protocol):
    """What differs in a runner. Each of these runs in the runner's process."""

    def start(self, runner: EnvRunner) -> None:
        """Sets up a runner that has just been built."""

    def has_mapping(self, runner: EnvRunner) -> bool:
        """Tells whether the mapping function has more than one member to choose from."""

    def capture(
        self, runner: EnvRunner, digests: Digests | None
    ) -> tuple[schema.RunnerStateOfStack, schema.RunnerOfStack]: ...

    def check(self, runner: EnvRunner, saved: schema.Runner) -> None:
        """Raises unless `restore` would take `saved`."""

    def review(self, runner: EnvRunner, saved: schema.Runner) -> list[Finding]:
        """Returns what `restore` would do with the state that only this stack has."""

    def restore(
        self, runner: EnvRunner, saved: schema.Runner, state: schema.RunnerState, moved: bool
    ) -> None:
        """Restores what `capture` took. `state` is that of `saved`, unpacked."""

    def trainable(self, runner: EnvRunner) -> Trainable: ...

    def set_trainable(self, runner: EnvRunner, which: Trainable) -> None: ...

    # Playing

    def vector_of(self, runner: EnvRunner) -> Any:
        """Returns the object that steps all of the runner's envs, or None if it has none."""

    def sub_envs(self, runner: EnvRunner) -> list[Any]: ...

    def env_maker(self, runner: EnvRunner) -> object:
        """Returns the class, function or name that makes its envs."""

    def plays_at_build(self, runner: EnvRunner) -> bool:
        """Tells whether RLlib has stepped its envs, to check them."""

    def explorers(self, runner: EnvRunner) -> list[object]:
        """Returns the objects from whose `action_space` RLlib draws random actions."""

    def episode_holders(self, runner: EnvRunner) -> list[tuple[object, tuple[str, ...]]] | None:
        """Returns the objects and attributes that hold the episodes under way.

        It is None for a runner that keeps them in its own way.
        """

    def outside(self, runner: EnvRunner) -> dict[str, object]:
        """Returns what envs and episodes may refer to, and a restoring runner has its own of."""

    def restart_episodes(self, runner: EnvRunner) -> None:
        """Makes the next sample begin with a reset of each env."""


class Stack(Protocol):
    """What takes an Algorithm runs in its process, and what takes a holder in the holder's."""

    NAME: Literal["new", "old"]
    COMPONENTS: tuple[str, ...]  # the keys of RLlib's state that the stack restores
    NETWORKS: str  # the one of those that holds the networks
    WRITES_ITSELF: str | None  # the one that `write` fetches, so that it makes no detour
    NO_CLIP: float | None  # the `clip` of a filter that does not clip
    SYNCS_THROUGH_RAY: bool  # even a local runner gets its weights from Ray's object store
    BUFFERS_HOLD_EPISODES: bool  # and so the beginnings of those under way

    @property
    def runners(self) -> Runners: ...

    # Building

    def fit(self, config: AlgorithmConfig) -> None:
        """Puts the learner's class with our mixin into a config."""

    def join_callbacks(self, ours: type, callbacks: list[Any]) -> object:
        """Returns the `callbacks_class` that stands for several, among them `ours` or its like."""

    def learner_class(self, algorithm: Algorithm) -> type: ...

    # Networks, optimizers and filters

    def members(self, holder: Holder) -> dict[str, Any]: ...

    def policies(self, holder: Holder) -> dict[str, Policy]:
        """Returns the members that are policies, which on the new stack none is."""

    def networks(self, holder: Holder) -> dict[str, torch.nn.Module]:
        """Returns the torch network of each member that has one."""

    def target_networks(self, holder: Holder, member_id: str) -> list[torch.nn.Module]:
        """Returns a member's target networks, but for those inside its network."""

    def optimizers(self, learner: Holder, member_id: str) -> list[torch.optim.Optimizer]:
        """Returns the optimizers that may hold a member's parameters."""

    def model_settings(self, holder: Holder, member_id: str) -> Any:
        """Returns a policy's config, or a module's model config."""

    def filters(self, holder: Holder | Algorithm) -> dict[Hashable, MeanStdFilter]:
        """Returns the observation filters: by policy on the old stack, and by agent on the new.

        A single agent's id is None. A new-stack Algorithm holds the filters into which those of
        its runners are merged.
        """

    def set_weights(self, algorithm: Algorithm, weights: StateDict) -> None: ...

    def sync_offline_evaluation(self, algorithm: Algorithm) -> None:
        """Sends the learner's weights to the runners that evaluate on offline data."""

    # Learning

    def on_learners(self, algorithm: Algorithm, job: Job[Result]) -> list[Result]: ...

    def on_first_learner(self, algorithm: Algorithm, job: Job[Result]) -> Result: ...

    def local_learner(self, algorithm: Algorithm) -> Holder | None:
        """Returns the learner if it is in this process."""

    def steps_sampled(self, algorithm: Algorithm) -> int:
        """Returns the count by which RLlib decides when learning starts."""

    def uses_buffer(self, config: AlgorithmConfig) -> bool:
        """Tells whether training fills the replay buffer, if the Algorithm has one."""

    def repeats_evaluation(self, algorithm: Algorithm) -> bool:
        """Tells whether a result holds the last evaluation, also if its iteration had none."""

    def order_gradients(self, algorithm: Algorithm) -> list[str | None]:
        """Fixes the order of the sum of the learners' gradients. Returns why not, if it cannot."""

    def without_updates(self, algorithm: Algorithm) -> AbstractContextManager[object]:
        """Holds updates off, so that a save from another thread writes what its probe saw."""

    def record_baselines(self, algorithm: Algorithm) -> None:
        """Records those of the objects that learn, once the user's set-up is done with them."""

    def remove_member(self, algorithm: Algorithm, member_id: str) -> None:
        """Removes a module or policy everywhere, if there is one with that id."""

    # Saving

    def get_state(
        self,
        algorithm: Algorithm,
        with_extras: Callable[[Algorithm, Callable[[], StateDict]], StateDict],
        components: Names,
        not_components: Names,
        **kwargs: Any,
    ) -> StateDict:
        """Does the mixin's `get_state`. `with_extras` adds ours to a whole state of stock's."""

    def capture(
        self, algorithm: Algorithm, request: SaveRequest
    ) -> tuple[schema.Networks, Digests | None]:
        """Returns our extras for the networks, and digests for the runners to compare theirs to.

        Those name a multi-agent Learner's modules or the policies, and are empty if they train.
        """

    def trained_digests(self, learner: Holder) -> Digests:
        """Returns the digests that `capture` leaves empty or out."""

    def frozen_folders(self, algorithm: Algorithm) -> list[str]:
        """Returns the folders in a checkpoint of the modules or policies that do not train."""

    def write(self, algorithm: Algorithm, sink: Sink, state: StateDict) -> None: ...

    def whole_state(self, algorithm: Algorithm) -> StateDict:
        """Returns the state by the method that RLlib has for it, with or without `enable`."""

    def save_as_stock(self, algorithm: Algorithm, folder: str) -> None:
        """Saves with stock's own code, into a folder that does not exist yet."""

    # Restoring

    def read_constructor(self, source: Source) -> tuple[type, dict[str, Any]]:
        """Returns the saved Algorithm's class, and its config's state."""

    def request_of(self, arguments: dict[str, Any], has_saved_config: bool) -> RestoreRequest:
        """Returns the request that these arguments of `from_checkpoint` make."""

    def load(
        self,
        algorithm: Algorithm,
        from_path: Callable[..., None],
        folder: str,
        arguments: StateDict,
    ) -> None:
        """Ends `from_checkpoint`. `from_path` restores without the user's overrides of that."""

    def set_state(self, algorithm: Algorithm, apply: Callable[..., None], state: StateDict) -> None:
        """Does the mixin's `set_state`, which ends in `apply`."""

    def set_rest(self, algorithm: Algorithm, rest: StateDict) -> None:
        """Restores what is not among the `COMPONENTS`, with stock's own code."""

    def read(
        self, algorithm: Algorithm, source: Source, request: RestoreRequest, in_place: bool
    ) -> StateDict:
        """Reads a whole state. With `in_place`, live tensors may stand in for large arrays."""

    def from_stock(self, algorithm: Algorithm, source: Source, state: StateDict) -> FromStock: ...

    def stock_functions(self, state: StateDict) -> list[tuple[str, object]]:
        """Returns the mapping function and `policies_to_train` in a stock state, by setting."""

    def as_component(self, component: str, state: StateDict) -> StateDict:
        """Returns an Algorithm's state that holds only this component's."""

    def saved_and_live_ids(
        self, algorithm: Algorithm, plan: RestorePlan
    ) -> tuple[list[str], list[str]]: ...

    def review(
        self, algorithm: Algorithm, plan: RestorePlan
    ) -> tuple[RestorePlan, list[Finding], dict[str, Moves]]:
        """Fits a whole state's networks and optimizers to the live ones, and changes nothing."""

    def prepare(self, algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
        """Checks all that can be checked, and changes nothing. The result fills RLlib's slots."""

    def replay(self, learner: Holder, probes: dict[str, schema.Probe]) -> list[Difference]: ...

    def restore_rngs(self, algorithm: Algorithm, networks: schema.Networks) -> list[str]:
        """Restores the generators of remote learners. Returns why the result is not exact."""

    def recount(self, algorithm: Algorithm, buffers: Iterable[object]) -> None:
        """Makes the counters go on from their restored values."""

    def hold(self, algorithm: Algorithm) -> StateDict:
        """Returns RLlib's slots of the state that undoes a restore."""

    def release(self, algorithm: Algorithm) -> None:
        """Drops what `read`, `prepare` and `hold` have left with the learners."""

    def catch_up(self, algorithm: Algorithm) -> Callable[[EnvRunner], None]:
        """Returns a job that gives a runner which missed a restore the present networks."""


def stack_of(owner: Algorithm | Holder | AlgorithmConfig) -> Stack:
    if compat.is_new_stack(owner if isinstance(owner, AlgorithmConfig) else owner.config):
        return new
    return old


def stack_that_wrote(source: Source) -> Stack:
    if any(name == CONSTRUCTOR or name.startswith(f"{new.NETWORKS}/") for name in source.names):
        return new
    return old
