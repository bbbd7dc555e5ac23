from rllib_ckpt.reading.files.records import *  # noqa: F403 (forwards)
from rllib_ckpt.reading.files.records import embedded_by as call  # noqa: F401 (forwards)
from rllib_ckpt.reading.files.records import pickler_helper as helper  # noqa: F401 (forwards)
