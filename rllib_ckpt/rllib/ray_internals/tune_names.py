from rllib_ckpt.rllib.ray_internals.compat import *  # noqa: F403 (forwards)
