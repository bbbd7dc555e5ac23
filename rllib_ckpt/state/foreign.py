from rllib_ckpt.state.bytecode import *  # noqa: F403 (forwards)
