"""The keys of a run's YAML file, with one-line errors. What needs RLlib is in `configuring`.

A file that was written for `rllib train` or Tune is first translated to this package's keys.
"""

import contextlib
import difflib
import math
import re
import sys
from collections.abc import Iterable
from typing import Any

from rllib_ckpt.cli import parsing
from rllib_ckpt.cli.parsing import BadSetting
from rllib_ckpt.reading.releases import results, setting_names

_ALGORITHMS = "PPO DQN SAC TQC APPO IMPALA BC MARWIL CQL IQL DreamerV3"

# Each key with its default, or with an example of its type where the key is optional.
_DEFAULTS = {
    "api_stack": "new",
    "iterations": 10,
    "checkpoint_every": 5,
    "stop": {},
    "enable": {},
    "config": {},
}
_OPTIONAL: dict[str, Any] = {"algorithm": "", "env": "", "optimizer": {}, "pbt": {}}
_RETENTION = {"keep": 1, "keep_best": 1, "keep_every": 1, "best": "", "mode": ""}
_OPTIONAL |= {"restore": "", **_RETENTION}
_KEYS = _DEFAULTS | _OPTIONAL
_ENABLE = {"verify_every": 10, "on_mismatch": "raise", "save_attributes": "changed"}
_ENABLE |= {"save_buffer": True, "renamed": {}, "start_fresh": []}
_ENABLE |= dict.fromkeys(("exact_resume", "background", "accept_changed_outputs"), False)
_PBT = {"trials": 4, "perturbation_interval": 2, "mutations": {}}
_OWN = {*_KEYS, *_ENABLE, *_PBT}
_ACTIVATIONS = ("relu", "tanh", "elu", "silu", "swish", "linear", "sigmoid", "gelu")
_CHOICES: dict[str, tuple[str, ...]] = {
    "algorithm": tuple(_ALGORITHMS.split()),
    "api_stack": ("new", "old"),
    "on_mismatch": ("raise", "warn"),
    "save_attributes": ("changed", "listed"),
    "mode": ("max", "min"),
    "framework": ("torch", "tf", "tf2"),
    "batch_mode": ("truncate_episodes", "complete_episodes"),
    "count_steps_by": ("env_steps", "agent_steps"),
    "evaluation_duration_unit": ("episodes", "timesteps"),
    "grad_clip_by": ("value", "norm", "global_norm"),
    "observation_filter": ("NoFilter", "MeanStdFilter"),
    "td_error_loss_fn": ("huber", "mse"),
    **{
        f"{part}_activation": _ACTIVATIONS for part in ("fcnet", "conv", "head_fcnet", "post_fcnet")
    },
}
_POSITIVE = re.compile(
    r"iterations|checkpoint_every|keep(_best|_every)?|trials|perturbation_interval|.*batch_size.*"
)
# RLlib takes None for these, and fails only once it trains.
_NEVER_NONE = re.compile(
    r"lr|gamma|lambda_?|tau|clip_param|\w+_coeff|num_(epochs|env_runners|learners|envs_per_\w+)"
)
_MOST = {"iterations": math.inf, "checkpoint_every": math.inf, "seed": 2**32 - 1}
_NUMBERS = ("lr", "seed", "epsilon", "grad_clip")  # whose default may be None or a schedule
_REAL = ("clip_rewards",)  # RLlib ignores an int
_SIGNED = re.compile(r"seed|v_m(in|ax)|target_entropy|.*bias.*")
_SCHEDULE = re.compile(r"(.*_)?lr|epsilon|entropy_coeff|.*_schedule")
_HOLDS_NUMBERS = re.compile(r".*hiddens|conv_filters|n_step|exploration_config|optimizer")

NO_LIMIT = sys.maxsize

