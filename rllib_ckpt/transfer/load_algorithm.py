"""`load_algorithm`: an Algorithm that trains on from any checkpoint, on this machine."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import eras, setting_names
from rllib_ckpt.rllib.buffers import buffer_restoring, buffer_saving
from rllib_ckpt.rllib.checkpointer import RestoreRequest
from rllib_ckpt.rllib.options import Options
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.restore import transaction
from rllib_ckpt.rllib.settings import MULTI_AGENT
from rllib_ckpt.serving.stacks import refuse_oversized
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.storage.location import CheckpointPath
from rllib_ckpt.storage.names import KEY, is_state_file
from rllib_ckpt.storage.reader import Source
from rllib_ckpt.transfer.loading import absent
from rllib_ckpt.transfer.loading.config import build_config, check_dropped
from rllib_ckpt.transfer.loading.known_code import Vetting
from rllib_ckpt.transfer.loading.load_job import HOW_TO_SET, STATE_SETTINGS, Job, records_in
from rllib_ckpt.transfer.loading.resources import fit_to_machine
from rllib_ckpt.transfer.loading.stacks import stack_for
from rllib_ckpt.transfer.loading.trust import require_known_code
from rllib_ckpt.transfer.migrating.migrate import migrate
from rllib_ckpt.verification.callback import enable_with

_OPTIONS = {field.name for field in dataclasses.fields(Options)} - {"callback"}
_ADVICE = "Pass an override for the setting at fault."


def load_algorithm(
    path: CheckpointPath,
    *,
    api_stack: Literal["new", "old"] | None = None,
    trusted: bool = False,
    **overrides: Any,
) -> Algorithm:
    """Builds the Algorithm of a checkpoint from Ray 1.4 on, applies `enable`, and restores it.

    Ray waits for ever for resources that it lacks, so the config is lowered to those that are free.
    Missing GPUs and custom resources go first, then each actor's CPUs above one, and then actors.
    Fewer Learners get larger batches. An override is never lowered, and nothing is reserved against
    a job that starts at the same time. The log tells what was changed, what was inferred, and what
    the checkpoint did not hold.

    Args:
        path: A checkpoint, a file in one, or a run, trial or experiment folder.
        api_stack: "new" moves an old-stack checkpoint to the new API stack, and compares the new
            policy with the old one before it returns. By default a checkpoint stays on its stack.
        trusted: Import and run the code that the checkpoint names. RLlib's own classes, this
            package's, and whatever you pass as an override need no trust. Without it, every file is
            read once more, to search it for other code.
        **overrides: Config settings, such as `num_env_runners=0`, `lr=1e-4` or `env=MyEnv`, by
            today's names or older ones. Dicts are merged into the saved ones. Also the options of
            `enable`, and those below. An unknown name is an error.

    Overrides:
        algo_class: A subclass of the saved algorithm, or one with the same settings and networks,
            such as IMPALA for an old-stack APPO.
        policies: The ids or specs of those that the run is to have, with at least one saved one. A
            new one starts untrained, with the network that the others share, or else the config's.
            `policies_to_train` follows, unless it is passed. Dropping one empties a replay buffer
            of episodes or in lockstep mode. The mapping function must not name a dropped one, but
            is tested only with empty episodes.
        env: With None, the saved spaces take its place, and remote runners and evaluation that
            need it are turned off. The Algorithm can act, save, export and learn from offline data.
            Its checkpoints load without an env too, unless one is passed.
        input_: The new place of an offline run's data. With None it can do all but train, and
            evaluate on data.

    Earlier releases:
        Up to Ray 1.10, the config is Tune's `params.json` and `params.pkl`, in the checkpoint's
        folder or its parent. Without them, what the weights do not tell, such as `gamma`, has
        today's default. Before Ray 2.49, counters are the only new-stack metrics that are kept.
        TensorFlow's activations may need torch's spelling, as in
        `model={"fcnet_activation": "SELU"}`. Its `leaky_relu` has no counterpart, since torch's
        `LeakyReLU` has another slope.

    Moving to the new API stack:
        Overrides may have either stack's names. The comparison cannot detect a wrong value for a
        setting that the checkpoint does not record, since both policies get it. A mapping function
        gets the old stack's arguments, in which `worker` is None, and only the `episode_id` differs
        between episodes. BC and MARWIL go on reading their JSON files, unless `input_read_method`
        is passed.

    Raises:
        CheckpointError: A class cannot be imported, the checkpoint is damaged or does not fit the
            config, the overrides ask for resources that are not there, or the old policy has no
            counterpart in torch or on the new API stack.
        UsageError: It needs `trusted=True`, or an override that the message names. Or
            `algo_class` is another algorithm, which cannot resume this one.
    """
    versions.require(versions.FOR_TOOLS)
    if api_stack not in (None, "new", "old"):
        raise UsageError(f"api_stack must be 'new' or 'old', not {api_stack!r}.")
    options = {key: overrides.pop(key) for key in _OPTIONS & overrides.keys()}
    with contextlib.ExitStack() as reading:
        source = reading.enter_context(newest.opened(path))
        job = _read(source, overrides, trusted, api_stack)
        if api_stack == "new" and job.checkpoint.stack == "old":
            algorithm, proof = migrate(job, options)
            heading = f"Moved {source} to the new API stack. {proof}"
        elif api_stack in (None, job.checkpoint.stack):
            algorithm, heading = _resume(job, options, reading), f"Loaded {source}:"
        else:
            raise UsageError(
                f"{source} is on the new API stack, and cannot move to the old one. "
                "`rllib_ckpt.warm_start` loads its weights into an old-stack algorithm."
            )
    if job.notes:
        job.log(heading)
    return algorithm


def _read(source: Source, overrides: dict[str, Any], trusted: bool, api_stack: str | None) -> Job:
    """Reads the checkpoint. For a migration without trust it rebuilds no object at all."""
    checkpoint = None
    if api_stack == "new" and not trusted:
        checkpoint = eras.read(source, config=overrides)
    if checkpoint is None or checkpoint.stack == "new":
        findings = None if trusted else Vetting.of(overrides)
        checkpoint = eras.read(source, trusted=True, config=overrides, findings=findings)
    if checkpoint.era == "one module":
        raise UsageError(f"{source} holds a module and no algorithm. `load_policy` opens it.")
    job = Job(checkpoint, setting_names.modernise(overrides), trusted)
    absent.forget_stand_ins(job)
    return job


def _resume(job: Job, options: dict[str, Any], reading: contextlib.ExitStack) -> Algorithm:
    """Builds the Algorithm on the checkpoint's own stack, and restores it."""
    source = job.checkpoint.folder.source
    saved_options = fields_of(job.checkpoint.config.get(KEY))
    with_buffers = (saved_options | options).get("save_buffer") is not False
    is_offline = job.checkpoint.config.get("input_", "sampler") != "sampler"
    advice = f"{_ADVICE} If the data cannot be read: {absent.ADVICE}" if is_offline else _ADVICE
    with explained(f"Cannot build the algorithm of {source}", advice):
        if not job.trusted:
            require_known_code(job, with_buffers)
        config = build_config(job)
        job.checkpoint.require_settings(HOW_TO_SET)
        refuse_oversized(job.checkpoint)
        with _refused_on_failure(job, config):
            fit_to_machine(job, config)
            algorithm = enable_with(config, options).build_algo()
    # What the caller gives in place of the saved callbacks is the script's, edits and all.
    algorithm._ckpt.has_used_objects |= "callbacks_class" not in job.overrides
    overridden = job.overrides.keys() & MULTI_AGENT
    request = RestoreRequest(overridden=overridden, policy_change=job.policy_change)
    try:
        # The folder is let go of before `on_checkpoint_loaded`, which may save to it.
        problem = f"Cannot restore the algorithm of {source}"
        with transaction(algorithm, request), reading, explained(problem, _ADVICE):
            with _refused_on_failure(job, config):
                if _can_restore(job):
                    algorithm.restore(source.origin)
                else:
                    algorithm.set_state(_todays_state(job, algorithm, with_buffers))
            if job.policy_change.dropped:
                check_dropped(job, algorithm)
    except BaseException:
        algorithm.stop()
        raise
    if lost := _not_held(job, algorithm):
        job.notes.append(f"it does not hold: {'; '.join(lost)}")
    return algorithm


