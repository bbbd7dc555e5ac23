from rllib_ckpt.rllib.mapping import capture_seen as capture  # noqa: F401 (forwards)
from rllib_ckpt.rllib.mapping import key_order  # noqa: F401 (forwards)
from rllib_ckpt.rllib.mapping import restore_seen as restore  # noqa: F401 (forwards)
