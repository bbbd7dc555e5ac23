from rllib_ckpt.rllib.buffers.buffer_restoring import *  # noqa: F403 (forwards)
