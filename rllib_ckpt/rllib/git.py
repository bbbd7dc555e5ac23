from rllib_ckpt.rllib.preparing import git_facts as facts  # noqa: F401 (forwards)
