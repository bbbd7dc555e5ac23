from rllib_ckpt.rllib.settings import *  # noqa: F403 (forwards)
