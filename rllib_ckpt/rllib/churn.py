from rllib_ckpt.rllib.user_state.changes import Fingerprints as Digests  # noqa: F401 (forwards)
from rllib_ckpt.rllib.user_state.changes import churned as changed  # noqa: F401 (forwards)
from rllib_ckpt.rllib.user_state.changes import fingerprints_of_run as of  # noqa: F401 (forwards)
