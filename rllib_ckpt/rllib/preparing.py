"""What a newly built Algorithm needs so that its run can be repeated and checked."""

from typing import Any

from rllib_ckpt.rllib import (
    as_built,
    buffers,
    compat,
    envs,
    exact,
    modules,
    ordering,
    remote,
    runners,
    settings,
)
from rllib_ckpt.rllib.classes import combined
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.snapshot import Keeper


def prepare(algorithm: Any) -> None:
    """Seed what stock leaves unseeded, fix the order of things, and keep a copy of the result."""
    config, groups = algorithm.config, list(runners.groups(algorithm).values())
    if not hasattr(algorithm, "_ckpt"):  # a subclass's `setup` went around the mixin's
        algorithm._ckpt = Keeper(settings.of_config(config))
    buffers.seed(algorithm)
    limits: list[str | None] = []
    for group in groups:
        remote.answering(group, seconds=remote.longest_wait(config))  # they may still be starting
        limits += remote.on_runners(group, lambda _: prepare_runner).values()
    if options_of(config).exact_resume:
        for reason in filter(None, exact.limits_of_config(algorithm) + limits):
            exact.warn(reason, algorithm._ckpt.said)
        _fix_order(algorithm, groups)
    as_built.record(algorithm)


def _fix_order(algorithm: Any, groups: list[Any]) -> None:
    for buffer in buffers.of(algorithm).values():
        if compat.is_a(buffer, "MultiAgentEpisodeReplayBuffer"):
            buffer.__class__ = combined(type(buffer).__name__, ordering.OrderedReplay, type(buffer))
    for group in [] if compat.is_asynchronous(algorithm) else [*groups, algorithm.learner_group]:
        if manager := getattr(group, "_worker_manager", None):
            compat.require(manager, "_fetch_result")
            manager.__class__ = ordering.OrderedActorManager


def prepare_runner(runner: Any) -> str | None:
    """Returns why the runner cannot resume exactly, if it is to and cannot."""
    if vars(runner).get("_ckpt_prepared"):
        return None
    runner._ckpt_prepared = True
    modules.warm_up(getattr(runner, "module", None))
    envs.refuse_unreachable_state(runner)
    envs.get_config(runner)  # which notes the first
    if runner.config.seed is not None:
        envs.seed_spaces(runner, runner.config.seed)
    if not options_of(runner.config).exact_resume:
        return None
    if compat.is_a(runner, "MultiAgentEnvRunner"):
        runner._callbacks.append(ordering.OrderedEpisodes())
    return exact.limit_of_runner(runner)
