from rllib_ckpt.serving.stacks.new_pipelines import *  # noqa: F403 (forwards)
