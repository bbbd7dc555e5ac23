from rllib_ckpt.state.attributes import *  # noqa: F403 (forwards)
