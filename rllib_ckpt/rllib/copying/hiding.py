"""Keeping some modules or policies out of a check's save and out of its copies.

Each table that holds them gives way to one that lists only the others, and comes back afterwards.
"""

import contextlib
import copy
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import ray
import torch
from ray.rllib.policy.policy_map import PolicyMap

from rllib_ckpt import interrupts
from rllib_ckpt.rllib.copying import members
from rllib_ckpt.rllib.copying.members import Holder
from rllib_ckpt.rllib.parts import ownership, scopes
from rllib_ckpt.rllib.ray_internals import remote
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, EnvRunner, Learner
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.rng import rngs_preserved

# A reference to one of these is no reference to the members in it.
WHOLES = (Algorithm, AlgorithmConfig, Learner, EnvRunner, PolicyMap)


class Needed(BaseException):
    """The check cannot do without these hidden members.

    It is no `Exception`, or the check would take it for a failure of the code that asked.
    """

    def __init__(self, ids: Collection[str]) -> None:
        super().__init__(ids)
        self.ids = frozenset(ids)


class _Listing(dict[str, Any]):
    """It lists the members in sight. Another thread that asks for a hidden one still gets it."""

    def __init__(self, shown: dict[str, Any], hidden: dict[str, Any]) -> None:
        super().__init__(shown)
        self.hidden = hidden

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.hidden

    def __missing__(self, key: str) -> Any:
        return self.hidden[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lacking, (frozenset(self.hidden),), None, None, iter(self.items())


class _Lacking(dict[str, Any]):
    """The copy of a `_Listing`."""

    def __init__(self, hidden: frozenset[str]) -> None:
        self.hidden = hidden

    def __contains__(self, key: object) -> bool:
        if key in self.hidden:
            raise Needed([str(key)])
        return super().__contains__(key)

    def __missing__(self, key: str) -> Any:
        raise Needed([key]) if key in self.hidden else KeyError(key)


class _Replaced(list[tuple[object, str, object]]):
    """The attributes to put back, each with its owner and name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # or they would bring the hidden members into a copy


@contextlib.contextmanager
def hidden(algorithm: Algorithm, ids: frozenset[str]) -> Iterator[None]:
    """In each Learner and runner. An actor does its jobs in order, so none is waited for."""
    local, actors = _holders(algorithm)

    def on_all(job: Callable[[Holder], None]) -> None:
        with interrupts.held():
            for holder in local:
                job(holder)
            for actor in actors:
                actor.apply.remote(job)

    try:
        on_all(functools.partial(_hide, ids=ids))
        yield
    finally:
        on_all(_show)


def in_batches_under_way(holder: Holder) -> set[str]:
    """The old-stack policies that a save for `exact_resume` has to name."""
    loop = getattr(getattr(holder, "sampler", None), "_env_runner_obj", None)
    builders = getattr(loop, "_batch_builders", {}).values()
    return {name for each in builders for name in getattr(each, "policy_collectors", ())}


def referred_to(owner: Holder | Algorithm) -> set[str]:
    """The hidden members of which an attribute of the user's holds a part.

    A save would take that part for data of the attribute's own, as a real save does not.
    """
    holders = _holders(owner)[0] if isinstance(owner, Algorithm) else [owner]
    listings = [_listing_of(holder) for holder in holders]
    objects = [each for scope in _scopes_of(owner) for each in scope.owners.values()]
    values = [ownership.own_values(each) for each in objects]
    ends = {id(each) for each in (*objects, *listings)}
    reached = reachable(values, lambda obj: issubclass(type(obj), WHOLES) or id(obj) in ends)
    parts = {id(obj) for _, obj in reached if issubclass(type(obj), torch.nn.Module | torch.Tensor)}
    if not parts:
        return set()
    return {
        name
        for listing in listings
        for name, member in getattr(listing, "hidden", {}).items()
        if not parts.isdisjoint(map(id, _parts_of(member)))
    }


def _scopes_of(owner: Holder | Algorithm) -> list[scopes.Scope]:
    if isinstance(owner, Algorithm):
        return [scopes.of_algorithm(owner)]
    if isinstance(owner, Learner):
        return [scopes.of_learner(owner)]
    policies = getattr(owner, "policy_map", {}).values()
    return [scopes.of_runner(owner), *map(scopes.of_policy, policies)]


def _parts_of(member: object) -> list[object]:
    network = getattr(member, "model", None) if hasattr(member, "_optimizers") else member
    if not isinstance(network, torch.nn.Module):
        return []
    return [*network.modules(), *network.parameters(), *network.buffers()]


def _listing_of(holder: Holder) -> object:
    if hasattr(holder, members.POLICIES):
        return holder.policy_map.cache
    return getattr(getattr(holder, "module", None), "_rl_modules", None)


def _holders(algorithm: Algorithm) -> tuple[list[Holder], list[ray.actor.ActorHandle]]:
    """Those in this process, and the actors that are in service."""
    local, actors = [], []
    if (learners := algorithm.learner_group) is not None and learners.is_local:
        local.append(learners._learner)
    elif learners is not None:
        actors += learners._worker_manager.actors().values()
    for group in remote.runner_groups(algorithm).values():
        if group.local_env_runner is not None:
            local.append(group.local_env_runner)
        indices = [i for i in group.healthy_worker_ids() if not remote.is_silent(group, i)]
        actors += [group._worker_manager.actors()[index] for index in indices]
    return local, actors


def _hide(holder: Holder, ids: frozenset[str]) -> None:
    """RLlib ends an actor in which a job raises. One that hides nothing only costs time."""
    holder._ckpt_replaced = _Replaced()
    try:
        keys: dict[str, set[Hashable]] = defaultdict(set)
        for member in ids.intersection(members.ids_of(holder)) - in_batches_under_way(holder):
            for place in members.places(holder, member):
                keys[place.table].add(place.key)
        for path, hidden_keys in keys.items():
            _hide_keys(holder, path, hidden_keys)
    except Exception:
        _show(holder)


def _hide_keys(holder: Holder, path: str, keys: set[Any]) -> None:
    table = members.table_of(holder, path)
    if path == members.POLICIES:
        _hide_policies(holder, table, keys)
        return
    shown = copy.copy(table)
    rest = {key: shown.pop(key) for key in keys}
    owner_path, _, name = path.rpartition(".")
    owner = members.table_of(holder, owner_path) if owner_path else holder
    _replace(holder, owner, name, _Listing(shown, rest) if path == members.MODULES else shown)


def _hide_policies(holder: Holder, policies: PolicyMap, keys: set[str]) -> None:
    """Those that are stashed in the object store stay there, and the order of eviction stays."""
    _replace(holder, policies, "capacity", sys.maxsize)
    _replace(holder, policies, "_deque", deque(policies._deque))
    for name, table in (("cache", policies.cache), ("_valid_keys", dict.fromkeys(policies.keys()))):
        shown = {key: value for key, value in table.items() if key not in keys}
        rest = {key: value for key, value in table.items() if key in keys}
        _replace(holder, policies, name, _Listing(shown, rest))
    with rngs_preserved():
        list(policies.values())  # which loads the others


def _replace(holder: Holder, owner: object, name: str, value: object) -> None:
    holder._ckpt_replaced.append((owner, name, vars(owner)[name]))
    vars(owner)[name] = value


def _show(holder: Holder) -> None:
    for owner, name, value in reversed(vars(holder).pop("_ckpt_replaced", [])):
        vars(owner)[name] = value
