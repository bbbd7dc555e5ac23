"""What RLlib's connectors do in numpy, as torch operations on a batch, so that they export."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.numpy import SMALL_NUMBER

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.serving.observations import choices, leaves
from rllib_ckpt.state.origins import origin


class NotExportable(CheckpointError):
    def __init__(self, what: str, *advice: str) -> None:
        super().__init__(
            f"{what} cannot be expressed in an exported graph, and without it the "
            "actions would be wrong. Serve this policy with load_policy, or export its weights "
            "as safetensors.",
            *advice,
        )


class Memory:
    """What a graph carries from one step to the next, in order of first use.

    Each piece is float32, has the batch as its first axis, and is zero when an episode starts.
    """

    def __init__(
        self, size: int, given: Sequence[torch.Tensor] | None = None, fed: dict | None = None
    ) -> None:
        """Starts an episode and notes the inputs, unless these are `given` and `fed`."""
        self.size = size
        self.inputs: dict[str, torch.Tensor] = {}
        self.outputs: dict[str, torch.Tensor] = {}
        self.fed: dict[str, torch.Tensor] = fed or {}  # the caller's inputs after the state
        self.scale_reward: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._given = None if given is None else list(given)

    def read(self, key: str, shape: Sequence[int]) -> torch.Tensor:
        if key not in self.inputs:
            zeros = self._given is None
            self.inputs[key] = torch.zeros(self.size, *shape) if zeros else self._given.pop(0)  # type: ignore[union-attr]
        return self.inputs[key]

    def write(self, key: str, value: torch.Tensor) -> None:
        self.outputs[key] = value.float()

    def push(self, key: str, value: torch.Tensor) -> None:
        """Shifts `value` into a history, if one was read under `key`."""
        if key in self.inputs:
            self.write(key, torch.cat([self.inputs[key][:, 1:], value[:, None].float()], 1))

    def window(self, key: str, length: int, newest: torch.Tensor) -> torch.Tensor:
        """Returns the last `length` values on axis 1, ending with `newest`. Follow with `push`."""
        if length == 1:
            return newest[:, None]
        past = self.read(key, (length - 1, *newest.shape[1:]))
        return torch.cat([past.to(newest.dtype), newest[:, None]], 1)

    def started(self) -> torch.Tensor:
        """Returns a column that is 0 at an episode's first step, and then 1."""
        self.write("started", torch.ones_like(started := self.read("started", (1,))))
        return started

    def reward(self) -> torch.Tensor:
        """Returns the reward that came with the observation."""
        reward = self.fed.setdefault("reward", torch.zeros(self.size))
        return self.scale_reward(reward) if self.scale_reward else reward

    def noise(self, shape: Sequence[int]) -> torch.Tensor:
        return self.fed.setdefault("noise", torch.zeros(shape))


def computing(connectors: list[Any], plumbing: Collection[str]) -> list[tuple[str | None, Any]]:
    """Returns the connectors that compute something, each with its name if it is RLlib's own.

    `plumbing` names those that only carry data between episodes, batches, numpy and torch.
    """
    named = [(type(c).__name__ if origin(type(c)) == "ray" else None, c) for c in connectors]
    return [(name, connector) for name, connector in named if name not in plumbing]


def unknown(connector: Any) -> NotExportable:
    return NotExportable(f"The connector {type(connector).__name__}")


def one_hot(x: torch.Tensor, space: spaces.Discrete | spaces.MultiDiscrete) -> torch.Tensor:
    sizes = choices(space)
    columns = x.reshape(x.shape[0], len(sizes))
    parts = [columns[:, i, None] == torch.arange(int(n)) for i, n in enumerate(sizes)]
    return torch.cat([part.float() for part in parts], 1)


def flat(x: torch.Tensor, space: Space | None = None) -> torch.Tensor:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return one_hot(x, space)
    return x.reshape(x.shape[0], int(np.prod(x.shape[1:]))).float()


def normalize(obs: Any, filter: Any) -> Any:
    """Applies a frozen `ray.rllib.utils.filter.MeanStdFilter`."""

    def one(x: torch.Tensor, stats: Any, shape: Any) -> torch.Tensor:
        if shape is None:
            return x
        y = x.double()
        y = centred(y, stats.mean) if filter.demean else y
        y = y / torch.tensor(stats.std + SMALL_NUMBER).double() if filter.destd else y
        return (y.clamp(-filter.clip, filter.clip) if filter.clip else y).to(x.dtype)

    return tree.map_structure_up_to(obs, one, obs, filter.running_stats, filter.shape)


def centred(x: torch.Tensor, mean: np.ndarray) -> torch.Tensor:
    """Subtracts in two parts, which keeps float64's accuracy when the graph is made float32.

    A feature that has hardly varied is then divided by nearly zero.
    """
    coarse = np.asarray(mean, np.float32).astype(mean.dtype)
    return x - torch.tensor(coarse) - torch.tensor(mean - coarse)


def unsquash(actions: Any, space: Space) -> Any:
    def one(a: torch.Tensor, s: Space) -> torch.Tensor:
        if not (isinstance(s, spaces.Box) and s.is_bounded()):
            return a
        low, high = torch.tensor(s.low), torch.tensor(s.high)
        if s.dtype in (np.float32, np.float64):
            return _clip(low + (a + 1.0) * (high - low) / 2.0, s)
        return low + a if np.issubdtype(s.dtype, np.integer) else a

    return tree.map_structure(one, actions, leaves(space))


def clip(actions: Any, space: Space) -> Any:
    return tree.map_structure(_clip, actions, leaves(space))


def _clip(a: torch.Tensor, space: Space) -> torch.Tensor:
    if not isinstance(space, spaces.Box):
        return a
    return torch.minimum(torch.maximum(a, torch.tensor(space.low)), torch.tensor(space.high))


def as_input(x: torch.Tensor) -> torch.Tensor:
    """Turns float64 into float32, as RLlib does for its networks."""
    return x.float() if x.dtype == torch.float64 else x
