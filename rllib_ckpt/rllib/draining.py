from rllib_ckpt.rllib.remote import *  # noqa: F403 (forwards)
