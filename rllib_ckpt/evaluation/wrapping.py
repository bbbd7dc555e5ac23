from rllib_ckpt.evaluation.env_state import *  # noqa: F403 (forwards)
