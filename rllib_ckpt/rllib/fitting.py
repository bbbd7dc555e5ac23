"""A Learner's or a policy's saved state, rewritten for the networks that the script builds now.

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
from rllib_ckpt.state import optimizer_matching
from rllib_ckpt.state.convert import copy_of, pack, sharing_memory
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.matching import Match
from rllib_ckpt.state.optimizer_matching import Names, Parameters, Place, Saved
from rllib_ckpt.state.renaming import Renaming
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN, leaves
from rllib_ckpt.state.weights import plain_name
from rllib_ckpt.storage.names import DEFAULT_ID, KEY

OPTIMIZERS = "_optimizer_variables"  # in a policy's state
_UNKNOWN = (
    "has other parameters than were saved, and the checkpoint does not tell which state is whose. "
    "If stock RLlib or an earlier release wrote it, resume once with the model as it was, and save"
)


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


class _Live(NamedTuple):
    home: str  # the id of its module or policy
    optimizer: torch.optim.Optimizer
    start: schema.OptimizerStart | None


def label_of(owner: str) -> str:
    return "" if owner == DEFAULT_ID else f"{owner}/"


def starts_of_learner(learner: Learner) -> dict[str, schema.OptimizerStart]:
    """With the names of the parameters, which are those at the save."""
    parameters, live = Parameters(modules.of(learner)), _of_learner(learner)
    return {name: start for name, each in live.items() if (start := _named(each, parameters))}


def starts_of_policy(policy: Policy) -> list[schema.OptimizerStart]:
    parameters, live = Parameters({"": policy.model}), _of_policy(policy, "")
    return [start for each in live.values() if (start := _named(each, parameters))]


def learner_state(
    learner: Learner, state: StateDict, renaming: Renaming, more: dict[str, RLModule] | None = None
) -> Fitted:
    """`more` stands for the modules that the restore is going to add."""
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
    of = {name: each["module_id"] for name, each in entries.items() if each["module_id"] in homes}
    saved = {name: Saved(entries.pop(name)["state"], starts.get(name)) for name in of}
    pairing = _Pairing(networks, matches, renaming)
    for name, each in pairing.fit(saved, of, live, by_key=True).items():
        home = live[name].home if name in live else of[name]
        entries[name] = {"module_id": home, "state": each.state}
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
    pairing = _Pairing({policy_id: model}, {policy_id: match}, renaming)
    if entries := state.get(OPTIMIZERS):
        then = dict(enumerate(extras["start"]["optimizers"] if extras else []))
        saved = {str(i): Saved(each, then.get(i)) for i, each in enumerate(entries)}
        live, of = _of_policy(policy, policy_id), dict.fromkeys(saved, policy_id)
        found = pairing.fit(saved, of, live, by_key=len(saved) == len(live))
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


def built_from(spec: Any, **fields: object) -> RLModule:
    """A stand-in for a module that the saved run had added."""
    with rngs_preserved():
        return dataclasses.replace(spec, **fields).build()


def of_attributes(scope: Scope, state: StateDict) -> list[Finding]:
    """About the user's attributes in a Learner's or a policy's state."""
    return changes.review(scope, (state.get(KEY) or {}).get("changes"))


def with_runner_moved(saved: schema.Runner, moves: dict[str, Moves]) -> schema.Runner:
    """A runner's state, whose own weights and layers follow those of the networks that learn."""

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
    """Extras or a runner's state, with the user's attributes of each layer under its new name."""

    def new_path(owner: str, path: str) -> str | None:
        each = moves.get(owner)
        if not each or not path:
            return f"{owner}/{path}".removesuffix("/")
        new = each.layers.get(path, each.names.get(path, path))
        return new and f"{owner}/{new}"

    return with_networks_named(holder, new_path) if moves else holder


def with_networks_named(holder: Any, new_path: Callable[[str, str], str | None]) -> Any:
    """`new_path` takes a network's id and a path in it, and gives both, or None to leave it out."""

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
    """`after`, a rearranged state, with the record of its arrays under their new paths."""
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


