from rllib_ckpt.verification.check import *  # noqa: F403 (forwards)
