from rllib_ckpt.serving.opening import *  # noqa: F403 (forwards)
