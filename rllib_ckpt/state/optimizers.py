"""Takes an optimizer's saved state into a live one, so that every leaf is what was saved.

1. `Pairing` finds the state that is each optimizer's own. torch keeps it by position, so it is
   moved to where the parameters stand now, by their names.
2. `restore_optimizer` loads it, but for the settings that the user has changed.
"""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.amp import GradScaler

from rllib_ckpt.errors import CheckpointError, logger, printable
from rllib_ckpt.schema import OptimizerStart
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.renaming import Renaming
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import children, map_leaves
from rllib_ckpt.state.weights import Match, plain_name

Names = list[list[str | None]]  # by group. None is for a parameter outside the networks.
Place = tuple[int, int]  # a group, and a position in it
Places = list[list[Place | None]]  # for each live parameter, where its saved state is

_NUMBERS = (int, float, torch.Tensor)
# These follow from the device. torch decides by the saved ones where `step` goes.
_MODES = ("fused", "capturable")
_CARRIED = "_ckpt_carried"
_UNKNOWN = (
    "has other parameters than were saved, and the checkpoint does not tell which state is whose. "
    "If stock RLlib or an earlier release wrote it, resume once with the model as it was, and save"
)


class Saved(NamedTuple):
    home: str  # the id of its module or policy
    state: dict[str, Any]
    start: OptimizerStart | None


class Live(NamedTuple):
    home: str
    optimizer: torch.optim.Optimizer
    start: OptimizerStart | None


class Parameters:
    """Knows all the names of each parameter in a Learner's or a policy's networks."""

    def __init__(self, networks: dict[str, Any]) -> None:
        self._names: dict[int, list[tuple[str, str]]] = {}
        for owner, network in networks.items():
            if isinstance(network, torch.nn.Module):
                for name, each in network.named_parameters(remove_duplicate=False):
                    self._names.setdefault(id(each), []).append((owner, plain_name(name)))

    def of(self, parameter: object, home: str) -> list[tuple[str, str]]:
        """Returns the network and name of each of its places, those in `home` first."""
        return sorted(self._names.get(id(parameter), []), key=lambda each: each[0] != home)

    def names(self, live: Live) -> Names:
        """Returns the names that a save records. One outside its home has its network's id."""
        groups = (group["params"] for group in live.optimizer.param_groups)
        found = [[self.of(each, live.home) for each in group] for group in groups]
        return [[_text(*each[0], live.home) if each else None for each in group] for group in found]

    def start(self, live: Live) -> OptimizerStart | None:
        """Returns its start as a save records it, with the names that its parameters have now."""
        return None if live.start is None else {**live.start, "parameters": self.names(live)}


