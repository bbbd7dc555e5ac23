"""What an old-stack run would lose on the new stack, unless an override says what replaces it."""

from collections.abc import Iterator
from typing import Any, Literal

import gymnasium

from rllib_ckpt.reading.files.records import Record, fields_of, has_users_class, short_name
from rllib_ckpt.reading.releases import settings
from rllib_ckpt.reading.releases.view import Module
from rllib_ckpt.transfer.loading import trust
from rllib_ckpt.transfer.loading.config import without_effect
from rllib_ckpt.transfer.loading.job import Job
from rllib_ckpt.transfer.loading.policies import changes_to_template
from rllib_ckpt.transfer.migrating.translating import OFFLINE, Settings

_Lost = Iterator[tuple[str, str]]
# Each with the value that turns it off.
_IGNORED = {"replay_proportion": 0, "output": None, "_separate_vf_optimizer": False}
_OLD_CODE = {
    "callbacks_class": "callbacks",
    "custom_evaluation_function": "custom_evaluation_function",
    "before_learn_on_batch": "before_learn_on_batch",
    "env_runner_cls": "env_runner_cls",
}
_IN_EVALUATION = ("observation_filter", "model", "callbacks_class", "horizon", "exploration_config")


def check(job: Job) -> None:
    checkpoint = job.checkpoint
    configs = [checkpoint.config, *(m.config for m in checkpoint.modules.values() if m.weights)]
    if variables := trust.variables_set_by(job, configs):
        raise trust.refusal(job, variables)
    lost = [*_classes(job), *_env(job), *_evaluation(job)]
    for config in configs:
        lost += [*without_effect(config), *_settings(job, config), *_code(job, config)]
    job.refuse_lost(lost)


def clipping(job: Job, module: Module) -> float | Literal["sign", False]:
    """What the old stack did to the rewards that it sampled."""
    value = module.config.get("clip_rewards")
    if job.checkpoint.algorithm in OFFLINE:
        return False
    if module.connectors and "clip_rewards" not in job.overrides:  # which record it
        value = (value or True) if "ClipRewardAgentConnector" in module.connectors else False
    elif value is None:
        value = _is_atari(job.checkpoint.saved_config)
    return "sign" if value is True else abs(float(value)) or False


def _settings(job: Job, config: Settings) -> _Lost:
    for key, off in _IGNORED.items():
        if settings.is_set(config, key) and key not in job.overrides:
            flag = f"--set {key}={'null' if off is None else str(off).lower()}"
            yield f"{key}={config[key]} is not carried", f"`{key}={off}` ({flag}) to do without"
    algorithm = job.checkpoint.algorithm
    if algorithm not in OFFLINE and config.get("input_", "sampler") != "sampler":
        yield (
            f"it learned from input_={config['input_']}, and the new stack's {algorithm} cannot",
            '`input_="sampler"` (--set input_=sampler) to learn from the env',
        )
    default = "EpsilonGreedy" if algorithm == "DQN" else "StochasticSampling"
    if (name := settings.type_in(config.get("exploration_config")) or default) != default:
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
                f"{_named(code)} was written for the old stack",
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


def _env(job: Job) -> _Lost:
    if "env" not in job.overrides and _is_atari(job.checkpoint.config):
        advice = "`env=...` (--env) with an env that applies `wrap_deepmind`"
        yield "only the old stack wraps an Atari env by itself", advice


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


def _named(code: Any) -> str:
    return ", ".join(map(short_name, code if isinstance(code, list | tuple) else [code]))
