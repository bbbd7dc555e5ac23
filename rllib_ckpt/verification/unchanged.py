"""Which frozen modules or policies a check has passed, and which of those have not changed.

A fingerprint reads the attributes and bytes of the live objects, and asks none for its state.
"""

import dataclasses
import functools
import os
import pickle
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import gymnasium as gym
import torch
import xxhash
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.policy.policy_map import PolicyMap

from rllib_ckpt.errors import logger
from rllib_ckpt.rllib import as_built, remote
from rllib_ckpt.rllib.learner import between_updates, untrained_ids
from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.origins import is_handle_class, is_overridden
from rllib_ckpt.rllib.pickling.copies import LOCKS, Reduced
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, EnvRunner, Learner, Policy
from rllib_ckpt.rllib.stacks import old
from rllib_ckpt.rllib.user_state.ownership import defines, is_framework
from rllib_ckpt.state.tree import attributes, slot_names
from rllib_ckpt.state.weights import digest_of
from rllib_ckpt.verification import members
from rllib_ckpt.verification.members import Holder
from rllib_ckpt.verification.obstacles import NotChecked, attempt

Fingerprints = dict[str, bytes]  # by module or policy

# The user's own may treat a member differently from one save to the next, or expect all members.
_SAVING_AND_RESTORING = (
    *("save", "save_checkpoint", "save_to_path", "get_state", "__getstate__", "get_weights"),
    *("restore", "load_checkpoint", "restore_from_path", "set_state", "__setstate__"),
    *("set_weights", "state_dict", "load_state_dict"),
)
# Code, what belongs to others, and what only describes how to build a network.
_BY_IDENTITY = (
    *(type, types.ModuleType, types.BuiltinFunctionType, types.CodeType, *LOCKS),
    *(Algorithm, AlgorithmConfig, Learner, EnvRunner, PolicyMap, gym.Space, Catalog),
)
# Unlike an address, a token is not used again for the object that replaces this one.
_tokens: weakref.WeakKeyDictionary[object, bytes] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Passed:
    fingerprints: Fingerprints = dataclasses.field(default_factory=dict)
    # Those that the last check could not do without, such as the opponent in its episode.
    needed: frozenset[str] = frozenset()

    def unchanged(self, now: Fingerprints) -> frozenset[str]:
        return frozenset(name for name in now if self.fingerprints.get(name) == now[name])


def passed_in(algorithm: Algorithm) -> Passed:
    return vars(algorithm).setdefault("_ckpt_passed", Passed())


def forget(algorithm: Algorithm) -> None:
    vars(algorithm).pop("_ckpt_passed", None)


def frozen_members(algorithm: Algorithm) -> Fingerprints:
    """Those that a check might leave out, as its Learner and runner hold them now."""
    try:
        with attempt():
            return _frozen_members(algorithm)
    except NotChecked:
        logger.debug("The check cannot leave out frozen modules, and compares all.", exc_info=True)
        return {}


def _frozen_members(algorithm: Algorithm) -> Fingerprints:
    built = as_built.of(algorithm) if hasattr(algorithm, "_ckpt") else None
    if built is None or is_overridden(algorithm, *_SAVING_AND_RESTORING):
        return {}
    if not compat.is_new_stack(algorithm.config):
        return _of_worker(algorithm.env_runner)
    if not algorithm.config.is_multi_agent or algorithm.env_runner_group is None:
        return {}
    learned, others = remote.on_first_learner(algorithm.learner_group, _of_learner)
    job, index = functools.partial(_of_runner, but=others), _runner_index(algorithm, built)
    acting, unfit = remote.on_runners(algorithm.env_runner_group, job, only=[index])[index]
    names = {*learned, *acting} - unfit
    return {name: learned.get(name, b"") + acting.get(name, b"") for name in names}


def _runner_index(algorithm: Algorithm, built: as_built.AsBuilt) -> int:
    return min(built.runners.keys() & algorithm.env_runner_group.healthy_worker_ids(), default=0)


def _of_learner(learner: Learner) -> tuple[Fingerprints, set[str]]:
    with between_updates(learner):
        found = _of(learner, untrained_ids(learner))
    return found, set(members.ids_of(learner)) - found.keys()


def _of_runner(runner: EnvRunner, but: set[str]) -> tuple[Fingerprints, set[str]]:
    found = _of(runner, set(members.ids_of(runner)) - but)
    return found, set(members.ids_of(runner)) - found.keys()


