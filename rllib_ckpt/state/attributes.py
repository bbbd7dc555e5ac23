"""Named attributes of an object, taken into a state and put back."""

import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.state import log_folders, renaming
from rllib_ckpt.state.optimizers import load_optimizer, load_scaler, state_of_scaler
from rllib_ckpt.state.placement import placed_like
from rllib_ckpt.state.weights import check_weights, named_like

DECLARATION = "checkpoint_attributes"


def declared(obj: Any) -> list[str]:
    """The names that the object and its classes list in `checkpoint_attributes`."""
    return _listed(obj, DECLARATION)


def excluded(obj: Any) -> list[str]:
    return _listed(obj, "checkpoint_exclude")


def take(obj: Any, names: Iterable[str] | None = None) -> dict[str, Any]:
    """The values of `names`, by default the declared ones. They still alias `obj`."""
    taken = {}
    if names is None:
        names = declared(obj)
    for name in names:
        try:
            taken[name] = state_of(operator.attrgetter(name)(obj))
        except AttributeError as error:
            raise CheckpointError(
                f"{type(obj).__name__} is to save `{name}`, but has no such attribute. "
                f"Give it a first value when the object is built, or correct `{DECLARATION}`."
            ) from error
    return taken


def put(obj: Any, values: dict[str, Any], moved: bool = False) -> None:
    """If the run has `moved` to other devices, a tensor goes where the one that it replaces is."""
    given, kind = renaming.current(), type(obj).__name__
    kinds = [*(old for old, new in given.renamed.items() if new == kind), kind]
    log_folders.follow(values := dict(values))
    for name, saved in values.items():
        if given.is_fresh(name := given.new_name(name, *kinds), *kinds):
            continue
        path, _, last = name.rpartition(".")
        holder = operator.attrgetter(path)(obj) if path else obj
        live = getattr(holder, last, None)
        if (value := _merged(live, saved, name, moved)) is not live or not hasattr(holder, last):
            setattr(holder, last, value)


def state_of(value: Any) -> Any:
    if isinstance(value, torch.amp.GradScaler):
        return state_of_scaler(value)
    if has_state_dict(value):
        return value.state_dict()
    if type(value) is dict or isinstance(value, defaultdict):  # a factory is code, not state
        return {key: state_of(item) for key, item in list(value.items())}
    if type(value) is list:
        return [state_of(item) for item in value]
    if isinstance(value, set) and type(value).__module__.startswith("rllib_ckpt."):
        return set(value)  # a state opens without this package
    return value


def _merged(live: Any, saved: Any, name: str, moved: bool) -> Any:
    """`saved`, inside `live` wherever something else may refer to that."""
    if has_state_dict(live) and _is_placeholder(saved):  # from before the object was made
        return saved
    if isinstance(live, torch.optim.Optimizer):
        load_optimizer(live, saved, name)
    elif isinstance(live, torch.amp.GradScaler):
        load_scaler(live, saved)
    elif has_state_dict(live):
        if isinstance(live, torch.nn.Module):
            check_weights(live.state_dict(), saved, name)
            saved = (
                named_like(live.state_dict(), saved) if saved.keys() - live.state_dict() else saved
            )
        live.load_state_dict(saved)
    elif isinstance(live, dict) and type(saved) is dict:
        for key in [key for key in live if key not in saved]:
            del live[key]
        for key, item in saved.items():
            known = key in live or getattr(live, "default_factory", None)
            live[key] = _merged(live[key] if known else None, item, f"{name}/{key}", moved)
    elif type(live) is list and type(saved) is list:
        padded = live + [None] * (len(saved) - len(live))
        pairs = zip(padded, saved, strict=False)
        live[:] = [_merged(old, new, name, moved) for old, new in pairs]
    elif isinstance(live, set) and type(saved) is set:
        items = list(saved)  # `saved` may be `live`
        live.clear()
        live.update(items)
    elif torch.is_tensor(live) and torch.is_tensor(saved) and live.is_leaf and live.requires_grad:
        check_weights({name: live}, {name: saved}, name)
        live.data = saved.detach().to(live.device)  # an optimizer holds this very tensor
    else:
        return placed_like(saved, live) if moved else saved
    return live


def has_state_dict(value: Any) -> bool:
    # A dict that gives its items as attributes may raise a KeyError for any other name.
    holder = type(value) if isinstance(value, dict) else value
    methods = hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
    return methods and not isinstance(value, type)


def _is_placeholder(value: Any) -> bool:
    return value is None or (type(value) in (list, tuple) and not value)


def _listed(obj: Any, attribute: str) -> list[str]:
    names: list[str] = []
    for holder in (*reversed((obj if isinstance(obj, type) else type(obj)).__mro__), obj):
        listed = getattr(holder, "__dict__", {}).get(attribute, ())
        names += [listed] if isinstance(listed, str) else listed
    return list(dict.fromkeys(names))
