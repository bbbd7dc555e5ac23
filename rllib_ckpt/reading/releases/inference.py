from rllib_ckpt.reading.releases.stacks.old_inference import *  # noqa: F403 (forwards)
