from rllib_ckpt.storage.remembered import *  # noqa: F403 (forwards)
from rllib_ckpt.storage.remembered import stamp_of as of  # noqa: F401 (forwards)
