"""What a migration refuses, by the settings alone, so that it needs no code to tell.

Some things have no counterpart among the new stack's default modules and connectors. Others the run
would lose, unless an override says what replaces them.
"""

from collections.abc import Iterator
from typing import Any, Literal

import gymnasium
import numpy as np
import tree
from gymnasium import spaces
from ray.rllib.utils import force_list

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import Record, fields_of, has_users_class, short_name
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.view import Checkpoint, Module
from rllib_ckpt.serving.observations import leaves
from rllib_ckpt.serving.stacks.old_networks import is_preprocessed
from rllib_ckpt.transfer.loading import trust
from rllib_ckpt.transfer.loading.config import without_effect
from rllib_ckpt.transfer.loading.load_job import Job
from rllib_ckpt.transfer.loading.stacks.old_loading import OLD_CONNECTORS, changes_to_template

Settings = dict[str, Any]
_Lost = Iterator[tuple[str, str]]

ALGORITHMS = ("PPO", "APPO", "IMPALA", "DQN", "SAC", "BC", "MARWIL")
OFFLINE = ("BC", "MARWIL")
KEEP_THE_WEIGHTS = (
    "To keep its weights, build a new-stack algorithm and call "
    "`rllib_ckpt.warm_start(algorithm, path)`."
)
# By the setting that turns it on.
_IN_MODEL = {
    "custom_model": "a custom ModelV2",
    "custom_action_dist": "a custom action distribution",
    "custom_preprocessor": "a custom preprocessor",
    "use_attention": "an attention net",
}
_IN_LSTM = {
    "lstm_use_prev_action": "an LSTM that takes the previous action",
    "lstm_use_prev_reward": "an LSTM that takes the previous reward",
}
_IN_CONFIG = {
    "noisy": "noisy layers",
    "observation_fn": "an observation function",
    "_use_beta_distribution": "a Beta distribution",
}
_ATARI_SHAPES = ((128,), (210, 160, 3))  # by which the old stack rescales any observation
# Each with the value that turns it off.
_IGNORED = {"replay_proportion": 0, "output": None, "_separate_vf_optimizer": False}
_OLD_CODE = {
    "callbacks_class": "callbacks",
    "custom_evaluation_function": "custom_evaluation_function",
    "before_learn_on_batch": "before_learn_on_batch",
    "env_runner_cls": "env_runner_cls",
}
_IN_EVALUATION = ("observation_filter", "model", "callbacks_class", "horizon", "exploration_config")


class NoCounterpart(CheckpointError):
    """The old-stack policy cannot be expressed on the new stack."""


def refusal(subject: str, what: str) -> NoCounterpart:
    return NoCounterpart(
        f"{subject} has {what}, for which the new API stack has no counterpart. {KEEP_THE_WEIGHTS}"
    )


def require_counterparts(checkpoint: Checkpoint) -> None:
    if checkpoint.algorithm not in ALGORITHMS:
        raise NoCounterpart(
            f"{checkpoint.folder} is of {checkpoint.algorithm or 'an unknown algorithm'}, and only "
            f"{', '.join(ALGORITHMS)} move to the new API stack. {KEEP_THE_WEIGHTS}"
        )
    for policy_id, module in checkpoint.modules.items():
        found = [*_in_settings(module.config), *_in_algorithm(checkpoint, module)]
        found += _in_observations(module)
        if found and module.weights:
            raise refusal(f"Policy {policy_id}", found[0])


def _in_settings(config: dict[str, Any]) -> list[str]:
    found = [f"{what} ({key})" for key, what in _IN_CONFIG.items() if config.get(key)]
    for name in ("model", "policy_model_config", "q_model_config"):
        model = fields_of(config.get(name))
        table = _IN_MODEL | (_IN_LSTM if model.get("use_lstm") else {})
        found += [f"{what} ({name}.{key})" for key, what in table.items() if model.get(key)]
    return found


def _in_algorithm(checkpoint: Checkpoint, module: Module) -> list[str]:
    config = module.config
    if checkpoint.algorithm == "DQN" and config.get("dueling", True):
        if config.get("num_atoms", 1) > 1:
            return ["a dueling head that is also distributional (num_atoms)"]
        if not config.get("hiddens", True):
            return ["a dueling head without layers (hiddens=[])"]
    if checkpoint.algorithm in OFFLINE and module.filter:
        return ["an observation filter in offline training"]
    if _holds_integers(module.action_space):
        return ["actions in a Box of integers"]
    is_continuous = isinstance(module.action_space, spaces.Box)
    if checkpoint.algorithm == "SAC" and is_continuous and not config.get("normalize_actions", 1):
        return ["actions that are not squashed (normalize_actions=False)"]
    if checkpoint.algorithm == "SAC" and not is_continuous and not config.get("twin_q", True):
        return ["discrete actions and a single critic (twin_q=False)"]
    return []


