from rllib_ckpt.rllib.pickling.copies import (
    Absent,  # noqa: F401 (forwards)
    Uncopied,  # noqa: F401 (forwards)
    note_use,  # noqa: F401 (forwards)
)
from rllib_ckpt.rllib.pickling.copies import watching_stand_ins as watching  # noqa: F401 (forwards)
