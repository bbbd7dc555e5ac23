from rllib_ckpt.reading.catalog.newest import *  # noqa: F403 (forwards)
