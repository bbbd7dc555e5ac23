from rllib_ckpt.rllib.configs import without_seed_paths as removed  # noqa: F401 (forwards)
