"""What the training process takes of a live Algorithm for a check. It only reads."""

import copy
import functools
import threading
from typing import Any

from rllib_ckpt.errors import Unavailable
from rllib_ckpt.rllib.as_built import freeze_algorithm, freeze_learner, freeze_runner
from rllib_ckpt.rllib.checkpointer import Checkpointer, RestoreRequest
from rllib_ckpt.rllib.components import buffers
from rllib_ckpt.rllib.copying.copies import Frozen, freeze, made_of, thaw
from rllib_ckpt.rllib.copying.stand_ins import Absent
from rllib_ckpt.rllib.parts import connectors
from rllib_ckpt.rllib.ray_internals import compat, remote
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, EnvRunnerGroup
from rllib_ckpt.state.tree import PLAIN
from rllib_ckpt.verification import playback

# Of the stock attributes of an Algorithm or a group: those that are copied, and those that a copy
# does without. Any other that is neither plain nor a class gets a stand-in.
_COPIED = ("_counters", "metrics", "spaces", "evaluation_config", "_module_spec")
_NONE = (
    *("learner_group", "env_runner_group", "eval_env_runner_group", "offline_eval_runner_group"),
    *("_aggregator_actor_manager", "_learner_thread", "_storage", "_workers", "_worker_manager"),
    *connectors.PIPELINES,
    *buffers.NAMES,
)


class Snapshot:
    """The Algorithm, its first Learner and one runner that samples, frozen at one moment.

    It borrows the live tensors, and so lasts until the run goes on.
    """

    def __init__(self, algorithm: Algorithm, choice: list[int] | None = None) -> None:
        """`choice` has the worker indices of the remote runners that may be looked at."""
        self.group_name, group = next(iter(remote.runner_groups(algorithm).items()), ("", None))
        self.own = freeze_algorithm(algorithm)
        self.wiring = freeze(
            [_wiring(each) for each in (algorithm, algorithm.learner_group, group)]
        )
        self.settings = algorithm._ckpt.initial_settings if hasattr(algorithm, "_ckpt") else None
        self.has_buffer = bool(buffers.of(algorithm))
        self.index = 0  # of the runner that is frozen
        self.learner: Frozen | None = None
        self.runner: Frozen | None = None
        self.seen: Frozen = freeze(([], {}))  # its recent observations, and its env's spaces
        self.central: dict[str, Any] = {}  # the connectors' states that stock sends it next
        if new := compat.is_new_stack(algorithm.config):
            self.learner = remote.on_first_learner(algorithm.learner_group, freeze_learner)
        if group is None:
            return
        choice = sorted(group.healthy_worker_ids()) if choice is None else choice
        index, (self.seen, self.runner) = _first_answer(group, [*choice, 0], with_runner=new)
        if not new:  # the local worker is the one that learns
            self.runner = remote.on_runners(group, freeze_runner, only=[0])[0]
            return
        self.index = index
        for name, field in connectors.PIPELINES.items() if index and self.settings is None else ():
            pipeline = getattr(algorithm.env_runner, field, getattr(algorithm, name))
            self.central[field] = copy.deepcopy(pipeline.get_state())

    @property
    def is_all_cpu(self) -> bool:
        return all(frozen.is_all_cpu for frozen in (self.learner, self.runner) if frozen)

    def shells(self, own: tuple[Any, Any, dict[str, Any]]) -> list[Any]:
        """An Algorithm with what `freeze_algorithm` takes, and its two groups apart from it."""
        algorithm, *groups = (each and made_of(*each) for each in thaw(self.wiring))
        vars(algorithm).update(own[2], config=own[0], callbacks=own[1])
        if self.settings is not None:
            activities: Any = {threading.get_ident(): RestoreRequest("check")}
            algorithm._ckpt = Checkpointer(dict(self.settings), activities)
        return [algorithm, *groups]


def _wiring(obj: object) -> tuple[type, dict[str, Any]] | None:
    if obj is None:
        return None
    fields = {}
    for name, value in list(vars(obj).items()):
        if name in _COPIED or type(value) in PLAIN or isinstance(value, type):
            fields[name] = value
        elif not name.startswith("_ckpt") and not hasattr(type(obj), name):
            fields[name] = None if name in _NONE else Absent(name)
    return type(obj), {**fields, "_is_shut_down": True}  # for the destructor of a LearnerGroup


def _first_answer(group: EnvRunnerGroup, indices: list[int], with_runner: bool) -> tuple[int, Any]:
    job = functools.partial(_look_around, with_runner=with_runner)
    for index in indices:
        answers = remote.on_runners(group, job, only=[index])
        if index in answers:
            return index, answers[index]
    raise Unavailable("No EnvRunner answers. The next check tries again.")


def _look_around(runner: EnvRunner, with_runner: bool) -> tuple[Frozen, Frozen | None]:
    seen = freeze((playback.recent(runner), playback.env_spaces(runner)))
    return seen, freeze_runner(runner) if with_runner else None
