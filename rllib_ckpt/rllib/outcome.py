from rllib_ckpt.rllib.checkpointer import *  # noqa: F403 (forwards)
