"""The two sides of a check: a copy of the live Algorithm's parts, and a twin to restore into."""

import contextlib
import copy
import dataclasses
import functools
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.evaluation import rollout_worker
from ray.rllib.policy.policy import Policy
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.rllib.utils.debug import update_global_seed_if_necessary
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_ckpt.rllib import buffers, compat, envs, modules, remote, runners, snapshot
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.verification import playback
from rllib_ckpt.verification.copies import freeze, thaw

# What a runner has for sampling and not for acting.
_SAMPLING = ("env", "async_env", "sampler", "input_reader", "output_writer", "io_context")
_EPISODES = (compat.EPISODES, "_done_episodes_for_metrics", "_ongoing_episodes_for_metrics")


@dataclasses.dataclass
class Side:
    """`learner` is None on the old stack, where the runner learns. Offline, `runner` may be."""

    algorithm: Any = None
    learner: Any = None
    runner: Any = None
    alone: Any = None  # a Policy or an RLModule that is checked by itself

    def networks(self) -> dict[str, Any]:
        """The networks that learn, by module or policy id."""
        if self.learner is not None:
            return modules.by_id(self.learner.module)
        if isinstance(self.alone, RLModule):
            return modules.by_id(self.alone)
        return {i: getattr(policy, "model", None) for i, policy in self.policies().items()}

    def unsent(self, module_id: str) -> tuple[str, ...]:
        """The parts of a runner's module that it does not use, and no weight sync fills."""
        return modules.training_only(self.networks().get(module_id))

    def policies(self) -> dict[str, Any]:
        if isinstance(self.alone, Policy):
            return {DEFAULT_ID: self.alone}
        found = getattr(self.runner, "policy_map", {})
        return {i: found[i] for i in sorted(found.keys())}


class Live:
    """The live Algorithm's Learner and one runner that samples, frozen at one moment."""

    def __init__(self, algorithm: Any) -> None:
        self.algorithm = algorithm
        groups = runners.groups(algorithm)
        self.group_name = next(iter(groups), "")
        self.group: Any = groups.get(self.group_name)
        self._learner = self._runner = None
        self.observations: list[Any] = []
        if new := compat.is_new_stack(algorithm.config):
            self._learner = remote.on_first_learner(algorithm.learner_group, _freeze_learner)
        if self.group is None:
            return
        sampler = next(iter(self.group.healthy_worker_ids()), 0)
        job = functools.partial(_look_around, frozen=new or not sampler)
        seen = remote.on_runners(self.group, lambda _: job, only=sampler)
        self.observations, self.spaces, self._runner = seen.get(
            sampler, ([], algorithm.spaces, None)
        )
        if self._runner is None:  # on the old stack, the local worker is the one that learns
            self._runner = remote.on_runners(self.group, lambda _: _freeze_runner, only=0).get(0)

    def copy(self) -> Side:
        learner, runner = (frozen and thaw(frozen) for frozen in (self._learner, self._runner))
        if learner is not None:
            learner.config["num_learners"] = 0
        if learner is not None and getattr(runner, "module", None) is not None:
            self._catch_up(runner, learner)
        return Side(self.algorithm, learner, runner)

    def _catch_up(self, runner: Any, learner: Any) -> None:
        """What RLlib's next sync would send. A runner that lags behind is no fault of a save."""
        if runner._weights_seq_no < learner._weights_seq_no:
            weights = modules.get_all(learner.module, None, None, inference_only=True)
            runner.set_state({"rl_module": weights})
        if runner.worker_index and not hasattr(self.algorithm, "_ckpt"):
            for name, field in runners.PIPELINES.items():
                central = getattr(self.algorithm.env_runner, field, getattr(self.algorithm, name))
                getattr(runner, field).set_state(copy.deepcopy(central.get_state()))


@contextlib.contextmanager
def twin_of(live: Live, like: Side, with_buffers: bool) -> Iterator[Side]:
    """The Algorithm as a new process would build it, but with no env or actor, and scrambled."""
    algorithm = live.algorithm
    config = algorithm.config.copy(copy_frozen=False)
    for name in ("num_learners", "num_gpus", "num_gpus_per_learner", "num_gpus_per_env_runner"):
        config[name] = 0
    twin = _shell(algorithm, config)
    for name in (name for name in buffers.NAMES if hasattr(algorithm, name)):
        wanted = with_buffers and name in buffers.of(algorithm)
        setattr(twin, name, buffers.empty_like(algorithm, name) if wanted else None)
    side = Side(twin, None, None)
    try:
        if like.learner is not None:
            twin.learner_group = config.build_learner_group(
                rl_module_spec=like.learner._module_spec
            )
            side.learner = twin.learner_group._learner
        if like.runner is not None:
            build = _new_runner if like.learner is not None else _new_worker
            base = config if live.group_name == "train" else config.get_evaluation_config_object()
            side.runner = build(live, like.runner, base)
            group = copy.copy(live.group)
            group._worker_manager, group._local_env_runner = (
                FaultTolerantActorManager(),
                side.runner,
            )
            prefix = "" if live.group_name == "train" else "eval_"
            setattr(twin, f"{prefix}env_runner_group", group)
        scramble(side, like)
        yield side
    finally:
        if twin.learner_group is not None:
            compat.shut_down(twin.learner_group._learner)
            twin.learner_group.shutdown()


