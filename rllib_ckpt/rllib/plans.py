"""What a save is asked for and what a restore is to do, as values."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Literal

from rllib_ckpt import schema
from rllib_ckpt.rllib.ray_types import StateDict

Commit = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class SaveRequest:
    purpose: Literal["memory", "disk", "check", "undo"]
    # For `exact_resume`: the generators as they stood when the save began.
    rngs: schema.Rngs | None = None
    # For a background save: takes each network by name, to be searched for NaN later.
    search_later: Callable[[str, object], None] | None = None

    @property
    def exact(self) -> bool:
        return self.rngs is not None


@dataclasses.dataclass(frozen=True)
class PolicyChange:
    """How the policies of the config differ from the saved ones, on purpose."""

    dropped: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class RestoreRequest:
    """A "check" goes into a twin, which has nothing to undo, fires no callback and says nothing."""

    purpose: Literal["resume", "check", "undo"] = "resume"
    # The Algorithm was built from the checkpoint's config, so what differs is stock's rewriting.
    has_saved_config: bool = False
    # What the old stack's `from_checkpoint` can pick and replace.
    policy_ids: Collection[str] | None = None
    policy_mapping_fn: Callable[..., str] | None = None
    policies_to_train: Collection[str] | Callable[..., bool] | None = None
    # What `load_algorithm` was told. These settings win even if the saved run began with them.
    overridden: Collection[str] = ()
    policy_change: PolicyChange = PolicyChange()


@dataclasses.dataclass(frozen=True)
class FromStock:
    """In place of our extras in a whole state of stock RLlib: what its files tell of them."""

    networks: schema.Networks = dataclasses.field(default_factory=schema.Networks)
    settings: schema.SavedSettings | None = None


@dataclasses.dataclass(frozen=True)
class RestorePlan:
    # A "partial" state holds some components only, such as one module's weights.
    origin: Literal["ours", "stock", "partial"]
    purpose: Literal["resume", "check", "undo"]
    state: StateDict  # RLlib's slots
    extras: schema.AlgorithmExtras | None  # of a state of ours
    networks: schema.Networks
    changed: dict[str, tuple[object, object]]  # the user's settings, with the old and new value
    policy_change: PolicyChange = PolicyChange()

    def runners(self, group: str) -> dict[int, schema.Runner]:
        return self.extras["runners"].get(group, {}) if self.extras else {}

    def evaluates(self, member: str) -> bool:
        """Whether evaluation is to have a module or policy that the saved run had added."""
        saved = self.runners("eval")
        if not saved or self.changed.keys() & {"policy_mapping_fn", "evaluation_config"}:
            return True
        runner = saved[max(saved)]
        return member in runner.get("policies", runner["state"][0].get("modules", ()))

    def share(self, group: str, index: int, remote_count: int) -> schema.Runner | None:
        """The saved state for a runner, also when their number has changed."""
        saved = self.runners(group)
        samplers = [i for i in saved if i] or list(saved)
        if index in saved and (index or remote_count or samplers == [0]):
            return saved[index]
        if not samplers or (index == 0 and remote_count):
            return None
        return saved[samplers[(index - 1) % len(samplers) if index else 0]]
