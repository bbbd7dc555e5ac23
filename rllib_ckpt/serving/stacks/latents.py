"""DreamerV3 samples its latent state even when it does not explore.

A graph that drew numbers could not be compared with anything, so an export takes them as an input.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rllib_ckpt.serving.exported import gumbel
from rllib_ckpt.state.origins import is_a
from rllib_ckpt.state.tree import preserved


def drawn_from(
    module: Any, noise: Callable[[Sequence[int]], Any] = gumbel
) -> contextlib.AbstractContextManager[None]:
    """Lets a DreamerV3 module sample by this Gumbel noise in the block. Others stay the same."""
    if not is_a(module, "DreamerV3RLModule"):
        return contextlib.nullcontext()
    layer = module.dreamer_model.world_model.posterior_representation_layer

    def forward(inputs: torch.Tensor, return_z_probs: bool = False) -> torch.Tensor:
        _, probs = type(layer).forward(layer, inputs, return_z_probs=True)
        chosen = (probs.log() + torch.as_tensor(noise(probs.shape)).to(probs)).argmax(-1, True)
        return (chosen == torch.arange(probs.shape[-1], device=probs.device)).to(probs)

    return preserved(layer, forward=forward)
