"""A config of any release, under today's names."""

import re
from typing import Any

from rllib_ckpt.reading.files.records import Record, fields_of, name_of
from rllib_ckpt.reading.releases.spaces import is_space, to_space

DEPRECATED = -1  # RLlib's value for a setting that is no longer used

# Today's attribute of `AlgorithmConfig`, and the names it has had or goes by in a dict.
_NAMES = {
    "framework_str": "framework",
    "lambda_": "lambda",
    "input_": "input",
    "callbacks_class": "callbacks",
    "custom_evaluation_function": "custom_eval_function",
    "create_env_on_local_worker": "create_env_on_driver",
    "num_env_runners": "num_workers num_rollout_workers",
    "num_envs_per_env_runner": "num_envs_per_worker",
    "num_cpus_per_env_runner": "num_cpus_per_worker",
    "num_gpus_per_env_runner": "num_gpus_per_worker",
    "custom_resources_per_env_runner": "custom_resources_per_worker",
    "num_cpus_for_main_process": "num_cpus_for_driver num_cpus_for_local_worker",
    "num_learners": "num_learner_workers",
    "num_cpus_per_learner": "num_cpus_per_learner_worker",
    "num_gpus_per_learner": "num_gpus_per_learner_worker",
    "evaluation_num_env_runners": "evaluation_num_workers",
    "evaluation_duration": "evaluation_num_episodes",
    "ignore_env_runner_failures": "ignore_worker_failures",
    "restart_failed_env_runners": "recreate_failed_workers recreate_failed_env_runners",
    "metrics_num_episodes_for_smoothing": "metrics_smoothing_episodes",
    "metrics_episode_collection_timeout_s": "collect_metrics_timeout",
    "min_time_s_per_iteration": "min_iter_time_s min_time_s_per_reporting",
    "min_train_timesteps_per_iteration": "min_train_timesteps_per_reporting",
    "min_sample_timesteps_per_iteration": (
        "timesteps_per_iteration min_sample_timesteps_per_reporting"
    ),
    "update_worker_filter_stats": "synchronize_filters",
    "minibatch_size": "sgd_minibatch_size mini_batch_size_per_learner _minibatch_size",
    "num_epochs": "num_sgd_iter",
    "shuffle_batch_per_epoch": "shuffle_sequences",
    "num_steps_sampled_before_learning_starts": "learning_starts",
    "q_model_config": "Q_model",
    "policy_model_config": "policy_model",
    "_train_batch_size_per_learner": "train_batch_size_per_learner",
    "_model_config": "model_config model_config_dict _model_config_dict",
    "_rl_module_spec": "rl_module_spec",
    "_learner_class": "learner_class",
    "_learner_connector": "learner_connector",
    "_env_to_module_connector": "env_to_module_connector",
    "_module_to_env_connector": "module_to_env_connector",
    "enable_rl_module_and_learner": "_enable_new_api_stack _enable_learner_api",
}
RENAMED = {old: new for new, olds in _NAMES.items() for old in olds.split()}
# Before Ray 2.0, these lay beside `replay_buffer_config` and not in it.
_BUFFER = {
    "buffer_size": "capacity",
    "prioritized_replay_alpha": "prioritized_replay_alpha",
    "prioritized_replay_beta": "prioritized_replay_beta",
    "prioritized_replay_eps": "prioritized_replay_eps",
    "worker_side_prioritization": "worker_side_prioritization",
    "replay_sequence_length": "replay_sequence_length",
}
_OLD_BUFFER_KEYS = ("learning_starts", "replay_batch_size", "prioritized_replay")


