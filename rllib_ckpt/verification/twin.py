"""The twin that a check restores into: the Algorithm as it was built, with no env or actor."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator

import torch
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_ckpt.rllib.checkpointer import Checkpointer
from rllib_ckpt.rllib.components import buffers
from rllib_ckpt.rllib.copying.as_built import AsBuilt, freeze_algorithm, own_attributes
from rllib_ckpt.rllib.copying.copies import freeze, thaw
from rllib_ckpt.rllib.copying.stand_ins import Absent
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.plans import RestoreRequest
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    LearnerGroup,
    RLlibCallback,
)
from rllib_ckpt.verification.sides import Live, Side

_RESOURCES = ("num_learners", "num_gpus", "num_gpus_per_learner", "num_gpus_per_env_runner")


def twin_of(live: Live, built: AsBuilt, with_buffers: bool) -> Side:
    algorithm = live.algorithm
    twin = Side(_shell(algorithm, built))
    for name in (name for name in buffers.NAMES if hasattr(algorithm, name)):
        wanted = with_buffers and name in buffers.of(algorithm)
        setattr(twin.algorithm, name, buffers.empty_like(algorithm, name) if wanted else None)
    if built.learner is not None:
        twin.learner = thaw(built.learner)
        twin.algorithm.learner_group = _learner_group(algorithm.learner_group, twin)
    if live.group is not None:
        twin.runner = _runner(built, live.index)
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
    vars(twin).update(users, config=config, _counters=defaultdict(int), _iteration=0, _storage=None)
    twin.metrics = MetricsLogger(root=True)
    twin.metrics.stats_cls_lookup = getattr(algorithm.metrics, "stats_cls_lookup", None)
    # `twin_of` fills in a group for the Learner and one for a runner. The rest stays out of reach.
    twin.learner_group = twin.env_runner_group = twin.eval_env_runner_group = None
    twin.offline_eval_runner_group = None
    twin.env_to_module_connector = twin.module_to_env_connector = twin._learner_thread = None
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


def _runner(built: AsBuilt, index: int) -> EnvRunner:
    runner = thaw(built.runners[index])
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
