from rllib_ckpt.state.weights import *  # noqa: F403 (forwards)
