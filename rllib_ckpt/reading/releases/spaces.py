from rllib_ckpt.reading.releases.view import *  # noqa: F403 (forwards)
