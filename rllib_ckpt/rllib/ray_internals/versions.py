"""How Ray's releases differ."""

from collections.abc import Iterable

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
# An Algorithm adds what a total grew by since it last saw it, and does not save what it saw.
ADDS_UP_GROWTH = (2, 50) <= RAY < (2, 53)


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
    if not (ADDS_UP_GROWTH and compat.is_new_stack(algorithm.config)):
        return
    sums = [*remote.on_learners(algorithm.learner_group, _totals), *map(_totals, buffers)]
    for group in remote.runner_groups(algorithm).values():
        sums += remote.on_runners(group, _totals).values()
    for stats in tree.flatten(algorithm.metrics.stats):
        for each in sums:
            stats._prev_merge_values.update(each)


def _totals(owner: object) -> dict[str, float]:
    found = tree.flatten(owner.metrics.stats) if hasattr(owner, "metrics") else []
    return {s.id_: s.peek() for s in found if s._reduce_method == "sum" and not s._clear_on_reduce}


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