def _can_restore(job: Job) -> bool:
    """Tells whether plain pickle reads every state here, and no override is lost to one of them."""
    folder = job.checkpoint.folder
    states = [folder[name] for name in folder.names if is_state_file(name)]
    is_plain = folder.findings.devices <= {"cpu"} and "msgpack" not in folder.findings.formats
    is_ours = job.checkpoint.extras is not None  # ours know which settings have changed
    clashes = job.has_new_rate or any(key in job.overrides for key in STATE_SETTINGS.values())
    is_plain &= job.is_safe_to_unpickle
    return job.is_current and is_plain and (is_ours or not clashes) and not records_in(states)


def _todays_state(job: Job, algorithm: Algorithm, with_buffers: bool) -> dict[str, Any]:
    """Returns the state that `set_state` takes, from a checkpoint that `restore` cannot read."""
    folder = job.checkpoint.folder
    state = stack_for(job.checkpoint).state(job, algorithm)
    if job.checkpoint.extras:  # we keep replay buffers in files of their own
        files = {name: f"{name}.pkl" for name in buffer_saving.of(algorithm)}
        stored = {
            name: buffer_restoring.in_memory(buffer_restoring.unread(folder[file], folder.source))
            for name, file in files.items()
            if with_buffers and file in folder.names
        }
        state[KEY] = {**state[KEY], "buffers": stored}
    return state


def _not_held(job: Job, algorithm: Algorithm) -> list[str]:
    """Describes what stock RLlib did not save, or saved in a form that is not read."""
    checkpoint = job.checkpoint
    if checkpoint.extras:
        return []
    has_optimizers = any(each.optimizers for each in checkpoint.modules.values())
    lost = [] if has_optimizers else ["optimizer state"]
    has_buffer = job.is_current and "local_replay_buffer" in checkpoint.state
    if algorithm.local_replay_buffer is not None and not has_buffer:
        lost.append("replay buffer (it starts empty)")
    lost += stack_for(checkpoint).not_held(job, algorithm)
    return [*lost, "random number generators and episodes under way"]


@contextlib.contextmanager
def _refused_on_failure(job: Job, config: AlgorithmConfig) -> Iterator[None]:
    """Blames a failure on `algo_class=...`, if that is another algorithm than the saved one.

    Only close relatives resume. One algorithm's settings and state fail in another in ways that
    name no cause.
    """
    try:
        yield
    except Exception as error:
        if "algo_class" not in job.overrides or isinstance(error, UsageError):
            raise
        # The user's subclass counts as the nearest of RLlib's algorithms above it.
        nearest = next(base for base in config.algo_class.__mro__ if is_rllibs(base))
        if job.checkpoint.algorithm in (None, nearest.__name__):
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