class Pairing:
    """Gives each live optimizer the state that is its own, and notes what it found."""

    def __init__(
        self,
        networks: dict[str, Any],
        matches: dict[str, Match],
        renaming: Renaming,
        label_of: Callable[[str], str],
    ) -> None:
        self.parameters, self.matches, self.renaming = Parameters(networks), matches, renaming
        self.label_of = label_of
        self.findings: list[Finding] = []
        self.has_moved = False
        self.is_same = all(match.is_same for match in matches.values())

    def fit(self, saved: dict[str, Saved], live: dict[str, Live], by_key: bool) -> dict[str, Saved]:
        """Returns the states by live key. Those that `by_key` does not pair go by parameters."""
        pairs = {key: key for key in live if by_key and key in saved}
        for key, each in live.items():
            for old, other in saved.items():
                is_open = key not in pairs and other.home == each.home and old not in pairs.values()
                if is_open and any(map(any, self._places(other, each)[1] or ())):
                    pairs[key] = old
        self.has_moved = not by_key or pairs != {key: key for key in saved}
        found = {}
        for key, each in live.items():
            if key not in pairs:
                self.findings.append(Finding("new", self._label(key, each), quiet=not saved))
            elif state := self._fit(key, saved[pairs[key]], each):
                found[key] = state._replace(home=each.home)
        for old, other in saved.items():
            if old in pairs.values():
                continue
            name = self._label(old, other)
            if self._is_fresh(old, other.home, fits=False) or self._has_no_use(other):
                self.findings.append(Finding("dropped", name))
            else:
                refusal = f"{name} was saved, and this run has no such optimizer"
                self.findings.append(Finding("dropped", name, "", refusal, start_fresh=(name,)))
                found.setdefault(old, other)
        return found

    def own(self, live: Live) -> Saved:
        return Saved(live.home, live.optimizer.state_dict(), self.parameters.start(live))

    def _fit(self, key: str, saved: Saved, live: Live) -> Saved | None:
        name, match = self._label(key, live), self.matches.get(live.home)
        if saved.start and live.start and saved.start["class"] != live.start["class"]:
            self.findings.append(Finding("new", name, "another class", quiet=True))
            return saved  # the loader leaves it out, and says so
        then, places = self._places(saved, live)
        if then is None or places is None:
            is_known = match is None or match.is_same or (match.is_whole and match.is_in_order)
        elif places == _in_place(then):
            is_known, places = True, None
        else:
            # It can move if it has torch's layout, and no group that only the saved run added.
            has_grown = saved.start is not None and len(saved.start["groups"]) < len(then)
            lacks_group = has_grown and len(then) != len(live.optimizer.param_groups)
            is_known = not lacks_group and _sizes(saved.state) == list(map(len, then))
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
        return saved if places is None else _moved(saved, self.own(live), places)

    def _places(self, saved: Saved, live: Live) -> tuple[Names | None, Places | None]:
        """Returns the saved parameters' names and where each live one is among them, if known."""
        now, match = self.parameters.names(live), self.matches.get(live.home)
        if saved.start and "parameters" in saved.start:
            then = saved.start["parameters"]
        elif match and match.is_in_order and _sizes(saved.state) == list(map(len, now)):
            # Stock and formats 1 to 5 record no names, so no weight may have moved.
            then = [[name and match.places.get(name, name) for name in group] for group in now]
        else:
            return None, None
        if then == now and self.is_same:
            return then, _in_place(then)
        listed = [((g, i), name) for g, group in enumerate(then) for i, name in enumerate(group)]
        named = {name: place for place, name in listed}
        unnamed = [place for place, name in listed if name is None]
        if len(unnamed) != sum(group.count(None) for group in now):
            return then, None

        def place(parameter: object, name: str | None) -> Place | None:
            if name is None:
                return unnamed.pop(0)
            for owner, key in self.parameters.of(parameter, live.home):
                found = self.matches.get(owner)
                # One that is new or starts fresh has no source.
                old = found.sources.get(key) if found and key in found.live else key
                if old and _text(owner, old, live.home) in named:
                    return named[_text(owner, old, live.home)]
            return None

        groups = zip(live.optimizer.param_groups, now, strict=True)
        return then, [list(map(place, group["params"], names)) for group, names in groups]

    def _has_no_use(self, saved: Saved) -> bool:
        """Tells whether none of the weights that it trained is restored."""
        groups = saved.start.get("parameters") if saved.start else None
        if groups is None or (match := self.matches.get(saved.home)) is None:
            return False
        gone = match.saved.keys() - match.sources.values()
        return all(name in gone for group in groups for name in group)

    def _is_fresh(self, key: str, home: str, fits: bool) -> bool:
        return self.renaming.is_fresh(_name(key, home), home, fits=fits)

    def _label(self, key: str, optimizer: Live | Saved) -> str:
        return self.label_of(optimizer.home) + _name(key, optimizer.home)


def _name(key: str, home: str) -> str:
    return f"optimizer:{key.removeprefix(f'{home}_')}"


def _text(owner: str, name: str, home: str) -> str:
    return name if owner == home else f"{owner}/{name}"


def _in_place(names: Names) -> Places:
    return [[(g, i) for i in range(len(group))] for g, group in enumerate(names)]


def _sizes(state: dict[str, Any]) -> list[int]:
    """Returns the sizes of its groups. An optimizer with a state of its own making has none."""
    block = next(_blocks(state), None)
    return [len(group["params"]) for group in block["param_groups"]] if block else []


