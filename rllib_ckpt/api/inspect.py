"""`inspect`: what a checkpoint holds."""

from typing import Any

from rllib_ckpt.reading.summary import summarise
from rllib_ckpt.storage.location import CheckpointPath


def inspect(path: CheckpointPath) -> dict[str, Any]:
    """What `rllib-ckpt inspect --json` prints, as a dict. It runs none of the checkpoint's code.

    Damage is listed under "damage", as far as the files can be opened at all.
    """
    return summarise(path)
