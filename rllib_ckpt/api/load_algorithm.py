"""`load_algorithm`: an Algorithm that trains on from any checkpoint, on this machine."""

import dataclasses
import warnings
from typing import Any

from rllib_ckpt.api.enable import enable
from rllib_ckpt.api.resuming import states
from rllib_ckpt.api.resuming.config import build_config
from rllib_ckpt.api.resuming.job import Job
from rllib_ckpt.api.resuming.resources import fit_resources
from rllib_ckpt.errors import CheckpointError, UsageError, printable
from rllib_ckpt.reading import settings
from rllib_ckpt.reading.eras import read_checkpoint
from rllib_ckpt.rllib.options import Options

_OPTIONS = {field.name for field in dataclasses.fields(Options)} - {"callback"}


def load_algorithm(path: Any, **overrides: Any) -> Any:
    """Build the Algorithm of a checkpoint from Ray 1.10 on, fit it with `enable`, and restore it.

    It asks for no more CPUs, GPUs and custom resources than are free here. One warning tells what
    was changed, what had to be inferred, and what the checkpoint did not hold.

    This imports the checkpoint's classes and runs its code, as `Algorithm.from_checkpoint` does.

    Args:
        path: A checkpoint, a file in one, or a run, trial or experiment folder.
        **overrides: Config settings, such as `num_env_runners=0`, `lr=1e-4` or `env=MyEnv`, by
            today's names or older ones. Dicts are merged into the saved ones. Also `algo_class`,
            and the options of `enable`.

    Raises:
        CheckpointError: A class cannot be imported, the checkpoint is damaged, is TensorFlow's or
            does not fit the config, or the overrides ask for resources that are not there.
    """
    options = {key: overrides.pop(key) for key in _OPTIONS & overrides.keys()}
    checkpoint = read_checkpoint(path, trusted=True, config=overrides)
    where = printable(checkpoint.folder.location)
    if checkpoint.era == "one module":
        raise UsageError(f"{where} holds a module and no algorithm. `load_policy` opens it.")
    job = Job(checkpoint, settings.modernise(overrides), list(checkpoint.assumed))
    algorithm = None
    try:
        config = build_config(job)
        if changes := fit_resources(config, job.overrides):
            job.notes.append(f"to fit this machine, changed {', '.join(changes)}")
        algorithm = enable(config, **options).build_algo()
        _restore(job, algorithm)
    except BaseException as error:
        if algorithm is not None:
            algorithm.stop()
        if isinstance(error, CheckpointError) or not isinstance(error, Exception):
            raise
        raise CheckpointError(
            f"Cannot {'restore' if algorithm else 'build'} the algorithm of {where}: "
            f"{printable(repr(error)[:1000])}. Pass an override for the setting at fault."
        ) from error
    if lost := states.not_held(job, algorithm):
        job.notes.append(f"it does not hold: {'; '.join(lost)}")
    if job.notes:
        warnings.warn("\n- ".join([f"Loaded {where}:", *map(printable, job.notes)]), stacklevel=2)
    return algorithm


def _restore(job: Job, algorithm: Any) -> None:
    if states.can_restore(job):
        algorithm.restore(job.checkpoint.folder.place)
    else:
        algorithm.set_state(states.todays_state(job, algorithm))
