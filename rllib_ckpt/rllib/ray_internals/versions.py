"""How Ray's releases differ."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import ray
import tree

from rllib_ckpt.rllib.ray_internals import compat, remote
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    Learner,
    MultiAgentBatch,
    StateDict,
)

RAY = tuple(map(int, ray.__version__.split(".")[:2]))
# Where a new-stack runner holds its episodes under way.
EPISODES = "_ongoing_episodes" if RAY >= (2, 54) else "_episodes"
# Runners, Learners and buffers hold their step counts as metrics, and not as attributes.
COUNTS_ARE_METRICS = RAY < (2, 53)
# Before that, an Algorithm adds what a total grew by since it last saw it, and does not save what
# it saw. Ray 2.49 keeps that with the sender of the total, and the later ones with the Algorithm.
SENDER_REMEMBERS = RAY < (2, 50)


def vectorize_mode(mode: str) -> str:
    """Earlier releases take it only in capitals, and later ones only in lower case."""
    return mode.upper() if str(AlgorithmConfig().gym_env_vectorize_mode).isupper() else mode.lower()


def steps_sampled(runner: EnvRunner) -> int:
    name = "num_env_steps_sampled_lifetime"
    return runner.metrics.peek(name, default=0) if COUNTS_ARE_METRICS else getattr(runner, name, 0)


def target_updates(learner: Learner) -> dict[str, int]:
    """The step of each module's last target update, where `COUNTS_ARE_METRICS`."""
    key = "last_target_update_ts"
    return {name: learner.metrics.peek((name, key), default=0) for name in learner.module.keys()}  # noqa: SIM118


def readable_metrics(state: StateDict) -> StateDict:
    """Ray 2.53 changed how metrics are stored, and its own conversion fails on some, such as
    DQN's. Of earlier ones the counters stay, and the rest start afresh."""
    stats = state["stats"]
    if RAY < (2, 53) or all("stats_cls_identifier" in each for each in stats.values()):
        return state
    sums = {key: each for key, each in stats.items() if each["reduce"] == "sum"}
    lifetime = {key: each for key, each in sums.items() if "_lifetime" in key}
    return {"stats": {key: {**each, "clear_on_reduce": False} for key, each in lifetime.items()}}


def recount(algorithm: Algorithm, buffers: Iterable[object]) -> None:
    """After a restore, have the Algorithm take the present totals for those that it saw last."""
    if not (COUNTS_ARE_METRICS and compat.is_new_stack(algorithm.config)):
        return
    sums = [*remote.on_learners(algorithm.learner_group, _report), *map(_report, buffers)]
    for group in remote.runner_groups(algorithm).values():
        sums += remote.on_runners(group, _report).values()
    for total in _totals(algorithm):
        if SENDER_REMEMBERS:
            total.values.append(0)  # a sender's first report turns the last value into NaN
        else:
            total._prev_merge_values.update(item for each in sums for item in each.items())


def _report(sender: object) -> dict[str, float]:
    if not SENDER_REMEMBERS:
        return {total.id_: total.peek() for total in _totals(sender)}
    for total in _totals(sender):
        total._reduce_history.append([np.nansum(total.values)])
    return {}


def _totals(owner: object) -> list[Any]:
    found = tree.flatten(owner.metrics.stats) if hasattr(owner, "metrics") else []
    return [each for each in found if each._reduce_method == "sum" and not each._clear_on_reduce]


def shut_down(learner: Learner) -> None:
    """Before Ray 2.56 nothing ends the learner thread, and it polls for ever."""
    thread = getattr(learner, "_learner_thread", None)
    if hasattr(learner, "shutdown"):
        learner.shutdown()
    elif thread and hasattr(thread, "request_stop"):
        thread.request_stop()
    elif thread:
        thread.stopped, queue = True, thread._in_queue
        wake = queue.add if hasattr(queue, "add") else queue.append
        wake(MultiAgentBatch({}, 0))
