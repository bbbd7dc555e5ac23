from rllib_ckpt.cli.evaluating import *  # noqa: F403 (forwards)
