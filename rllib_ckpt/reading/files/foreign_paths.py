from rllib_ckpt.reading.files.trusted import *  # noqa: F403 (forwards)
