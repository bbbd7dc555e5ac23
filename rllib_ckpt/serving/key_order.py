from rllib_ckpt.serving.observations import *  # noqa: F403 (forwards)