def _in_observations(module: Module) -> list[str]:
    found = [f"the connector {c}" for c in module.connectors if c not in OLD_CONNECTORS]
    if not isinstance(module.observation_space, spaces.Space):
        return found
    if module.filter and _holds_integers(module.observation_space):
        found.append("an observation filter whose output is rounded to the integers of its Box")
    for leaf in tree.flatten(leaves(module.observation_space)):
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) and leaf.start.any():
            found.append(f"observations of {leaf}, which do not start at 0")
        if leaf.shape in _ATARI_SHAPES and is_preprocessed(module):
            found.append(f"the Atari preprocessor for observations of shape {leaf.shape}")
    return found


def _holds_integers(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer)


def refuse_losses(job: Job) -> None:
    checkpoint = job.checkpoint
    configs = [checkpoint.config, *(m.config for m in checkpoint.modules.values() if m.weights)]
    if variables := trust.variables_set_by(job, configs):
        raise trust.refusal(job, variables)
    lost = list(_classes(job))
    if "env" not in job.overrides and _is_atari(checkpoint.config):
        advice = "`env=...` (--env) with an env that applies `wrap_deepmind`"
        lost.append(("only the old stack wraps an Atari env by itself", advice))
    lost += _evaluation(job)
    for config in configs:
        lost += [*without_effect(config), *_settings(job, config), *_code(job, config)]
    job.refuse_lost(lost)


def _settings(job: Job, config: Settings) -> _Lost:
    for key, off in _IGNORED.items():
        if setting_names.is_set(config, key) and key not in job.overrides:
            flag = f"--set {key}={'null' if off is None else str(off).lower()}"
            yield f"{key}={config[key]} is not carried", f"`{key}={off}` ({flag}) to do without"
    algorithm = job.checkpoint.algorithm
    if algorithm not in OFFLINE and config.get("input_", "sampler") != "sampler":
        yield (
            f"it learned from input_={config['input_']}, and the new stack's {algorithm} cannot",
            '`input_="sampler"` (--set input_=sampler) to learn from the env',
        )
    default = "EpsilonGreedy" if algorithm == "DQN" else "StochasticSampling"
    if (name := setting_names.type_in(config.get("exploration_config")) or default) != default:
        yield (
            f"it explores with {name}, which the new stack lacks",
            f'`exploration_config={{"type": "{default}"}}` '
            f"(--set exploration_config.type={default})",
        )


def _code(job: Job, config: Settings) -> _Lost:
    names = _OLD_CODE | {key: key for key in config if str(key).startswith("callbacks_on_")}
    for key, argument in names.items():
        code = config.get(key)
        code = Record(code) if isinstance(code, str) and "." in code else code
        if key not in job.overrides and has_users_class(code):
            yield (
                f"{', '.join(map(short_name, force_list(code)))} was written for the old stack",
                f"`{argument}=...` for the new one, or None (--set {argument}=null) to do without",
            )


def _classes(job: Job) -> _Lost:
    checkpoint = job.checkpoint
    found = [each.cls for each in checkpoint.modules.values() if each.weights]
    found = [] if "_learner_class" in job.overrides else found
    for cls in [] if "algo_class" in job.overrides else [checkpoint.algorithm_class, *found]:
        if has_users_class(cls) or changes_to_template(cls):
            name = checkpoint.algorithm
            yield (
                f"the class {short_name(cls)} was written for the old stack",
                "`algo_class=...` or `learner_class=...` for the new one, or "
                f'`algo_class="{name}"` (--set algo_class={name}) for RLlib\'s own',
            )


def _evaluation(job: Job) -> _Lost:
    config = job.checkpoint.config
    evaluation = fields_of(config.get("evaluation_config"))
    keys = [key for key in _IN_EVALUATION if evaluation.get(key) not in (None, config.get(key))]
    keys += ["input_"] if evaluation.get("input_") not in (None, "sampler") else []
    for key in keys if config.get("evaluation_interval") else ():
        yield (
            f"its evaluation has its own {key}, which is not carried",
            f'`evaluation_config={{"{key}": None}}` (--set evaluation_config.{key}=null)',
        )


def _is_atari(config: Settings) -> bool:
    env = config.get("env")
    name = env.removeprefix("ale_py:") if isinstance(env, str) else ""
    is_ales = "ale_py" in str(getattr(gymnasium.registry.get(name), "entry_point", ""))
    return bool(config.get("_is_atari")) or is_ales or name.startswith("ALE/")


def clipping(job: Job, module: Module) -> float | Literal["sign", False]:
    """Returns what the old stack did to the rewards that it sampled."""
    value = module.config.get("clip_rewards")
    if job.checkpoint.algorithm in OFFLINE:
        return False
    if module.connectors and "clip_rewards" not in job.overrides:  # which record it
        value = (value or True) if "ClipRewardAgentConnector" in module.connectors else False
    elif value is None:
        value = _is_atari(job.checkpoint.saved_config)
    return "sign" if value is True else abs(float(value)) or False