class _Pairing:
    """Gives each live optimizer the state that is its own."""

    def __init__(
        self, networks: dict[str, Any], matches: dict[str, Match], renaming: Renaming
    ) -> None:
        self.parameters, self.matches, self.renaming = Parameters(networks), matches, renaming
        self.findings: list[Finding] = []
        self.has_moved = False
        self.is_same = all(match.is_same for match in matches.values())

    def fit(
        self, saved: dict[str, Saved], homes: dict[str, str], live: dict[str, _Live], by_key: bool
    ) -> dict[str, Saved]:
        """By the live keys. Those that `by_key` does not pair are paired by their parameters."""
        pairs = {key: key for key in live if by_key and key in saved}
        for key in (key for key in live if key not in pairs):
            for old in (o for o in saved if homes[o] == live[key].home and o not in pairs.values()):
                if any(map(any, self._places(saved[old], live[key])[1] or ())):
                    pairs.setdefault(key, old)
        self.has_moved = pairs != {key: key for key in saved}
        self.has_moved |= not by_key
        found = {}
        for key, each in live.items():
            if key not in pairs:
                self.findings.append(Finding("new", _label(key, each.home), quiet=not saved))
            elif state := self._fit(key, saved[pairs[key]], each):
                found[key] = state
        for old in (old for old in saved if old not in pairs.values()):
            name, home = _label(old, homes[old]), homes[old]
            if self._is_fresh(old, home, fits=False) or self._has_no_use(saved[old], home):
                self.findings.append(Finding("dropped", name))
                continue
            refusal = f"{name} was saved, and this run has no such optimizer"
            self.findings.append(Finding("dropped", name, "", refusal, start_fresh=(name,)))
            found.setdefault(old, saved[old])
        return found

    def own(self, live: _Live) -> Saved:
        return Saved(live.optimizer.state_dict(), _named(live, self.parameters))

    def _fit(self, key: str, saved: Saved, live: _Live) -> Saved | None:
        name, match = _label(key, live.home), self.matches.get(live.home)
        if saved.start and live.start and saved.start["class"] != live.start["class"]:
            self.findings.append(Finding("new", name, "another class", quiet=True))
            return saved  # the loader leaves it out, and says so
        then, places = self._places(saved, live)
        if then is None or places is None:
            is_known = match is None or match.is_same or (match.is_whole and match.is_in_order)
            places = None
        elif places == optimizer_matching.in_place(then):
            is_known, places = True, None
        else:
            is_known = _can_move(saved, then, live)
        if self._is_fresh(key, live.home, fits=is_known):
            self.findings.append(Finding("new", name, "starts fresh"))
            self.has_moved = True
            return None
        if not is_known:
            refusal = f"{name} {_UNKNOWN}"
            self.findings.append(Finding("new", name, "", refusal, start_fresh=(name,)))
            return saved
        self.findings.append(Finding("restored", name))
        self.has_moved |= places is not None
        return saved if places is None else optimizer_matching.moved(saved, self.own(live), places)

    def _places(
        self, saved: Saved, live: _Live
    ) -> tuple[Names | None, list[list[Place | None]] | None]:
        """The saved parameters' names, and where among them each live one is."""
        now = self.parameters.names(live.optimizer, live.home)
        then = optimizer_matching.saved_names(saved, now, self.matches.get(live.home))
        if then is None:
            return None, None
        if then == now and self.is_same:
            return then, optimizer_matching.in_place(then)
        arguments = live.optimizer, live.home, self.parameters, self.matches
        return then, optimizer_matching.places(then, *arguments)

    def _has_no_use(self, saved: Saved, home: str) -> bool:
        """Whether none of the weights that it trained is restored."""
        groups = saved.start.get("parameters") if saved.start else None
        if groups is None or home not in self.matches:
            return False
        gone = self.matches[home].saved.keys() - self.matches[home].sources.values()
        return all(name in gone for group in groups for name in group)

    def _is_fresh(self, key: str, home: str, fits: bool) -> bool:
        return self.renaming.is_fresh(_name(key, home), home, fits=fits)


def _can_move(saved: Saved, then: Names, live: _Live) -> bool:
    """Whether its state has torch's layout, and no group that only the saved run had added."""
    has_grown = saved.start is not None and len(saved.start["groups"]) < len(then)
    if has_grown and len(then) != len(live.optimizer.param_groups):
        return False
    return optimizer_matching.sizes(saved.state) == optimizer_matching.counts(then)


def _name(key: str, home: str) -> str:
    return f"optimizer:{key.removeprefix(f'{home}_')}"


def _label(key: str, home: str) -> str:
    return label_of(home) + _name(key, home)


def _named(live: _Live, parameters: Parameters) -> schema.OptimizerStart | None:
    if live.start is None:
        return None
    return {**live.start, "parameters": parameters.names(live.optimizer, live.home)}


def _of_learner(learner: Learner) -> dict[str, _Live]:
    homes, starts = learner._optimizer_name_to_module, learner._ckpt_optimizers
    named = learner._named_optimizers.items()
    return {name: _Live(homes[name], each, starts.get(name)) for name, each in named}


def _of_policy(policy: Policy, home: str) -> dict[str, _Live]:
    starts = dict(enumerate(policy._ckpt_start["optimizers"] if policy._ckpt_start else []))
    return {str(i): _Live(home, each, starts.get(i)) for i, each in enumerate(policy._optimizers)}


def _has_names(weights: object) -> bool:
    return isinstance(weights, dict) and all(isinstance(key, str) for key in weights)


def moves_of(matches: dict[str, Match]) -> dict[str, Moves]:
    return {
        owner: Moves({old: new for new, old in m.sources.items()}, m.moved_layers(), m.is_whole)
        for owner, m in matches.items()
        if not m.is_same
    }
