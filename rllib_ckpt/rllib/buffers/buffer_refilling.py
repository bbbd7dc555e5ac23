"""A run that resumes without its replay buffer fills it again before it learns.

RLlib waits until the run's lifetime steps reach a setting, which a resumed run has long passed.
"""

import contextlib
from collections.abc import Iterator

from ray.rllib.utils import metrics

from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.configs import Unsaved
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig

# DreamerV3 has none. It looks at the buffer itself, and samples until that holds a batch.
_SETTING = "num_steps_sampled_before_learning_starts"


def steps_wanted(algorithm: Algorithm) -> int:
    return vars(algorithm.config).get(_SETTING) or 0


def begin(algorithm: Algorithm) -> None:
    """Once the counters are restored. What the live buffer still holds counts as filled."""
    since = _steps_sampled(algorithm) - _steps_held(algorithm) if steps_wanted(algorithm) else 0
    checkpointer_of(algorithm).refills_since = since if since > 0 else None


def begin_if_empty(algorithm: Algorithm) -> None:
    if buffer_saving.of(algorithm) and not _steps_held(algorithm):
        begin(algorithm)


@contextlib.contextmanager
def postponing(algorithm: Algorithm) -> Iterator[None]:
    """Around a step. The setting reads higher, and its stored value, which saves take, stays."""
    checkpointer, config = checkpointer_of(algorithm), algorithm.config
    if checkpointer.refills_since and checkpointer.refills_since == _steps_sampled(algorithm):
        begin(algorithm)  # the user's own code may have filled the buffer since the restore
    if (since := checkpointer.refills_since) is None:
        yield
        return

    def raised(config: AlgorithmConfig) -> int:
        return vars(config)[_SETTING] + since

    def store(config: AlgorithmConfig, value: int) -> None:
        vars(config)[_SETTING] = value

    own = type(config)
    config["__class__"] = type(own.__name__, (Unsaved, own), {_SETTING: property(raised, store)})
    try:
        yield
    finally:
        config["__class__"] = own
    if _steps_sampled(algorithm) > since + steps_wanted(algorithm):
        checkpointer.refills_since = None


def _steps_held(algorithm: Algorithm) -> int:
    return sum(map(len, buffer_saving.of(algorithm).values()))


def _steps_sampled(algorithm: Algorithm) -> int:
    """The count that RLlib compares with the setting."""
    by_agent = algorithm.config.count_steps_by == "agent_steps"
    if not compat.is_new_stack(algorithm.config):
        name = metrics.NUM_AGENT_STEPS_SAMPLED if by_agent else metrics.NUM_ENV_STEPS_SAMPLED
        return int(algorithm._counters.get(name, 0))
    if by_agent:
        key = metrics.ENV_RUNNER_RESULTS, metrics.NUM_AGENT_STEPS_SAMPLED_LIFETIME
        return int(sum(algorithm.metrics.peek(key, default={}).values()))
    key = metrics.ENV_RUNNER_RESULTS, metrics.NUM_ENV_STEPS_SAMPLED_LIFETIME
    return int(algorithm.metrics.peek(key, default=0))
