from rllib_ckpt.rllib.buffers.buffer_segments import *  # noqa: F403 (forwards)
