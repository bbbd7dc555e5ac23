from rllib_ckpt.serving.stacks.new_acting import *  # noqa: F403 (forwards)
