from rllib_ckpt.reading.releases.setting_names import *  # noqa: F403 (forwards)
