from rllib_ckpt.state.attributes import *  # noqa: F403 (forwards)
from rllib_ckpt.state.attributes import Filler as Merge  # noqa: F401 (forwards)
