"""Rewrites a Learner's or a policy's saved state for the networks that the script builds now.

It is as if those networks had saved it, so no loader knows of renames. What still does not fit
stays as it is: the findings refuse it, and so does the loader's own check.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rllib_ckpt import schema
from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Learner, Policy, RLModule, StateDict
from rllib_ckpt.rllib.user_state import changes
from rllib_ckpt.rllib.user_state.scopes import Scope
from rllib_ckpt.state.convert import copy_of, pack, sharing_memory
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.optimizers import Live, Pairing, Parameters, Saved
from rllib_ckpt.state.renaming import Renaming
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN, leaves
from rllib_ckpt.state.weights import Match, plain_name
from rllib_ckpt.storage.names import DEFAULT_ID, KEY

OPTIMIZERS = "_optimizer_variables"  # in a policy's state


class Moves(NamedTuple):
    """What became of one network's weights, for the runners' copies of it."""

    names: dict[str, str]  # by saved name, the live one
    layers: dict[str, str | None]  # the same of the layers, with None for a fresh one
    is_whole: bool  # it computes what it did

    def weights(self, saved: StateDict) -> StateDict:
        plain = {plain_name(key): value for key, value in saved.items()}
        return {new: plain[old] for old, new in self.names.items() if old in plain}


class Fitted(NamedTuple):
    state: StateDict  # the given one, if it fits as it is
    findings: list[Finding]
    moves: dict[str, Moves]  # of the networks that do not take their weights as they are


def label_of(owner: str) -> str:
    return "" if owner == DEFAULT_ID else f"{owner}/"


def starts_of_learner(learner: Learner) -> dict[str, schema.OptimizerStart]:
    """Returns each optimizer's start, with the names that its parameters have at the save."""
    parameters, live = Parameters(modules.of(learner)), _of_learner(learner)
    return {name: start for name, each in live.items() if (start := parameters.start(each))}


def starts_of_policy(policy: Policy) -> list[schema.OptimizerStart]:
    parameters, live = Parameters({"": policy.model}), _of_policy(policy, "")
    return [start for each in live.values() if (start := parameters.start(each))]


def learner_state(
    learner: Learner, state: StateDict, renaming: Renaming, more: dict[str, RLModule] | None = None
) -> Fitted:
    """Fits a Learner's state. `more` stands for the modules that the restore is going to add."""
    networks, weights = modules.of(learner) | (more or {}), dict(state.get("rl_module", {}))
    matches, findings = {}, []
    for module_id, module in networks.items():
        if not isinstance(module, torch.nn.Module) or not _has_names(weights.get(module_id)):
            continue
        match = matches[module_id] = of_module(module_id, module, weights[module_id], renaming)
        if versions.critics_differ(match.live, match.saved) and not renaming:
            findings.append(Finding("dropped", module_id, refusal=versions.CRITIC_ADVICE))
        findings += match.findings()
        if not match.is_same:
            with sharing_memory(False):
                built = modules.get(module, inference_only=False) if match.fresh else {}
            weights[module_id] = match.rewritten(built)

    extras, live = state.get(KEY), _of_learner(learner)
    starts, entries = dict(extras["optimizers"]) if extras else {}, dict(state["optimizer"] or {})
    homes = {each.home for each in live.values()}  # any other module has no optimizers yet
    saved = {
        name: Saved(each["module_id"], each["state"], starts.get(name))
        for name, each in entries.items()
        if each["module_id"] in homes
    }
    entries = {name: each for name, each in entries.items() if name not in saved}
    pairing = Pairing(networks, matches, renaming, label_of)
    for name, each in pairing.fit(saved, live, by_key=True).items():
        entries[name] = {"module_id": each.home, "state": each.state}
        starts |= {name: each.start} if each.start else {}
    if (moves := moves_of(matches)) or pairing.has_moved:
        fitted = {**state, "optimizer": entries, "rl_module": weights}
        if extras:
            fitted[KEY] = with_layers_moved({**extras, "optimizers": starts}, moves)
        state = with_kinds(state, fitted)
    return Fitted(state, [*findings, *pairing.findings], moves)


def policy_state(policy: Policy, policy_id: str, state: StateDict, renaming: Renaming) -> Fitted:
    model, extras = getattr(policy, "model", None), state.get(KEY)
    if not isinstance(model, torch.nn.Module) or not _has_names(state.get("weights")):
        return Fitted(state, [], {})

    def matched(network: torch.nn.Module, weights: StateDict) -> Match:
        return Match(policy_id, label_of(policy_id), network.state_dict(), weights, renaming)

    match, fitted = matched(model, state["weights"]), dict(state)
    with sharing_memory(False):
        fitted["weights"] = match.rewritten(pack(match.weights)[0] if match.fresh else {})
    pairing = Pairing({policy_id: model}, {policy_id: match}, renaming, label_of)
    if entries := state.get(OPTIMIZERS):
        then = dict(enumerate(extras["start"]["optimizers"] if extras else []))
        saved = {str(i): Saved(policy_id, each, then.get(i)) for i, each in enumerate(entries)}
        live = _of_policy(policy, policy_id)
        found = pairing.fit(saved, live, by_key=len(saved) == len(live))
        if pairing.has_moved:
            whole = [found.get(key) or copy_of(pairing.own(each)) for key, each in live.items()]
            fitted[OPTIMIZERS] = [each.state for each in whole]
            if extras:
                starts = [each.start for each in whole if each.start]
                extras = {**extras, "start": {**extras["start"], "optimizers": starts}}
    if (moves := moves_of({policy_id: match})) or pairing.has_moved:
        following = getattr(policy, "target_model", None)
        if extras and following is not None and (weights := extras["kept"].get("target_model")):
            target = matched(following, weights)
            weights = target.rewritten(copy_of(target.weights) if target.fresh else {})
            extras = {**extras, "kept": {**extras["kept"], "target_model": weights}}
        if extras:
            fitted[KEY] = with_layers_moved(extras, {"model": moves[policy_id]} if moves else {})
        state = with_kinds(state, fitted)
    return Fitted(state, [*match.findings(), *pairing.findings], moves)


