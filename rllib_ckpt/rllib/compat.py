"""What depends on Ray's private names. `require` turns a missing one into a clear error."""

import abc
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import ray
import tree
from ray._private.utils import estimate_available_memory
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.train._internal.session import _TrainingResult

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.state.rng import rngs_preserved

RAY = tuple(map(int, ray.__version__.split(".")[:2]))
# Where a new-stack runner holds its episodes under way.
EPISODES = "_ongoing_episodes" if RAY >= (2, 54) else "_episodes"

# Runners, Learners and buffers hold their step counts as metrics, and not as attributes.
COUNTS_ARE_METRICS = RAY < (2, 53)
# An Algorithm adds what a total grew by since it last saw it, and does not save what it saw.
ADDS_UP_GROWTH = (2, 50) <= RAY < (2, 53)

# The base of our mixins. It tells a type checker that RLlib's class supplies the rest.
Mixin: Any = object
# Python changes an object's class only to one with the same root, and an Algorithm's is ABC.
AbstractMixin: Any = abc.ABC


def require(obj: Any, *names: str) -> None:
    for name in names:
        if not hasattr(obj, name):
            owner = obj if isinstance(obj, type) else type(obj)
            raise CheckpointError(
                f"rllib_ckpt needs `{owner.__name__}.{name}`, which it does not find in Ray "
                f"{ray.__version__}. Install a Ray release that this rllib_ckpt declares."
            )


def is_a(obj: Any, name: str) -> bool:
    """`isinstance` by RLlib's class name, which spares importing every algorithm."""
    return any(cls.__name__ == name and is_stock(cls) for cls in type(obj).__mro__)


def is_stock(code: Any) -> bool:
    """Whether a class, function or method is Ray's own."""
    return (getattr(code, "__module__", None) or "").startswith("ray.")


def is_new_stack(config: Any) -> bool:
    return bool(config.enable_rl_module_and_learner)


def is_asynchronous(algorithm: Any) -> bool:
    return is_a(algorithm, "IMPALA")


def training_result(checkpoint: Any, metrics: dict[str, Any]) -> Any:
    return _TrainingResult(checkpoint, metrics)


def vectorize_mode(mode: str) -> str:
    """Earlier releases take it only in capitals, and later ones only in lower case."""
    return mode.upper() if str(AlgorithmConfig().gym_env_vectorize_mode).isupper() else mode.lower()


def steps_sampled(runner: Any) -> int:
    name = "num_env_steps_sampled_lifetime"
    return runner.metrics.peek(name, default=0) if COUNTS_ARE_METRICS else getattr(runner, name, 0)


def readable_metrics(state: dict[str, Any]) -> dict[str, Any]:
    """Ray 2.53 changed how metrics are stored, and its own conversion fails on some, such as
    DQN's. Of earlier ones the counters stay, and the rest start afresh."""
    stats = state["stats"]
    if RAY < (2, 53) or all("stats_cls_identifier" in each for each in stats.values()):
        return state
    sums = {key: each for key, each in stats.items() if each["reduce"] == "sum"}
    lifetime = {key: each for key, each in sums.items() if "_lifetime" in key}
    return {"stats": {key: {**each, "clear_on_reduce": False} for key, each in lifetime.items()}}


def lifetime_sums(owner: Any) -> dict[str, Any]:
    """For `ADDS_UP_GROWTH`: the running totals that `owner` reports, by their metric's id."""
    found = tree.flatten(owner.metrics.stats) if hasattr(owner, "metrics") else []
    return {s.id_: s.peek() for s in found if s._reduce_method == "sum" and not s._clear_on_reduce}


def count_from(algorithm: Any, sums: list[dict[str, Any]]) -> None:
    """Have the Algorithm take `sums` for the totals that it saw last."""
    for stats in tree.flatten(algorithm.metrics.stats):
        for each in sums:
            stats._prev_merge_values.update(each)


def target_updates(learner: Any) -> dict[str, Any]:
    """The step of each module's last target update, where `COUNTS_ARE_METRICS`."""
    key = "last_target_update_ts"
    return {name: learner.metrics.peek((name, key), default=0) for name in learner.module.keys()}  # noqa: SIM118


@contextlib.contextmanager
def all_policies_loaded(worker: Any) -> Iterator[None]:
    """With more policies than `policy_map_capacity`, a look at each would evict those in use,
    and with them the episodes under way."""
    policies = getattr(worker, "policy_map", None)
    if policies is None or len(policies) <= policies.capacity:
        yield
        return
    capacity, in_use, policies.capacity = policies.capacity, list(policies._deque), sys.maxsize
    try:
        with rngs_preserved():
            list(policies.values())
        yield
    finally:
        for policy_id in (i for i in in_use if i in policies):
            policies[policy_id]  # which makes it the most recent
        policies.capacity = capacity
        while len(policies._deque) > capacity:
            policies._stash_least_used_policy()


def free_memory() -> int:
    """In bytes, within a container's limit."""
    return int(estimate_available_memory())


def shut_down(learner: Any) -> None:
    """Before Ray 2.56 nothing ends the learner thread, and it polls for ever."""
    thread = getattr(learner, "_learner_thread", None)
    if hasattr(learner, "shutdown"):
        learner.shutdown()
    elif thread and hasattr(thread, "request_stop"):
        thread.request_stop()
    elif thread:
        thread.stopped, queue = True, thread._in_queue
        (queue.add if hasattr(queue, "add") else queue.append)(MultiAgentBatch({}, 0))  # wakes it


def calling_from_checkpoint() -> dict[str, Any] | None:
    """The arguments of a running stock `Algorithm.from_checkpoint`.

    On the old stack it reads the files itself and hands the new Algorithm only their content.
    Its frame is the one place to learn the folder, which holds the manifest and the buffer.
    """
    frame: Any = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "from_checkpoint" and frame.f_globals is _ALGORITHM_GLOBALS:
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


_ALGORITHM_GLOBALS = vars(sys.modules[Algorithm.__module__])
