"""The snapshot that the training process takes, and the two sides that are made from it.

One is a copy of the live Algorithm. The other is the twin that is restored into: the Algorithm as
it was built, with no env or actor.
"""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_ckpt.errors import Unavailable
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.as_built import AsBuilt, freeze_algorithm, freeze_learner, freeze_runner
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import Checkpointer, RestoreRequest
from rllib_ckpt.rllib.learner import untrained_ids
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, made_of, thaw
from rllib_ckpt.rllib.pickling.stand_ins import Absent
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    EnvRunnerGroup,
    Learner,
    Policy,
    RLlibCallback,
    RLModule,
)
from rllib_ckpt.rllib.user_state.ownership import defines, own_attributes
from rllib_ckpt.state.convert import sharing_memory
from rllib_ckpt.state.tree import PLAIN, Path
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.verification import members, playback

# Of the stock attributes of an Algorithm or a group: those that are copied, and those that a copy
# does without. Any other that is neither plain nor a class gets a stand-in.
_COPIED = ("_counters", "metrics", "spaces", "evaluation_config", "_module_spec")
_NONE = (
    *("learner_group", "env_runner_group", "eval_env_runner_group", "offline_eval_runner_group"),
    *("_aggregator_actor_manager", "_learner_thread", "_storage", "_workers", "_worker_manager"),
    *connectors.PIPELINES,
    *buffer_saving.NAMES,
)
# The user's own such methods of these classes may edit the weights that a sync hands them.
_GET_WEIGHTS = (RLModule, EnvRunner, torch.nn.Module)
_OF_A_SYNC = ("get_state", "set_state", "state_dict", "load_state_dict")
_RESOURCES = ("num_learners", "num_gpus", "num_gpus_per_learner", "num_gpus_per_env_runner")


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
        self.has_buffer = bool(buffer_saving.of(algorithm))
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
            return modules.of(self.learner)
        if isinstance(self.alone, RLModule):
            return modules.by_id(self.alone)
        return {i: getattr(policy, "model", None) for i, policy in self.policies().items()}

    def acting(self) -> dict[str, Any]:
        """The modules of a new-stack runner."""
        return modules.of(self.runner)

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
    """The live side, made from a snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.algorithm = snapshot.shells(thaw(snapshot.own))[0]
        self.observations, self.spaces = thaw(snapshot.seen)
        self.code = [c for part in (snapshot.learner, snapshot.runner) if part for c in part.code]

    def copy(self) -> Side:
        return self._side(to_read=False)

    def view(self) -> Side:
        """A copy that must not be run, since what learns in it has the snapshot's memory."""
        synced = [each for each in self.code if isinstance(each, type)]
        synced = [each for each in synced if issubclass(each, _GET_WEIGHTS)]
        return self._side(to_read=not any(defines(each, *_OF_A_SYNC) for each in synced))

    def _side(self, to_read: bool) -> Side:
        learner = self.snapshot.learner and thaw(self.snapshot.learner, to_read)
        runner = self.snapshot.runner and thaw(self.snapshot.runner, to_read and learner is None)
        if learner is not None and getattr(runner, "module", None) is not None:
            self._catch_up(runner, learner, shares=to_read)
        return Side(self.algorithm, learner, runner).as_one_process()

    def _catch_up(self, runner: EnvRunner, learner: Learner, shares: bool) -> None:
        """What RLlib's next sync would send. A runner that lags behind is no fault of a save."""
        with sharing_memory(shares):
            weights = modules.get_all(learner.module, None, None, inference_only=True)
        if self.snapshot.group_name == "train" and learner.config.is_multi_agent:
            untrained = untrained_ids(learner)
            weights = {name: each for name, each in weights.items() if name not in untrained}
        runner.set_state({"rl_module": weights})
        for field, state in self.snapshot.central.items():
            getattr(runner, field).set_state(copy.deepcopy(state))


def twin_of(live: Live, built: AsBuilt, without: Collection[str], frozen: Collection[str]) -> Side:
    """`without` are those of the `frozen` modules or policies that the check leaves out."""
    snapshot, (config, callbacks, users) = live.snapshot, thaw(built.algorithm)
    if set(own_attributes(live.algorithm)) - users.keys():  # as at the end of an `__init__`
        users = {**thaw(snapshot.own)[2], **users}
    use_no_resources(config)
    config["callbacks_on_checkpoint_loaded"] = None
    if snapshot.settings is None:  # stock's restore would fire the user's
        callbacks = RLlibCallback()
    algorithm, learners, runners = snapshot.shells((config, callbacks, users))
    metrics = MetricsLogger(root=True)
    metrics.stats_cls_lookup = getattr(algorithm.metrics, "stats_cls_lookup", None)
    vars(algorithm).update(_counters=defaultdict(int), _iteration=0, metrics=metrics)
    twin = Side(algorithm)
    if built.learner is not None:
        twin.learner = members.copy_without(built.learner, (built.token, None), without, frozen)
        learners._learner, learners.config = twin.learner, config.copy(copy_frozen=False)
        algorithm.learner_group = learners
    if runners is not None:
        key = built.token, snapshot.index
        runner = members.copy_without(built.runners[snapshot.index], key, without, frozen)
        twin.runner = runners._local_env_runner = _as_twin(runner)
        runners._worker_manager, runners._remote_config = FaultTolerantActorManager(), runner.config
        prefix = "" if snapshot.group_name == "train" else "eval_"
        setattr(algorithm, f"{prefix}env_runner_group", runners)
    return twin.as_one_process()


@contextlib.contextmanager
def scrambled(twin: Side, like: Side) -> Iterator[None]:
    """For the block that restores. Weights that it skips must not pass for right by luck."""
    targets = [getattr(policy, "target_model", None) for policy in twin.policies().values()]
    for network in (*twin.networks().values(), *twin.acting().values(), *targets):
        tensors = network.state_dict().values() if isinstance(network, torch.nn.Module) else []
        for tensor in filter(torch.is_tensor, tensors):
            if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
                continue
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.0)
            else:
                tensor.fill_(1)
    _match_scalers(twin, like)
    yield
    acting = twin.acting()
    for name, module in like.acting().items():
        if (weights := modules.unsent(module)) and name in acting:
            acting[name].load_state_dict(weights, strict=False)
    # The user's script may have frozen layers after the build.
    for name, network in like.networks().items():
        if isinstance(mine := twin.networks().get(name), torch.nn.Module):
            for new, old in zip(mine.parameters(), network.parameters(), strict=False):
                new.requires_grad_(old.requires_grad)


def _as_twin(runner: EnvRunner) -> EnvRunner:
    runner.make_env = Absent()
    # An old-stack policy that the restore adds would construct the user's callbacks.
    runner.config["callbacks_class"] = RLlibCallback
    use_no_resources(runner.config)
    return runner


def use_no_resources(config: AlgorithmConfig) -> None:
    for name in _RESOURCES:
        config[name] = 0


def _match_scalers(twin: Side, like: Side) -> None:
    """Whether a new GradScaler is on depends on the process, and not on the checkpoint."""
    for module_id, scaler in (getattr(like.learner, "_grad_scalers", None) or {}).items():
        if isinstance(scaler, torch.amp.GradScaler):
            twin.learner._grad_scalers[module_id] = mine = thaw(freeze(scaler))
            if mine.is_enabled():
                mine.load_state_dict({**mine.state_dict(), "scale": 3.0, "_growth_tracker": -1})
