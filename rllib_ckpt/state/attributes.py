"""An object's attributes: taken into a state, and filled in place from what was saved.

A restore must not cut off what refers to a live value. An optimizer holds the very parameters of a
module, and a list may be known under two names. Saved values come in two forms: `put` takes the
states that `take` makes of listed attributes, and a `Filler` takes unpickled objects.
"""

import operator
import random
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from itertools import compress, islice
from typing import Any

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.state import numpy_pickles, reach, renaming, tree
from rllib_ckpt.state.bytecode import ForeignFunction, words_of
from rllib_ckpt.state.devices import devices_in, to_devices
from rllib_ckpt.state.optimizers import load_optimizer, load_scaler, state_of_scaler
from rllib_ckpt.state.origins import is_ours
from rllib_ckpt.state.rng import continue_from
from rllib_ckpt.state.tree import Path
from rllib_ckpt.state.weights import check_weights, named_like

DECLARATION = "checkpoint_attributes"
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
TRAINABLE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)

_DEEPEST = 64  # what lies below comes back as it was loaded
# A live one of these may stay in the place of a loaded one that is not paired with it.
_MAY_STAY = (*TRAINABLE, types.FunctionType, ForeignFunction)


def declared(obj: Any) -> list[str]:
    """Returns the names that the object and its classes list in `checkpoint_attributes`."""
    return _listed(obj, DECLARATION)


def excluded(obj: Any) -> list[str]:
    return _listed(obj, "checkpoint_exclude")


def _listed(obj: Any, attribute: str) -> list[str]:
    names: list[str] = []
    cls = obj if isinstance(obj, type) else type(obj)
    for holder in (*reversed(cls.__mro__ if hasattr(cls, attribute) else ()), obj):
        listed = getattr(holder, "__dict__", {}).get(attribute, ())
        names += [listed] if isinstance(listed, str) else listed
    return list(dict.fromkeys(names))


