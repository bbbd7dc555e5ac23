from rllib_ckpt.state.renaming import follow_folders as follow  # noqa: F401 (forwards)
