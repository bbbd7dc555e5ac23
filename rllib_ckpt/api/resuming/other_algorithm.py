"""`algo_class=...` of another algorithm than the saved one. Only close relatives can resume."""

import contextlib
from collections.abc import Iterator

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_ckpt.api.resuming.job import Job, is_rllibs
from rllib_ckpt.errors import CheckpointError, UsageError


@contextlib.contextmanager
def refused_on_failure(job: Job, config: AlgorithmConfig) -> Iterator[None]:
    """One algorithm's settings and state fail in another in ways that name no cause."""
    try:
        yield
    except Exception as error:
        if not _is_other(job, config.algo_class) or isinstance(error, UsageError):
            raise
        # Ours name what does not fit, and RLlib's own checks raise a ValueError.
        reason = [str(error)] if isinstance(error, CheckpointError | ValueError) else []
        raise UsageError(
            f"algo_class={config.algo_class.__name__} cannot resume a checkpoint of "
            f"{job.checkpoint.algorithm}, whose settings and state do not fit it. To start from "
            "its weights, build the new algorithm and call "
            "`rllib_ckpt.warm_start(algorithm, path)`.",
            *reason,
        ) from None


def _is_other(job: Job, cls: type) -> bool:
    """The user's subclass counts as the nearest of RLlib's algorithms above it."""
    if "algo_class" not in job.overrides or job.checkpoint.algorithm is None:
        return False
    nearest = next(base for base in cls.__mro__ if is_rllibs(base))
    return nearest.__name__ != job.checkpoint.algorithm
