"""From a run's file to an enabled AlgorithmConfig."""

import dataclasses
import importlib
import inspect
import os
import pkgutil
import sys
from typing import Any

import gymnasium as gym
import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.models.catalog import MODEL_DEFAULTS
from ray.rllib.policy.policy import PolicySpec

from rllib_ckpt.api.enable import enable
from rllib_ckpt.cli.parsing import BadSetting
from rllib_ckpt.cli.runfile import checked, nearest, put
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.setting_names import REMOVED, RENAMED, SPELLED, Removed
from rllib_ckpt.rllib import classes

# Checkpoints refer to these two by their names here.
from rllib_ckpt.rllib.optimizing import LearnerWithOptimizer, PolicyWithOptimizer
from rllib_ckpt.rllib.ray_internals import compat

# How RLlib's config refuses a value.
_REFUSALS = ValueError, TypeError, AttributeError, AssertionError, NotImplementedError
_ONE_OPTIMIZER = ("PPO", "DQN", "APPO", "IMPALA", "BC", "MARWIL")
_BUFFER_KEYS = """
    prioritized_replay_alpha prioritized_replay_beta prioritized_replay_eps storage_unit
    replay_mode replay_sequence_length replay_burn_in worker_side_prioritization
""".split()  # noqa: SIM905


def build(run: dict[str, Any], path: str) -> Any:
    """Returns the enabled and validated config of a run that `runfile.read` has read."""
    sys.path.insert(0, os.getcwd())  # the file is the user's, and may name their code anywhere
    new = run["api_stack"] == "new"
    if not hasattr(classes, run["algorithm"]):
        raise BadSetting(f"{path}: algorithm", f"Ray {ray.__version__} has no {run['algorithm']}.")
    config = getattr(classes, run["algorithm"]).get_default_config()
    config.api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
    config.environment(_env(run["env"], f"{path}: env"))
    settings = _settings(run["config"], config, f"{path}: config.")
    if "pbt" in run:
        where = f"{path}: pbt.mutations."
        mutations = run["pbt"]["mutations"] = _renamed(run["pbt"]["mutations"], config, where)
        if not mutations:
            raise BadSetting(f"{path}: pbt", "`mutations` is missing.")
        for key, values in mutations.items():
            if not isinstance(values, list) or not values:
                raise BadSetting(where + str(key), f"expected a list of values, found {values!r}.")
            values[:] = [_settings({key: value}, config, where)[key] for value in values]
    try:
        config.rl_module(model_config=settings.pop("model_config", {}))
        config.update_from_dict(settings)
        if "optimizer" in run:
            _use_optimizer(config, run, f"{path}: optimizer")
        enable(config, **run["enable"]).copy().validate()
    except BadSetting:
        raise
    except (CheckpointError, *_REFUSALS) as error:
        raise BadSetting(path, str(error).split("To suppress all validation")[0]) from error
    return config


def _settings(given: dict[str, Any], config: AlgorithmConfig, prefix: str) -> dict[str, Any]:
    """Returns the `given` settings by today's names, and refuses any that would be ignored."""
    given, defaults = _renamed(given, config, prefix), _defaults(config)
    is_plain = isinstance(given.get("replay_buffer_config", {}), dict)
    if is_plain and "replay_buffer_config" in defaults:
        setting_names.modernise_buffer(given)
    for key in given.keys() - defaults.keys():
        if key in REMOVED or key in vars(config):
            advice = REMOVED.get(key, Removed()).advice
            raise BadSetting(prefix + key, f"RLlib no longer has this setting. {advice}")
    defaults = {k: v for k, v in defaults.items() if not k.startswith("_") or k in given}
    defaults |= {"lambda_": defaults["lambda"]} if "lambda" in defaults else {}
    if isinstance(ids := given.get("policies"), list):
        given["policies"] = {name: PolicySpec() for name in map(str, ids)}
    callbacks = given.pop("callbacks_class", None)
    settings = checked(given, defaults, prefix)
    if callbacks is not None:
        settings["callbacks_class"] = _imported(str(callbacks), f"{prefix}callbacks")
    new = compat.is_new_stack(config)
    right, wrong = ("model_config", "model") if new else ("model", "model_config")
    if wrong in settings:
        raise BadSetting(prefix + wrong, f"this API stack ignores it. Did you mean {right!r}?")
    if new and settings.get("observation_filter", "NoFilter") != "NoFilter":
        raise BadSetting(prefix + "observation_filter", "only the old API stack reads it.")
    if new and "train_batch_size" in settings and config._train_batch_size_per_learner:
        problem = "this algorithm ignores it. Did you mean 'train_batch_size_per_learner'?"
        raise BadSetting(prefix + "train_batch_size", problem)
    if right in settings:
        known = dataclasses.asdict(DefaultModelConfig()) if new else MODEL_DEFAULTS
        settings[right] = checked(settings[right], known, f"{prefix}{right}.")
    if (nested := settings.get("evaluation_config")) is not None:
        where = f"{prefix}evaluation_config"
        if not isinstance(nested, dict):
            raise BadSetting(where, f"expected keys and values, found {nested!r}.")
        settings["evaluation_config"] = _settings(nested, config, f"{where}.")
    if buffer := settings.get("replay_buffer_config"):
        known = dict.fromkeys(_BUFFER_KEYS) | {"capacity": 1} | config.replay_buffer_config
        where = f"{prefix}replay_buffer_config."
        settings["replay_buffer_config"] = checked(buffer, {**known, "type": None}, where)
    return settings