def _moved(saved: Saved, live: Saved, found: Places) -> Saved:
    """Returns `saved` in `live`'s order. A parameter or group without a place keeps its own."""
    count, origins = len(_sizes(saved.state)), []
    for position, group in enumerate(found):
        votes = collections.Counter(place[0] for place in group if place)
        same = position if len(found) == count else None
        origins.append(votes.most_common(1)[0][0] if votes else same)
    state = map_leaves(lambda _, leaf: leaf, saved.state)
    for block, mine in zip(list(_blocks(state)), _blocks(live.state), strict=False):
        indices = [group["params"] for group in block["param_groups"]]
        known = set(itertools.chain(*indices))
        entries = {key: value for key, value in block["state"].items() if key not in known}
        groups = []
        for group, origin, sources in zip(mine["param_groups"], origins, found, strict=True):
            own = {key: group[key] for key in ("params", "param_names") if key in group}
            groups.append(copy_of(group) if origin is None else block["param_groups"][origin] | own)
            for index, place in zip(group["params"], sources, strict=True):
                if place is None and index in mine["state"]:
                    entries[index] = copy_of(mine["state"][index])
                elif place and (old := indices[place[0]][place[1]]) in block["state"]:
                    entries[index] = block["state"][old]
        block.update(state=entries, param_groups=groups)
    if not saved.start or not live.start:
        return Saved(saved.home, state, None)
    start, then, now = saved.start.copy(), saved.start["groups"], live.start["groups"]
    start["groups"] = [
        then[origin] if origin is not None and origin < len(then) else first
        for origin, first in zip(origins, now, strict=False)
    ]
    return Saved(saved.home, state, start)


def start_of(optimizer: torch.optim.Optimizer) -> OptimizerStart:
    """Returns a new optimizer's class and plain hyperparameters, which are the user's settings."""

    def plain(value: Any) -> Any:
        if torch.is_tensor(value) and value.numel() == 1:
            return value.item()
        numbers = isinstance(value, tuple) and all(isinstance(v, int | float) for v in value)
        return value if numbers or isinstance(value, int | float) else None

    groups = [{k: plain(v) for k, v in group.items()} for group in optimizer.param_groups]
    return {"class": type(optimizer).__name__, "groups": groups}


def restore_optimizer(
    optimizer: torch.optim.Optimizer,
    saved: dict[str, Any],
    name: str,
    then: OptimizerStart | None,
    now: OptimizerStart | None,
) -> None:
    """Loads `saved`, but for the settings that differ between the starts `then` and `now`."""
    if then and now and then["class"] != now["class"]:
        logger.warning(
            "Optimizer %s was %s and is now %s: its state is not restored.",
            *map(printable, (name, then["class"], now["class"])),
        )
        return
    load_optimizer(optimizer, saved, name)
    starts = (then["groups"], now["groups"]) if then and now else ([], [])
    for group, old, new in zip(optimizer.param_groups, *starts, strict=False):
        for key, value in new.items():
            if value is not None and compare(old.get(key, value), value):
                set_hyperparameter(group, key, value)


def rebase(
    schedulers: list[Any],
    optimizer: torch.optim.Optimizer,
    then: OptimizerStart,
    now: OptimizerStart,
) -> None:
    """Lets restored schedulers go on from a changed lr. A `CyclicLR` may have its own base."""
    starts = zip(optimizer.param_groups, then["groups"], now["groups"], strict=False)
    for position, (group, old, new) in enumerate(starts):
        for scheduler in (each for each in schedulers if hasattr(each, "base_lrs")):
            if scheduler.base_lrs[position] == old.get("lr") != new.get("lr"):
                scheduler.base_lrs[position] = group.get("initial_lr", group["lr"])


