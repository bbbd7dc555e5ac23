"""What a Learner or runner holds for one module or policy, and in which of its tables."""

import operator
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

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


# A member outside of its holder.
Entries = list[tuple[Place, object]]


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


def take_out(holder: Holder, members: Iterable[str]) -> dict[str, Entries]:
    """Of a copy. Members that it lacks are passed over."""
    taken = {
        member: [(at, table_of(holder, at.table)[at.key]) for at in places(holder, member)]
        for member in set(ids_of(holder)).intersection(members)
    }
    for place in {place for entries in taken.values() for place, _ in entries}:
        del table_of(holder, place.table)[place.key]
    return taken


def put_in(holder: Holder, entries: Entries) -> None:
    for place, value in entries:
        table_of(holder, place.table)[place.key] = value