# What follows is for the files of `rllib train` and Tune.
_EXPERIMENT_KEYS = {"run", "algorithm", "env", "config"}
_RENAMED = {
    "run": "algorithm",
    "checkpoint_freq": "checkpoint_every",
    "checkpoint_frequency": "checkpoint_every",
    "keep_checkpoints_num": "keep",
    "num_to_keep": "keep",
    "checkpoint_score_attr": "best",
    "checkpoint_score_attribute": "best",
    "checkpoint_score_order": "mode",
}
# The last iteration is always saved, and the others change nothing that is trained.
_IGNORED = ("checkpoint_at_end", "verbose", "pass_criteria")
_REMOVED_ALGORITHMS = "A2C A3C APEX APEX_DDPG ARS DDPG DDPPO ES PG QMIX R2D2 SimpleQ TD3"
_ELSEWHERE = {
    "local_dir": "give the folder as --output.",
    "storage_path": "give the folder as --output.",
    "upload_dir": "give the URI as --output.",
    "max_failures": "run the command again with --resume, or use Tune.",
    "num_samples": "a file is one run. Use `pbt`, or Tune with an enabled config.",
    "resources_per_trial": "set the resources in `config`.",
}
_STACK_SWITCHES = ("enable_rl_module_and_learner", "_enable_new_api_stack")


def read(path: str) -> dict[str, Any]:
    run = parsing.read(path)
    if not isinstance(run, dict):
        raise BadSetting(path, "expected keys such as `algorithm: PPO` and `env: CartPole-v1`.")
    run, notes = _translated(run, path)
    run = {**_DEFAULTS, **checked(run, _KEYS, f"{path}: "), "notes": notes}
    if missing := [key for key in ("algorithm", "env") if not run.get(key)]:
        raise BadSetting(path, f"`{missing[0]}` is missing.")
    run["enable"] = checked(run["enable"], _ENABLE, f"{path}: enable.")
    run["stop"] = _unquoted(run["stop"])
    for name, limit in run["stop"].items():
        if type(limit) not in (int, float) or limit != limit:  # NaN is never reached
            raise BadSetting(f"{path}: stop.{name}", f"expected a number, found {limit!r}.")
    if "pbt" not in run:
        return run
    if unused := run.keys() & _RETENTION.keys():
        problem = "a PBT run keeps all checkpoints, as one trial may need another's."
        raise BadSetting(f"{path}: {min(unused)}", problem)
    if "restore" in run:
        raise BadSetting(f"{path}: restore", "give a PBT run's folder as --output, with --resume.")
    run["pbt"] = {**_PBT, **checked(run["pbt"], _PBT, f"{path}: pbt.")}
    return run


