from rllib_ckpt.evaluation.evaluate import *  # noqa: F403 (forwards)
