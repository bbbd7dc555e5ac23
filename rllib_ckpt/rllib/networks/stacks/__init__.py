"""What differs between the two API stacks in how a network is run, and who trains it."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from rllib_ckpt.rllib.networks.stacks import new_probing, old_probing
from rllib_ckpt.rllib.ray_types import Policy


class NetworkStack(Protocol):
    """A `network` is an RLModule or a ModelV2, and an `owner` is a Learner or a Policy."""

    def heads(self, network: Any) -> dict[str, Callable[[Any], Any]]:
        """Returns the calls that give its outputs, in order. All but the first may fail."""

    def inputs_from_batch(self, network: Any, columns: dict[str, Any]) -> dict[str, Any]:
        """Returns inputs for `heads`, from the first rows of a train batch."""

    def inputs_from_spaces(self, network: Any, sample: Callable[[Any], Any]) -> dict[str, Any]:
        """Returns inputs for `heads`, from the rows that `sample` draws from a space."""

    def networks(self, owner: Any) -> dict[str, Any]:
        """Returns the networks that RLlib has built for it."""

    def optimizers(self, owner: Any) -> dict[str, torch.optim.Optimizer]:
        """Returns the optimizers that RLlib steps."""

    def needs_cleared_gradients(self, owner: Any) -> bool:
        """Tells whether a restore has to bring back even those that the next update clears."""


def stack_for(obj: object) -> NetworkStack:
    """Takes a network or an owner. A compiled network has another class, and the same methods."""
    is_model = isinstance(obj, torch.nn.Module) and not hasattr(obj, "forward_inference")
    return old_probing if is_model or isinstance(obj, Policy) else new_probing
