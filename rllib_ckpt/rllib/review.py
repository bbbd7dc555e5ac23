"""What a restore is going to do with each thing that was saved or is built. It changes nothing."""

import dataclasses
import glob
from collections.abc import Iterator
from typing import Any

from rllib_ckpt.rllib import fitting, settings
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import PolicyChange, RestorePlan, checkpointer_of
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.runners import own_state
from rllib_ckpt.rllib.stacks import dropping, stack_of
from rllib_ckpt.rllib.user_state import algorithm_attributes, used_objects
from rllib_ckpt.schema import Settings
from rllib_ckpt.state import findings
from rllib_ckpt.state.bytecode import words_of
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.origins import is_stock
from rllib_ckpt.state.renaming import Renaming
from rllib_ckpt.state.tree import leaves
from rllib_ckpt.storage.names import DEFAULT_ID


def of_members(algorithm: Algorithm, plan: RestorePlan) -> tuple[PolicyChange, list[Finding]]:
    """Finds the modules or policies that the script has renamed, added or removed, or starts fresh.

    Those that the saved run added or removed by itself are not the script's doing.
    """
    is_edited = plan.origin == "stock" or plan.changed.keys() & settings.MULTI_AGENT
    if not (names := plan.renaming) and not is_edited:
        return PolicyChange(), []
    saved, live = stack_of(algorithm).saved_and_live_ids(algorithm, plan)
    then = _configured(plan.extras["settings"]["given"]) if plan.extras else set()
    now = _configured(checkpointer_of(algorithm).initial_settings) if is_edited else then
    renamed = {
        old: new
        for old, new in names.renamed.items()
        if old in saved and old != new and (new in live or old not in {*live, *then})
    }
    filled = {renamed.get(old, old) for old in saved}
    fresh = [i for i in live if names.is_fresh(f"{i}/", fits=i in filled)]
    wanting = [i for i in live if i in now - then and i not in {*filled, *fresh}]
    gone = [i for i in saved if i not in live and i not in renamed]
    let_go = [i for i in gone if names.is_fresh(f"{i}/", fits=i not in then - now)]
    removed = [i for i in gone if i in then - now and i not in let_go]
    replaced = [i for i in saved if i in renamed.values() and i not in renamed]
    dropped = (*let_go, *removed, *replaced)

    found = [Finding("restored", new, was=old) for old, new in renamed.items()]
    found += [Finding("new", i, "starts fresh") for i in fresh]
    found += [Finding("dropped", i) for i in dropped]
    if dropped or renamed:
        detail = "as in the script, since the saved ones may name a policy that is gone"
        found.append(Finding("edited", "policy_mapping_fn and policies_to_train", detail))
    # A stock checkpoint does not tell which of its members the run had added.
    candidates = removed if plan.extras else [i for i in gone if i not in let_go]
    pairs = dict(zip(wanting, candidates, strict=False))
    for each in wanting:
        finding = Finding("new", each, refusal=f"The checkpoint has no {each!r}, only {saved}")
        if each in pairs:
            found.append(finding._replace(renamed=((pairs[each], each),)))
        else:
            found.append(finding._replace(start_fresh=(glob.escape(each),)))
    return PolicyChange(dropped, tuple(fresh), renamed), found


def of_state(
    algorithm: Algorithm, plan: RestorePlan, of_ids: list[Finding]
) -> tuple[RestorePlan, list[Finding]]:
    """Returns the plan with its state fitted to today's networks, and all the findings."""
    of_used = used_objects.review(algorithm, plan)  # first, as it gives the merge its first values
    plan, of_networks, moves = stack_of(algorithm).review(algorithm, plan)
    if moves:
        # The runners' weights move too. A network with a fresh or dropped part loses its probe.
        networks, extras = plan.networks.copy(), plan.extras and plan.extras.copy()
        probes = networks.get("probes", {}).items()
        networks["probes"] = {m: each for m, each in probes if m not in moves or moves[m].is_whole}
        if extras:
            extras["runners"] = {
                name: {i: fitting.with_runner_moved(each, moves) for i, each in group.items()}
                for name, group in extras["runners"].items()
            }
        plan = dataclasses.replace(plan, networks=networks, extras=extras)
    of_settings = [
        each
        for key, (then, now) in plan.changed.items()
        for each in settings.differences(key.lstrip("_"), then, now)
    ]
    found = [*of_ids, *of_used, *of_networks, *_of_progress(algorithm, plan)]
    found += [*algorithm_attributes.review(algorithm, plan), *own_state.review(algorithm, plan)]
    found += _of_replaced_functions(algorithm, plan)
    # Each runner, env and policy tells of its own copy of an attribute, and one stands for all.
    once: dict[object, Finding] = {}
    for each in [*_equal_to_settings(plan, found), *found]:
        is_bare = not each.detail and not each.is_doubtful
        once.setdefault(each if is_bare else each._replace(detail="", is_doubtful=False), each)
    return plan, [*of_settings, *once.values(), *_unused(plan.renaming, found)]