def take(obj: Any, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Returns the states of `names`, by default the declared ones. They still alias `obj`."""
    taken = {}
    for name in declared(obj) if names is None else names:
        try:
            taken[name] = state_of(operator.attrgetter(name)(obj))
        except AttributeError as error:
            raise CheckpointError(
                f"{type(obj).__name__} is to save `{name}`, but has no such attribute. "
                f"Give it a first value when the object is built, or correct `{DECLARATION}`."
            ) from error
    return taken


def state_of(value: Any) -> Any:
    if isinstance(value, torch.amp.GradScaler):
        return state_of_scaler(value)
    if has_state_dict(value):
        return value.state_dict()
    if type(value) is dict or isinstance(value, defaultdict):  # a factory is code, not state
        return {key: state_of(item) for key, item in list(value.items())}
    if type(value) is list:
        return [state_of(item) for item in value]
    if isinstance(value, set) and is_ours(type(value)):
        return set(value)  # a state opens without this package
    return value


def put(obj: Any, states: dict[str, Any], moved: bool = False) -> None:
    """Fills the attributes of `obj` from what `take` gave. `moved` is as in `Filler`."""
    given, kind = renaming.current(), type(obj).__name__
    kinds = [*(old for old, new in given.renamed.items() if new == kind), kind]
    renaming.follow_folders(states := dict(states))
    filler = Filler((), moved)
    for name, state in states.items():
        if given.is_fresh(name := given.new_name(name, *kinds), *kinds):
            continue
        path, _, last = name.rpartition(".")
        holder = operator.attrgetter(path)(obj) if path else obj
        live = getattr(holder, last, None)
        if (value := filler.load(live, state, name)) is not live or not hasattr(holder, last):
            setattr(holder, last, value)


class Filler:
    """Fills live objects from values that were pickled together.

    Call `fill` for each of those, and then `relink` on all.

    Args:
        foreign: The ids of live objects to stay out of.
        moved: The run is on other devices now, so a tensor goes where the one that it replaces is.
    """

    def __init__(self, foreign: Collection[int], moved: bool) -> None:
        self._foreign, self._moved = foreign, moved
        self._became: dict[int, tuple[object, object]] = {}  # by the id of a loaded object
        self._homes: dict[int, object] = {}  # by the id of a loaded object: the live one to fill
        self._searched = set(foreign)  # the ids of objects in which nothing is to fill or to mend
        self.filled: set[int] = set()

    def pair(self, live: object, loaded: object, fill: bool) -> None:
        """Notes that `loaded` is a copy of what `live` became. Without `fill`, another fills it."""
        if not _are_alike(live, loaded):
            return
        if fill:
            self._homes[id(loaded)] = live
            self._became.pop(id(loaded), None)
        elif id(loaded) not in self._homes:
            self._became[id(loaded)] = loaded, live

    def substitute(self, loaded: object, known: object) -> None:
        """Notes that `loaded` is a copy of an object that is restored already."""
        if loaded is not known and id(loaded) not in self._homes:
            self._became[id(loaded)] = loaded, known

    def result_for(self, loaded: object) -> Any:
        return self._became.get(id(loaded), (None, loaded))[1]

    def rebind(self, live: Any, loaded: Any) -> Any:
        """Returns the value for an attribute that no longer holds the object from the build."""
        return self.result_for(loaded) if id(loaded) in self._became else self._placed(live, loaded)

    def relink(self, values: dict[str, Any]) -> None:
        """Mends the references to loaded objects that were poured into live ones."""
        poured = {at for at, (loaded, result) in self._became.items() if loaded is not result}
        if poured:
            ends = self._searched if self._searched.isdisjoint(poured) else self._foreign
            holders = reach.around(values, poured, ends)
            reach.replace(values, holders, lambda _, value: self.result_for(value))

    def fill(self, live: Any, loaded: Any, *path: Any) -> Any:
        """Returns `live` with the content of `loaded`, or else `loaded`.

        Of the objects inside an attribute, only those that train or were paired are filled. Any
        other might be shared with a constant, and is replaced.
        """
        key = path[-1]
        if len(path) > 1 and isinstance(key, str) and key.startswith("_") and "hooks" in key:
            return live  # torch's hooks are code
        is_paired = id(loaded) in self._homes
        live = self._homes.get(id(loaded), live)
        if live is loaded or _is_same_function(live, loaded):
            return live
        if id(loaded) in self._became:
            return self.result_for(loaded)
        if id(live) in self._foreign or id(live) in self.filled or len(path) > _DEEPEST:
            return loaded
        if id(loaded) in self._foreign or not _are_alike(live, loaded):
            return self._placed(live, loaded)
        target = live if is_paired or len(path) == 1 or is_trainable(live) else loaded
        self._became[id(loaded)] = loaded, target
        if target is live:
            self.filled.add(id(live))
        if isinstance(live, torch.optim.Optimizer):
            load_optimizer(live, loaded.state_dict(), str(path[0]))
        elif isinstance(live, dict | list | deque):
            if (keys := self._keys_to_fill(live, loaded, is_inner=len(path) > 1)) == []:
                self._searched.add(id(target))
            _refill(target, live, loaded, path, self.fill, keys)
        elif isinstance(live, (set, np.ndarray, torch.Tensor, *GENERATORS)):
            return _poured(live, loaded) if target is live else self._placed(live, loaded)
        else:
            _refill(vars(target), vars(live), vars(loaded), path, self.fill)
        return target

    def _keys_to_fill(self, live: Any, loaded: Any, is_inner: bool) -> list[Any] | None:
        """Returns the keys of the paired items, if all others come back as loaded. Else None."""
        if min(len(live), len(loaded)) <= reach.FEW or self._moved:
            return None
        is_dict = isinstance(loaded, dict)
        keys, items = (loaded, loaded.values()) if is_dict else (range(len(live)), loaded)
        are_paired = list(map(self._homes.__contains__, map(id, items)))
        others, searched = list(compress(items, map(operator.not_, are_paired))), list[set[int]]()
        for _, ids, kinds in islice(reach.levels(others, self._searched), 1, None):
            is_known = not (
                self._homes.keys().isdisjoint(ids) and self._became.keys().isdisjoint(ids)
            )
            if is_known or any(issubclass(kind, _MAY_STAY) for kind in kinds):
                return None
            searched.append(ids)
        if is_inner:  # its many neighbours may all hold one large object
            self._searched.update(*searched)
        return list(compress(keys, are_paired))

    def load(self, live: Any, state: Any, *path: Any) -> Any:
        """Returns `live` with the content of what `state_of` gave, or else `state`.

        Such a state does not tell which of its containers were one object, so each is filled.
        """
        if has_state_dict(live):
            if state is None or (type(state) in (list, tuple) and not state):
                return state  # from before the object was made
            _load_state_dict(live, state, tree.path_text(path))
        elif isinstance(live, dict) and type(state) is dict:
            if getattr(live, "default_factory", None):  # which makes the objects to load into
                live.update({key: live[key] for key in state})
            _refill(live, live, state, path, self.load)
        elif type(live) is list and type(state) is list:
            _refill(live, live, state, path, lambda old, new, *_: self.load(old, new, *path))
        elif isinstance(live, set) and type(state) is set:
            _poured(live, state)
        elif torch.is_tensor(state) and is_trainable(live) and live.requires_grad:
            name = tree.path_text(path)
            check_weights({name: live}, {name: state}, name)
            live.data = state.detach().to(live.device)  # an optimizer holds this very tensor
        else:
            return self._placed(live, state)
        return live

    def _placed(self, live: Any, loaded: Any) -> Any:
        return to_devices(loaded, devices_in(live)) if self._moved else loaded


def _refill(
    target: Any,
    live: Any,
    loaded: Any,
    path: Path,
    fill: Callable[..., Any],
    keys: Iterable[Any] | None = None,
) -> None:
    """Gives a container the items of `loaded`, in their order, each filled into that of `live`.

    Given `keys`, the other items go in as they are.
    """
    if isinstance(target, dict):
        items = dict(loaded.items())
        for key in filter(live.__contains__, items if keys is None else keys):
            items[key] = fill(live[key], items[key], *path, key)
        target.clear()
        for key, item in items.items():  # a Counter's `update` would add
            target[key] = item
    else:
        olds, row = list(live), list(loaded)
        for position in range(min(len(olds), len(row))) if keys is None else keys:
            row[position] = fill(olds[position], row[position], *path, position)
        target.clear()
        target.extend(row)


def _poured(live: Any, loaded: Any) -> Any:
    if isinstance(live, set):
        items = list(loaded)  # which may be `live`
        live.clear()
        live.update(items)
    elif isinstance(live, np.ndarray):
        live[...] = loaded
    elif isinstance(live, np.random.Generator):
        numpy_pickles.copy_state(loaded.bit_generator, live.bit_generator)
    elif isinstance(live, np.random.RandomState | random.Random):
        live.__setstate__(loaded.__getstate__())  # type: ignore[union-attr]
    elif isinstance(live, torch.Generator):
        continue_from(live, loaded.get_state())
    elif live.is_leaf and not live.is_inference():
        live.data = loaded.detach().to(live.device)
        live.requires_grad_(loaded.requires_grad)
        live.grad = None if loaded.grad is None else loaded.grad.to(live.device)
    else:
        return loaded.to(live.device)
    return live


def _load_state_dict(live: Any, state: Any, name: str) -> None:
    if isinstance(live, torch.optim.Optimizer):
        load_optimizer(live, state, name)
    elif isinstance(live, torch.amp.GradScaler):
        load_scaler(live, state)
    elif isinstance(live, torch.nn.Module):
        check_weights(weights := live.state_dict(), state, name)
        live.load_state_dict(named_like(weights, state))
    else:
        live.load_state_dict(state)


def has_state_dict(value: Any) -> bool:
    # A dict that gives its items as attributes may raise a KeyError for any other name.
    holder = type(value) if isinstance(value, dict) else value
    methods = hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
    return methods and not isinstance(value, type)


def is_trainable(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) or (value.requires_grad and value.is_leaf)
    return isinstance(value, torch.nn.Module | torch.optim.Optimizer)


def shapes_of(value: torch.nn.Module | torch.optim.Optimizer) -> list[list[int]]:
    if isinstance(value, torch.nn.Module):
        tensors = list(value.parameters())
    else:
        tensors = [each for group in value.param_groups for each in group["params"]]
    return [[] if torch.nn.parameter.is_lazy(each) else list(each.shape) for each in tensors]


def can_be_filled(value: object) -> bool:
    return _are_alike(value, value)


def _are_alike(live: Any, loaded: Any) -> bool:
    """Tells whether `live` can take the content of `loaded`."""
    if any(isinstance(live, kind) and isinstance(loaded, kind) for kind in (set, torch.Generator)):
        return True
    if type(live) is not type(loaded) or isinstance(live, type):
        return False
    if isinstance(live, np.ndarray | torch.Tensor):
        is_writable = torch.is_tensor(live) or live.flags.writeable
        return is_writable and (live.shape, live.dtype) == (loaded.shape, loaded.dtype)
    if isinstance(live, np.random.Generator):
        return type(live.bit_generator) is type(loaded.bit_generator)
    if type(live) in GENERATORS:
        return True
    if isinstance(live, torch.optim.Optimizer):
        return shapes_of(live) == shapes_of(loaded)
    if isinstance(live, dict | list | deque):
        return getattr(live, "maxlen", None) == getattr(loaded, "maxlen", None)
    is_plain = type(live).__new__ is object.__new__ and hasattr(live, "__dict__")
    return is_plain and tree.attributes(live).keys() == vars(live).keys()


def _is_same_function(live: Any, loaded: Any) -> bool:
    """Tells whether `live` can stay. A copy would be cut off from the script's variables."""
    if not isinstance(live, types.FunctionType) or live.__closure__ or live.__defaults__:
        return False
    if isinstance(loaded, ForeignFunction):
        if loaded.name != f"{live.__module__}.{live.__qualname__}" or loaded.variables:
            return False
        # A name tells one function of a script from the others, unless it is that of all lambdas.
        return live.__name__ != "<lambda>" or loaded.words == words_of(live)
    return isinstance(loaded, types.FunctionType) and live.__code__ == loaded.__code__
