from rllib_ckpt.rllib.envs.nesting import *  # noqa: F403 (forwards)
from rllib_ckpt.rllib.envs.nesting import in_subprocesses as on_each  # noqa: F401 (forwards)
