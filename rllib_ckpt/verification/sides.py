"""One side of a check, and the live Algorithm's parts that the first side is a copy of."""

import copy
import dataclasses
import functools
from typing import Any

from rllib_ckpt.errors import Unavailable
from rllib_ckpt.rllib.copying.as_built import freeze_learner, freeze_runner
from rllib_ckpt.rllib.copying.copies import Code, Frozen, freeze, thaw
from rllib_ckpt.rllib.learner import untrained_ids
from rllib_ckpt.rllib.parts import connectors, modules
from rllib_ckpt.rllib.ray_internals import compat, remote
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    EnvRunner,
    EnvRunnerGroup,
    Learner,
    Policy,
    RLModule,
)
from rllib_ckpt.state.tree import Path
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.verification import playback


@dataclasses.dataclass
class Side:
    """`learner` is None on the old stack, where the runner learns. Offline, `runner` may be."""

    algorithm: Algorithm = None
    learner: Learner = None
    runner: EnvRunner = None
    alone: Any = None  # a Policy or an RLModule that is checked by itself
    # Of a twin: the unsaved attributes for which another build might draw other values.
    doubts: list[Path] = dataclasses.field(default_factory=list)

    def networks(self) -> dict[str, Any]:
        """The networks that learn, by module or policy id."""
        if self.learner is not None:
            return modules.by_id(self.learner.module)
        if isinstance(self.alone, RLModule):
            return modules.by_id(self.alone)
        return {i: getattr(policy, "model", None) for i, policy in self.policies().items()}

    def acting(self) -> dict[str, Any]:
        """The modules of a new-stack runner."""
        return modules.of(self.runner)

    def unsent(self, module_id: str) -> tuple[str, ...]:
        """The parts of a runner's module that it does not use, and no weight sync fills."""
        return modules.training_only(self.networks().get(module_id))

    def policies(self) -> dict[str, Any]:
        if isinstance(self.alone, Policy):
            return {DEFAULT_ID: self.alone}
        found = getattr(self.runner, "policy_map", {})
        return {i: found[i] for i in sorted(found.keys())}

    def as_one_process(self) -> "Side":
        """A copy has no other Learners to wait for, and no other GPUs to split a batch over."""
        if self.learner is not None:
            self.learner.config["num_learners"] = 0
            # Or a restore would take this for an edit of the run's, and undo it.
            getattr(self.learner, "_ckpt_start", {})["num_learners"] = 0
        for policy in self.policies().values():
            if len(getattr(policy, "devices", ())) > 1:
                del policy.devices[1:], policy.model_gpu_towers[1:]
        return self


class Live:
    """The live Algorithm's Learner and one runner that samples, frozen at one moment."""

    def __init__(self, algorithm: Algorithm, choice: list[int] | None = None) -> None:
        """`choice` has the worker indices of the remote runners that may be looked at."""
        self.algorithm = algorithm
        groups = remote.runner_groups(algorithm)
        self.group_name = next(iter(groups), "")
        self.group: Any = groups.get(self.group_name)
        self.index = 0  # of the runner that is frozen
        self._learner: Frozen | None = None
        self._runner: Frozen | None = None
        self.observations: list[Any] = []
        if new := compat.is_new_stack(algorithm.config):
            self._learner = remote.on_first_learner(algorithm.learner_group, freeze_learner)
        if self.group is None:
            return
        if choice is None:
            choice = sorted(self.group.healthy_worker_ids())
        index, seen = _first_answer(self.group, [*choice, 0], with_runner=new)
        self.observations, self.spaces = thaw(seen[0])
        if new:
            self.index, self._runner = index, seen[1]
        else:  # the local worker is the one that learns
            self._runner = remote.on_runners(self.group, freeze_runner, only=[0])[0]

    @property
    def code(self) -> list[Code]:
        return [each for frozen in (self._learner, self._runner) if frozen for each in frozen.code]

    def copy(self) -> Side:
        learner, runner = (frozen and thaw(frozen) for frozen in (self._learner, self._runner))
        if learner is not None and getattr(runner, "module", None) is not None:
            self._catch_up(runner, learner)
        return Side(self.algorithm, learner, runner).as_one_process()

    def _catch_up(self, runner: EnvRunner, learner: Learner) -> None:
        """What RLlib's next sync would send. A runner that lags behind is no fault of a save."""
        weights = modules.get_all(learner.module, None, None, inference_only=True)
        if self.group_name == "train" and learner.config.is_multi_agent:
            untrained = untrained_ids(learner)
            weights = {name: each for name, each in weights.items() if name not in untrained}
        runner.set_state({"rl_module": weights})
        if runner.worker_index and not hasattr(self.algorithm, "_ckpt"):
            for name, field in connectors.PIPELINES.items():
                central = getattr(self.algorithm.env_runner, field, getattr(self.algorithm, name))
                getattr(runner, field).set_state(copy.deepcopy(central.get_state()))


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
