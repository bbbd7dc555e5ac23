from rllib_ckpt.serving.stacks.old_networks import *  # noqa: F403 (forwards)
