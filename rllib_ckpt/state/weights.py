"""A torch module's weights: checked strictly, loaded exactly."""

from typing import Any

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.state.convert import sharing_memory, unpack

_ADVICE = "Build it with the model settings and spaces that it was saved with."


def check_weights(
    expected: dict[str, Any], found: dict[str, Any], owner: str, advice: str = _ADVICE
) -> None:
    """Raise, naming the keys, unless `found` has the keys and shapes of `expected`."""
    problems = [f"{key} is missing" for key in expected if key not in found]
    problems += [f"{key} is not in the model" for key in found if key not in expected]
    for key, value in expected.items():
        if key in found and torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value):
            shape = list(np.shape(found[key]))
            if shape != list(value.shape):
                problems.append(f"{key} has shape {shape}, the model's is {list(value.shape)}")
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise CheckpointError(
            printable(
                f"The saved weights do not fit {owner}: {'; '.join(problems[:8])}{more}. {advice}"
            )
        )


def load_weights(module: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Whichever of the module's are given. `check_weights` is the strict part."""
    with sharing_memory():  # loading copies
        tensors = unpack(weights, {})
    live = module.state_dict()
    for key, value in tensors.items():
        if torch.is_tensor(live.get(key)) and not torch.is_tensor(value):
            tensors[key] = torch.tensor(value, dtype=live[key].dtype)  # stock's 0-d tensors
    module.load_state_dict(tensors, strict=False)


def damaged_by_stock(weights: dict[str, Any]) -> dict[str, Any]:
    """The entries that RLlib's own conversions change: all but float32 with a shape."""
    return {
        key: value
        for key, value in weights.items()
        if hasattr(value, "dtype") and not (str(value.dtype).endswith("float32") and value.ndim)
    }


def non_finite(module: Any) -> list[str]:
    """The parameters that hold NaN or Inf. Buffers may do so on purpose, as masks."""
    return [
        name
        for name, parameter in getattr(module, "named_parameters", list)()
        # A sum needs no memory, and is finite for nearly every healthy tensor.
        if not (data := parameter.detach()).sum().isfinite() and not data.isfinite().all()
    ]
