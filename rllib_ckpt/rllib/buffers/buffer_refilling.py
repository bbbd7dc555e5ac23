from rllib_ckpt.rllib.buffers.buffer_restoring import (
    postponing_learning as postponing,  # noqa: F401 (forwards)
)
from rllib_ckpt.rllib.buffers.buffer_restoring import (
    refill_if_empty as begin_if_empty,  # noqa: F401 (forwards)
)
