from rllib_ckpt.serving.policy import *  # noqa: F403 (forwards)
