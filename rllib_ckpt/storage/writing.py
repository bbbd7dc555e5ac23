from rllib_ckpt.storage.files import *  # noqa: F403 (forwards)
from rllib_ckpt.storage.files import append as write  # noqa: F401 (forwards)
