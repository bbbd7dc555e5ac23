from rllib_ckpt.rllib.mapping import (
    episode_id,  # noqa: F401 (forwards)
    modules_playing,  # noqa: F401 (forwards)
)
from rllib_ckpt.serving.seating import *  # noqa: F403 (forwards)
