from rllib_ckpt.rllib.ray_internals.versions import *  # noqa: F403 (forwards)
