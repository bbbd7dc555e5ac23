from rllib_ckpt.state.bytecode import *  # noqa: F403 (forwards)
from rllib_ckpt.state.bytecode import is_this_pythons as is_ours  # noqa: F401 (forwards)
