"""What a curriculum has written into a new-stack runner's `env_config`."""

import dataclasses

from rllib_ckpt import schema
from rllib_ckpt.rllib.parts import data, settings
from rllib_ckpt.rllib.parts.baseline import LIMIT
from rllib_ckpt.rllib.ray_internals import other_python, pickling, relinking
from rllib_ckpt.rllib.ray_types import EnvRunner, StateDict
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.tree import PLAIN, map_leaves


@dataclasses.dataclass(frozen=True)
class _Initial:
    values: StateDict
    described: StateDict


def start(runner: EnvRunner) -> None:
    _initial(runner)


def edits(runner: EnvRunner) -> schema.Pickled | None:
    now, initial = runner.config.env_config, _initial(runner).described
    described = _described(now)
    changed = {k: v for k, v in now.items() if k not in initial or initial[k] != described[k]}
    removed = [key for key in initial if key not in now]
    return relinking.dumps((changed, removed), {}) if changed or removed else None


def restore(runner: EnvRunner, state: schema.RunnerState) -> bool:
    """Returns whether the config is now another, so that the envs have to be made anew."""
    initial, live = _initial(runner).values, runner.config.env_config
    if edited := state.get("env_config_edits"):
        changed, removed = relinking.loads(edited, {}, near=[initial, live])
        wanted = {key: value for key, value in {**initial, **changed}.items() if key not in removed}
    elif whole := state.get("env_config"):
        wanted = pickling.loads(whole)
    else:
        wanted = initial
    other_python.refuse(wanted, "The saved env_config", "Restore it with that version of Python.")
    then, now = _described(wanted), _described(live)
    if then == now:
        return False
    runner.config["env_config"] = {
        key: live[key] if key in now and now[key] == then[key] else _copied(value)
        for key, value in wanted.items()
    }
    return True


def _initial(runner: EnvRunner) -> _Initial:
    if not isinstance(vars(runner).get("_ckpt_env_config"), _Initial):
        given = runner.config.env_config
        runner._ckpt_env_config = _Initial(_copied(dict(given)), _described(given))
    return runner._ckpt_env_config


def _copied(value: object) -> StateDict:
    """A curriculum may edit an array in place. A data set is not worth a copy."""

    def copied(_: object, leaf: object) -> object:
        return copy_of(leaf) if not callable(leaf) and data.pickles(leaf, {}, LIMIT) else leaf

    return map_leaves(copied, value)


def _described(config: StateDict) -> StateDict:
    def described(_: object, leaf: object) -> object:
        if type(leaf) in PLAIN:
            return leaf
        return settings.describe(leaf, objects=settings.is_users_object(leaf))

    return {key: repr(map_leaves(described, value)) for key, value in config.items()}
