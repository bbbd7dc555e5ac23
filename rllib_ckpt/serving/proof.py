"""Replaying a checkpoint's probe on a rebuilt network, as a restore does on the live one."""

from typing import Any

from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.networks import probe
from rllib_ckpt.serving.classes import real
from rllib_ckpt.serving.networks import rebuild_network, restore_module
from rllib_ckpt.storage.names import CONSTRUCTOR, LEARNER

_ADVICE = (
    "If the change is intended, pass config={'accept_changed_outputs': True} "
    "(--config accept_changed_outputs=true on the command line)."
)


def own_multi_module(checkpoint: Checkpoint) -> MultiRLModule | None:
    """The user's, whole and proven, as it may pass one module's output to another."""
    saved = checkpoint.folder.need(CONSTRUCTOR, f"{LEARNER}/rl_module")
    if (cls := real(saved["class"], "MultiRLModule class", checkpoint)) is MultiRLModule:
        return None
    args, kwargs = real(saved["ctor_args_and_kwargs"], "MultiRLModule's setting", checkpoint)
    network = cls(*args, **kwargs)
    for key in checkpoint.modules:
        restore_module(checkpoint, key, network[key])
    for key in checkpoint.modules:
        prove(checkpoint, key, network[key])
    return network


def proven_module(checkpoint: Checkpoint, module_id: str) -> Any:
    module = rebuild_network(checkpoint, module_id, to_act=True)
    prove(checkpoint, module_id, module)
    return module


def prove(checkpoint: Checkpoint, policy_id: str, acting: Any = None) -> None:
    """Raise a `ProbeError` unless the RLModule or Policy gives the outputs that were saved.

    `acting` is the one that was built to act, if the caller has it. Stock saves no probe.
    """
    recorded = checkpoint.extras["probes"].get(policy_id) if checkpoint.extras else None
    if not recorded or checkpoint.config.get("accept_changed_outputs") is True:
        return
    if acting is None:
        acting = rebuild_network(checkpoint, policy_id, to_act=True)
    if checkpoint.stack == "old":
        differences = probe.replay(acting.model, recorded, policy_id)
    elif differences := probe.replay(acting, recorded, policy_id, partly=acting.inference_only):
        # It has a runner's attributes, and the probe is of the Learner's.
        try:
            learning = rebuild_network(checkpoint, policy_id)
        except CheckpointError as error:
            raise probe.ProbeError(differences, _ADVICE) from error
        differences = probe.replay(learning, recorded, policy_id)
    if differences:
        raise probe.ProbeError(differences, _ADVICE)
