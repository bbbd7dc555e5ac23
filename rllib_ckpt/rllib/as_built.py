"""An Algorithm's parts as they were when it was built, from which each check makes its twin.

So a check needs none of the user's set-up code, and its twin has all that this code did.
"""

import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Iterable

import torch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib import pending_gradients, remote
from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, Learner, Policy
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state.ownership import own_attributes

# What a runner has for sampling and not for acting.
_SAMPLING = ("env", "async_env", "sampler", "input_reader", "output_writer", "io_context")
_EPISODES = (versions.EPISODES, "_done_episodes_for_metrics", "_ongoing_episodes_for_metrics")
# A check looks at one runner. It has a few to choose from, in case some are down.
_RUNNERS_KEPT = 3


@dataclasses.dataclass(frozen=True)
class AsBuilt:
    """The networks' weights are left out, since the check scrambles them anyway."""

    algorithm: Frozen  # its config, its callbacks and the user's attributes
    learner: Frozen | None
    runners: dict[int, Frozen]  # of the first group, by worker index
    seconds: float  # that the build took
    # Under which the check process keeps what it has worked out from this.
    token: bytes = dataclasses.field(default_factory=lambda: os.urandom(16))


def record(algorithm: Algorithm) -> None:
    """Keeps an `AsBuilt` on the Algorithm, or else the error, for the first check to tell."""
    try:
        algorithm._ckpt_as_built = _take(algorithm)
    except Exception as error:
        algorithm._ckpt_as_built = error.with_traceback(None)


def record_unless_trained(algorithm: Algorithm) -> None:
    """A twin that has learned would hide what a checkpoint loses."""
    try:
        if compat.is_new_stack(algorithm.config):
            has_trained = remote.on_first_learner(algorithm.learner_group, _has_trained)
        else:
            has_trained = any(algorithm.env_runner.foreach_policy(lambda p, _: _has_trained(p)))
    except CheckpointError:
        return  # the earlier record stands
    if not has_trained:
        record(algorithm)


def of(algorithm: Algorithm) -> AsBuilt | None:
    """None if we did not see it being built."""
    found = vars(algorithm).get("_ckpt_as_built")
    if isinstance(found, Exception):
        raise found.with_traceback(None)
    return found


def freeze_algorithm(algorithm: Algorithm) -> Frozen:
    users = {name: vars(algorithm)[name] for name in own_attributes(algorithm)}
    groups = [algorithm.learner_group, *remote.runner_groups(algorithm).values()]
    return freeze((algorithm.config, algorithm.callbacks, users), groups, view=algorithm)


def freeze_learner(learner: Learner, weights: bool = True) -> Frozen:
    """With its `weights`, the result borrows the live tensors, and lasts until the run goes on."""
    feeds = [getattr(learner, "_learner_thread_in_queue", None), learner.iterator]
    return blanked(learner, feeds, [] if weights else modules.of(learner).values(), weights)


def freeze_runner(runner: EnvRunner, weights: bool = True) -> Frozen:
    """As `freeze_learner`."""
    without = [*(getattr(runner, name, None) for name in _SAMPLING), *runner_envs.sub_envs(runner)]
    for name in _EPISODES:
        held = getattr(runner, name, [])
        without += itertools.chain(*held.values()) if isinstance(held, dict) else held
    policies = list(getattr(runner, "policy_map", {}).values())
    for policy in policies:
        loaded = [batch for stack in getattr(policy, "_loaded_batches", ()) for batch in stack]
        without += [b for b in loaded if b is not getattr(policy, "_ckpt_batch", None)]
    learning = [*modules.of(runner).values(), *policies]
    return blanked(runner, without, [] if weights else learning, weights)


def blanked(
    obj: object, without: list[object], blank: Iterable[object], borrow: bool = False
) -> Frozen:
    """The weights of the modules and policies in `blank` are left out."""
    weights = [
        tensor
        for member in blank
        for network in networks_of(member)
        for tensor in network.state_dict(keep_vars=True).values()
        if torch.is_tensor(tensor) and not torch.nn.parameter.is_lazy(tensor)
    ]
    owners = [obj, *getattr(getattr(obj, "policy_map", None), "cache", {}).values()]
    spent = [each for owner in owners for each in pending_gradients.spent(owner)]
    return freeze(obj, without, weights, borrow, view=obj, spent=spent)


def networks_of(member: object) -> list[torch.nn.Module]:
    found = [member]
    if isinstance(member, Policy):
        found = [getattr(member, name, None) for name in ("model", "unwrapped_model")]
        found += getattr(member, "target_models", {}).values()
    return [each for each in found if isinstance(each, torch.nn.Module)]


def _has_trained(part: object) -> bool:
    batch = getattr(part, "_ckpt_batch", None)
    return batch is not None and len(batch) > 0


def _take(algorithm: Algorithm) -> AsBuilt:
    learner, frozen = None, {}
    if compat.is_new_stack(algorithm.config):
        job = functools.partial(freeze_learner, weights=False)
        learner = remote.on_first_learner(algorithm.learner_group, job)
    if (group := next(iter(remote.runner_groups(algorithm).values()), None)) is not None:
        # On the old stack, the local worker is the one that learns.
        samplers = sorted(group.healthy_worker_ids())[:_RUNNERS_KEPT] if learner else []
        on_runner = functools.partial(freeze_runner, weights=False)
        frozen = remote.on_runners(group, on_runner, only=[0, *samplers])
    seconds = time.time() - algorithm._start_time
    return AsBuilt(freeze_algorithm(algorithm), learner, frozen, seconds)
