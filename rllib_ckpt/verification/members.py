"""What a Learner or runner holds for one module or policy, and in which of its tables."""

import functools
import operator
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, TypeAlias

from rllib_ckpt.rllib.as_built import blanked
from rllib_ckpt.rllib.copying.copies import Frozen, thaw
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.ray_types import EnvRunner, Learner

Holder: TypeAlias = Learner | EnvRunner

MODULES, POLICIES = "module._rl_modules", "policy_map"
_OF_WORKER = (POLICIES, "policy_dict", "filters", "preprocessors")
_OF_MODULE = (MODULES, "module.rl_module_specs")
# A Learner's, by what their keys are.
_BY_ID = ("_module_optimizers", "_lr_schedulers", "_grad_scalers")
_BY_NAME = ("_named_optimizers", "_optimizer_name_to_module", "_ckpt_optimizers")
_BY_OPTIMIZER = ("_optimizer_parameters", "_optimizer_lr_schedules")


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
