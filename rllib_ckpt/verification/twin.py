"""The snapshot that the training process takes, and the two sides that are made from it.

One is a copy of the live Algorithm. The other is the twin that is restored into: the Algorithm as
it was built, with no env or actor, and with nothing that would be right by luck.
"""

import contextlib
import copy
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_ckpt.errors import Unavailable
from rllib_ckpt.rllib import remote, stacks
from rllib_ckpt.rllib.as_built import AsBuilt, acts_apart, freeze_algorithm, freeze_holder
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import Checkpointer, RestoreRequest
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.pickling.copies import Absent, Frozen, completed, freeze, made_of, thaw
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    EnvRunnerGroup,
    Holder,
    RLlibCallback,
    RLModule,
)
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.rllib.user_state.scopes import own_attributes
from rllib_ckpt.state.origins import is_overridden, is_users_class
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN, Path, attributes, leaves
from rllib_ckpt.verification import survey, unchanged
from rllib_ckpt.verification.playback import STEPS, Step
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.stacks import Side, stack_of
from rllib_ckpt.verification.survey import Kind

BUILD_SECONDS = 120.0  # for a build that nobody has timed
_SAMPLE = 256  # elements, by which an array is taken for a drawn one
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


def remember_step(runner: EnvRunner) -> None:
    """Keeps what the runner's first env returned last, for the next check to play."""
    seen = vars(runner).setdefault("_ckpt_observations", deque(maxlen=STEPS))
    seen.extend(_last_steps(runner)[:1])


def recent_steps(runner: EnvRunner) -> list[Step]:
    """Returns the steps to play. Without the callback, only each env's last one is known."""
    return [*vars(runner).get("_ckpt_observations", ()), *_last_steps(runner)][-STEPS:]


def _last_steps(runner: EnvRunner) -> list[Step]:
    try:
        found = stack_of(runner).last_steps(runner)
        usable = [(o, i) for o, i in found if o is not None and not (isinstance(o, dict) and not o)]
        return [(copy.deepcopy(obs), copy.copy(info)) for obs, info in usable]
    except Exception:  # a runner or vector env of the user's own keeps them elsewhere
        return []


class Snapshot:
    """The Algorithm, its first learner and one runner that samples, frozen at one moment.

    It borrows the live tensors, and so lasts until the run goes on.
    """

    def __init__(self, algorithm: Algorithm, choice: list[int] | None = None) -> None:
        """Freezes them. `choice` has the indices of the remote runners that may be looked at."""
        self.group_name, group = next(iter(remote.runner_groups(algorithm).items()), ("", None))
        self.own = freeze_algorithm(algorithm)
        self.wiring = freeze(
            [_wiring(each) for each in (algorithm, algorithm.learner_group, group)]
        )
        self.settings = algorithm._ckpt.initial_settings if hasattr(algorithm, "_ckpt") else None
        self.has_buffer = bool(buffer_saving.of(algorithm))
        self.learner = stacks.stack_of(algorithm).on_first_learner(algorithm, freeze_holder)
        # The runner's worker index, its recent steps with its env's spaces, and the runner itself.
        self.index, self.seen, self.runner = _first_sampler(group, choice)
        self.sync = stack_of(algorithm).next_sync(algorithm, self.index)
        self.is_all_cpu = all(frozen.is_all_cpu for frozen in (self.learner, self.runner) if frozen)

    def shells(self, own: tuple[Any, Any, dict[str, Any]]) -> list[Any]:
        """Returns an Algorithm that holds what `freeze_algorithm` takes, and its two groups."""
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


def _first_sampler(
    group: EnvRunnerGroup | None, choice: list[int] | None
) -> tuple[int, Frozen, Frozen | None]:
    if group is None:
        return 0, freeze(([], {})), None
    for index in [*(sorted(group.healthy_worker_ids()) if choice is None else choice), 0]:
        if answers := remote.on_runners(group, _look_around, only=[index]):
            return index, *answers[index]
    raise Unavailable("No EnvRunner answers. The next check tries again.")


def _look_around(runner: EnvRunner) -> tuple[Frozen, Frozen | None]:
    seen = freeze((recent_steps(runner), stack_of(runner).env_spaces(runner)))
    return seen, freeze_holder(runner) if acts_apart(runner) else None


class Live:
    """The live side, made from a snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.algorithm = snapshot.shells(thaw(snapshot.own))[0]
        self.steps, self.spaces = thaw(snapshot.seen)
        self.code = [c for part in (snapshot.learner, snapshot.runner) if part for c in part.code]

    def copy(self, to_read: bool = False) -> Side:
        learner = thaw(self.snapshot.learner, to_read)
        runner = self.snapshot.runner and thaw(self.snapshot.runner)
        if self.snapshot.sync:  # a runner that lags behind is no fault of a save
            self.snapshot.sync(learner, runner, shares=to_read)
        return stack_of(self.algorithm).side(self.algorithm, learner, runner)

    def view(self) -> Side:
        """Returns a copy that must not be run, since its learner has the snapshot's memory."""
        synced = [each for each in self.code if isinstance(each, type)]
        synced = [each for each in synced if issubclass(each, _GET_WEIGHTS)]
        return self.copy(to_read=not any(is_overridden(each, *_OF_A_SYNC) for each in synced))


