"""Objects that come into a build with what an earlier run has taught them.

A config may hold one, as in `config.callbacks(lambda: league)`. It is then pickled into each
checkpoint as it is at the save, and `from_checkpoint` builds with that copy. The merge would take
what it had learned for the script's first values, and the script's own for an edit ever after.
"""

import functools
import types
from collections.abc import Iterator
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.rllib import remote, settings
from rllib_ckpt.rllib.checkpointer import RestorePlan, checkpointer_of
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, Learner
from rllib_ckpt.rllib.user_state import baseline, scopes
from rllib_ckpt.rllib.user_state.baseline import Firsts
from rllib_ckpt.rllib.user_state.scopes import Scope
from rllib_ckpt.state import bytecode, reach
from rllib_ckpt.state.findings import Finding

_CODE = (types.FunctionType, types.MethodType, functools.partial, type)


def note_build(algorithm: Algorithm) -> None:
    """Notes if stock is building it from a saved config."""
    call = compat.calling_from_checkpoint()
    is_saved = call is not None and "config" not in call.get("kwargs", ())
    checkpointer_of(algorithm).has_used_objects |= is_saved


def review(algorithm: Algorithm, plan: RestorePlan) -> list[Finding]:
    """Gives such objects the first values of the saved run. Returns what cannot be restored."""
    if plan.extras is None:
        return []
    own = plan.extras["declared"][0].get("changes")
    if checkpointer_of(algorithm).has_used_objects:
        runners = (each for group in plan.extras["runners"].values() for each in group.values())
        firsts = _firsts_in(*(each["state"][0].get("changes") for each in runners), own)
        _inherit(scopes.of_algorithm(algorithm), algorithm.config, firsts)
        for group in remote.runner_groups(algorithm).values():
            remote.on_runners(group, functools.partial(_inherit_on_runner, firsts))
    # A run that rolls itself back keeps the attributes of the Algorithm's callbacks.
    takes_own = not compat.is_inside(algorithm, "train")
    return list(_without_first(algorithm, own)) if own and takes_own else []


def inherit_on_learner(learner: Learner, saved: schema.Changes | None) -> None:
    """Gives a Learner's such objects the first values of the saved run, which only it has read."""
    _inherit(scopes.of_learner(learner), learner.config, _firsts_in(saved))


def _firsts_in(*saved: schema.Changes | None) -> Firsts:
    """Returns the first values of the attributes that the saved run had changed."""
    firsts: Firsts = {}
    for each in filter(None, saved):
        for key, entry in each["objects"].items():
            if built := entry.get("built"):
                learned = built["learned"].keys() & built["firsts"].keys()
                firsts.setdefault(key, {}).update({name: built["firsts"][name] for name in learned})
    return firsts


def _without_first(algorithm: Algorithm, saved: schema.Changes) -> Iterator[Finding]:
    """Refuses what is to get its first value back, since this run has never seen that value."""
    for key, name in sorted(baseline.of(algorithm).inherited):
        entry = saved["objects"].get(key)
        if entry and name in entry["unchanged"] and key.startswith("callbacks/"):
            refusal = (
                f"`{name}` of {entry['kind']} is to get its first value back, but this Algorithm "
                "was built with an object that had already trained. Load this checkpoint with "
                "`from_checkpoint`, or restore it into an Algorithm that has a new such object."
            )
            yield Finding("dropped", f"{entry['kind']}.{name}", refusal=refusal)


def _inherit_on_runner(firsts: Firsts, runner: EnvRunner) -> None:
    _inherit(scopes.of_runner(runner), runner.config, firsts)
    for policy in scopes.loaded_policies(runner).values():
        _inherit(scopes.of_policy(policy), policy.config, firsts)


def _inherit(scope: Scope, config: settings.Config, firsts: Firsts) -> None:
    built, held = baseline.of(scope.home), _held_by(config)
    for key, owner in scope.owners.items():
        if key in firsts and (build := built.build_of(key)):
            used = {
                name: firsts[key][name]
                for name, start in built.starts[key].items()
                if name in firsts[key] and (id(owner) in held or id(start.value) in held)
            }
            built.inherited |= {(key, name) for name in build.inherit(used)}


def _held_by(config: settings.Config) -> set[int]:
    """Returns the ids of the objects that are pickled with the code in a config."""
    values = config if isinstance(config, dict) else vars(config)
    pending = [each for value in values.values() for each in _code_in(value)]
    found, seen = set[int](), set[int]()
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if issubclass(type(each), _CODE):
            pending += _variables_of(each)
        else:
            pending += _code_in(each)
            found.update(*(level.ids for level in reach.levels(each, found)))
    return found


def _code_in(setting: object) -> list[Any]:
    items = setting if isinstance(setting, list | tuple) else [setting]
    return [each for each in items if issubclass(type(each), _CODE)]


def _variables_of(code: Any) -> list[object]:
    """Returns what its pickle holds. Code that is pickled by its name is imported anew."""
    if isinstance(code, functools.partial):
        return [code.func, *code.args, *code.keywords.values()]
    if isinstance(code, types.MethodType):
        return [code.__self__]
    if isinstance(code, type):
        constructors = (vars(cls).get("__init__") for cls in code.__mro__)
        return [each for each in constructors if isinstance(each, types.FunctionType)]
    if "<" not in code.__qualname__ and code.__module__ != "__main__":
        return []
    names = {name for each in bytecode.codes_in(code) for name in bytecode.globals_read(each)}
    read = [code.__globals__[name] for name in names & code.__globals__.keys()]
    return [*bytecode.closure_of(code).values(), *(code.__defaults__ or ()), *read]
