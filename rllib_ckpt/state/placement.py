from rllib_ckpt.state.convert import *  # noqa: F403 (forwards)
