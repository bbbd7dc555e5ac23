"""Telling the new stack's SAC critic of earlier releases."""

from rllib_ckpt.reading.view import Module
from rllib_ckpt.rllib.sac_catalogs import IS_SPLIT_TODAY

# Checkpoints refer to these two by their names here.
from rllib_ckpt.rllib.sac_catalogs import JointCriticCatalog as JointCriticCatalog
from rllib_ckpt.rllib.sac_catalogs import JointEncoder as JointEncoder


def has_joint_critic(module: Module) -> bool:
    is_continuous = hasattr(module.action_space, "low")
    return IS_SPLIT_TODAY and is_continuous and "qf_encoder.net.mlp.0.weight" in module.weights
