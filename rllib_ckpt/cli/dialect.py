"""Run files as they were written for `rllib train` and Tune, under this package's keys."""

import re
import sys
from typing import Any

from rllib_ckpt.errors import UsageError, shortened
from rllib_ckpt.reading.releases import results, setting_names

NO_LIMIT = sys.maxsize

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
_SPACES = re.compile(r"\s+", re.ASCII)


class BadSetting(UsageError):
    def __init__(self, where: str, problem: str) -> None:
        super().__init__(
            f"{shortened(where, 500)}: {shortened(_SPACES.sub(' ', problem).strip(), 1000)}"
        )


def translate(run: dict[Any, Any], known: set[str], path: str) -> tuple[dict[Any, Any], list[str]]:
    """Returns the run by our keys, and what to tell the user. A key that nobody knows stays."""
    run = _without_searches(_only_experiment(run, known, path), f"{path}: ")
    is_for_rllib, notes = "run" in run, []
    if isinstance(nested := run.get("checkpoint_config"), dict):
        run = {**{key: value for key, value in run.items() if key != "checkpoint_config"}, **nested}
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
    if isinstance(config := run.get("config"), dict):
        notes = _move_from_config(run, config, is_for_rllib, path)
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
    if target.get(key) is not None and value is not None and target[key] != value:
        raise BadSetting(
            where, f"`{key}` is {target[key]!r}, and `{written_as}` is {value!r}. Give one of them."
        )
    if target.get(key) is None:
        target[key] = value


def _only_experiment(run: dict[Any, Any], known: set[str], path: str) -> dict[Any, Any]:
    named = [
        name
        for name, value in run.items()
        if name not in known and isinstance(value, dict) and value.keys() & _EXPERIMENT_KEYS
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


def _move_from_config(
    run: dict[Any, Any], config: dict[Any, Any], is_for_rllib: bool, path: str
) -> list[str]:
    """Moves the env and the API stack out of `config`, and returns what to tell the user."""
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
