from rllib_ckpt.state.compare import *  # noqa: F403 (forwards)