def checked(given: dict[Any, Any], defaults: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Returns `given`, if each key is one of `defaults` and each value is of its default's kind."""
    if unknown := [key for key in given if key not in defaults]:
        raise BadSetting(f"{prefix}{unknown[0]}", f"unknown key. {nearest(unknown[0], defaults)}")
    return {key: _value(key, value, defaults[key], prefix + key) for key, value in given.items()}


def nearest(word: object, valid: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in valid}
    best = difflib.get_close_matches(str(word)[:100].lower(), by_lower, 1, 0)
    return f"Did you mean {by_lower[best[0]]!r}?"


def _value(key: str, value: Any, default: Any, where: str) -> Any:
    """Returns a setting's value as RLlib takes it, or refuses it."""
    if isinstance(default, dict) and value is None:
        return {}
    may_be_unset = default is None or key.endswith("_activation")
    if key in _CHOICES and value not in _CHOICES[key] and not (value is None and may_be_unset):
        raise BadSetting(where, f"{value!r} is not valid. {nearest(value, _CHOICES[key])}")
    value = _converted(key, value, default)
    if isinstance(value, list) and _SCHEDULE.fullmatch(key):
        expected = "expected [step, value] pairs of numbers"
        for point in value or [[]]:
            is_pair = type(point) is list and len(point) == 2
            if not is_pair or any(type(x) not in (int, float) for x in point):
                raise BadSetting(where, f"{expected}, found {point!r}.")
        return value
    if isinstance(value, list) and key == "n_step":
        return tuple(value)  # a range, which RLlib tells by its type
    kinds, expected = _kinds(key, default)
    is_auto = value == "auto" and key not in _OWN and not isinstance(default, dict)
    if kinds and type(value) not in kinds and not is_auto:
        raise BadSetting(where, f"expected {expected}, found {value!r}.")
    least = 1 if _POSITIVE.fullmatch(key) else 0
    if type(value) in (int, float) and not value >= least and not _SIGNED.fullmatch(key):
        raise BadSetting(where, f"expected {least} or more, found {value!r}.")
    most = _MOST.get(key, sys.maxsize if _counts(key) else math.inf)
    if type(value) is int and value > most:
        raise BadSetting(where, f"expected {most} or less, found {value!r}.")
    return value


def _converted(key: str, value: Any, default: Any) -> Any:
    """Returns the value with its numbers out of their quotes, and of the setting's own type."""
    may_be_number = isinstance(value, str) and (_is_numeric(default) or default is None)
    if may_be_number or _SCHEDULE.fullmatch(key) or _HOLDS_NUMBERS.fullmatch(key):
        value = _unquoted(value)
    if key in _REAL:
        return float(value) if type(value) is int else value
    is_real = type(default) is float and not _counts(key)
    is_whole = type(value) is float and value.is_integer()  # as 1e5 is
    return int(value) if is_whole and not is_real else value


def _kinds(key: str, default: Any) -> tuple[tuple[type, ...], str]:
    """Returns the types that a setting takes, or none if it takes any, and the words for them."""
    if _is_numeric(default) or key in _NUMBERS:
        needs_value = key in _OWN or (_is_numeric(default) and _NEVER_NONE.fullmatch(key))
        unset = () if needs_value else (type(None),)
        if key in _OWN or (_counts(key) and "gpus" not in key and "cpus" not in key):
            return (int, *unset), "a whole number"
        return (int, float, *unset), "a number"
    if isinstance(default, list | tuple):
        return (list, type(None), int if key == "n_step" else list), "a list"
    if default is None or (type(default) is str and key not in _KEYS):
        return (), ""
    words = {bool: "true or false", dict: "keys and values"}
    return (type(default),), words.get(type(default), "text")


def _is_numeric(default: object) -> bool:
    return type(default) in (int, float) or default == "auto"


def _counts(key: str) -> bool:
    return bool(_POSITIVE.fullmatch(key)) or key.startswith("num_") or key == "verify_every"


def _unquoted(value: Any) -> Any:
    """Returns `value` with each number in quotes made a number."""
    if isinstance(value, dict):
        return {key: _unquoted(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_unquoted(each) for each in value]
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
    return value


def _translated(run: dict[Any, Any], path: str) -> tuple[dict[Any, Any], list[str]]:
    """Returns the run by our keys, and what to tell the user. A key that nobody knows stays."""
    run = _without_searches(_only_experiment(run, path), f"{path}: ")
    is_for_rllib = "run" in run
    if isinstance(run.get("checkpoint_config"), dict):
        run |= run.pop("checkpoint_config")
    for key in _IGNORED:
        run.pop(key, None)
    if run.get("num_samples") == 1:
        del run["num_samples"]
    for key, advice in _ELSEWHERE.items():
        if key in run:
            raise BadSetting(f"{path}: {key}", advice)
    for old, new in _RENAMED.items():
        if old in run:
            value = run.pop(old)
            put(run, new, NO_LIMIT if (new, value) == ("checkpoint_every", 0) else value, old, path)
    if (name := run.get("algorithm")) in _REMOVED_ALGORITHMS.split():
        raise BadSetting(f"{path}: algorithm", f"RLlib no longer has {name}.")
    notes = _move_from_config(run, is_for_rllib, path)
    _move_stop(run, path)
    if isinstance(best := run.get("best"), str):
        if best.startswith("min-"):
            put(run, "mode", "min", "checkpoint_score_attr", path)
        run["best"] = results.modern(best.removeprefix("min-"))
    for key in ("restore", "keep", "keep_best", "keep_every", "best"):
        if run.get(key) is None:
            run.pop(key, None)
    return run, notes


def put(target: dict[Any, Any], key: str, value: Any, written_as: str, where: str) -> None:
    """Sets `target[key]` to a value that was `written_as` another key, unless the two disagree."""
    if target.get(key) is None:
        target[key] = value
    elif value is not None and target[key] != value:
        raise BadSetting(
            where, f"`{key}` is {target[key]!r}, and `{written_as}` is {value!r}. Give one of them."
        )


def _only_experiment(run: dict[Any, Any], path: str) -> dict[Any, Any]:
    named = [
        name
        for name, value in run.items()
        if name not in _KEYS and isinstance(value, dict) and value.keys() & _EXPERIMENT_KEYS
    ]
    if not named or run.keys() & _EXPERIMENT_KEYS:
        return run
    if len(named) > 1:
        names = ", ".join(map(str, named))
        raise BadSetting(path, f"it holds {len(named)} experiments ({names}). Give each a file.")
    experiment = run.pop(named[0])
    for key, value in run.items():  # those that were added beside it
        put(experiment, key, value, key, path)
    return experiment


def _without_searches(value: Any, prefix: str) -> Any:
    if isinstance(value, list):
        return [_without_searches(each, prefix) for each in value]
    if not isinstance(value, dict):
        return value
    if "grid_search" not in value:
        return {key: _without_searches(each, f"{prefix}{key}.") for key, each in value.items()}
    if len(value) == 1 and isinstance(choices := value["grid_search"], list) and len(choices) == 1:
        return _without_searches(choices[0], prefix)
    raise BadSetting(
        prefix.rstrip(".: "),
        "grid_search asks for several runs, and a file is one. Give one value, put the values "
        "under `pbt.mutations`, or use Tune with an enabled config.",
    )


def _move_from_config(run: dict[Any, Any], is_for_rllib: bool, path: str) -> list[str]:
    """Moves the env and the API stack out of `config`, and returns what to tell the user."""
    if not isinstance(config := run.get("config"), dict):
        return []
    for key in [key for key in config if is_for_rllib and _is_of_old_stack(key)]:
        if config[key] in (None, {}):  # it asks for nothing, so it does not tell the stack
            del config[key]
    if config.get("use_pytorch") is True:
        del config["use_pytorch"]
    if "env" in config:
        put(run, "env", config.pop("env"), "config.env", path)
    for switch in _STACK_SWITCHES:
        if isinstance(config.get(switch), bool):
            put(run, "api_stack", "new" if config.pop(switch) else "old", switch, path)
    # Such a file may be from a time when there was only the old stack.
    if is_for_rllib and "api_stack" not in run and (telling := _old_stack_setting(run, config)):
        run["api_stack"] = "old"
        return [f"Using the old API stack, as only that reads `{telling}`."]
    return []


def _old_stack_setting(run: dict[Any, Any], config: dict[Any, Any]) -> str | None:
    """Returns the first setting that shows the file to be for the old API stack."""
    if "model_config" in config:
        return None
    buffer = config.get("replay_buffer_config")
    buffer = buffer if isinstance(buffer, dict) else {}
    has_old_keys = any(map(_is_of_old_stack, buffer))
    is_old = {
        "observation_filter": config.get("observation_filter", "NoFilter") != "NoFilter",
        "replay_buffer_config": has_old_keys or "Episode" not in str(buffer.get("type", "Episode")),
        "vf_share_layers": True,
        "num_gpus": bool(config.get("num_gpus")),
        "train_batch_size": run.get("algorithm") in ("SAC", "CQL"),
    }
    return next((key for key in config if _is_of_old_stack(key) or is_old.get(key)), None)


def _is_of_old_stack(key: object) -> bool:
    """Tells whether the new API stack ignores or refuses the setting, by any release's name."""
    name = setting_names.RENAMED.get(str(key), str(key))
    is_of_a_family = name.endswith("_schedule") or name.startswith("prioritized_replay")
    return name in setting_names.OLD_STACK or is_of_a_family


def _move_stop(run: dict[Any, Any], path: str) -> None:
    if not isinstance(given := run.get("stop"), dict):
        return
    stop: dict[str, Any] = {}
    for where, value in results.leaves(given, "stop/").items():
        name = where.removeprefix("stop/")
        put(stop, results.modern(name), value, name, f"{path}: stop")
    if results.ITERATION in stop:
        put(run, "iterations", stop.pop(results.ITERATION), "stop.training_iteration", path)
    elif stop:
        run.setdefault("iterations", NO_LIMIT)
    run["stop"] = stop