def _defaults(config: AlgorithmConfig) -> dict[str, Any]:
    defaults = {SPELLED.get(key, key): value for key, value in vars(config).items()}
    return {key: value for key, value in defaults.items() if not setting_names.is_deprecated(value)}


def _renamed(given: dict[str, Any], config: AlgorithmConfig, prefix: str) -> dict[str, Any]:
    """Gives the settings of earlier releases today's names, and refuses two that disagree."""
    defaults, given = _defaults(config), dict(given)
    if isinstance(given.get("multiagent"), dict):
        given |= given.pop("multiagent")
    for old in [key for key in given if key in RENAMED and key not in defaults]:
        new = SPELLED.get(RENAMED[old], RENAMED[old])
        if new in defaults and not new.startswith("_"):
            put(given, new, given.pop(old), old, prefix.rstrip("."))
    return given


def _env(name: str, where: str) -> Any:
    """Returns a Gymnasium id as it is, or the class that an import path names."""
    if name in gym.registry or ":" in name:
        return name
    if "." in name:
        return _imported(name, where)
    hint = nearest(name, gym.registry)
    if name.startswith("ALE/") or "Frameskip" in name:
        hint = f"Name the package that registers it: 'ale_py:{name}'."
    raise BadSetting(where, f"there is no env {name!r}. {hint}")


def _imported(name: str, where: str) -> type:
    try:
        found = pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError) as error:
        raise BadSetting(where, f"{name} does not import ({error}).") from error
    if not isinstance(found, type):
        raise BadSetting(where, f"expected the import path of a class, found {name!r}.")
    return found


def _use_optimizer(config: AlgorithmConfig, run: dict[str, Any], where: str) -> None:
    if run["algorithm"] not in _ONE_OPTIMIZER:
        raise BadSetting(where, f"only {', '.join(_ONE_OPTIMIZER)} take one.")
    options = dict(run["optimizer"])
    module, _, name = str(options.pop("class", "")).rpartition(".")
    try:
        library = importlib.import_module(module or "torch.optim")
    except ImportError as error:
        install = f"pip install {module.partition('.')[0].replace('_', '-')}"
        raise BadSetting(f"{where}.class", f"{error}. Try `{install}`.") from error
    found = {key: value for key, value in vars(library).items() if isinstance(value, type)}
    found = {key: cls for key, cls in found.items() if issubclass(cls, torch.optim.Optimizer)}
    if name not in found:
        raise BadSetting(f"{where}.class", f"there is no {name!r}. {nearest(name, found or [''])}")
    parameters = inspect.signature(found[name]).parameters
    if "lr" in options:
        raise BadSetting(f"{where}.lr", "give it as config.lr.")
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        checked(options, dict.fromkeys(parameters), f"{where}.")
    config.optimizer = {"class": f"{library.__name__}:{name}", **options}
    if compat.is_new_stack(config):
        base = classes.fitted(config.learner_class)
        config["_learner_class"] = classes.combined(base.__name__, LearnerWithOptimizer, base)
    else:
        base = classes.fitted(config.algo_class.get_default_policy_class(config))
        policy = classes.combined(base.__name__, PolicyWithOptimizer, base)
        config.multi_agent(policies={name: PolicySpec(policy) for name in config.policies})
