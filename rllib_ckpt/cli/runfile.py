"""The keys of a run's YAML file, with one-line errors. What needs RLlib is in `configuring`."""

import contextlib
import difflib
import math
import re
import sys
from collections.abc import Iterable
from typing import Any

from rllib_ckpt.cli import dialect, parsing
from rllib_ckpt.cli.dialect import BadSetting

ALGORITHMS = (
    "PPO",
    "DQN",
    "SAC",
    "TQC",
    "APPO",
    "IMPALA",
    "BC",
    "MARWIL",
    "CQL",
    "IQL",
    "DreamerV3",
)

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
_ENABLE = {"verify_every": 10, "on_mismatch": "raise", "save_attributes": "changed"}
_ENABLE |= {"save_buffer": True}
_ENABLE |= dict.fromkeys(("exact_resume", "background", "accept_changed_outputs"), False)
_PBT = {"trials": 4, "perturbation_interval": 2, "mutations": {}}
_OWN = {*_DEFAULTS, *_OPTIONAL, *_ENABLE, *_PBT}
_ACTIVATIONS = ("relu", "tanh", "elu", "silu", "swish", "linear", "sigmoid", "gelu")
CHOICES: dict[str, tuple[str, ...]] = {
    "algorithm": ALGORITHMS,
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


def read(path: str) -> dict[str, Any]:
    run = parsing.read(path)
    if not isinstance(run, dict):
        raise BadSetting(path, "expected keys such as `algorithm: PPO` and `env: CartPole-v1`.")
    known = {**_DEFAULTS, **_OPTIONAL}
    run, notes = dialect.translate(run, set(known), path)
    run = {**_DEFAULTS, **checked(run, known, f"{path}: "), "notes": notes}
    if missing := [key for key in ("algorithm", "env") if not run.get(key)]:
        raise BadSetting(path, f"`{missing[0]}` is missing.")
    run["enable"] = checked(run["enable"], _ENABLE, f"{path}: enable.")
    run["stop"] = _unquoted(run["stop"])
    for name, limit in run["stop"].items():
        if type(limit) not in (int, float) or limit != limit:  # NaN is never reached
            raise BadSetting(f"{path}: stop.{name}", f"expected a number, found {limit!r}.")
    if "pbt" in run and (unused := run.keys() & _RETENTION.keys()):
        problem = "a PBT run keeps all checkpoints, as one trial may need another's."
        raise BadSetting(f"{path}: {min(unused)}", problem)
    if "pbt" in run and "restore" in run:
        raise BadSetting(f"{path}: restore", "give a PBT run's folder as --output, with --resume.")
    if "pbt" in run:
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
    if key in CHOICES and value not in CHOICES[key] and not (value is None and may_be_unset):
        raise BadSetting(where, f"{value!r} is not valid. {nearest(value, CHOICES[key])}")
    value = _converted(key, value, default)
    if isinstance(value, list) and _SCHEDULE.fullmatch(key):
        return _schedule(value, where)
    if isinstance(value, list) and key == "n_step":
        return tuple(value)  # a range, which RLlib tells by its type
    kinds, expected = _kinds(key, default)
    is_auto = value == "auto" and key not in _OWN and not isinstance(default, dict)
    if kinds and type(value) not in kinds and not is_auto:
        raise BadSetting(where, f"expected {expected}, found {value!r}.")
    if type(value) in (int, float):
        _check_range(key, value, where)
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
    if default is None or (type(default) is str and key not in _DEFAULTS | _OPTIONAL):
        return (), ""
    words = {bool: "true or false", dict: "keys and values"}
    return (type(default),), words.get(type(default), "text")


def _check_range(key: str, value: float, where: str) -> None:
    least = 1 if _POSITIVE.fullmatch(key) else 0
    if not value >= least and not _SIGNED.fullmatch(key):
        raise BadSetting(where, f"expected {least} or more, found {value!r}.")
    most = _MOST.get(key, sys.maxsize if _counts(key) else math.inf)
    if type(value) is int and value > most:
        raise BadSetting(where, f"expected {most} or less, found {value!r}.")


def _is_numeric(default: object) -> bool:
    return type(default) in (int, float) or default == "auto"


def _counts(key: str) -> bool:
    return bool(_POSITIVE.fullmatch(key)) or key.startswith("num_") or key == "verify_every"


def _schedule(points: list[Any], where: str) -> list[Any]:
    expected = "expected [step, value] pairs of numbers"
    if not points:
        raise BadSetting(where, f"{expected}, found [].")
    for point in points:
        is_pair = type(point) is list and len(point) == 2
        if not is_pair or any(type(x) not in (int, float) for x in point):
            raise BadSetting(where, f"{expected}, found {point!r}.")
    return points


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
