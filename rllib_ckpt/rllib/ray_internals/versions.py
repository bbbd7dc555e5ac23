"""How Ray's releases differ."""

import ray
from ray.rllib.utils.metrics import metrics_logger

from rllib_ckpt.rllib.ray_types import (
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
METRIC_CLASSES = "stats_cls_lookup"  # a setting from Ray 2.53 on
_TARGET_UPDATE = "last_target_update_ts"
CRITIC_ADVICE = (
    "Ray 2.55 changed the critic for continuous actions. On a later Ray, "
    "`rllib_ckpt.load_algorithm` builds the earlier critic. An earlier Ray cannot build the later "
    "one, but `load_policy` and `warm_start` take the actor."
)


def vectorize_mode(mode: str) -> str:
    """Spells the mode for this Ray: earlier releases take only capitals, later ones lower case."""
    return mode.upper() if str(AlgorithmConfig().gym_env_vectorize_mode).isupper() else mode.lower()


def steps_sampled(runner: EnvRunner) -> int:
    name = "num_env_steps_sampled_lifetime"
    return runner.metrics.peek(name, default=0) if COUNTS_ARE_METRICS else getattr(runner, name, 0)


def target_updates(learner: Learner) -> dict[str, int]:
    """Returns the step of each module's last target update, where `COUNTS_ARE_METRICS`."""
    module_ids = learner.module.keys()
    return {each: learner.metrics.peek((each, _TARGET_UPDATE), default=0) for each in module_ids}


def set_target_updates(learner: Learner, steps: dict[str, int]) -> None:
    """Sets those steps, which the metrics that a later Ray saved do not bring back."""
    for module_id, now in target_updates(learner).items():
        if steps.get(module_id, now) != now:
            learner.metrics.log_value((module_id, _TARGET_UPDATE), steps[module_id], window=1)


def critics_differ(built: StateDict, saved: StateDict) -> bool:
    """Tells whether one set of weights is of SAC before Ray 2.55, and the other from then on."""
    joint, split = "qf_encoder.net.mlp.0.weight", "qf_encoder.fusion_layers.0.weight"
    return (joint in built and split in saved) or (split in built and joint in saved)


def is_later_class(module: str) -> bool:
    """Tells whether the module has classes that a config lists from Ray 2.53 on, and is missing."""
    return RAY < (2, 53) and module.startswith("ray.rllib.utils.metrics.stats.")


def without_metric_classes(config: StateDict) -> StateDict:
    """Returns a config's state that earlier releases can unpickle. Later ones have a default."""
    classes = config.get(METRIC_CLASSES)
    if classes is not None and classes != getattr(metrics_logger, "DEFAULT_STATS_CLS_LOOKUP", None):
        return config
    return {key: value for key, value in config.items() if key != METRIC_CLASSES}


def shut_down(learner: Learner) -> None:
    """Ends the learner thread. Before Ray 2.56 nothing else does, and it polls for ever."""
    thread = getattr(learner, "_learner_thread", None)
    if hasattr(learner, "shutdown"):
        learner.shutdown()
    elif thread and hasattr(thread, "request_stop"):
        thread.request_stop()
    elif thread:
        thread.stopped, queue = True, thread._in_queue
        wake = queue.add if hasattr(queue, "add") else queue.append
        wake(MultiAgentBatch({}, 0))