def modernise(saved: object) -> dict[str, Any]:
    """A config dict or `AlgorithmConfig` as a dict by today's names. Unknown names stay."""
    fields = dict(fields_of(saved))
    fields |= fields_of(fields.pop("multiagent", None))
    config = {key: value for key, value in fields.items() if key not in RENAMED}
    for old, new in RENAMED.items():
        value = fields.get(old, DEPRECATED)
        if not is_deprecated(value) and (value is not None or config.get(new) is None):
            config[new] = value
    for key, value in config.items():
        if is_space(value):
            config[key] = to_space(value)
    if config.get("minibatch_size") == "auto":  # IMPALA's word for the whole batch
        config["minibatch_size"] = None
    modernise_buffer(config)
    if config.get("evaluation_config"):
        # Ray 1.x and 2.0 keep a whole config here. What overrides nothing is dropped.
        evaluation = modernise({**fields_of(config["evaluation_config"]), "evaluation_config": {}})
        del evaluation["evaluation_config"]
        if "evaluation_interval" in evaluation:
            evaluation = {k: v for k, v in evaluation.items() if _overrides(k, v, config)}
        config["evaluation_config"] = evaluation
    return config


def modernise_buffer(config: dict[str, Any]) -> None:
    buffer = dict(fields_of(config.get("replay_buffer_config")))
    for old, new in _BUFFER.items():
        if config.get(old) is not None and not is_deprecated(config[old]):
            buffer.setdefault(new, config.pop(old))
    if isinstance(prioritized := config.get("prioritized_replay"), bool):
        buffer["type"] = f"MultiAgent{'Prioritized' if prioritized else ''}ReplayBuffer"
        del config["prioritized_replay"]
    if not is_deprecated(starts := buffer.get("learning_starts", DEPRECATED)):
        config.setdefault("num_steps_sampled_before_learning_starts", starts)
    if buffer:
        config["replay_buffer_config"] = {
            key: value for key, value in buffer.items() if key not in _OLD_BUFFER_KEYS
        }


def _overrides(key: str, value: Any, config: dict[str, Any]) -> bool:
    if key.startswith(("evaluation_", "polic", "in_evaluation")):
        return False
    return key not in config or repr(value) != repr(config[key])


def is_deprecated(value: object) -> bool:
    return type(value) is int and value == DEPRECATED


def without_deprecated(saved: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in saved.items() if not is_deprecated(defaults.get(key))}


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, nested dicts merged too. A dict of another "type" replaces."""
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        if key == "_model_config":  # which may be RLlib's dataclass
            old = fields_of(old)
        both = isinstance(old, dict) and isinstance(value, dict)
        if both and key != "policies" and not _changes_type(old, value):  # type: ignore[arg-type]
            value = merge(old, value)  # type: ignore[arg-type]
        merged[key] = value
    return merged


def _changes_type(old: dict, new: dict) -> bool:
    if "type" not in old or "type" not in new:
        return False
    kinds = (k if isinstance(k, str) else name_of(k) for k in (old["type"], new["type"]))
    return len({kind.rpartition(".")[2] for kind in kinds}) > 1


def from_json(value: Any, pickled: Any = None) -> Any:
    """Tune's params.json has only the `repr` of a class or function; params.pkl may have more."""
    if isinstance(value, dict):
        others = {str(key): item for key, item in fields_of(pickled).items()}
        return {key: from_json(item, others.get(key)) for key, item in value.items()}
    if isinstance(value, list):  # also a tuple, such as a policy's class, spaces and config
        items = pickled.args if isinstance(pickled, Record) else pickled
        if not isinstance(items, tuple | list) or len(items) != len(value):
            items = [None] * len(value)
        return [from_json(item, other) for item, other in zip(value, items, strict=True)]
    if isinstance(value, str) and pickled is not None and not isinstance(pickled, str):
        return pickled
    if isinstance(value, str) and (found := re.fullmatch(r"<class '([\w.<>]+)'>", value)):
        return Record(found[1])
    if isinstance(value, str) and re.fullmatch(r"<.* at 0x[0-9a-fA-F]+>", value):
        return Record(value.split()[value.startswith("<function")].lstrip("<"), embedded=True)
    return value