def rebuilt(live: Live) -> AsBuilt:
    """Builds the parts of a stock Algorithm whose own build we never saw."""
    snapshot, like = live.snapshot, live.view()
    mirror.afresh(BUILD_SECONDS)
    config = live.algorithm.config.copy(copy_frozen=False)
    _use_no_resources(config)
    of_runner = config.get_evaluation_config_object() if snapshot.group_name == "eval" else config
    learner, runner = like.build_anew(config, of_runner, live.spaces)
    return AsBuilt(snapshot.own, learner, {snapshot.index: runner} if runner else {}, BUILD_SECONDS)


def twin_of(live: Live, built: AsBuilt, without: Collection[str], frozen: Collection[str]) -> Side:
    """Makes the twin. `without` are those of the `frozen` members that the check leaves out."""
    snapshot = live.snapshot
    config, callbacks, users = thaw(completed(built.algorithm, snapshot.own)[0])
    if set(own_attributes(live.algorithm)) - users.keys():  # as at the end of an `__init__`
        users = {**thaw(snapshot.own)[2], **users}
    _use_no_resources(config)
    config["callbacks_on_checkpoint_loaded"] = None
    if snapshot.settings is None:  # stock's restore would fire the user's
        callbacks = RLlibCallback()
    algorithm, learners, runners = snapshot.shells((config, callbacks, users))
    metrics = MetricsLogger(root=True)
    metrics.stats_cls_lookup = getattr(algorithm.metrics, "stats_cls_lookup", None)
    vars(algorithm).update(_counters=defaultdict(int), _iteration=0, metrics=metrics)

    def copy_of(holder: Frozen, now: Frozen, index: int | None) -> Holder:
        holder, is_whole = completed(holder, now)
        found = unchanged.copy_without(holder, key := (built.token, index), without, frozen)
        if not is_whole:  # the next snapshot may have the constants of a member that this lacks
            unchanged.kept_for(key).clear()
        return found

    learner, index = copy_of(built.learner, snapshot.learner, None), snapshot.index
    runner = snapshot.runner and copy_of(built.runners[index], snapshot.runner, index)
    twin = stack_of(algorithm).side(algorithm, learner, runner)
    if learners is not None:
        learners._learner, learners.config = learner, config.copy(copy_frozen=False)
        algorithm.learner_group = learners
    if (runner := twin.runner) is not None:
        runner.make_env = Absent()
        # An old-stack policy that the restore adds would construct the user's callbacks.
        runner.config["callbacks_class"] = RLlibCallback
        _use_no_resources(runner.config)
        runners._local_env_runner, runners._remote_config = runner, runner.config
        runners._worker_manager = FaultTolerantActorManager()
        prefix = "" if snapshot.group_name == "train" else "eval_"
        setattr(algorithm, f"{prefix}env_runner_group", runners)
    return twin


def _use_no_resources(config: AlgorithmConfig) -> None:
    for name in _RESOURCES:
        config[name] = 0


@contextlib.contextmanager
def scrambled(twin: Side, like: Side) -> Iterator[None]:
    """Scrambles the weights for the block that restores, so that none passes for right by luck."""
    for network in (*twin.networks().values(), *modules.of(twin.runner).values(), *twin.targets()):
        tensors = network.state_dict().values() if isinstance(network, torch.nn.Module) else []
        for tensor in filter(torch.is_tensor, tensors):
            if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
                continue
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.0)
            else:
                tensor.fill_(1)
    # Whether a new GradScaler is on depends on the process, and not on the checkpoint.
    for name, scaler in (getattr(like.learner, "_grad_scalers", None) or {}).items():
        if isinstance(scaler, torch.amp.GradScaler):
            twin.learner._grad_scalers[name] = copied = thaw(freeze(scaler))
            if copied.is_enabled():
                copied.load_state_dict({**copied.state_dict(), "scale": 3.0, "_growth_tracker": -1})
    yield
    acting = modules.of(twin.runner)
    for name, module in modules.of(like.runner).items():
        if (weights := modules.unsent(module)) and name in acting:
            acting[name].load_state_dict(weights, strict=False)
    # The user's script may have frozen layers after the build.
    for name, network in like.networks().items():
        if isinstance(mine := twin.networks().get(name), torch.nn.Module):
            for new, old in zip(mine.parameters(), network.parameters(), strict=False):
                new.requires_grad_(old.requires_grad)


