from rllib_ckpt.reading.releases.stacks.old_layouts import *  # noqa: F403 (forwards)
