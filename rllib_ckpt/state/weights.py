"""Checks a torch module's weights, for their fit and for NaN, and loads them exactly."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError, Misfit, printable, shortened
from rllib_ckpt.state.convert import sharing_memory, unpack
from rllib_ckpt.state.findings import first_few

ADVICE = "Build it with the model settings and spaces that it was saved with."
_COMPILED = "_orig_mod"


class Leftovers(NamedTuple):
    """Names what a load of some weights did not match."""

    untouched: tuple[str, ...]
    unused: tuple[str, ...]

    def message(self, owner: str) -> str:
        return printable(
            f"Loaded a part of {owner}. Left untouched: {some_names(self.untouched)}. "
            f"Given and unused: {some_names(self.unused)}."
        )


def plain_name(name: str) -> str:
    """Returns `name` without the level that `torch.compile` adds around a network or a layer."""
    if not isinstance(name, str) or _COMPILED not in name:
        return name
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def named_like(live: Iterable[str], weights: dict[str, Any]) -> dict[str, Any]:
    """Returns `weights` under the `live` names, whichever of the two networks was compiled."""
    keys = {plain_name(key): key for key in live}
    named = {keys.get(plain_name(key), key): value for key, value in weights.items()}
    return weights if named.keys() == weights.keys() else named


def misfit(saved: Any, live: Any) -> str:
    """Says why a live weight cannot take the saved value, or nothing if it can."""
    if not is_sized(live) or (then := tuple(np.shape(saved))) == live.shape:
        return ""
    return f"has shape {list(then)}, the model's is {list(live.shape)}"


def check_weights(
    expected: dict[str, Any], found: dict[str, Any], owner: str, advice: str = ADVICE
) -> None:
    """Raises, naming the keys, unless `found` has the keys and shapes of `expected`."""
    found = named_like(expected, found)
    problems = [f"{key} is missing" for key in expected if key not in found]
    problems += [f"{key} is not in the model" for key in found if key not in expected]
    for key, value in expected.items():
        if key in found and (problem := misfit(found[key], value)):
            problems.append(f"{key} {problem}")
    if problems:
        listing = "; ".join(first_few(problems))
        raise Misfit(f"The saved weights do not fit {owner}: {listing}. {advice}")


def check_some_weights(
    expected: dict[str, Any], found: dict[str, Any], owner: str, may_rename: bool = False
) -> Leftovers:
    """Checks a part of a network's weights. Raises if a shape is wrong, or if no key matches.

    Also if a weight has no place while one of its shape gets no value, unless the loader
    `may_rename`: that is a layer under another name, which would stay as it is.
    """
    found = named_like(expected, found)
    shared = [key for key in found if key in expected]
    if not shared:
        raise CheckpointError(
            f"None of the given weights is in {owner}. Given: {some_names(list(found))}. It has: "
            f"{some_names(list(expected))}. Rename the keys, or build it with the same layers."
        )
    check_weights({k: expected[k] for k in shared}, {k: found[k] for k in shared}, owner)
    untouched = tuple(key for key in expected if key not in found)
    unused = tuple(key for key in found if key not in expected)
    waiting = {_shape(expected[key]): key for key in reversed(untouched)}
    for key in () if may_rename else unused:
        if (shape := _shape(found[key])) is not None and shape in waiting:
            raise Misfit(
                f"The given weights do not fit {owner}: it has no {key}, and its {waiting[shape]} "
                f"of the same shape gets no value. Unused: {some_names(unused)}. Rename these keys "
                "or leave them out, as `rllib_ckpt.warm_start` does with `rename=` and `only=`."
            )
    return Leftovers(untouched, unused)


def check_some_ids(expected: Collection[str], found: Collection[str], kind: str) -> Leftovers:
    """Checks the ids of some modules or policies. Raises if one looks like another, misnamed."""
    untouched = [each for each in expected if each not in found]
    unused = tuple(each for each in found if each not in expected)
    if unused and untouched:
        raise Misfit(
            f"This run has no {kind} {some_names(unused)}, and no weights are given for its "
            f"{some_names(untouched)}. Rename that id or leave it out. `restore_from_path` takes "
            f"one {kind} as `component=`, and `rllib_ckpt.warm_start` maps ids with `modules=`."
        )
    return Leftovers((), unused)


def is_sized(value: Any) -> bool:
    """Tells whether it is a tensor that has its shape. A lazy one takes any."""
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, np.ndarray) or is_sized(value) else None


def some_names(keys: Sequence[Any]) -> str:
    more = f" and {len(keys) - 6} more" if len(keys) > 6 else ""
    return ", ".join(shortened(key, 80) for key in keys[:6]) + more if keys else "none"


def load_weights(module: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Loads whichever of the module's weights are given. `check_weights` is the strict part."""
    live = module.state_dict()
    with sharing_memory():  # loading copies
        tensors = unpack(named_like(live, weights), {})
    for key, value in tensors.items():
        if torch.is_tensor(live.get(key)) and not torch.is_tensor(value):
            tensors[key] = torch.tensor(value, dtype=live[key].dtype)  # stock's 0-d tensors
    module.load_state_dict(tensors, strict=False)


