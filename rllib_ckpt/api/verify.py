"""`verify`: of a live Algorithm, or of checkpoints on disk."""

from rllib_ckpt.errors import UsageError
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm, locate
from rllib_ckpt.verification.on_disk import check_path
from rllib_ckpt.verification.report import Report


def verify(algorithm_or_path: LiveAlgorithm | CheckpointPath, *, trusted: bool = False) -> Report:
    """Checks that a checkpoint restores what was saved. It changes nothing.

    A live Algorithm, ours or stock, is saved, restored into a twin, and compared with that.

    A path has its files checked and its probe replayed, with no Ray cluster. For a run, trial or
    experiment folder that is done for each checkpoint, and Tune's own files are checked too. One
    that a live run is writing or deletes meanwhile is left out. No code from the files is run, so
    networks of the user's own classes are skipped unless `trusted` is true.
    """
    if hasattr(algorithm_or_path, "save_checkpoint"):
        from rllib_ckpt.verification.check import check  # not at the top: files need no ray

        return check(algorithm_or_path, with_buffers=True)
    if hasattr(algorithm_or_path, "build_algo"):
        raise UsageError("verify takes an Algorithm or a path. Build the config first.")
    return check_path(locate(algorithm_or_path), trusted)
