from rllib_ckpt.storage.files import *  # noqa: F403 (forwards)
