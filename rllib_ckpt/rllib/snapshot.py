"""Our key in an Algorithm's state, and the bookkeeping behind it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from rllib_ckpt.rllib import (
    buffers,
    building,
    compat,
    exact,
    new_stack,
    old_stack,
    pickling,
    runners,
    settings,
)
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.state import attributes
from rllib_ckpt.state.placement import pack_placed
from rllib_ckpt.state.rng import get_rngs
from rllib_ckpt.storage.background import BackgroundWriter
from rllib_ckpt.storage.commit import Draft
from rllib_ckpt.storage.manifest import FORMAT_VERSION

# Tune's own counts, which stock's `restore` sets to zero when it is given a path.
PROGRESS = ("_time_total", "_timesteps_total", "_episodes_total")


@dataclasses.dataclass(frozen=True)
class Owed:
    """What a restore had for a runner that was down."""

    share: dict[str, Any] | None
    changed: set[str]
    iteration: int


@dataclasses.dataclass
class Keeper:
    """The mixin's own fields, as one attribute of the Algorithm."""

    given: settings.Settings
    writer: BackgroundWriter = dataclasses.field(default_factory=BackgroundWriter)
    # What the state that is being taken is for: "memory", "disk" or "undo".
    purpose: str = "memory"
    # Open while the user's own `save_checkpoint` adds files.
    draft: Draft | None = None
    # A list while a restore is under way: the steps that follow once nothing can fail.
    finishing: list[Callable[[], None]] | None = None
    from_path: bool = False
    said: set[str] = dataclasses.field(default_factory=set)
    # These two go by the runner's group and worker index. The last state lacks those left out.
    owed: dict[tuple[str, int], Owed] = dataclasses.field(default_factory=dict)
    left_out: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    # The modules that a restore has added, and whether to the runners too.
    restored_modules: dict[str, bool] = dataclasses.field(default_factory=dict)
    spaces: dict[str, Any] | None = None
    # Set while a check saves, which it does whatever the weights hold.
    checking: bool = False
    # The twin of a check, which fires no callbacks and prints nothing.
    is_twin: bool = False


def stack_of(algorithm: Any) -> Any:
    """The module for the Algorithm's API stack. Both have the same functions."""
    return new_stack if compat.is_new_stack(algorithm.config) else old_stack


def take(algorithm: Any) -> dict[str, Any]:
    building.finish(algorithm)
    keeper, config = algorithm._ckpt, algorithm.config
    exactly = options_of(config).exact_resume and keeper.purpose != "undo"
    digest = {"memory": True, "disk": False, "undo": None}[keeper.purpose]
    declared = {
        "algorithm": attributes.take(algorithm),
        "callbacks": runners.take_callbacks(runners.callbacks_of(algorithm)),
    }
    learned = stack_of(algorithm).collect(algorithm, digest, exactly)
    states = runners.get_all(algorithm, exactly, learned.pop("held", None))
    if exactly:
        for state in (each for group in states.values() for each in group.values()):
            if state["exact"]["limit"]:
                exact.warn(state["exact"]["limit"], keeper.said)
    _stand_in_for_missing(algorithm, states)
    own = {
        "format_version": FORMAT_VERSION,
        "rngs": get_rngs() if exactly else None,
        "settings": settings.record(keeper.given, config),
        "declared": pack_placed(declared),
        "progress": {name: getattr(algorithm, name) for name in PROGRESS},
        "counters": dict(algorithm._counters),
        "runners": states,
        "buffer_sizes": {name: len(buffer) for name, buffer in buffers.of(algorithm).items()},
        **learned,
    }
    if keeper.purpose == "memory" and buffers.are_stored(config):
        found = buffers.of(algorithm).items()
        own["buffers"] = {name: pickling.dumps(buffers.encode(buffer)) for name, buffer in found}
    return own


def _stand_in_for_missing(algorithm: Any, states: dict[str, runners.States]) -> None:
    """A runner that has been down since a restore keeps the state that is waiting for it."""
    keeper = algorithm._ckpt
    keeper.left_out = []
    for name, group in runners.groups(algorithm).items():
        for index in sorted(set(group._worker_manager.actor_ids()) - states[name].keys()):
            keeper.left_out.append((name, index))
            if (owed := keeper.owed.get((name, index))) and owed.share:
                states[name][index] = runners.without_flight(owed.share)
