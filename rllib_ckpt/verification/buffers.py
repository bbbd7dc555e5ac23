from rllib_ckpt.verification.judge import judge_buffer as judge  # noqa: F401 (forwards)
