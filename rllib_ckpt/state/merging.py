from rllib_ckpt.state.attributes import *  # noqa: F403 (forwards)
from rllib_ckpt.state.attributes import _is_same_function  # noqa: F401 (forwards)