def damaged_by_stock(weights: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries that RLlib's own conversions change: all but float32 with a shape."""
    return {
        key: value
        for key, value in weights.items()
        if hasattr(value, "dtype") and not (str(value.dtype).endswith("float32") and value.ndim)
    }


def note_placeholders(network: object) -> None:
    """Notes at the build which fixed parameters start as NaN, as two of DreamerV3's do."""
    if isinstance(network, torch.nn.Module):
        fixed = [(name, p) for name, p in network.named_parameters() if not p.requires_grad]
        vars(network)["_ckpt_placeholders"] = [name for name, p in fixed if is_non_finite(p, False)]


def _judged_weights(network: object) -> dict[str, torch.nn.Parameter]:
    """Returns the weights in which NaN is damage.

    After a build that we did not see, any fixed one may be a placeholder.
    """
    if not isinstance(network, torch.nn.Module):
        return {}
    placeholders = vars(network).get("_ckpt_placeholders")
    return {
        name: each
        for name, each in network.named_parameters()
        if each.requires_grad or (placeholders is not None and name not in placeholders)
    }


def non_finite(network: object) -> list[str]:
    weights = _judged_weights(network).items()
    return [name for name, each in weights if is_non_finite(each, each.requires_grad)]


def is_non_finite(weight: torch.Tensor, trains: bool) -> bool:
    """Tells whether it holds NaN, or trains and holds Inf. A mask may do so on purpose."""
    # A sum needs no memory, and is finite for nearly every healthy tensor.
    if torch.nn.parameter.is_lazy(weight) or (data := weight.detach()).sum().isfinite():
        return False
    return bool(data.isnan().any() or (trains and data.isinf().any()))


class _Sink(Protocol):
    def copy_of(self, address: int, length: int) -> np.ndarray | None: ...


class LaterSearch:
    """Searches for NaN and Inf in a background save's writer, on the weights that were copied."""

    def __init__(self) -> None:
        self._live: dict[str, torch.nn.Parameter] = {}
        self._suspects: list[tuple[str, torch.Tensor, bool]] = []  # each with whether it trains

    def add(self, name: str, network: object) -> None:
        self._live |= {f"{name}/{key}": each for key, each in _judged_weights(network).items()}

    def let_go(self, sink: _Sink) -> None:
        """Takes the copies before training goes on. A small or GPU weight is searched at once."""
        for name, weight in self._live.items():
            is_plain = type(weight) is torch.nn.Parameter and weight.layout == torch.strided
            is_block = is_plain and weight.is_cpu and weight.is_contiguous()
            data = sink.copy_of(weight.data_ptr(), weight.nbytes) if is_block else None
            if data is not None:
                copy = torch.frombuffer(data, dtype=weight.dtype)
                self._suspects.append((name, copy, weight.requires_grad))
            elif is_non_finite(weight, weight.requires_grad):
                self._suspects.append((name, weight.detach().cpu().clone(), weight.requires_grad))
        self._live = {}

    def non_finite(self) -> list[str]:
        return [name for name, copy, trains in self._suspects if is_non_finite(copy, trains)]
