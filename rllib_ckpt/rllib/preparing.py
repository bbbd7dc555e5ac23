"""What a newly built Algorithm needs so that its run can be repeated and checked."""

from rllib_ckpt.rllib import as_built, ordering
from rllib_ckpt.rllib.checkpointer import Checkpointer
from rllib_ckpt.rllib.classes import combined
from rllib_ckpt.rllib.components import aggregators, buffers, envs, in_flight
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.parts import baseline, mapping, scopes, settings
from rllib_ckpt.rllib.ray_internals import compat, names, remote
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.stacks import stack_of


def prepare(algorithm: Algorithm) -> None:
    """Seed what stock leaves unseeded, fix the order of things, and keep a copy of the result."""
    names.require()
    config = algorithm.config
    if not hasattr(algorithm, "_ckpt"):  # a subclass's `setup` went around the mixin's
        algorithm._ckpt = Checkpointer(settings.of_config(config))
    buffers.seed(algorithm)
    limits: list[str | None] = []
    for group in remote.runner_groups(algorithm).values():
        remote.answering(group, seconds=remote.longest_wait(config))  # they may still be starting
        if group.local_env_runner is not None:
            mapping.introduce(algorithm, group.local_env_runner)
        limits += remote.on_runners(group, prepare_runner).values()
    if options_of(config).exact_resume:
        in_flight.warn(algorithm, in_flight.limits_of_config(algorithm))
        in_flight.warn(algorithm, limits, loses_envs=True)
        _fix_order(algorithm)
    _record_rest(algorithm)
    as_built.record(algorithm)


def _fix_order(algorithm: Algorithm) -> None:
    _sort_sets(algorithm)
    logger = type(algorithm.metrics)
    algorithm.metrics.__class__ = combined(logger.__name__, ordering.OrderedMetrics, logger)
    for buffer in buffers.of(algorithm).values():
        if compat.is_a(buffer, "MultiAgentEpisodeReplayBuffer"):
            buffer.__class__ = combined(type(buffer).__name__, ordering.OrderedReplay, type(buffer))
    if compat.is_asynchronous(algorithm):
        return
    for group in (*remote.runner_groups(algorithm).values(), algorithm.learner_group):
        if manager := getattr(group, "_worker_manager", None):
            manager.__class__ = ordering.OrderedActorManager


def prepare_runner(runner: EnvRunner) -> str | None:
    """Returns why the runner cannot resume exactly, if it is to and cannot."""
    if vars(runner).get("_ckpt_prepared"):
        return None
    runner._ckpt_prepared = True
    stack_of(runner).runners.start(runner)
    envs.refuse_unreachable_state(runner)
    if runner.config.seed is not None:
        envs.seed_spaces(runner, runner.config.seed)
    limit = None
    if options_of(runner.config).exact_resume:
        _sort_sets(runner)
        limit = in_flight.start(runner)
    _record_runner(runner)
    return limit


def record_baselines(algorithm: Algorithm) -> None:
    """Again, at the end of a subclass's `__init__`."""
    for group in remote.runner_groups(algorithm).values():
        remote.on_runners(group, _record_runner)
    _record_rest(algorithm)


def _record_runner(runner: EnvRunner) -> None:
    baseline.record(scopes.of_runner(runner))
    envs.record_wrappers(runner)


def _record_rest(algorithm: Algorithm) -> None:
    stack_of(algorithm).record_baselines(algorithm)
    aggregators.record_baselines(algorithm)
    baseline.record(scopes.of_algorithm(algorithm))
    buffers.record_baselines(algorithm)


def _sort_sets(holder: Algorithm | EnvRunner) -> None:
    if holder.config.is_multi_agent:
        for callback in scopes.callbacks_of(holder):
            ordering.sort_sets(callback)
