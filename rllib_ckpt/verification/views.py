"""Views of live objects, from which a check's snapshot is taken.

A view is another object with the same attributes, but for those that the request leaves out, or that
a save would change. Nobody else sees it.
"""

import copy
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Collection
from typing import Any

import torch
from ray.rllib.policy.policy_map import PolicyMap

from rllib_ckpt.rllib.components import buffers
from rllib_ckpt.rllib.copying.copies import VIEWS, shallow
from rllib_ckpt.rllib.parts import ownership, scopes
from rllib_ckpt.rllib.ray_internals import remote
from rllib_ckpt.rllib.ray_internals.origins import is_overridden
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, EnvRunner, Learner
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.verification import members
from rllib_ckpt.verification.members import Holder

# A reference to one of these is no reference to the members in it.
WHOLES = (Algorithm, AlgorithmConfig, Learner, EnvRunner, PolicyMap)
_CONTAINERS = (list, dict, set, deque)
# Where each group holds its part in this process.
_GROUPS = {
    "learner_group": "_learner",
    "env_runner_group": "_local_env_runner",
    "eval_env_runner_group": "_local_env_runner",
}


class Needed(BaseException):
    """The check cannot do without these members, which were left out.

    It is no `Exception`, or the check would take it for a failure of the code that asked.
    """

    def __init__(self, ids: Collection[str]) -> None:
        super().__init__(ids)
        self.ids = frozenset(ids)


class _Listing(dict[str, Any]):
    """It lists some of the members. Code that asks for another still gets it."""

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


class _Originals(dict[int, object]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # a copy has no use for them


def of_algorithm(algorithm: Algorithm, without: frozenset[str], with_buffers: bool) -> Algorithm:
    """`without` are modules or policies. The Algorithm itself serves if it is to be saved whole, and
    by this package's code alone."""
    is_enabled = hasattr(algorithm, "_ckpt")
    if is_enabled and not without and not is_overridden(algorithm, "get_state", "__getstate__"):
        return algorithm
    own = ownership.own_values(algorithm).items()
    view = shallow(algorithm, **{n: copy.copy(v) for n, v in own if type(v) in _CONTAINERS})
    if not with_buffers and not is_enabled:  # stock's save takes no request
        vars(view).update(dict.fromkeys(buffers.of(algorithm)))
    of_part = functools.partial(_of_holder, without=without) if without else None
    for name, field in _GROUPS.items():
        if (group := getattr(algorithm, name, None)) is None:
            continue
        if (local := getattr(group, field)) is not None and without:
            local = _of_holder(local, without)
        elif hasattr(local, "filters") and not is_enabled:  # which stock's save flushes
            local = shallow(local, filters={i: copy.copy(f) for i, f in local.filters.items()})
        # Or the destructor of a LearnerGroup would end the live Learners.
        changes = {field: local, "_ckpt_view": of_part, "_is_shut_down": True}
        vars(view)[name] = shallow(group, **changes)
    return view


def require_unreferenced(view: Algorithm, runner_index: int) -> None:
    """Raises `Needed` for the members left out of which an attribute of the user's holds a part.

    A save would take that part for data of the attribute's own, as a real save does not.
    """
    found = _referred_to(view)
    if view.learner_group is not None:
        found |= remote.on_first_learner(view.learner_group, _referred_to)
    found |= remote.on_runners(view.env_runner_group, _referred_to, [runner_index])[runner_index]
    if found:
        raise Needed(found)


def _referred_to(owner: Holder | Algorithm) -> set[str]:
    holders = [owner]
    if isinstance(owner, Algorithm):
        holders = [getattr(getattr(owner, n), field, None) for n, field in _GROUPS.items()]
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


def _of_holder(holder: Holder, without: frozenset[str]) -> Holder:
    view, keys = shallow(holder), defaultdict[str, set[Any]](set)
    vars(view)[VIEWS] = originals = _Originals({id(holder): view})
    for member in without.intersection(members.ids_of(holder)):
        for place in members.places(holder, member):
            keys[place.table].add(place.key)
    if members.MODULES in keys:
        name = next(name for name, value in vars(holder).items() if value is holder.module)
        vars(view)[name] = originals[id(holder.module)] = shallow(holder.module)
    for path, left_out in keys.items():
        table = members.table_of(holder, path)
        if path == members.POLICIES:
            view.policy_map = originals[id(table)] = _of_policies(table, left_out)
            continue
        shown = copy.copy(table)
        rest = {key: shown.pop(key) for key in left_out}
        owner, _, name = path.rpartition(".")
        table = _Listing(shown, rest) if path == members.MODULES else shown
        vars(view.module if owner else view)[name] = table
    return view


def _of_policies(policies: PolicyMap, left_out: set[str]) -> PolicyMap:
    """Those that are stashed in the object store stay there."""

    def listing(table: dict[str, Any]) -> _Listing:
        shown = {key: value for key, value in table.items() if key not in left_out}
        return _Listing(shown, {key: value for key, value in table.items() if key in left_out})

    tables = {
        "cache": listing(policies.cache),
        "_valid_keys": listing(dict.fromkeys(policies.keys())),
    }
    view = shallow(policies, capacity=sys.maxsize, _deque=deque(policies._deque), **tables)
    if stashed := [name for name in view.keys() if name not in policies.cache]:  # noqa: SIM118
        with rngs_preserved():  # a network draws its first weights
            for name in stashed:
                view[name]
    return view
