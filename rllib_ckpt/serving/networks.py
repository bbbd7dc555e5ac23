from rllib_ckpt.serving.opening import (
    choose,  # noqa: F401 (forwards)
    trained_ids,  # noqa: F401 (forwards)
)
from rllib_ckpt.serving.saved_networks import (
    acting_ids,  # noqa: F401 (forwards)
    rebuilding,  # noqa: F401 (forwards)
)
from rllib_ckpt.serving.stacks import (
    rebuild_network,  # noqa: F401 (forwards)
    refuse_oversized,  # noqa: F401 (forwards)
)
