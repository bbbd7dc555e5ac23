from rllib_ckpt.rllib.user_state.marks import script_of as of  # noqa: F401 (forwards)
