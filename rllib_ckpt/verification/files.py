from rllib_ckpt.verification.on_disk import *  # noqa: F403 (forwards)
