from rllib_ckpt.storage.locks import *  # noqa: F403 (forwards)
from rllib_ckpt.storage.locks import on_run as held  # noqa: F401 (forwards)
