from rllib_ckpt.rllib.ray_internals.compat import (
    hidden_from_overrides,  # noqa: F401 (forwards)
    is_handle,  # noqa: F401 (forwards)
    is_handle_class,  # noqa: F401 (forwards)
)
from rllib_ckpt.state.origins import *  # noqa: F403 (forwards)
from rllib_ckpt.state.origins import is_users_code as is_users_module  # noqa: F401 (forwards)
