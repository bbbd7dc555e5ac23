from rllib_ckpt.reading.releases.view import (
    Checkpoint,
    Filter,
    pooled,  # noqa: F401 (forwards)
)
from rllib_ckpt.serving.policy import normalized  # noqa: F401 (forwards)

# Until their callers use the methods.
connector_filter = Filter.read
pooled_normalizers = Checkpoint.normalizers
sampling_runners = Checkpoint.runners
