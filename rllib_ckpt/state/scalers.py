"""A GradScaler's state, between machines with and without CUDA.

Without CUDA a scaler turns itself off. It then has an empty state and ignores one that it is
given, and a scaler that is on refuses the empty one.
"""

from typing import Any

from torch.amp import GradScaler

_CARRIED = "_ckpt_carried"


def state_of_scaler(scaler: GradScaler) -> dict[str, Any]:
    return scaler.state_dict() or dict(getattr(scaler, _CARRIED, {}))


def load_scaler(scaler: GradScaler, saved: dict[str, Any]) -> None:
    """One that is off carries the state on to the next save."""
    if not scaler.is_enabled():
        setattr(scaler, _CARRIED, dict(saved))
    elif saved:
        scaler.load_state_dict(saved)
