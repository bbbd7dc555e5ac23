from rllib_ckpt.reading.files.unpickler import *  # noqa: F403 (forwards)