def refusal(algorithm: Algorithm, found: list[Finding]) -> list[str]:
    options = options_of(algorithm.config)
    return findings.refusal(found, options.renamed, options.start_fresh)


def _configured(described: Settings) -> set[str]:
    spec: Any = described.get("_rl_module_spec")
    specs = spec.get("rl_module_specs") if isinstance(spec, dict) else None
    is_by_id = isinstance(specs, dict) and "module_class" not in specs  # and not one spec for all
    return {*(described.get("policies") or ()), *(specs if specs and is_by_id else ())}


def _of_progress(algorithm: Algorithm, plan: RestorePlan) -> list[Finding]:
    found = [Finding("restored", "counters", f"iteration {plan.state.get('training_iteration')}")]
    for name in buffer_saving.stored(algorithm):
        if dropping.loses_buffer(algorithm, plan.policy_change):
            found.append(Finding("dropped", name, "its data names a policy that is gone"))
        elif name in plan.state or (plan.extras and name in plan.extras.get("buffers", {})):
            found.append(Finding("restored", name))
    return found


def _of_replaced_functions(algorithm: Algorithm, plan: RestorePlan) -> Iterator[Finding]:
    """Refuses functions that a league has replaced, if they are of another Python's bytecode."""
    for setting, saved in _saved_functions(algorithm, plan):
        function = None if setting in plan.changed else pickler.foreign_in(saved)
        if function is None or is_stock(function.name):  # which wraps a list of ids
            continue
        # Only this package's record of a mapping function tells more than the words in its code.
        is_same = function.words == words_of(algorithm.config[setting])
        if is_same and (plan.origin == "stock" or setting != "policy_mapping_fn"):
            continue
        if plan.renaming.is_fresh(setting, fits=False):
            yield Finding("new", setting, "as in the script")
            continue
        refusal = (
            f"The saved run's {setting} is {function}, and the config has another. Restore it "
            f"under that Python, or put that function into the config. To go on with the config's, "
            f"give `enable` start_fresh={[setting]!r}."
        )
        yield Finding("dropped", setting, refusal=refusal)


def _saved_functions(algorithm: Algorithm, plan: RestorePlan) -> Iterator[tuple[str, object]]:
    """Yields each with its setting, but for a mapping function recorded as the config's."""
    states = [each["state"][0] for each in plan.runners("train").values()]
    for saved in filter(None, (each.get("mapping") for each in (plan.networks, *states))):
        live = settings.describe(algorithm.config.policy_mapping_fn, objects=True)
        if not settings.is_same(saved["described"], live):
            yield "policy_mapping_fn", pickler.loads(saved["pickled"])
    for pickled in filter(None, (each.get("trainable") for each in states)):
        yield "policies_to_train", pickler.loads(pickled)
    if plan.origin == "stock":
        yield from stack_of(algorithm).stock_functions(plan.state)


def _equal_to_settings(plan: RestorePlan, found: list[Finding]) -> list[Finding]:
    """Names each learned value that the user's code may have copied from a changed setting."""
    old = {}
    for key, (then, now) in plan.changed.items():
        news = dict(leaves(now, (key,)))
        for path, value in leaves(then, (key,)):
            if value not in (None, 0, 1, news.get(path)):
                old[repr(value)] = ".".join(map(str, path))
    return [
        each._replace(
            detail=f"{each.detail}, which is also the old value of {old[each.detail]}",
            is_doubtful=True,
        )
        for each in found
        if each.outcome == "restored" and each.detail in old
    ]


def _unused(renaming: Renaming, found: list[Finding]) -> list[Finding]:
    """Names the globs that match nothing. A mistyped one would restore what was to start fresh."""
    names = [each.name.rpartition("/") for each in found]
    names += [each.name.partition(".") for each in found]  # a class and its attribute

    def matches(pattern: str) -> bool:
        alone = Renaming(start_fresh=(pattern,))
        return any(alone.is_fresh(f"{name}/", owner or DEFAULT_ID) for owner, _, name in names)

    unused = (pattern for pattern in renaming.start_fresh if not matches(pattern))
    return [Finding("edited", "start_fresh", f"{each!r} matches nothing") for each in unused]