def _of_worker(worker: EnvRunner) -> Fingerprints:
    if (trains := worker.is_policy_to_train) is None:
        return {}
    names = [name for name in members.ids_of(worker) if not trains(name, None)]
    saved = {name for name in names if not old.is_left_out(worker, name)}
    return _of(worker, saved)


def _of(holder: Holder, names: Collection[str]) -> Fingerprints:
    if is_overridden(holder, *_SAVING_AND_RESTORING):
        return {}
    if hasattr(holder, members.POLICIES):
        classes = {name: spec.policy_class for name, spec in holder.policy_dict.items()}
        classes |= {name: type(each) for name, each in holder.policy_map.cache.items()}
    elif is_framework(type(holder.module)):
        classes = {name: type(each) for name, each in modules.of(holder).items()}
    else:  # the user's own MultiRLModule may tie its members together
        return {}
    unfit = {cls for cls in set(classes.values()) if defines(cls, *_SAVING_AND_RESTORING)}
    plain = [name for name in names if classes[name] not in unfit]
    return {name: found for name in plain if (found := _fingerprint(holder, name))}


def _fingerprint(holder: Holder, member: str) -> bytes | None:
    """Equal at two moments only if it is the same object, with the same bytes in all its parts.

    None if a part cannot be read.
    """
    policies = getattr(holder, members.POLICIES, None)
    if policies is not None and member not in policies.cache:
        return policies._policy_state_refs[member].binary()  # it is stashed, and cannot change
    first, *others = members.places(holder, member)
    # Asking the PolicyMap would change its order of eviction.
    table = members.table_of(holder, first.table) if policies is None else policies.cache
    parts = [members.table_of(holder, at.table)[at.key] for at in others if at.table != "_params"]
    learns = policies is not None or isinstance(holder, Learner)
    digest = xxhash.xxh3_128()
    try:
        digest.update(_tokens.setdefault(table[member], os.urandom(16)))
        loads = _loads_into(table[member]) if learns else None
        _Reader(types.SimpleNamespace(write=digest.update), 5).dump((table[member], parts, loads))
    except Exception:
        return None
    return digest.digest()


def _loads_into(member: object) -> int | None:
    """It grows with a restore, also with one that changes no byte."""
    network = getattr(member, "model", None) if isinstance(member, Policy) else member
    if not isinstance(network, torch.nn.Module):
        return None
    return next((each._version for each in network.parameters()), None)


class _Reader(pickle.Pickler):
    """Its pickle is only hashed. Each object is written as an empty list with a state."""

    def reducer_override(self, obj: Any) -> Reduced:
        kind: type = type(obj)
        if obj is list or (read := _reader_of(kind)) is None:
            return NotImplemented
        return list, (), (id(kind), read(obj))


@functools.lru_cache(maxsize=1024)
def _reader_of(kind: type) -> Callable[[Any], object] | None:
    """None for a class whose state lies in C, of which only its own pickle tells."""
    if issubclass(kind, torch.Tensor):
        return _tensor
    if issubclass(kind, _BY_IDENTITY) or is_handle_class(kind):
        return id
    if kind is types.FunctionType:
        return _function
    if kind is types.MethodType:
        return lambda method: (method.__func__, method.__self__)
    if kind is weakref.ReferenceType:
        return lambda reference: reference()
    if issubclass(kind, dict):
        return _mapping
    if kind.__new__ is not object.__new__:
        return None
    if issubclass(kind, Policy):
        return _policy
    if slot_names(kind):
        return attributes
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer):
        return _without_empty_hooks
    return None if kind is object else vars


def _tensor(tensor: torch.Tensor) -> object:
    if tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous():
        values = xxhash.xxh3_128_digest(tensor.detach().numpy().data)
    else:
        values = digest_of(tensor)
    layout = str(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.get_device()
    return values, layout, tensor.requires_grad, vars(tensor)


def _function(function: types.FunctionType) -> object:
    cells = [c.cell_contents for c in function.__closure__ or () if c != types.CellType()]
    return function.__code__, cells, function.__defaults__, vars(function)


def _mapping(mapping: dict[Any, Any]) -> object:
    items = mapping.items() if type(mapping) is OrderedDict else dict.items(mapping)
    return list(items), getattr(mapping, "__dict__", None)


def _without_empty_hooks(obj: object) -> object:
    """Each torch layer has a dozen such dicts."""
    return {k: v for k, v in vars(obj).items() if type(v) is not OrderedDict or v}


def _policy(policy: Policy) -> object:
    """Its config lists all other policies, and its baseline is the saver's."""
    config = {key: value for key, value in policy.config.items() if key != "policies"}
    return {**vars(policy), "config": config, "_ckpt_baseline": None}
