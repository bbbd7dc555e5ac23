from rllib_ckpt.rllib.layout import *  # noqa: F403 (forwards)
