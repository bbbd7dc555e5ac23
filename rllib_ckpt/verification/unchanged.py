"""Leaving out of a check the frozen members that an earlier one passed, if they are unchanged.

A **fingerprint** tells that. It reads the attributes and bytes of the live objects, and asks none
for its state. Nothing is hidden on a live object: the snapshot is taken of a **view**, another
object with the same attributes, but for those that are left out or that a save would change.

A member is compared all the same if the check's episode, a loss or an attribute of the user's needs
it, or if its class has its own code for saving or restoring. All are compared if the Algorithm, the
Learner or the runner has such code, or if the last check found so much as a note on what it runs.
"""

import contextlib
import copy
import dataclasses
import functools
import operator
import os
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable
from typing import Any

import gymnasium as gym
import torch
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.policy.policy_map import PolicyMap

from rllib_ckpt.errors import logger
from rllib_ckpt.rllib import as_built
from rllib_ckpt.rllib.as_built import blanked, networks_of
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.learner import between_updates
from rllib_ckpt.rllib.pickling.copies import LOCKS, SUBSTITUTES, Frozen, shallow, thaw
from rllib_ckpt.rllib.ray_internals.compat import is_handle_class
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    Holder,
    Learner,
    Policy,
)
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.compare import digest_of, digest_of_object
from rllib_ckpt.state.origins import is_overridden
from rllib_ckpt.state.tree import attributes, per_class, slot_names
from rllib_ckpt.verification.obstacles import NotChecked, attempt
from rllib_ckpt.verification.stacks import stack_of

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
_CONTAINERS = (list, dict, set, deque)
# Where each group holds its part in this process.
_GROUPS = {
    "learner_group": "_learner",
    "env_runner_group": "_local_env_runner",
    "eval_env_runner_group": "_local_env_runner",
}
# Unlike an address, a token is not used again for the object that replaces this one.
_tokens: weakref.WeakKeyDictionary[object, bytes] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Passed:
    fingerprints: Fingerprints = dataclasses.field(default_factory=dict)
    # Those that the last check could not do without, such as the opponent in its episode.
    needed: frozenset[str] = frozenset()


def passed_in(algorithm: Algorithm) -> Passed:
    return vars(algorithm).setdefault("_ckpt_passed", Passed())


def forget(algorithm: Algorithm) -> None:
    vars(algorithm).pop("_ckpt_passed", None)


def frozen_members(algorithm: Algorithm) -> Fingerprints:
    """Returns the fingerprints of those that a check might leave out, as they are now."""
    found, unfit = defaultdict[str, bytes](bytes), set[str]()
    try:
        with attempt():
            built = as_built.of(algorithm) if hasattr(algorithm, "_ckpt") else None
            if built is None or is_overridden(algorithm, *_SAVING_AND_RESTORING):
                return {}
            for position, run in enumerate(stack_of(algorithm).holders(algorithm, built)):
                job = functools.partial(_of_holder, but=unfit, learns=position == 0)
                fingerprints, others = run(job)
                unfit |= others
                for name, each in fingerprints.items():
                    found[name] += each
    except NotChecked:
        logger.debug("The check cannot leave out frozen modules, and compares all.", exc_info=True)
        return {}
    return {name: each for name, each in found.items() if name not in unfit}


def _of_holder(holder: Holder, but: set[str], learns: bool) -> tuple[Fingerprints, set[str]]:
    """Returns the fingerprints of the members that may be left out, and the ids of the others."""
    stack, found = stack_of(holder), {}
    with between_updates(holder):
        members = stack.members(holder)
        classes = {} if is_overridden(holder, *_SAVING_AND_RESTORING) else stack.frozen(holder)
        unfit = {cls for cls in set(classes.values()) if is_overridden(cls, *_SAVING_AND_RESTORING)}
        for name in [name for name in classes if name not in but and classes[name] not in unfit]:
            with contextlib.suppress(Exception):  # a part of it cannot be read
                found[name] = _fingerprint(holder, name, members[name], learns)
    return found, members.keys() - found.keys()


def _fingerprint(holder: Holder, name: str, member: object, learns: bool) -> bytes:
    """Returns what is equal at two moments only for the same object with the same bytes."""
    if isinstance(member, bytes):  # it is in the object store, and cannot change
        return member
    token = _tokens.setdefault(member, os.urandom(16))
    # A Learner's table of parameters has none that the member lacks.
    parts = [table[key] for path, table, key in _entries(holder, name)[1:] if path != "_params"]
    # A weight's version grows with a restore, also with one that changes no byte.
    weights = (each for network in networks_of(member)[:1] for each in network.parameters())
    loads = next((each._version for each in weights), None) if learns else None
    return digest_of_object((token, member, parts, loads), _read)


def _entries(holder: Holder, member: str) -> list[tuple[str, Any, Hashable]]:
    """Returns the path, the table and the key of all that the holder has of a member."""
    places = stack_of(holder).places(holder, member)
    found = [(path, operator.attrgetter(path)(holder), key) for path, key in places]
    return [(path, table, key) for path, table, key in found if key in (table or ())]


def _read(obj: object) -> object:
    kind: type = type(obj)
    return NotImplemented if (reader := _reader_of(kind)) is None else (id(kind), reader(obj))


