from rllib_ckpt.rllib.user_state.data import close_gaps as close  # noqa: F401 (forwards)
from rllib_ckpt.rllib.user_state.data import fill_gaps as fill  # noqa: F401 (forwards)
