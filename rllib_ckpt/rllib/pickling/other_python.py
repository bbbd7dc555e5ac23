from rllib_ckpt.rllib.pickling.pickler import foreign_in as found_in  # noqa: F401 (forwards)
from rllib_ckpt.rllib.pickling.pickler import instances_in  # noqa: F401 (forwards)
from rllib_ckpt.rllib.pickling.pickler import refuse_foreign as refuse  # noqa: F401 (forwards)
