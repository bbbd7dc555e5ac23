"""An Algorithm's parts as they were when it was built, from which each check makes its twin.

So a check needs none of the user's set-up code, and its twin has all that this code did.
"""

import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Collection, Iterable

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib import pending_gradients, remote
from rllib_ckpt.rllib.pickling.copies import Frozen, Values, freeze
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, Holder, Learner, Policy
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import baseline
from rllib_ckpt.rllib.user_state.scopes import loaded_policies, own_attributes
from rllib_ckpt.state import reach

# What a runner has for sampling and not for acting.
_SAMPLING = ("env", "async_env", "sampler", "input_reader", "output_writer", "io_context")
_EPISODES = (versions.EPISODES, "_done_episodes_for_metrics", "_ongoing_episodes_for_metrics")
# A check looks at one runner. It has a few to choose from, in case some are down.
_RUNNERS_KEPT = 3


@dataclasses.dataclass(frozen=True)
class AsBuilt:
    """The frozen parts. They lack the networks' weights, since the check scrambles them anyway.

    They also lack the large values of `_constants`, which the check takes from its snapshot.
    """

    algorithm: Frozen  # its config, its callbacks and the user's attributes
    learner: Frozen  # the first Learner, or the central worker
    runners: dict[int, Frozen]  # those of the first group that only act, by worker index
    seconds: float  # that the build took
    # Under which the check process keeps what it has worked out from this.
    token: bytes = dataclasses.field(default_factory=lambda: os.urandom(16))


def record(algorithm: Algorithm) -> None:
    """Keeps an `AsBuilt` on the Algorithm, or else the error, for the first check to tell."""
    job, runners = functools.partial(freeze_holder, weights=False), {}
    try:
        learner = stack_of(algorithm).on_first_learner(algorithm, job)
        group = next(iter(remote.runner_groups(algorithm).values()), None)
        if group is not None and acts_apart(algorithm):
            samplers = sorted(group.healthy_worker_ids())[:_RUNNERS_KEPT]
            runners = remote.on_runners(group, job, only=[0, *samplers])
        seconds = time.time() - algorithm._start_time
        own = freeze_algorithm(algorithm, _constants(algorithm))
        algorithm._ckpt_as_built = AsBuilt(own, learner, runners, seconds)
    except Exception as error:
        algorithm._ckpt_as_built = error.with_traceback(None)


def record_unless_trained(algorithm: Algorithm) -> None:
    """Records it again, unless it has learned. Such a twin would hide what a checkpoint loses."""
    try:
        has_trained = stack_of(algorithm).on_first_learner(algorithm, _has_trained)
    except CheckpointError:
        return  # the earlier record stands
    if not has_trained:
        record(algorithm)


def of(algorithm: Algorithm) -> AsBuilt | None:
    """Returns what `record` has kept, or None if we did not see the Algorithm being built."""
    found = vars(algorithm).get("_ckpt_as_built")
    if isinstance(found, Exception):
        raise found.with_traceback(None)
    return found


def freeze_algorithm(algorithm: Algorithm, spared: Collection[Values] = ()) -> Frozen:
    users = {name: vars(algorithm)[name] for name in own_attributes(algorithm)}
    groups = [algorithm.learner_group, *remote.runner_groups(algorithm).values()]
    return freeze(
        (algorithm.config, algorithm.callbacks, users), groups, view=algorithm, spared=spared
    )


def freeze_holder(holder: Holder, weights: bool = True) -> Frozen:
    """Freezes a Learner or a runner, without what feeds it.

    With its `weights`, the result borrows the live tensors, and lasts until the run goes on.
    """
    members = list(stack_of(holder).members(holder).values())
    if isinstance(holder, Learner):
        without = [getattr(holder, "_learner_thread_in_queue", None), holder.iterator]
    else:
        without = [getattr(holder, name, None) for name in _SAMPLING]
        without += runner_envs.sub_envs(holder)
        for name in _EPISODES:
            held = getattr(holder, name, [])
            without += itertools.chain(*held.values()) if isinstance(held, dict) else held
    for member in members:
        loaded = itertools.chain(*getattr(member, "_loaded_batches", ()))
        without += [each for each in loaded if each is not getattr(member, "_ckpt_batch", None)]
    if weights:
        return blanked(holder, without, [], borrow=True)
    return blanked(holder, without, members, spared=_constants(holder))


def freeze_alone(part: object) -> Frozen:
    """Freezes a Policy, a Learner or an RLModule that has no Algorithm around it."""
    return blanked(part, [getattr(part, "_learner_thread_in_queue", None)], [])


def acts_apart(holder: Algorithm | EnvRunner) -> bool:
    """Returns whether a check needs a runner beside the learner. A central worker is both."""
    return compat.is_new_stack(holder.config)


def blanked(
    obj: object,
    without: list[object],
    blank: Iterable[object],
    borrow: bool = False,
    spared: Collection[Values] = (),
) -> Frozen:
    """Freezes `obj` without the weights of the members in `blank`, and without spent gradients."""
    weights = [
        tensor
        for member in blank
        for network in networks_of(member)
        for tensor in network.state_dict(keep_vars=True).values()
        if torch.is_tensor(tensor) and not torch.nn.parameter.is_lazy(tensor)
    ]
    owners = [obj, *loaded_policies(obj).values()]
    spent = [each for owner in owners for each in pending_gradients.spent(owner)]
    return freeze(obj, without, weights, borrow, view=obj, spent=spent, spared=spared)


def networks_of(member: object) -> list[torch.nn.Module]:
    found = [member]
    if isinstance(member, Policy):
        found = [getattr(member, name, None) for name in ("model", "unwrapped_model")]
        found += getattr(member, "target_models", {}).values()
    return [each for each in found if isinstance(each, torch.nn.Module)]


def _constants(holder: Algorithm | Holder) -> list[Values]:
    """Returns the values whose first content a twin needs only as long as the live side has it.

    If one of an attribute changes, the checkpoint has to bring it. A twin has no env to read any
    of `env_config`.
    """
    homes = [holder, *loaded_policies(holder).values()]
    found = [each for home in homes for each in baseline.large_values(home)]
    given = [home.config.get("env_config") for home in homes]
    inside = reach.instances_in(given, (np.ndarray, torch.Tensor))
    return found + [each for each in inside if not torch.nn.parameter.is_lazy(each)]


def _has_trained(learner: Holder) -> bool:
    parts = [learner, *stack_of(learner).policies(learner).values()]
    batches = [getattr(part, "_ckpt_batch", None) for part in parts]
    return any(batch is not None and len(batch) > 0 for batch in batches)
