"""`load_algorithm`: an Algorithm that trains on from any checkpoint, on this machine."""

import contextlib
import dataclasses
import warnings
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_ckpt.api.enable import enable
from rllib_ckpt.api.resuming import other_algorithm, policy_change, states
from rllib_ckpt.api.resuming.config import build_config
from rllib_ckpt.api.resuming.job import Job
from rllib_ckpt.api.resuming.resources import fit_resources
from rllib_ckpt.errors import UsageError, explained, printable
from rllib_ckpt.reading import eras, newest, settings
from rllib_ckpt.rllib.options import Options
from rllib_ckpt.rllib.parts.settings import MULTI_AGENT
from rllib_ckpt.rllib.plans import RestoreRequest
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.rllib.restore import transaction
from rllib_ckpt.serving.networks import refuse_oversized
from rllib_ckpt.storage.location import CheckpointPath

_OPTIONS = {field.name for field in dataclasses.fields(Options)} - {"callback"}
_ADVICE = "Pass an override for the setting at fault."


def load_algorithm(path: CheckpointPath, **overrides: Any) -> Algorithm:
    """Build the Algorithm of a checkpoint from Ray 1.4 on, fit it with `enable`, and restore it.

    It asks for no more CPUs, GPUs and custom resources than are free here. One warning tells what
    was changed, what had to be inferred, and what the checkpoint did not hold.

    This imports the checkpoint's classes and runs its code, as `Algorithm.from_checkpoint` does.

    Args:
        path: A checkpoint, a file in one, or a run, trial or experiment folder.
        **overrides: Config settings, such as `num_env_runners=0`, `lr=1e-4` or `env=MyEnv`, by
            today's names or older ones. Dicts are merged into the saved ones. Also `algo_class`,
            and the options of `enable`. `policies` drops the saved ones that it leaves out, and
            starts new ones fresh. With `env=None` the saved spaces take the env's place.

    Raises:
        CheckpointError: A class cannot be imported, the checkpoint is damaged, is TensorFlow's or
            does not fit the config, or the overrides ask for resources that are not there.
        UsageError: `algo_class` is another algorithm, which cannot resume this one.
    """
    names.require(names.FOR_TOOLS)
    options = {key: overrides.pop(key) for key in _OPTIONS & overrides.keys()}
    with contextlib.ExitStack() as reading:
        source = reading.enter_context(newest.opened(path))
        checkpoint = eras.read(source, trusted=True, config=overrides)
        if checkpoint.era == "one module":
            raise UsageError(f"{source} holds a module and no algorithm. `load_policy` opens it.")
        job = Job(checkpoint, settings.modernise(overrides), list(checkpoint.assumed))
        with explained(f"Cannot build the algorithm of {source}", _ADVICE):
            config = build_config(job)
            refuse_oversized(checkpoint)
            with other_algorithm.refused_on_failure(job, config):
                if changes := fit_resources(config, job.overrides):
                    job.notes.append(f"to fit this machine, changed {', '.join(changes)}")
                algorithm = enable(config, **options).build_algo()
        overridden = job.overrides.keys() & MULTI_AGENT
        request = RestoreRequest(overridden=overridden, policy_change=job.policy_change)
        try:
            # The folder is let go of before `on_checkpoint_loaded`, which may save to it.
            problem = f"Cannot restore the algorithm of {source}"
            with transaction(algorithm, request), reading, explained(problem, _ADVICE):
                with other_algorithm.refused_on_failure(job, config):
                    if states.can_restore(job):
                        algorithm.restore(source.origin)
                    else:
                        algorithm.set_state(states.todays_state(job, algorithm))
                if job.policy_change.dropped:
                    policy_change.check_dropped(job, algorithm)
        except BaseException:
            algorithm.stop()
            raise
    if lost := states.not_held(job, algorithm):
        job.notes.append(f"it does not hold: {'; '.join(lost)}")
    if job.notes:
        warnings.warn("\n- ".join(map(printable, [f"Loaded {source}:", *job.notes])), stacklevel=2)
    return algorithm
