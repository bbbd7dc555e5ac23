"""`inspect`: what a checkpoint holds."""

from typing import Any

from rllib_ckpt.reading.catalog.summary import summarise
from rllib_ckpt.storage.location import CheckpointPath


def inspect(path: CheckpointPath) -> dict[str, Any]:
    """Returns what `rllib-ckpt inspect --json` prints. It runs none of the checkpoint's code.

    Of a damaged or incomplete checkpoint it has what can still be read, and under "damage" what
    is missing or changed.
    """
    return summarise(path)
