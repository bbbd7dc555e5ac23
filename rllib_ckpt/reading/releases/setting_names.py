"""The table of RLlib's renamed and removed settings, and a config of any release in today's names.

`modernise` is the first of two passes over a saved config, and every reader makes it. The second,
from the old API stack to the new, is in `transfer/migrating/new_config.py`.
"""

import re
from typing import Any, NamedTuple

from rllib_ckpt.reading.files.records import Record, fields_of, name_of
from rllib_ckpt.reading.releases.view import is_space, to_space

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
# The attributes that a run file spells in another way.
SPELLED = {"lambda_": "lambda", "input_": "input", "framework_str": "framework"}
SPELLED |= {f"_{name}": name for name in ("model_config", "train_batch_size_per_learner")}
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
# The settings that only the old API stack has.
OLD_STACK = {"model", "q_model_config", "policy_model_config", "preprocessor_pref"}
OLD_STACK |= {"exploration_config", "optimization", "lr_schedule", "entropy_coeff_schedule"}


class Removed(NamedTuple):
    """A setting that RLlib no longer has."""

    advice: str = "Remove it."  # for a run file that gives it
    env_must: str = ""  # if it shaped a run's episodes, what an env has to do in its place
    has_moved: bool = False  # into another setting, so it is not simply left out


REMOVED = {
    "horizon": Removed(
        "Limit the episodes in the env, as `env_config: {max_episode_steps: 200}` does.",
        env_must="ends its episodes there, as with Gymnasium's TimeLimit",
    ),
    "no_done_at_end": Removed(env_must="truncates its episodes and does not terminate them"),
    "env_task_fn": Removed(env_must="sets its own task"),
    "soft_horizon": Removed(),
    "sample_async": Removed(),
    "vf_share_layers": Removed(
        "Give it under `model`, or under `model_config` on the new stack.", has_moved=True
    ),
}
DROPPED = {name for name, removed in REMOVED.items() if not removed.has_moved}


def modernise(saved: object) -> dict[str, Any]:
    """Returns a config dict or `AlgorithmConfig` as a dict by today's names. Unknown names stay."""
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
    """Moves the buffer's settings of Ray 1.x into `replay_buffer_config`, in place."""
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
    """Returns the saved settings but for those that today's `defaults` mark as deprecated."""
    return {key: value for key, value in saved.items() if not is_deprecated(defaults.get(key))}


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes`, nested dicts merged too. A dict of another "type" replaces."""
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        if key == "_model_config":  # which may be RLlib's dataclass
            old = fields_of(old)
        if isinstance(old, dict) and isinstance(value, dict) and key != "policies":
            changes_type = "type" in old and "type" in value and type_in(old) != type_in(value)
            value = value if changes_type else merge(old, value)
        merged[key] = value
    return merged


def type_in(section: object) -> str:
    """Returns the bare name of the class that a section such as `exploration_config` has as "type".

    The section may hold a class, its record, its name or its import path. If none, it is "".
    """
    kind = fields_of(section).get("type") or ""
    return (kind if isinstance(kind, str) else name_of(kind)).rpartition(".")[2]


def is_set(config: dict[str, Any], key: str) -> bool:
    """Tells whether the setting is there, turned on, and not marked as deprecated."""
    return bool(config.get(key)) and not is_deprecated(config[key])


def from_json(value: Any, pickled: Any = None) -> Any:
    """Returns Tune's params.json, in which a class or function is only its `repr`, with records.

    Where `pickled`, the content of params.pkl, has more, that is taken.
    """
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
