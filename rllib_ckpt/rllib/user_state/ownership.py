from rllib_ckpt.rllib.user_state.scopes import *  # noqa: F403 (forwards)