@contextlib.contextmanager
def redrawn(twin: Side, built: AsBuilt, doubts: list[Path]) -> Iterator[None]:
    """Changes the unsaved values that set-up code drew at random, for the block that restores.

    The twin is a copy of this run's build, and so has them right where another build would not.
    A network can be built by itself, so the twin's takes what another build has drawn. Any other
    array that looks drawn goes into `doubts`, unless it is restored or a seed fixes it.
    """
    holders = set()  # the ids of the attribute holders in the networks that could be built again
    known = unchanged.kept_for(built.token)
    for name, network in twin.networks().items():
        if name not in known:
            known[name] = _draw_again(twin, name, built.seconds)
        if (drawn := known[name]) is None:
            continue
        for each in (network, modules.of(twin.runner).get(name)):
            slots, values = dict(survey.of_network(each, ())), thaw(drawn)
            holders |= {id(slot.holder) for slot in slots.values()}
            for path in values.keys() & slots.keys():
                survey.replace(slots[path], path, values)
    found = _candidates(twin, without=holders)
    first = {path: [array.clone() for array in arrays] for path, arrays in found.items()}
    for arrays in found.values():
        disturb(arrays)
    marked = {path: [array.clone() for array in arrays] for path, arrays in found.items()}
    yield
    after = twin.survey() if found else {}
    for path in (path for path in found if path in after):
        held = {array.data_ptr() for array in arrays_in(after[path].value)}
        for array, mark, value in zip(found[path], marked[path], first[path], strict=True):
            if array.data_ptr() in held and torch.equal(array, mark):
                array.copy_(value)
                if path not in doubts:
                    doubts.append(path)


def arrays_in(value: object, depth: int = 2) -> list[torch.Tensor]:
    """Returns the float arrays in a value that look drawn, as tensors that share their memory."""
    found = []
    for _, leaf in leaves(value):
        if isinstance(leaf, survey.NOT_STATE):
            continue
        if isinstance(leaf, torch.nn.Module):
            found += arrays_in(list(leaf.parameters()))
        elif isinstance(leaf, np.ndarray) and leaf.dtype in (np.float32, np.float64):
            found += [torch.from_numpy(leaf)] if leaf.flags.carray else []
        elif torch.is_tensor(leaf) and not torch.nn.parameter.is_lazy(leaf):
            found += [leaf.detach()] if leaf.is_floating_point() and not leaf.is_sparse else []
        elif depth and is_users_class(type(leaf)):
            found += arrays_in(attributes(leaf), depth - 1)
    return list({array.data_ptr(): array for array in found if _looks_drawn(array)}.values())


def disturb(arrays: list[torch.Tensor]) -> None:
    for array in arrays:
        array.mul_(-0.7)  # a hash may read only the signs


def _draw_again(twin: Side, name: str, seconds: float) -> Frozen | None:
    """Returns the unsaved attributes in which two builds differ, or None if it builds none."""
    network = twin.networks()[name]
    layers = network.modules() if isinstance(network, torch.nn.Module) else []
    if not any(is_users_class(type(layer)) for layer in layers):
        return None
    builds, mine, is_seeded = [], _unsaved(network), twin.algorithm.config.seed is not None
    for seed in (1, 1 if is_seeded else 2):
        mirror.afresh(seconds)
        try:
            with OnCpu(), rngs_preserved(seed):
                builds.append(_unsaved(twin.build_network(name)))
        except Exception:
            return None  # which leaves it to the doubts
    values = {}
    for path in survey.differences(*builds).keys() & mine.keys():
        for build in builds:
            if path in build and survey.differences({path: mine[path]}, {path: build[path]}):
                values[path] = build[path].value
    return freeze(values)


def _unsaved(network: object) -> survey.Survey:
    slots = survey.of_network(network, ())
    return {path: slot for path, slot in slots if slot.kind is Kind.UNSAVED}


def _candidates(twin: Side, without: set[int]) -> dict[Path, list[torch.Tensor]]:
    """Returns the arrays that look drawn, in what a check runs and `without` does not list."""
    found, seen = {}, set[int]()
    is_seeded = twin.algorithm.config.seed is not None
    for path, slot in twin.survey().items():
        holder: type = type(slot.holder)
        if type(slot.value) in PLAIN:
            continue
        if is_seeded and not scopes.makes_unseeded_generator(holder):
            continue
        if slot.kind is Kind.UNSAVED and survey.is_run(path) and id(slot.holder) not in without:
            arrays = [array for array in arrays_in(slot.value) if array.data_ptr() not in seen]
            seen.update(array.data_ptr() for array in arrays)
            if arrays:
                found[path] = arrays
    return found


def _looks_drawn(array: torch.Tensor) -> bool:
    # Numbers that people type have few digits, and those of a grid or a schedule are in order.
    values = array.reshape(-1)[:_SAMPLE].double()
    if len(values.unique()) < 4 or (values.diff() >= 0).all() or (values.diff() <= 0).all():
        return False
    is_short = torch.isclose(values, values.round(decimals=4), rtol=2e-7, atol=0)
    return bool(is_short.double().mean() < 0.5)
