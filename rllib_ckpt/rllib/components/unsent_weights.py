"""For `exact_resume`: the weights with which a runner acts, where they are not the learned ones.

A restore sends the learned weights to every runner. In the saved run, a sync may have left a module
out, been due only later, or been ignored for its sequence number, as in RLlib's league.
"""

from rllib_ckpt import schema
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.ray_internals import pickling
from rllib_ckpt.rllib.ray_types import EnvRunner
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.stacks.base import Digests


def capture(runner: EnvRunner, learned: Digests, saved: schema.InFlight) -> None:
    unsent = {}
    for name, network in stack_of(runner).runners.networks(runner).items():
        if modules.differs(network, learned.get(name, {})):
            unsent[name] = dict(network.state_dict())
        elif weights := modules.unsent(network):
            unsent[name] = weights
    if unsent:
        saved["unsent"] = pickling.dumps(unsent)
    if learned and hasattr(runner, "_weights_seq_no"):
        saved["weights_seq_no"] = runner._weights_seq_no


def restore(runner: EnvRunner, saved: schema.InFlight) -> None:
    if "unsent" in saved:
        put(runner, pickling.loads(saved["unsent"]))
    if "weights_seq_no" in saved:
        runner._weights_seq_no = saved["weights_seq_no"]


def put(runner: EnvRunner, weights: dict[str, schema.Attributes]) -> None:
    for name, network in stack_of(runner).runners.networks(runner).items():
        if weights.get(name):
            network.load_state_dict(weights[name], strict=False)