@per_class
def _reader_of(kind: type) -> Callable[[Any], object] | None:
    """Returns what reads such an object, or None if its state lies in C, for its pickle to tell."""
    if issubclass(kind, torch.Tensor):
        return _tensor
    if issubclass(kind, _BY_IDENTITY) or is_handle_class(kind):
        return id
    if kind is types.FunctionType:
        return lambda f: (f.__code__, bytecode.closure_of(f), f.__defaults__, vars(f))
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
    layout = id(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.get_device()
    return digest_of(tensor), layout, tensor.requires_grad, vars(tensor)


def _mapping(mapping: dict[Any, Any]) -> object:
    items = mapping.items() if type(mapping) is OrderedDict else dict.items(mapping)
    return list(items), getattr(mapping, "__dict__", None)


def _without_empty_hooks(obj: object) -> object:
    # Each torch layer has a dozen such dicts.
    return {k: v for k, v in vars(obj).items() if type(v) is not OrderedDict or v}


def _policy(policy: Policy) -> object:
    # Its config lists all other policies, and its baseline is the saver's.
    config = {key: value for key, value in policy.config.items() if key != "policies"}
    return {**vars(policy), "config": config, "_ckpt_baseline": None}


class Needed(BaseException):
    """The check cannot do without this member, which was left out.

    It is no `Exception`, or the check would take it for a failure of the code that asked.
    """


class _Listing(dict[str, Any]):
    """Lists some of the members. Code that asks for another still gets it, or `Needed` from a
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
    """Returns a view that lacks these members, and that a save may change.

    The Algorithm itself serves if it is to be saved whole, and by this package's code alone.
    """
    is_enabled = hasattr(algorithm, "_ckpt")
    if is_enabled and not without and not is_overridden(algorithm, "get_state", "__getstate__"):
        return algorithm
    own = scopes.own_values(algorithm).items()
    view = shallow(algorithm, **{n: copy.copy(v) for n, v in own if type(v) in _CONTAINERS})
    if not with_buffers and not is_enabled:  # stock's save takes no request
        view.config = shallow(algorithm.config, **{buffer_saving.SETTING: False})
    of_part = functools.partial(_view_of_holder, without=without) if without else None
    parts: list[_Substitutes] = []
    for name, field in _GROUPS.items():
        if (group := getattr(algorithm, name, None)) is None:
            continue
        if (local := getattr(group, field)) is not None and without:
            local = _view_of_holder(local, without)
        elif hasattr(local, "filters") and not is_enabled:  # which stock's save flushes
            local = shallow(local, filters={i: copy.copy(f) for i, f in local.filters.items()})
        # Or the destructor of a LearnerGroup would end the live Learners.
        changes = {field: local, "_ckpt_view": of_part, "_is_shut_down": True}
        vars(view)[name] = shallow(group, **changes)
        parts += [vars(local)[SUBSTITUTES]] if local is not None and without else []
    vars(view)[SUBSTITUTES] = _Substitutes(lambda: {k: v for p in parts for k, v in p().items()})
    return view


def _view_of_holder(holder: Holder, without: frozenset[str]) -> Holder:
    stack, view = stack_of(holder), shallow(holder)
    hidden = {name: each for name, each in stack.members(holder).items() if name in without}
    originals: dict[int, object] = {id(holder): view}

    def listing(table: dict[str, Any]) -> _Listing:
        shown = {key: value for key, value in table.items() if key not in hidden}
        return _Listing(shown, {key: value for key, value in table.items() if key in hidden})

    if hidden:
        container, narrowed = stack.hide(view, listing)
        originals[id(container)] = narrowed
    tables: dict[str, Any] = {}
    for path, table, key in (each for name in hidden for each in _entries(holder, name)[1:]):
        if path not in tables:
            owner, _, name = path.rpartition(".")
            tables[path] = vars(getattr(view, owner) if owner else view)[name] = copy.copy(table)
        tables[path].pop(key, None)
    vars(view)[SUBSTITUTES] = _Substitutes(lambda: originals | _weights_left_out(hidden))
    return view


def _weights_left_out(hidden: dict[str, Any]) -> dict[int, object]:
    """Returns what makes a copy that holds one of their weights ask for that member.

    A save takes one that the user's attribute holds for that attribute's own data, as a real save
    does not.
    """
    return {
        id(weight): _Needing(name)
        for name, member in hidden.items()
        for network in networks_of(member)
        for weight in (*network.parameters(), *network.buffers())
    }


def copy_without(
    whole: Frozen, key: Hashable, without: Collection[str], frozen: Collection[str]
) -> Holder:
    """Returns a copy of a holder as it was built, `without` some of its `frozen` members.

    It is taken apart once, and kept under `key`, so that no later check thaws those members.
    """
    if not without:
        return thaw(whole)
    kept = kept_for(key)
    if not kept or not kept["staying"].isdisjoint(without):
        kept |= _taken_apart(thaw(whole), frozen)
    holder = thaw(kept["rest"])
    for member in (each for each in kept["taken"] if each not in without):
        for path, at, value in thaw(kept["taken"][member]):
            operator.attrgetter(path)(holder)[at] = value
    return holder


@functools.lru_cache(maxsize=16)
def kept_for(key: Hashable) -> dict[str, Any]:
    """Returns what the check process keeps from one check of an Algorithm to the next."""
    return {}


def _taken_apart(holder: Holder, frozen: Collection[str]) -> dict[str, Any]:
    members = dict(stack_of(holder).members(holder))
    leaving = {name: _entries(holder, name) for name in members if name in frozen}
    taken = {
        name: [(path, key, table[key]) for path, table, key in entries]
        for name, entries in leaving.items()
    }
    for _, table, key in (each for entries in leaving.values() for each in entries):
        if key in table:  # two members may share a parameter
            del table[key]
    staying = {name: each for name, each in members.items() if name not in leaving}
    return {
        "taken": {name: blanked(each, [], [members[name]]) for name, each in taken.items()},
        "rest": blanked(holder, [], staying.values()),
        "staying": set(staying),
    }