def of_module(module_id: str, module: RLModule, weights: StateDict, renaming: Renaming) -> Match:
    expected, online = modules.expected(module), modules.online_prefixes(module)
    return Match(module_id, label_of(module_id), expected, weights, renaming, online)


def moves_of(matches: dict[str, Match]) -> dict[str, Moves]:
    return {
        owner: Moves({old: new for new, old in m.sources.items()}, m.moved_layers(), m.is_whole)
        for owner, m in matches.items()
        if not m.is_same
    }


def built_from(spec: Any, **fields: object) -> RLModule:
    """Returns a stand-in for a module that the saved run had added."""
    with rngs_preserved():
        return dataclasses.replace(spec, **fields).build()


def of_attributes(scope: Scope, state: StateDict) -> list[Finding]:
    """Returns the findings about the user's attributes in a Learner's or a policy's state."""
    return changes.review(scope, (state.get(KEY) or {}).get("changes"))


def with_runner_moved(saved: schema.Runner, moves: dict[str, Moves]) -> schema.Runner:
    """Returns a runner's state, whose weights and layers follow the networks that learn."""

    def moved(owner: str, weights: StateDict) -> StateDict:
        return moves[owner].weights(weights) if owner in moves else weights

    saved, (packed, kinds) = saved.copy(), saved["state"]
    state = with_layers_moved(packed, moves)
    saved["state"] = state, moved_kinds(kinds, packed, state)
    if "unshared" in saved:
        unshared = saved["unshared"].items()
        saved["unshared"] = {m: {**e, "weights": moved(m, e["weights"])} for m, e in unshared}
    if "policies" in saved:
        saved["policies"] = policies = dict(saved["policies"])
        for each in (i for i in policies.keys() & moves.keys() if KEY in policies[i]):
            extras = with_layers_moved(policies[each][KEY], {"model": moves[each]})
            policies[each] = with_kinds(policies[each], {**policies[each], KEY: extras})
    if "unsent" in saved.get("exact", {}):
        unsent = {m: moved(m, each) for m, each in pickler.loads(saved["exact"]["unsent"]).items()}
        saved["exact"] = {**saved["exact"], "unsent": pickler.dumps(unsent)}
    return saved


def with_layers_moved(holder: Any, moves: dict[str, Moves]) -> Any:
    """Returns extras or a runner's state, with each layer's attributes under its new name."""

    def new_path(owner: str, path: str) -> str | None:
        each = moves.get(owner)
        if not each or not path:
            return f"{owner}/{path}".removesuffix("/")
        new = each.layers.get(path, each.names.get(path, path))
        return new and f"{owner}/{new}"

    return with_networks_named(holder, new_path) if moves else holder


def with_networks_named(holder: Any, new_path: Callable[[str, str], str | None]) -> Any:
    """Renames the entries for the user's attributes of networks and layers.

    `new_path` takes a network's id and a path in it, and gives both, or None to leave it out.
    """

    def rekeyed(entries: dict[str, Any], folder: str) -> dict[str, Any]:
        found = {}
        for key, entry in entries.items():
            if not key.startswith(folder):
                found[key] = entry
            elif new := new_path(*key.removeprefix(folder).partition("/")[::2]):
                found[folder + new] = entry
        return found

    if not (saved := holder.get("changes")):
        return holder
    saved = {**saved, "objects": rekeyed(saved["objects"], "modules/")}
    if "requires_grad" in saved:
        saved["requires_grad"] = rekeyed(saved["requires_grad"], "")
    return {**holder, "changes": saved}


def with_kinds(before: StateDict, after: StateDict) -> StateDict:
    """Returns `after`, a rearranged state, with the record of its arrays under their new paths."""
    if not (extras := after.get(KEY)) or not extras.get("kinds"):
        return after
    return {**after, KEY: {**extras, "kinds": moved_kinds(extras["kinds"], before, after)}}


def moved_kinds(kinds: schema.Kinds, before: object, after: object) -> schema.Kinds:
    then = {repr(path): leaf for path, leaf in leaves(before) if type(leaf) not in PLAIN}
    by_leaf = {id(leaf): path for path, leaf in then.items()}
    now = {repr(path): leaf for path, leaf in leaves(after) if id(leaf) in by_leaf}
    origins = {p: p if then.get(p) is leaf else by_leaf[id(leaf)] for p, leaf in now.items()}

    def moved(record: dict[str, Any]) -> dict[str, Any]:
        rest = {key: value for key, value in record.items() if key not in then}
        rest = {key: moved(each) if isinstance(each, dict) else each for key, each in rest.items()}
        return rest | {new: record[old] for new, old in origins.items() if old in record}

    return moved(kinds)


def _of_learner(learner: Learner) -> dict[str, Live]:
    homes, starts = learner._optimizer_name_to_module, learner._ckpt_optimizers
    named = learner._named_optimizers.items()
    return {name: Live(homes[name], each, starts.get(name)) for name, each in named}


def _of_policy(policy: Policy, home: str) -> dict[str, Live]:
    starts = dict(enumerate(policy._ckpt_start["optimizers"] if policy._ckpt_start else []))
    return {str(i): Live(home, each, starts.get(i)) for i, each in enumerate(policy._optimizers)}


def _has_names(weights: object) -> bool:
    return isinstance(weights, dict) and all(isinstance(key, str) for key in weights)