def set_hyperparameter(group: dict[str, Any], key: str, value: Any) -> None:
    group[key] = value
    if key == "lr" and "initial_lr" in group:  # which torch's schedulers start from
        group["initial_lr"] = value


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any], name: str) -> None:
    """Calls `load_state_dict` without its damage. `saved` becomes the optimizer's own.

    torch casts state to the parameter's dtype, garbles strings and rebuilds containers. So it is
    given the simple leaves only, and all are written back afterwards, through `state_dict()`,
    whose dict for each parameter is the live one. `fused` and `capturable` stay as they are.
    """
    for group, live in zip(saved.get("param_groups", ()), optimizer.param_groups, strict=False):
        if isinstance(group, dict):
            group.update({m: live[m] for m in _MODES if m in live})
    exact = []
    for block in _blocks(saved):
        exact.append({index: dict(entry) for index, entry in _entries(block)})
        for _, entry in _entries(block):
            for key, value in entry.items():
                if key == "step" and torch.is_tensor(value):
                    entry[key] = value.cpu()  # torch moves it back if the optimizer wants that
                elif not _is_simple(value):
                    entry[key] = None
    try:
        optimizer.load_state_dict(saved)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"The saved state of optimizer {name} does not fit {type(optimizer).__name__}: "
            f"{error!r}. Build the optimizer as it was when saved."
        ) from error
    for entries, block in zip(exact, _blocks(optimizer.state_dict()), strict=False):
        for index, live in _entries(block):
            for key, value in entries.get(index, {}).items():
                if torch.is_tensor(value) and torch.is_tensor(live.get(key)):
                    live[key] = value.to(live[key].device)
                elif not torch.is_tensor(live.get(key)):  # else torch upgraded an old `step`
                    live[key] = value


def retype(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Gives a state from stock RLlib, in place, the types that it lost.

    Stock stores 0-d tensors as numbers and narrows dtypes. One step of a copy of the optimizer
    shows what they were. The precision that was lost stays lost.
    """
    for block, model in zip(_blocks(saved), _blocks(_after_one_step(optimizer)), strict=False):
        pairs = list(zip(block["param_groups"], model["param_groups"], strict=False))
        pairs += [(e, model["state"].get(index, {})) for index, e in _entries(block)]
        for entry, like in pairs:
            for key in entry.keys() & like.keys():
                if torch.is_tensor(like[key]) and isinstance(entry[key], _NUMBERS):
                    entry[key] = torch.as_tensor(entry[key], dtype=like[key].dtype)
                elif type(like[key]) in (int, float) and torch.is_tensor(entry[key]):
                    entry[key] = entry[key].item() if entry[key].ndim == 0 else entry[key]


def fields_to_copy(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Returns its attributes, of which its own pickle drops some.

    `step` is left out, since a scheduler binds that to the original.
    """
    return {name: value for name, value in vars(optimizer).items() if name != "step"}


def _after_one_step(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    try:
        trial = object.__new__(type(optimizer))
        vars(trial).update(copy.deepcopy(fields_to_copy(optimizer), {id(optimizer): trial}))
        for group in trial.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        with rngs_preserved():
            trial.step()
        return trial.state_dict()
    except Exception:  # it needs a closure or a mode: its present state is the best guide
        return optimizer.state_dict()


def _blocks(node: Any) -> Iterator[dict[str, Any]]:
    """Yields each torch-style state dict in `node`. Wrappers such as Lookahead nest theirs."""
    has_state = isinstance(node, dict) and isinstance(node.get("state"), dict)
    if is_block := has_state and "param_groups" in node:
        yield node
    for key, child in children(node) or ():
        if not (is_block and key in ("state", "param_groups")):
            yield from _blocks(child)


def _entries(block: dict[str, Any]) -> list[tuple[Any, dict[Any, Any]]]:
    """Returns the state of each parameter. torch leaves the other keys of `state` alone."""
    indices = {index for group in block["param_groups"] for index in group["params"]}
    return [(i, e) for i, e in block["state"].items() if i in indices and isinstance(e, dict)]


def _is_simple(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(_is_simple(child) for _, child in children(value) or ())
    return value is None or isinstance(value, _NUMBERS)


def state_of_scaler(scaler: GradScaler) -> dict[str, Any]:
    return scaler.state_dict() or dict(getattr(scaler, _CARRIED, {}))


def load_scaler(scaler: GradScaler, saved: dict[str, Any]) -> None:
    # Without CUDA a scaler is off: it has an empty state and ignores any other, while one that is
    # on refuses the empty one. So one that is off carries the state on to the next save.
    if not scaler.is_enabled():
        setattr(scaler, _CARRIED, dict(saved))
    elif saved:
        scaler.load_state_dict(saved)
