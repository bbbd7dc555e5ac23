"""`verify`: of a live Algorithm, or of checkpoints on disk."""

from rllib_ckpt.errors import UsageError
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm, locate
from rllib_ckpt.verification.on_disk import check_path
from rllib_ckpt.verification.report import Report


def verify(algorithm_or_path: LiveAlgorithm | CheckpointPath, *, trusted: bool = False) -> Report:
    """Checks that a checkpoint restores what was saved. It changes nothing.

    A live Algorithm, enabled or stock, gets the check of `VerifyCallback`, here with its replay
    buffer and every frozen module. A difference is in the `Report`, and is not raised.

    A path has its files compared with their checksums and its probe replayed, with no Ray cluster.
    For a run, trial or experiment folder that is done for each checkpoint. One that a live run is
    writing or deletes meanwhile is left out. Tune's own files are read too, which finds one that is
    empty, cut short or garbled, but not every changed byte. A stock checkpoint has no checksums or
    probe: it fails if a file is missing or does not open, or if its weights do not fit.

    Args:
        algorithm_or_path: An Algorithm, or a path or URI.
        trusted: Run the checkpoint's code. Without it, networks of your own classes are skipped,
            and the report has `needs_trust`.
    """
    if hasattr(algorithm_or_path, "save_checkpoint"):
        from rllib_ckpt.verification.check import check  # not at the top: files need no ray

        return check(algorithm_or_path, with_buffers=True)
    if hasattr(algorithm_or_path, "build_algo"):
        raise UsageError("verify takes an Algorithm or a path. Build the config first.")
    return check_path(locate(algorithm_or_path), trusted)
