from rllib_ckpt.verification.callback import *  # noqa: F403 (forwards)
