from rllib_ckpt.serving.stock_classes import *  # noqa: F403 (forwards)
