from rllib_ckpt.transfer.warm.stacks.old_starting import *  # noqa: F403 (forwards)
