"""All in which serving differs between RLlib's two API stacks.

Each has a row of `Serving`. `new_acting.py` and `old_acting.py` have the actors, and
`new_networks.py` and `old_networks.py` what `Networks` lists.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ray_types import Algorithm, StateDict
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.serving.actor import Actor
from rllib_ckpt.serving.saved_networks import Oversized, is_users
from rllib_ckpt.serving.stacks import new_acting, new_networks, old_acting, old_networks
from rllib_ckpt.state.devices import Device
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.location import Location


class Networks(Protocol):
    """A network is an RLModule on the new stack, and a Policy on the old."""

    def configure(self, checkpoint: Checkpoint, given: dict[str, Any]) -> None:
        """Makes the caller's settings count for the networks that will be rebuilt."""

    def rebuild(self, checkpoint: Checkpoint, policy_id: str, /, to_act: bool = False) -> Any:
        """Does the work of `rebuild_network`."""

    def torch_network(self, built: Any, /) -> Any:
        """Returns the part of a rebuilt network that has its weights."""

    def prove(self, checkpoint: Checkpoint, policy_id: str, /, acting: Any = None) -> None:
        """Raises a `ProbeError` unless the network gives the outputs that were saved.

        `acting` is the one that was built to act, if the caller has it.
        """

    def write(self, algorithm: Algorithm, sink: Sink, state: StateDict) -> None:
        """Writes the state of an enabled Algorithm, with all of its networks."""

    def write_stock(self, algorithm: Algorithm, target: Location) -> None:
        """Writes a checkpoint of a stock Algorithm with all its networks, and changes nothing."""


class Serving(NamedTuple):
    actor: Callable[[Checkpoint, str, Hashable, Device, bool], Actor]  # see `policy.build_actor`
    networks: Networks
    model_setting: str  # the attribute of a config that describes the network
    connector_settings: tuple[str, ...] = ()  # those that make its pipelines
    unbuildable: tuple[str, ...] = ()  # algorithms whose replay buffer stock RLlib fails to build
    wraps_atari: bool = False  # whether its runners do, unasked


_CONNECTORS = ("_env_to_module_connector", "_module_to_env_connector")
_STACKS = {
    "new": Serving(new_acting.ModuleActor, new_networks, "_model_config", _CONNECTORS),
    "old": Serving(
        old_acting.PolicyActor, old_networks, "model", unbuildable=("DQN",), wraps_atari=True
    ),
}


def serving_of(source: Checkpoint | Algorithm) -> Serving:
    return _STACKS[source.stack if isinstance(source, Checkpoint) else stack_of(source).NAME]


def rebuild_network(checkpoint: Checkpoint, policy_id: str, to_act: bool = False) -> Any:
    """Returns a checkpoint's RLModule or Policy, on the CPU and with its weights.

    Args:
        to_act: Leave out what only training needs: the critic of RLlib's own modules, and the
            optimizers of its policies.

    Raises:
        NeedsTrust: It is made of the user's own code, and was not read as trusted.
        Misfit: The weights are not those of the network that its settings describe.
    """
    return serving_of(checkpoint).networks.rebuild(checkpoint, policy_id, to_act)


def refuse_oversized(checkpoint: Checkpoint) -> None:
    """Raises `Oversized` before a caller has RLlib build the networks, with no limit."""
    for key in checkpoint.modules:
        try:
            if not is_users(checkpoint, key):
                rebuild_network(checkpoint, key, to_act=True)
        except Oversized:
            raise
        except CheckpointError:  # what cannot be served may still train
            continue
