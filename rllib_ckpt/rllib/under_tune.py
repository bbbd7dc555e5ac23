"""Handing a checkpoint to Tune, which copies a local folder into its storage, and getting one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from rllib_ckpt.errors import CheckpointError, logger, printable
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.rllib import restore, save
from rllib_ckpt.rllib.checkpointer import Transaction, checkpointer_of
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.user_state.scopes import callbacks_of
from rllib_ckpt.storage import commit, disk, finding, manifest, reader, remembered
from rllib_ckpt.storage.location import Location, is_failed_request, locate
from rllib_ckpt.storage.names import MANIFEST

# Where a checkpoint's metrics hold the check of its files.
SAVED_CHECK = "saved_checkpoint_check"
# Where a trial's first result after a fallback says so, since the driver may not show its log.
FALLBACK = "checkpoint_fallback"


def hand_over(
    algorithm: Algorithm, folder: str, returned: object, store: Callable[[], compat.TrainingResult]
) -> compat.TrainingResult:
    """Has Tune store a checkpoint, and checks both the folder and Tune's copy, here in the trial.

    `returned` is what `save_checkpoint` gave to stock's `save`, which Tune calls for a stock class.
    """
    _seal_additions(algorithm, os.path.abspath(folder), returned)
    checks = check_saved(algorithm, locate(folder))
    storage = algorithm._storage
    _skip_stored_numbers(storage)
    has_buffers = "buffers" in (manifest.read(locate(folder)) or {})

    def write(takes_buffers: bool) -> compat.TrainingResult:
        if not takes_buffers:
            _drop_buffers(folder)
        number = storage.current_checkpoint_index
        try:
            return store()
        except OSError as error:
            if disk.lacks_room(error) and storage.current_checkpoint_index > number:
                with contextlib.suppress(OSError):  # the partial copy, which takes the room
                    storage.storage_filesystem.delete_dir(storage.checkpoint_fs_path)
                storage.current_checkpoint_index = number
            raise

    result = save.as_room_allows(storage.trial_fs_path, write, has_buffers)
    stored = locate(result.checkpoint)
    if not reader.is_whole(stored):
        raise CheckpointError(f"Tune did not store the checkpoint in {stored}.")
    for check in checks:
        result.metrics[SAVED_CHECK] = check
    return result


def check_saved(algorithm: Algorithm, place: Location) -> list[dict[str, Any]]:
    """Checks a checkpoint that was just written, and returns the summaries."""
    hooks = [getattr(each, "_check_saved", None) for each in callbacks_of(algorithm)]
    return [summary for hook in hooks if hook and (summary := hook(algorithm, place))]


@contextlib.contextmanager
def falling_back(algorithm: Algorithm, asked: Any) -> Iterator[None]:
    """Restores the trial's newest good checkpoint if the one that Tune `asked` for is damaged."""
    checkpointer = checkpointer_of(algorithm)
    is_outermost = not isinstance(checkpointer.activity, Transaction)
    with remembered.remembering():
        try:
            yield
        except Exception as error:
            storage, buffers = algorithm._storage, restore.uses_buffers(algorithm)
            is_tunes = storage is not None and isinstance(asked, compat.TrainingResult)
            if not is_tunes or not is_outermost or is_failed_request(error):
                raise
            place = locate(asked)
            experiment = locate(storage.experiment_fs_path, storage.storage_filesystem)
            if place.parent.parent.path != experiment.path:
                raise  # it is the user's own choice, for which no other may stand in
            faults = newest.faults(place, buffers) if place.exists() else [f"{place} is missing."]
            if not faults:
                raise
            found = finding.checkpoints(place.parent) if place.parent.exists() else []
            if not (others := [each for each in found if each.path != place.path]):
                problem = f"No checkpoint in {place.parent} is good:"
                raise CheckpointError(problem, str(faults[0])) from error
            algorithm.restore(good := newest.newest_good(place.parent, others, buffers))
            message = f"Falling back to {good}, at iteration {algorithm.iteration}. {faults[0]}"
            checkpointer.fallback = printable(message)
            logger.warning("%s", checkpointer.fallback)


def _drop_buffers(folder: str) -> None:
    """Takes the replay buffers out of the local checkpoint that Tune is to copy."""
    source, draft = reader.Source(locate(folder)), commit.Draft(folder)
    for name, entry in (source.entries or {}).items():
        if source.is_buffer(name):
            os.unlink(os.path.join(folder, name))
        else:
            draft.entries[name] = entry
    os.unlink(os.path.join(folder, MANIFEST))
    draft.facts = save.without_buffers(source.facts)
    draft.seal()


def _seal_additions(algorithm: Algorithm, folder: str, returned: object) -> None:
    """Seals the folder again if, under stock's `save`, a subclass has added files to ours."""
    draft = commit.Draft(folder)
    save.write_returned(draft, returned)
    stated = manifest.read(locate(folder))
    if stated and {*stated["files"], MANIFEST} == set(locate(folder).files()):
        return
    draft.facts = save.facts(algorithm, [], algorithm.iteration)
    if stated:
        os.unlink(os.path.join(folder, MANIFEST))
        draft.entries |= stated["files"]
        if "buffers" in stated:
            draft.facts["buffers"] = stated["buffers"]
    draft.seal()


def _skip_stored_numbers(storage: Any) -> None:
    """Moves Tune's checkpoint number past those that are stored.

    Tune numbers a restarted trial's checkpoints on from the last save that its driver heard of. It
    would write over a later one, which under PBT another trial may be about to load.
    """
    trial = locate(storage.trial_fs_path, storage.storage_filesystem)
    for entry in trial.entries():
        number = finding.number_of(entry.base_name)
        # A partial one is best replaced.
        if number > storage.current_checkpoint_index and not newest.faults(trial / entry.base_name):
            storage.current_checkpoint_index = number
