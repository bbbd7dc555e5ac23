"""Checkpoints refer to these two by their names here."""

from rllib_ckpt.rllib.sac_catalogs import JointCriticCatalog as JointCriticCatalog
from rllib_ckpt.rllib.sac_catalogs import JointEncoder as JointEncoder
