"""Finds NaN and Inf in a network's weights, at once or in the writer of a background save."""

import cmath
from typing import Protocol

import numpy as np
import torch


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
    if torch.nn.parameter.is_lazy(weight) or cmath.isfinite((data := weight.detach()).sum().item()):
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
