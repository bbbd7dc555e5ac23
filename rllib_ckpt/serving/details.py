from rllib_ckpt.serving.actor import *  # noqa: F403 (forwards)
