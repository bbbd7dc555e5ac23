from rllib_ckpt.rllib.envs.wrappers import note_made, small_data  # noqa: F401 (forwards)
from rllib_ckpt.rllib.envs.wrappers import set_up_of as of  # noqa: F401 (forwards)
