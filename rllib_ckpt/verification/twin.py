"""The two sides of a check: a copy of the live Algorithm, and the twin that is restored into.

The twin is the Algorithm as it was built, with no env or actor.
"""

import contextlib
import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_ckpt.errors import Unavailable
from rllib_ckpt.rllib.checkpointer import Checkpointer
from rllib_ckpt.rllib.components import buffers
from rllib_ckpt.rllib.copying.as_built import (
    AsBuilt,
    freeze_algorithm,
    freeze_learner,
    freeze_runner,
)
from rllib_ckpt.rllib.copying.copies import Code, Frozen, freeze, thaw
from rllib_ckpt.rllib.copying.stand_ins import Absent
from rllib_ckpt.rllib.learner import untrained_ids
from rllib_ckpt.rllib.parts import connectors, modules
from rllib_ckpt.rllib.parts.ownership import is_framework, own_attributes
from rllib_ckpt.rllib.plans import RestoreRequest
from rllib_ckpt.rllib.ray_internals import compat, remote
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    EnvRunnerGroup,
    Learner,
    LearnerGroup,
    Policy,
    RLlibCallback,
    RLModule,
)
from rllib_ckpt.state.convert import sharing_memory
from rllib_ckpt.state.tree import Path
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.verification import playback

_OF_A_SYNC = ("get_state", "set_state", "state_dict", "load_state_dict")
_RESOURCES = ("num_learners", "num_gpus", "num_gpus_per_learner", "num_gpus_per_env_runner")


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

    def unsent(self, module_id: str) -> tuple[str, ...]:
        """The parts of a runner's module that it does not use, and no weight sync fills."""
        return modules.training_only(self.networks().get(module_id))

    def policies(self) -> dict[str, Any]:
        if isinstance(self.alone, Policy):
            return {DEFAULT_ID: self.alone}
        found = getattr(self.runner, "policy_map", {})
        return {i: found[i] for i in sorted(found.keys())}

    def let_go(self) -> None:
        """Of its parts, whoever still refers to this object."""
        self.learner = self.runner = self.alone = None

    def drop_training_state(self) -> None:
        """Most of its memory, which would otherwise wait for the garbage collector."""
        optimizers = list(getattr(self.learner, "_named_optimizers", {}).values())
        for policy in self.policies().values():
            optimizers += getattr(policy, "_optimizers", [])
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.Optimizer):
                vars(optimizer).pop("state", None)
        for network in self.networks().values():
            if isinstance(network, torch.nn.Module):
                torch.nn.Module.zero_grad(network)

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

    @property
    def is_all_cpu(self) -> bool:
        return all(frozen.is_all_cpu for frozen in (self._learner, self._runner) if frozen)

    def copy(self) -> Side:
        return self._side(to_read=False)

    def view(self) -> Side:
        """A copy that must not be run, since what learns in it has the live tensors' memory."""
        return self._side(to_read=not any(map(_may_edit_weights, self.code)))

    def _side(self, to_read: bool) -> Side:
        learner = self._learner and thaw(self._learner, to_read)
        runner = self._runner and thaw(self._runner, to_read and learner is None)
        if learner is not None and getattr(runner, "module", None) is not None:
            self._catch_up(runner, learner, shares=to_read)
        return Side(self.algorithm, learner, runner).as_one_process()

    def _catch_up(self, runner: EnvRunner, learner: Learner, shares: bool) -> None:
        """What RLlib's next sync would send. A runner that lags behind is no fault of a save."""
        with sharing_memory(shares):
            weights = modules.get_all(learner.module, None, None, inference_only=True)
        if self.group_name == "train" and learner.config.is_multi_agent:
            untrained = untrained_ids(learner)
            weights = {name: each for name, each in weights.items() if name not in untrained}
        runner.set_state({"rl_module": weights})
        if runner.worker_index and not hasattr(self.algorithm, "_ckpt"):
            for name, field in connectors.PIPELINES.items():
                central = getattr(self.algorithm.env_runner, field, getattr(self.algorithm, name))
                getattr(runner, field).set_state(copy.deepcopy(central.get_state()))


def _may_edit_weights(code: Code) -> bool:
    """Whether it is a class with a method of the user's that gets the weights in a sync."""
    if not isinstance(code, type) or not issubclass(code, (RLModule, EnvRunner, torch.nn.Module)):
        return False
    bases = [base for base in code.__mro__ if not is_framework(base)]
    return any(name in vars(base) for base in bases for name in _OF_A_SYNC)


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


def twin_of(
    live: Live,
    built: AsBuilt,
    with_buffers: bool,
    without: Collection[str],
    frozen: Collection[str],
) -> Side:
    """`without` are those of the `frozen` modules or policies that the check leaves out."""
    algorithm = live.algorithm
    twin = Side(_shell(algorithm, built))
    for name in (name for name in buffers.NAMES if hasattr(algorithm, name)):
        wanted = with_buffers and name in buffers.of(algorithm)
        setattr(twin.algorithm, name, buffers.empty_like(algorithm, name) if wanted else None)
    if built.learner is not None:
        twin.learner = built.copy(None, without, frozen)
        twin.algorithm.learner_group = _learner_group(algorithm.learner_group, twin)
    if live.group is not None:
        twin.runner = _as_twin(built.copy(live.index, without, frozen))
        group = copy.copy(live.group)
        group._worker_manager, group._local_env_runner = FaultTolerantActorManager(), twin.runner
        prefix = "" if live.group_name == "train" else "eval_"
        setattr(twin.algorithm, f"{prefix}env_runner_group", group)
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


def _shell(algorithm: Algorithm, built: AsBuilt) -> Algorithm:
    config, callbacks, users = thaw(built.algorithm)
    if set(own_attributes(algorithm)) - users.keys():  # set later, as at the end of an `__init__`
        users = {**thaw(freeze_algorithm(algorithm))[2], **users}
    use_no_resources(config)
    config["callbacks_on_checkpoint_loaded"] = None
    twin = object.__new__(type(algorithm))
    vars(twin).update(vars(algorithm))
    vars(twin).pop("_ckpt_baseline", None)
    vars(twin).update(users, config=config, _counters=defaultdict(int), _iteration=0, _storage=None)
    twin.metrics = MetricsLogger(root=True)
    twin.metrics.stats_cls_lookup = getattr(algorithm.metrics, "stats_cls_lookup", None)
    # `twin_of` fills in a group for the Learner and one for a runner. The rest stays out of reach.
    twin.learner_group = twin.env_runner_group = twin.eval_env_runner_group = None
    twin.offline_eval_runner_group = twin._aggregator_actor_manager = None
    twin.env_to_module_connector = twin.module_to_env_connector = None
    if hasattr(algorithm, "_learner_thread"):
        twin._learner_thread = None
    twin.callbacks = RLlibCallback()  # stock's restore would fire the user's
    if live := getattr(algorithm, "_ckpt", None):
        twin._ckpt = Checkpointer(dict(live.initial_settings), RestoreRequest("check"))
        twin.callbacks = callbacks
    return twin


def _learner_group(live: LearnerGroup, twin: Side) -> LearnerGroup:
    group = copy.copy(live)
    group._is_shut_down = True  # or its destructor would end the live Learners
    group._learner, group._workers, group._worker_manager = twin.learner, None, None
    group.config = twin.algorithm.config.copy(copy_frozen=False)
    return group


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
