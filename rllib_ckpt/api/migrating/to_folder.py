"""What `rllib-ckpt migrate` does."""

from typing import Any

from rllib_ckpt.api.migrating.migrate import migrate
from rllib_ckpt.api.resuming.job import Job
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading import eras, newest, settings
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.storage.location import CheckpointPath, locate


def migrate_to_folder(
    path: CheckpointPath, out: CheckpointPath, overrides: dict[str, Any], trusted: bool
) -> str:
    """Returns a line about the proof."""
    names.require(names.FOR_TOOLS)
    target = locate(out)
    if target.exists() and (not target.is_dir() or target.entries()):
        raise UsageError(f"{target} exists. Give the name of a new or an empty folder.")
    with newest.opened(path) as source:
        checkpoint = eras.read(source, trusted=trusted, config=overrides)
        if checkpoint.stack == "new":
            raise UsageError(f"{source} is on the new API stack already.")
        job = Job(checkpoint, settings.modernise(overrides))
        algorithm, proof = migrate(job, {})
    try:
        algorithm.save(target)
    finally:
        algorithm.stop()
    job.warn(f"Moved {source} to the new API stack:", stacklevel=1)
    return proof
