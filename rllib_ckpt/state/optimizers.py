"""Loading the state of an optimizer or a GradScaler so that every leaf is what was saved."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp import GradScaler

from rllib_ckpt.errors import CheckpointError, logger, printable
from rllib_ckpt.schema import OptimizerStart
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import children

_NUMBERS = (int, float, torch.Tensor)
# These follow from the device. torch decides by the saved ones where `step` goes.
_MODES = ("fused", "capturable")
_CARRIED = "_ckpt_carried"


def start_of(optimizer: torch.optim.Optimizer) -> OptimizerStart:
    """A new optimizer's class and plain hyperparameters, which are the user's settings."""

    def plain(value: Any) -> Any:
        if torch.is_tensor(value) and value.numel() == 1:
            return value.item()
        numbers = isinstance(value, tuple) and all(isinstance(v, int | float) for v in value)
        return value if numbers or isinstance(value, int | float) else None

    groups = [{k: plain(v) for k, v in group.items()} for group in optimizer.param_groups]
    return {"class": type(optimizer).__name__, "groups": groups}


def restore_optimizer(
    optimizer: torch.optim.Optimizer,
    saved: dict[str, Any],
    name: str,
    then: OptimizerStart | None,
    now: OptimizerStart | None,
) -> None:
    """Load `saved`, but for the settings in which this optimizer's start differs from its start."""
    if then and now and then["class"] != now["class"]:
        logger.warning(
            "Optimizer %s was %s and is now %s: its state is not restored.",
            *map(printable, (name, then["class"], now["class"])),
        )
        return
    load_optimizer(optimizer, saved, name)
    starts = (then["groups"], now["groups"]) if then and now else ([], [])
    for group, old, new in zip(optimizer.param_groups, *starts, strict=False):
        for key, value in new.items():
            if value is not None and compare(old.get(key, value), value):
                set_hyperparameter(group, key, value)


def rebase(
    schedulers: list[Any],
    optimizer: torch.optim.Optimizer,
    then: OptimizerStart,
    now: OptimizerStart,
) -> None:
    """Restored schedulers go on from a changed lr. One such as `CyclicLR` may have its own base."""
    starts = zip(optimizer.param_groups, then["groups"], now["groups"], strict=False)
    for position, (group, old, new) in enumerate(starts):
        for scheduler in (each for each in schedulers if hasattr(each, "base_lrs")):
            if scheduler.base_lrs[position] == old.get("lr") != new.get("lr"):
                scheduler.base_lrs[position] = group.get("initial_lr", group["lr"])


def set_hyperparameter(group: dict[str, Any], key: str, value: Any) -> None:
    group[key] = value
    if key == "lr" and "initial_lr" in group:  # which torch's schedulers start from
        group["initial_lr"] = value


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any], name: str) -> None:
    """`load_state_dict`, without its damage. `saved` becomes the optimizer's own.

    torch casts state to the parameter's dtype, garbles strings and rebuilds containers. So it is
    given the simple leaves only, and all are written back afterwards, through `state_dict()`,
    whose dict for each parameter is the live one. `fused` and `capturable` stay as they are.
    """
    for group, live in zip(saved.get("param_groups", ()), optimizer.param_groups, strict=False):
        if isinstance(group, dict):
            group.update({m: live[m] for m in _MODES if m in live})
    exact = []
    for block in blocks(saved):
        exact.append({index: dict(entry) for index, entry in _entries(block)})
        for _, entry in _entries(block):
            for key, value in entry.items():
                if key == "step" and torch.is_tensor(value):
                    entry[key] = value.cpu()  # torch moves it back if the optimizer wants that
                elif not _is_simple(value):
                    entry[key] = None
    try:
        optimizer.load_state_dict(saved)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"The saved state of optimizer {name} does not fit {type(optimizer).__name__}: "
            f"{error!r}. Build the optimizer as it was when saved."
        ) from error
    for entries, block in zip(exact, blocks(optimizer.state_dict()), strict=False):
        for index, live in _entries(block):
            for key, value in entries.get(index, {}).items():
                if torch.is_tensor(value) and torch.is_tensor(live.get(key)):
                    live[key] = value.to(live[key].device)
                elif not torch.is_tensor(live.get(key)):  # else torch upgraded an old `step`
                    live[key] = value


def retype(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Give a state from stock RLlib, in place, the types that it lost.

    Stock stores 0-d tensors as numbers and narrows dtypes. One step of a copy of the optimizer
    shows what they were.
    """
    for block, model in zip(blocks(saved), blocks(_after_one_step(optimizer)), strict=False):
        pairs = list(zip(block["param_groups"], model["param_groups"], strict=False))
        pairs += [(e, model["state"].get(index, {})) for index, e in _entries(block)]
        for entry, like in pairs:
            for key in entry.keys() & like.keys():
                if torch.is_tensor(like[key]) and isinstance(entry[key], _NUMBERS):
                    entry[key] = torch.as_tensor(entry[key], dtype=like[key].dtype)
                elif type(like[key]) in (int, float) and torch.is_tensor(entry[key]):
                    entry[key] = entry[key].item() if entry[key].ndim == 0 else entry[key]


def _after_one_step(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    try:
        trial = object.__new__(type(optimizer))
        # A scheduler replaces `step` with one that is bound to the original.
        fields = {key: value for key, value in vars(optimizer).items() if key != "step"}
        vars(trial).update(copy.deepcopy(fields, {id(optimizer): trial}))
        for group in trial.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        with rngs_preserved():
            trial.step()
        return trial.state_dict()
    except Exception:  # it needs a closure or a mode: its present state is the best guide
        return optimizer.state_dict()


def blocks(node: Any) -> Iterator[dict[str, Any]]:
    """Each torch-style state dict in `node`. Wrappers such as Lookahead nest theirs."""
    has_state = isinstance(node, dict) and isinstance(node.get("state"), dict)
    if is_block := has_state and "param_groups" in node:
        yield node
    for key, child in children(node) or ():
        if not (is_block and key in ("state", "param_groups")):
            yield from blocks(child)


def _entries(block: dict[str, Any]) -> list[tuple[Any, dict[Any, Any]]]:
    """The state of each parameter. torch leaves the other keys of `state` alone."""
    indices = {index for group in block["param_groups"] for index in group["params"]}
    return [(i, e) for i, e in block["state"].items() if i in indices and isinstance(e, dict)]


def _is_simple(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(_is_simple(child) for _, child in children(value) or ())
    return value is None or isinstance(value, _NUMBERS)


def state_of_scaler(scaler: GradScaler) -> dict[str, Any]:
    return scaler.state_dict() or dict(getattr(scaler, _CARRIED, {}))


def load_scaler(scaler: GradScaler, saved: dict[str, Any]) -> None:
    """Without CUDA a scaler is off: it has an empty state and ignores any other, while one that is
    on refuses the empty one. So one that is off carries the state on to the next save."""
    if not scaler.is_enabled():
        setattr(scaler, _CARRIED, dict(saved))
    elif saved:
        scaler.load_state_dict(saved)
