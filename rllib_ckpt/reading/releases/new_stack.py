from rllib_ckpt.reading.releases.stacks.new_layouts import *  # noqa: F403 (forwards)
