"""Leaving modules or policies out of a check, with nothing hidden on a live object.

The snapshot is taken of a view: another object with the same attributes, but for those that the
request leaves out or that a save would change. Nobody else sees it.
"""

import copy
import functools
import operator
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, TypeAlias

from ray.rllib.policy.policy_map import PolicyMap

from rllib_ckpt.rllib.as_built import blanked, networks_of
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.origins import is_overridden
from rllib_ckpt.rllib.pickling.copies import SUBSTITUTES, Frozen, shallow, thaw
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, Learner
from rllib_ckpt.rllib.user_state import ownership
from rllib_ckpt.state.rng import rngs_preserved

_CONTAINERS = (list, dict, set, deque)
# Where each group holds its part in this process.
_GROUPS = {
    "learner_group": "_learner",
    "env_runner_group": "_local_env_runner",
    "eval_env_runner_group": "_local_env_runner",
}
Holder: TypeAlias = Learner | EnvRunner

MODULES, POLICIES = "module._rl_modules", "policy_map"
_OF_WORKER = (POLICIES, "policy_dict", "filters", "preprocessors")
_OF_MODULE = (MODULES, "module.rl_module_specs")
# A Learner's, by what their keys are.
_BY_ID = ("_module_optimizers", "_lr_schedulers", "_grad_scalers")
_BY_NAME = ("_named_optimizers", "_optimizer_name_to_module", "_ckpt_optimizers")
_BY_OPTIMIZER = ("_optimizer_parameters", "_optimizer_lr_schedules")


class Needed(BaseException):
    """The check cannot do without this member, which was left out.

    It is no `Exception`, or the check would take it for a failure of the code that asked.
    """


