"""Old-stack settings as new-stack settings.

Numbers and plain words are carried over. Text that RLlib would import, and any object, is carried
only by a rule of its own, so that a checkpoint that is not trusted runs no code.
"""

import glob
import os
import re
from typing import Any

from ray.rllib.utils import force_list

from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import settings
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.old_input import OldStackPreLearner
from rllib_ckpt.rllib.ray_types import AlgorithmConfig
from rllib_ckpt.transfer.loading.trust import ENVIRONMENT_VARIABLES

Settings = dict[str, Any]
OFFLINE = ("BC", "MARWIL")

# The new stack refuses these, or a rule below replaces them.
OLD_ONLY = settings.OLD_STACK | {
    *("hiddens", "observation_filter", "replay_buffer_config", "input_", "render_env"),
    *("num_gpus", "simple_optimizer", "num_multi_gpu_tower_stacks", "minibatch_buffer_size"),
    *("replay_proportion", "framework_str"),
    *("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2"),
}
# A saved config has these too, but the old stack has not read them, or has meant another thing.
_NOT_CARRIED = re.compile(
    r"_.*|num_\w*learners?|\w*output\w*|input_\w*|torch_compile\w*|policies_to_train|algo_class"
    r"|env|learner_queue_size|grad_clip_by|worker_index|in_evaluation|\w*_(fn|cls|class|space)"
)
_REPORTING = ("off_policy_estimation_methods", "logger_config")
_RESOURCES = ("custom_resources_per_env_runner", "custom_resources_for_main_process")


def plain(old: Settings, defaults: AlgorithmConfig) -> Settings:
    """Those that mean the same on both stacks."""
    return {
        key: value
        for key, value in old.items()
        if key in vars(defaults) and key not in OLD_ONLY and not _NOT_CARRIED.fullmatch(key)
        if _is_plain(value) and not any(map(settings.is_deprecated, (value, defaults[key])))
        if value is not None or not key.startswith("min_")  # which None no longer turns off
    }


def translated(old: Settings, defaults: AlgorithmConfig, checkpoint: Checkpoint) -> Settings:
    new, algorithm = plain(old, defaults), checkpoint.algorithm
    new |= {key: old[key] for key in _RESOURCES + ENVIRONMENT_VARIABLES if old.get(key)}
    new["grad_clip_by"] = "global_norm"  # the only way of the old stack's torch policies
    for key in ("lr", "entropy_coeff"):
        if old.get(f"{key}_schedule") and key in vars(defaults):
            new[key] = _schedule(old[f"{key}_schedule"], _env_steps_per_step(checkpoint))
    gpus = old.get("num_gpus") or 0
    new["num_learners"] = int(gpus) if gpus > 1 else 0
    new["num_gpus_per_learner"] = min(gpus, 1)
    if size := old.get("_train_batch_size_per_learner") or old.get("train_batch_size"):
        new["_train_batch_size_per_learner"] = size // max(new["num_learners"], 1)
    if isinstance(new.get("minibatch_size"), int):  # which was of all GPUs together
        new["minibatch_size"] //= max(new["num_learners"], 1)
    if algorithm == "DQN":
        new["epsilon"] = _epsilon(fields_of(old.get("exploration_config")))
    elif algorithm == "SAC":
        new |= _sac_rates(fields_of(old.get("optimization")), defaults)
    elif algorithm == "APPO":  # it counted other things
        new.pop("target_network_update_freq", None)
    return new


def replay_buffer(old: Settings, defaults: AlgorithmConfig, is_multi_agent: bool) -> Settings:
    saved = defaults.replay_buffer_config | fields_of(old.get("replay_buffer_config"))
    prefix = "MultiAgent" if is_multi_agent else ""
    if "Prioritized" not in settings.type_in(saved):
        return {"type": f"{prefix}EpisodeReplayBuffer", "capacity": int(saved["capacity"])}
    return {
        "type": f"{prefix}PrioritizedEpisodeReplayBuffer",
        "capacity": int(saved["capacity"]),
        "alpha": saved.get("prioritized_replay_alpha", saved["alpha"]),
        "beta": saved.get("prioritized_replay_beta", saved["beta"]),
    }


def offline_input(old: Settings) -> Settings:
    """Empty unless there are files of the old stack's JSON, which the run has read."""
    paths, dataset = old.get("input_"), fields_of(old.get("input_config"))
    if paths == "dataset":
        paths = dataset.get("paths") if dataset.get("format") == "json" else None
    files = []
    for path in list(paths) if isinstance(paths, dict) else force_list(paths):  # a dict mixes them
        if isinstance(path, str):
            files += [path] if "://" in path else sorted(glob.glob(os.path.expanduser(path)))
    if not files:
        return {}
    return {
        "input_": files,
        "input_read_method": "read_text",
        "input_read_sample_batches": True,
        "prelearner_class": OldStackPreLearner,
    }


def remarks(old: Settings, checkpoint: Checkpoint) -> list[str]:
    """For the log."""
    notes, scale = [], _env_steps_per_step(checkpoint)
    if scale != 1 and (old.get("lr_schedule") or old.get("entropy_coeff_schedule")):
        notes.append(
            f"its schedules now count env steps, so their steps were multiplied by {scale:.3g}"
        )
    if idle := [key for key in _REPORTING if settings.is_set(old, key)]:
        notes.append(f"it reports without {', '.join(idle)}")
    return notes


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return value.isidentifier()
    return value is None or isinstance(value, int | float)


def _env_steps_per_step(checkpoint: Checkpoint) -> float:
    """The new stack's schedules count env steps. The old stack's count agent steps, but in DQN."""
    by_env, by_agent = (checkpoint.counters.get(f"num_{n}_steps_sampled") for n in ("env", "agent"))
    return by_env / by_agent if by_env and by_agent and checkpoint.algorithm != "DQN" else 1.0


def _schedule(points: list[Any], scale: float = 1.0) -> list[list[float]]:
    """The new stack's must begin at step 0 and have an end."""
    schedule = [[round(step * scale), float(value)] for step, value in points]
    if schedule[0][0] > 0:  # before its first point, the old stack's has its last value
        schedule = [[0, schedule[-1][1]], [schedule[0][0] - 1, schedule[-1][1]], *schedule]
    return schedule if len(schedule) > 1 else [*schedule, [1, schedule[0][1]]]


def _epsilon(exploration: Settings) -> list[list[float]]:
    first, last = exploration.get("initial_epsilon", 1.0), exploration.get("final_epsilon", 0.02)
    start = exploration.get("warmup_timesteps", 0)
    warm_up = [[0, first]] if start else []
    end = start + max(exploration.get("epsilon_timesteps", 10000), 1)
    return _schedule([*warm_up, [start, first], [end, last]])


def _sac_rates(saved: Settings, defaults: AlgorithmConfig) -> Settings:
    rates = defaults.optimization | saved
    return {
        "lr": None,
        "actor_lr": rates["actor_learning_rate"],
        "critic_lr": rates["critic_learning_rate"],
        "alpha_lr": rates["entropy_learning_rate"],
    }