def own_attributes(obj: Any) -> list[str]:
    """The attributes that no code of RLlib's or ours mentions, and so are the user's."""
    cls: type = type(obj)
    known = _names_in_stock_code(cls)
    return [name for name in vars(obj) if name not in known and not name.startswith("_ckpt")]


@functools.cache
def _names_in_stock_code(cls: type) -> frozenset[str]:
    members = [m for base in cls.__mro__ if compat.is_stock(base) for m in vars(base).values()]
    functions = [getattr(m, "__wrapped__", m) for m in members if isinstance(m, types.FunctionType)]
    return frozenset(name for function in functions for name in function.__code__.co_names)


def _shell(algorithm: Any, config: Any) -> Any:
    twin = object.__new__(type(algorithm))
    vars(twin).update(vars(algorithm))
    own = {name: vars(algorithm)[name] for name in own_attributes(algorithm)}
    groups = [algorithm.learner_group, *runners.groups(algorithm).values()]
    own, callbacks = thaw(freeze((own, algorithm.callbacks), groups))
    vars(twin).update(own, config=config, _counters=defaultdict(int), _iteration=0, _storage=None)
    twin.metrics = MetricsLogger(root=True)
    twin.metrics.stats_cls_lookup = getattr(algorithm.metrics, "stats_cls_lookup", None)
    twin.learner_group = twin.env_runner_group = twin.eval_env_runner_group = None
    twin.offline_eval_runner_group = None
    twin.env_to_module_connector = twin.module_to_env_connector = twin._learner_thread = None
    twin.callbacks = RLlibCallback()  # stock's restore would fire the user's
    config["callbacks_on_checkpoint_loaded"] = None
    if keeper := getattr(algorithm, "_ckpt", None):
        twin._ckpt, twin.callbacks = snapshot.Keeper(dict(keeper.given), is_twin=True), callbacks
        holders = [twin, *runners.callbacks_of(twin)]
        for holder, first in zip(holders, copy.deepcopy(keeper.first), strict=False):
            mine = own if holder is twin else vars(holder)
            vars(holder).update({name: value for name, value in first.items() if name in mine})
    return twin


def _new_runner(live: Live, like: Any, config: Any) -> Any:
    runner = object.__new__(type(like))

    def lend_env() -> None:  # the user's connector factories may read it
        runner.env = getattr(live.group.local_env_runner, "env", None)

    runner.make_env = lend_env
    runner.__init__(config=config, worker_index=like.worker_index, spaces=live.algorithm.spaces)
    runner.env = None
    del runner.make_env
    return runner


def _new_worker(live: Live, like: Any, config: Any) -> Any:
    config["input_"], config["output"] = "sampler", None
    config["policies"], config["policy_map_capacity"] = dict(like.policy_dict), 10**9
    update_global_seed_if_necessary("torch", config.seed)
    current = rollout_worker._global_worker
    try:
        return type(like)(
            env_creator=lambda _: None,
            config=config,
            spaces=live.algorithm.spaces,
            default_policy_class=like.default_policy_class,
        )
    finally:
        rollout_worker._global_worker = current


def scramble(twin: Side, like: Side) -> None:
    """Weights that a restore skips must not pass for right because a seed made them so."""
    acting = modules.by_id(getattr(twin.runner, "module", None))
    targets = [getattr(policy, "target_model", None) for policy in twin.policies().values()]
    for network in (*twin.networks().values(), *acting.values(), *targets):
        tensors = network.state_dict().values() if isinstance(network, torch.nn.Module) else []
        for tensor in filter(torch.is_tensor, tensors):
            tensor.uniform_(0.5, 1.0) if tensor.is_floating_point() else tensor.fill_(1)
    for name, module in modules.by_id(getattr(like.runner, "module", None)).items():
        if (weights := modules.unsent(module)) and name in acting:
            acting[name].load_state_dict(weights, strict=False)
    # Freezing is the work of the user's set-up code, which a twin does not run.
    for name, network in like.networks().items():
        if isinstance(mine := twin.networks().get(name), torch.nn.Module):
            for new, old in zip(mine.parameters(), network.parameters(), strict=False):
                new.requires_grad_(old.requires_grad)


def _look_around(runner: Any, frozen: bool) -> tuple[Any, ...]:
    seen = thaw(freeze((playback.recent(runner), playback.env_spaces(runner))))
    return *seen, _freeze_runner(runner) if frozen else None


def _freeze_learner(learner: Any) -> bytes:
    return freeze(learner, [getattr(learner, "_learner_thread_in_queue", None), learner.iterator])


def _freeze_runner(runner: Any) -> bytes:
    episodes = [part for name in _EPISODES for part in _episodes(getattr(runner, name, []))]
    parts = [getattr(runner, name, None) for name in _SAMPLING]
    return freeze(runner, [*parts, *episodes, *envs.sub_envs(runner)])


def _episodes(held: Any) -> list[Any]:
    return [e for chunks in held.values() for e in chunks] if isinstance(held, dict) else list(held)
