"""A background save's search for NaN and Inf, which its writer does on the copied weights."""

import torch

from rllib_ckpt.state.weights import is_non_finite, judged_weights
from rllib_ckpt.storage.files import MemorySink


class LaterSearch:
    def __init__(self) -> None:
        self._live: dict[str, torch.nn.Parameter] = {}
        self._suspects: list[tuple[str, torch.Tensor, bool]] = []  # each with whether it trains

    def add(self, name: str, network: object) -> None:
        self._live |= {f"{name}/{key}": each for key, each in judged_weights(network).items()}

    def let_go(self, sink: MemorySink) -> None:
        """Before training goes on. A weight that is small or on a GPU is searched at once."""
        for name, weight in self._live.items():
            copy = _copy_in(sink, weight)
            if copy is not None:
                self._suspects.append((name, copy, weight.requires_grad))
            elif is_non_finite(weight, weight.requires_grad):
                self._suspects.append((name, weight.detach().cpu().clone(), weight.requires_grad))
        self._live = {}

    def non_finite(self) -> list[str]:
        return [name for name, copy, trains in self._suspects if is_non_finite(copy, trains)]


def _copy_in(sink: MemorySink, weight: torch.nn.Parameter) -> torch.Tensor | None:
    is_plain = type(weight) is torch.nn.Parameter and weight.layout == torch.strided
    if not (is_plain and weight.is_cpu and weight.is_contiguous()):
        return None
    data = sink.copy_of(weight.data_ptr(), weight.nbytes)
    return None if data is None else torch.frombuffer(data, dtype=weight.dtype)
