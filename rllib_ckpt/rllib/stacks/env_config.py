"""A new-stack runner's `env_config`, into which a curriculum writes before it makes new envs."""

import dataclasses

from rllib_ckpt import schema
from rllib_ckpt.rllib.pickling import other_python, pickler, relinking
from rllib_ckpt.rllib.ray_types import EnvRunner, StateDict
from rllib_ckpt.rllib.user_state import data, marks, three_way
from rllib_ckpt.rllib.user_state.three_way import Build, ThreeWay
from rllib_ckpt.state import renaming
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.tree import map_leaves

_NAME = "env_config"


@dataclasses.dataclass(frozen=True)
class Initial:
    values: StateDict
    build: Build | None  # None in a copy


def initial(runner: EnvRunner) -> Initial:
    if not isinstance(vars(runner).get("_ckpt_env_config"), Initial):
        values = _copied(dict(runner.config.env_config))
        runner._ckpt_env_config = Initial(values, _build(values))
    return runner._ckpt_env_config


def capture(runner: EnvRunner) -> schema.RunnerStateOfStack:
    now, first = dict(runner.config.env_config), initial(runner).values
    changed = {k: v for k, v in now.items() if k not in first or _differ(k, first[k], v)}
    removed = [key for key in first if key not in now]
    if not changed and not removed:
        return {"env_config_edits": None}
    return {
        "env_config_edits": relinking.dumps((changed, removed), {}),
        "env_config_built": three_way.record(_build_of(runner), {_NAME: now}, ()),
    }


def review(runner: EnvRunner, state: schema.RunnerState) -> list[Finding]:
    """Tells what a curriculum has written. Other edits are told with the settings."""
    if (merge := _merge(runner, state)) is None:
        return []
    return [*merge.learned(), *(each for each in merge.findings if "saved" in each.detail)]


def restore(runner: EnvRunner, state: schema.RunnerState) -> bool:
    """Returns whether the config is now another, so that the envs have to be made anew."""
    first, live = initial(runner).values, runner.config.env_config
    if edited := state.get("env_config_edits"):
        changed, removed = relinking.loads(edited, {}, [first, live], relinking.GAP)
        data.fill_gaps(changed, first, ())
        renaming.follow_folders(changed)
        wanted = {key: value for key, value in {**first, **changed}.items() if key not in removed}
    elif whole := state.get("env_config"):
        wanted = pickler.loads(whole)
    else:
        wanted = first if "env_config" in state or "env_config_edits" in state else live
    if merge := _merge(runner, state):
        merge.apply(merged := {_NAME: _copied(wanted)})
        wanted = merged[_NAME]
    other_python.refuse(wanted, "The saved env_config", "Restore it with that version of Python.")
    others = [key for key in wanted if key not in live or _differ(key, live[key], wanted[key])]
    if not others and live.keys() == wanted.keys():
        return False
    runner.config["env_config"] = {
        k: _copied(wanted[k]) if k in others else live[k] for k in wanted
    }
    return True


def _merge(runner: EnvRunner, state: schema.RunnerState) -> ThreeWay | None:
    saved = state.get("env_config_built")
    return ThreeWay("", saved, _build_of(runner)) if saved else None


def _build(values: StateDict) -> Build:
    """Marks the config. All of it is a setting, so no difference in it is one of chance."""
    mark = marks.Marker().mark(_NAME, values)
    return Build({_NAME: mark}, settings=mark.text, seed="any")


def _build_of(runner: EnvRunner) -> Build:
    return initial(runner).build or _build(initial(runner).values)


def _differ(key: object, a: object, b: object) -> bool:
    if a is b:
        return False
    then, now = (marks.Marker().mark(key, each) for each in (a, b))
    return (then.text, then.shape, then.kind) != (now.text, now.shape, now.kind)


def _copied(value: object) -> StateDict:
    """Copies what a curriculum may edit in place, but no code, handle or large data set."""

    def copied(_: object, leaf: object) -> object:
        return copy_of(leaf) if not callable(leaf) and data.pickles(leaf, {}, data.LARGE) else leaf

    return map_leaves(copied, value)
