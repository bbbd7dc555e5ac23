"""What `load_policy` and an export need of a policy, on either API stack.

The details of an action have the same names on both. They are computed in torch on a batch, so
that an export traces the code that `act` runs.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
import tree
from gymnasium import Space, spaces

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.observations import choices, leaves
from rllib_ckpt.state.compare import digest_of, digest_of_object
from rllib_ckpt.state.origins import origin

PROBABILITIES, DISTRIBUTION_INPUTS = "probabilities", "distribution_inputs"
VALUE, Q_VALUES = "value", "q_values"

Tensors = dict[str, torch.Tensor]
Details = dict[str, np.ndarray]  # each with one row per episode

# Their networks can have a value head, which no loss reaches.
_WITHOUT_CRITIC = ("BC", "PG", "SimpleQ")
# The setting that turns the value loss off when it is 0 or False, by algorithm.
_CRITIC_SWITCHES = {
    "PPO": ("use_critic", "vf_loss_coeff"),
    "A2C": ("use_critic", "vf_loss_coeff"),
    "A3C": ("use_critic", "vf_loss_coeff"),
    "APPO": ("vf_loss_coeff",),
    "IMPALA": ("vf_loss_coeff",),
    "MARWIL": ("beta", "vf_coeff"),
}


class Stepper(Protocol):
    """What a `Policy` acts with, in one episode per row."""

    observation_space: Space  # the env's
    action_space: Space
    takes_reward: bool  # whether an action depends on the last reward
    remembers: bool  # whether an action can depend on earlier steps
    has_users_code: bool  # in its network or its connectors
    acts_by_row: bool  # whether its rows are known to share nothing but the global generators
    digest: str  # tells its episodes from those of another

    def step(
        self,
        observations: list[Any],
        rewards: list[float],
        explore: bool,
        details: bool = False,
        infos: list[Any] | None = None,
    ) -> tuple[list[Any], Details]:
        """Returns each row's action for the env, and the details if they are asked for.

        The first reward of an episode is not used.
        """

    def reset(self, row: int) -> None:
        """Forgets the row's episode."""

    def get_episode(self, row: int) -> Any:
        """Returns what it remembers of a row that is under way, as arrays in containers."""

    def set_episodes(self, saved: dict[int, Any]) -> None:
        """Takes those by row in place of all its own. If it raises, nothing has changed."""


class Actor(Stepper, Protocol):
    """Plays a network between RLlib's connectors."""

    agent_id: Any  # whose filter it has, where the agents have their own
    network: Any  # whose weights an export holds
    acting: Any  # the RLModule or Policy that chooses the actions
    is_scripted: bool  # whether it has no torch network

    def trace(self, obs: Any, memory: ops.Memory, details: bool) -> tuple[Any, Tensors]:
        """Does a deterministic `step` on a batch, in torch alone, for an export."""

    def critic(self) -> Any:
        """Returns the network that gives the details, if that may be another than `network`."""


class NoInfo(dict[Any, Any]):
    """Stands for a missing `info`. An empty one would let a connector go on without it."""

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: object, default: object = None) -> Any:
        raise UsageError(
            f"This policy reads {key!r} from the env's info. Pass the one that came with the "
            "observation as info=..., which may be empty."
        )

    get = __contains__ = __getitem__


class OwnState:
    """Tells whether the user's connectors keep something of their own, outside the episodes."""

    def __init__(self, connectors: list[Any]) -> None:
        self._connectors = [each for each in connectors if origin(type(each)) != "ray"]
        self._built = self._digests()

    def refuse(self) -> None:
        for _, kind, name, _ in self._digests() - self._built:
            raise UsageError(
                f"The connector {kind} changes its own `{name}` as it acts, which is in no "
                "episode's state. Keep that in the episode's custom_data, or pickle the policy."
            )

    def _digests(self) -> set[tuple[int, str, str, bytes]]:
        found = set()
        for at, each in enumerate(self._connectors):
            for name, value in scopes.own_values(each).items():
                with contextlib.suppress(Exception):  # code or a handle, which is no such state
                    found.add((at, type(each).__name__, name, digest_of_object(value, None, True)))
        return found


def digest_of_weights(network: Any) -> str:
    weights = network.state_dict().values() if isinstance(network, torch.nn.Module) else ()
    return digest_of(*filter(torch.is_tensor, weights)).hex()


def as_arrays(details: Tensors) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in details.items()}


def trains_value(algorithm: str | None, config: dict[str, Any]) -> bool:
    switches = _CRITIC_SWITCHES.get(algorithm or "", ())
    return algorithm not in _WITHOUT_CRITIC and all(config.get(key, 1) != 0 for key in switches)


def is_stock_distribution(distribution: Any) -> bool:
    """Tells whether it is RLlib's, which binds arguments with a partial or with a subclass."""
    cls: Any = distribution.func if isinstance(distribution, functools.partial) else distribution
    return all(origin(base) in ("ray", "python") for base in cls.__mro__)


def probabilities(
    logits: torch.Tensor, space: Space, users_distribution: Callable[[torch.Tensor], Any] | None
) -> Tensors:
    """Returns those of each discrete choice, side by side like the logits. Others have none."""
    if users_distribution and isinstance(space, spaces.Discrete):
        distribution = users_distribution(logits.clone())
        first = torch.zeros_like(logits[:, 0], dtype=torch.long)
        logps = [distribution.logp(first + action) for action in range(int(space.n))]
        return {PROBABILITIES: torch.stack(logps, 1).exp()}
    parts = tree.flatten(leaves(space))
    is_discrete = all(isinstance(part, spaces.Discrete | spaces.MultiDiscrete) for part in parts)
    if users_distribution or not is_discrete:
        return {}
    sizes = [int(size) for part in parts for size in choices(part)]
    if sum(sizes) != logits.shape[-1]:
        return {}
    return {PROBABILITIES: torch.cat([part.softmax(-1) for part in logits.split(sizes, -1)], -1)}