class _Listing(dict[str, Any]):
    """It lists some of the members. Code that asks for another still gets it, or `Needed` from a
    copy, whose hidden members are None."""

    def __init__(self, shown: dict[str, Any], hidden: dict[str, Any]) -> None:
        super().__init__(shown)
        self.hidden = hidden

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or (key in self.hidden and self[key] is not None)

    def __missing__(self, key: str) -> Any:
        if self.hidden[key] is None:
            raise Needed(key)
        return self.hidden[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Listing, ({}, dict.fromkeys(self.hidden)), None, None, iter(self.items())


class _Needing(str):
    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (_Listing({}, {str(self): None}), str(self))


class _Substitutes(functools.partial[dict[int, object]]):
    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy has no use for them


def view_of(algorithm: Algorithm, without: frozenset[str], with_buffers: bool) -> Algorithm:
    """`without` are modules or policies. The Algorithm itself serves if it is to be saved whole,
    and by this package's code alone."""
    is_enabled = hasattr(algorithm, "_ckpt")
    if is_enabled and not without and not is_overridden(algorithm, "get_state", "__getstate__"):
        return algorithm
    own = ownership.own_values(algorithm).items()
    view = shallow(algorithm, **{n: copy.copy(v) for n, v in own if type(v) in _CONTAINERS})
    if not with_buffers and not is_enabled:  # stock's save takes no request
        view.config = shallow(algorithm.config, **{buffer_saving.SETTING: False})
    of_part = functools.partial(_of_holder, without=without) if without else None
    parts: list[_Substitutes] = []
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
        parts += [vars(local)[SUBSTITUTES]] if local is not None and without else []
    vars(view)[SUBSTITUTES] = _Substitutes(lambda: {k: v for p in parts for k, v in p().items()})
    return view


def _of_holder(holder: Holder, without: frozenset[str]) -> Holder:
    view, keys = shallow(holder), defaultdict[str, set[Any]](set)
    originals, without = {id(holder): view}, without.intersection(ids_of(holder))
    for place in (place for member in without for place in places(holder, member)):
        keys[place.table].add(place.key)
    if MODULES in keys:
        name = next(name for name, value in vars(holder).items() if value is holder.module)
        vars(view)[name] = originals[id(holder.module)] = shallow(holder.module)
    for path, left_out in keys.items():
        table = table_of(holder, path)
        if path == POLICIES:
            view.policy_map = originals[id(table)] = _of_policies(table, left_out)
            continue
        shown = copy.copy(table)
        rest = {key: shown.pop(key) for key in left_out}
        owner, _, name = path.rpartition(".")
        table = _Listing(shown, rest) if path == MODULES else shown
        vars(view.module if owner else view)[name] = table
    vars(view)[SUBSTITUTES] = _Substitutes(lambda: originals | _weights_left_out(view))
    return view


def _weights_left_out(view: Holder) -> dict[int, object]:
    """A save takes one that the user's attribute holds for that attribute's own data, as a real
    save does not. So a copy that holds one asks for its member."""
    listing = getattr(getattr(view, "module", None), "_rl_modules", None)
    listing = view.policy_map.cache if hasattr(view, POLICIES) else listing
    return {
        id(weight): _Needing(name)
        for name, member in getattr(listing, "hidden", {}).items()
        for network in networks_of(member)
        for weight in (*network.parameters(), *network.buffers())
    }


def _of_policies(policies: PolicyMap, left_out: set[str]) -> PolicyMap:
    """Those that are stashed in the object store stay there."""

    def listing(table: dict[str, Any]) -> _Listing:
        shown = {key: value for key, value in table.items() if key not in left_out}
        return _Listing(shown, {key: value for key, value in table.items() if key in left_out})

    view = shallow(policies, capacity=sys.maxsize, _deque=deque(policies._deque))
    view.cache = listing(policies.cache)
    view._valid_keys = listing(dict.fromkeys(policies.keys(), True))
    if stashed := [name for name in view.keys() if name not in policies.cache]:  # noqa: SIM118
        with rngs_preserved():  # a network draws its first weights
            for name in stashed:
                view[name]
    return view


class Place(NamedTuple):
    table: str  # the path of a dict from the holder
    key: Hashable


def ids_of(holder: Holder) -> list[str]:
    if hasattr(holder, POLICIES):
        return list(holder.policy_map.keys())
    return list(getattr(getattr(holder, "module", None), "_rl_modules", ()))


def places(holder: Holder, member: str) -> list[Place]:
    """The first is that of the module or policy itself."""
    tables = _OF_WORKER if hasattr(holder, POLICIES) else _OF_MODULE
    found = [Place(table, member) for table in tables]
    if isinstance(holder, Learner):
        found += [Place(table, member) for table in _BY_ID]
        for name in holder._module_optimizers.get(member, ()):
            optimizer = holder._named_optimizers[name]
            found += [Place(table, name) for table in _BY_NAME]
            found += [Place(table, optimizer) for table in _BY_OPTIMIZER]
    found = [place for place in found if place.key in (table_of(holder, place.table) or ())]
    for place in [place for place in found if place.table == "_optimizer_parameters"]:
        found += [Place("_params", each) for each in holder._optimizer_parameters[place.key]]
    return found


def table_of(holder: Holder, path: str) -> Any:
    return operator.attrgetter(path)(holder)


def copy_without(
    whole: Frozen, key: Hashable, without: Collection[str], frozen: Collection[str]
) -> Holder:
    """Of a holder as it was built. `without` are some of its `frozen` members.

    It is taken apart once, and kept under `key`, so that no later check thaws those members.
    """
    if not without:
        return thaw(whole)
    kept = kept_for(key)
    if not kept or not kept["staying"].isdisjoint(without):
        kept |= _taken_apart(thaw(whole), frozen)
    holder = thaw(kept["rest"])
    for member in (each for each in kept["taken"] if each not in without):
        for place, value in thaw(kept["taken"][member]):
            table_of(holder, place.table)[place.key] = value
    return holder


@functools.lru_cache(maxsize=16)
def kept_for(key: Hashable) -> dict[str, Any]:
    """What the check process keeps from one check of an Algorithm to the next."""
    return {}


def _taken_apart(holder: Holder, members: Collection[str]) -> dict[str, Any]:
    entries = {
        member: [(at, table_of(holder, at.table)[at.key]) for at in places(holder, member)]
        for member in set(ids_of(holder)).intersection(members)
    }
    for place in {place for each in entries.values() for place, _ in each}:
        del table_of(holder, place.table)[place.key]
    staying = [*modules.of(holder).values(), *getattr(holder, POLICIES, {}).values()]
    return {
        "taken": {member: blanked(each, [], [each[0][1]]) for member, each in entries.items()},
        "rest": blanked(holder, [], staying),
        "staying": set(ids_of(holder)),
    }
