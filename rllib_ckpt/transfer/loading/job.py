from rllib_ckpt.transfer.loading.load_job import *  # noqa: F403 (forwards)
