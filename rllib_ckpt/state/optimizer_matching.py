"""An optimizer's saved state, which goes by position, moved to its parameters by their names."""

import collections
import itertools
from typing import Any, NamedTuple

import torch

from rllib_ckpt.schema import OptimizerStart
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.matching import Match
from rllib_ckpt.state.optimizers import blocks
from rllib_ckpt.state.tree import map_leaves
from rllib_ckpt.state.weights import plain_name

Names = list[list[str | None]]  # by group. None is for a parameter outside the networks.
Place = tuple[int, int]  # a group, and a position in it


class Saved(NamedTuple):
    state: dict[str, Any]
    start: OptimizerStart | None


class Parameters:
    """Those of a Learner's or a policy's networks, with all of their names."""

    def __init__(self, networks: dict[str, Any]) -> None:
        self._names: dict[int, list[tuple[str, str]]] = {}
        for owner, network in networks.items():
            if isinstance(network, torch.nn.Module):
                for name, each in network.named_parameters(remove_duplicate=False):
                    self._names.setdefault(id(each), []).append((owner, plain_name(name)))

    def names(self, optimizer: torch.optim.Optimizer, home: str) -> Names:
        """For the record. One of another network than `home` has that network's id before it."""
        groups = [[self._of(p, home) for p in group["params"]] for group in optimizer.param_groups]
        return [[_text(*names[0], home) if names else None for names in group] for group in groups]

    def saved_names(self, parameter: object, home: str, matches: dict[str, Match]) -> list[str]:
        """Those under which its value was saved. There is none if it is new or starts fresh."""
        found = []
        for owner, name in self._of(parameter, home):
            match = matches.get(owner)
            if old := match.sources.get(name) if match and name in match.live else name:
                found.append(_text(owner, old, home))
        return found

    def _of(self, parameter: object, home: str) -> list[tuple[str, str]]:
        return sorted(self._names.get(id(parameter), []), key=lambda each: each[0] != home)


def saved_names(saved: Saved, now: Names, match: Match | None) -> Names | None:
    """Stock RLlib and formats 1 to 5 have none, so there the weights must not have moved."""
    if saved.start and "parameters" in saved.start:
        return saved.start["parameters"]
    if match is None or not match.is_in_order or sizes(saved.state) != counts(now):
        return None
    return [[name and match.places.get(name, name) for name in group] for group in now]


def places(
    then: Names,
    optimizer: torch.optim.Optimizer,
    home: str,
    parameters: Parameters,
    matches: dict[str, Match],
) -> list[list[Place | None]] | None:
    """For each live parameter, where its state is in the saved one. None if that is not known."""
    now = parameters.names(optimizer, home)
    if _flat(then).count(None) != _flat(now).count(None):
        return None
    listed = [((g, i), name) for g, group in enumerate(then) for i, name in enumerate(group)]
    named = {name: place for place, name in listed}
    unnamed = (place for place, name in listed if name is None)

    def place(parameter: object, name: str | None) -> Place | None:
        if name is None:
            return next(unnamed)
        olds = parameters.saved_names(parameter, home, matches)
        return next((named[old] for old in olds if old in named), None)

    groups = zip(optimizer.param_groups, now, strict=True)
    return [list(map(place, group["params"], names)) for group, names in groups]


def in_place(names: Names) -> list[list[Place | None]]:
    return [[(g, i) for i in range(size)] for g, size in enumerate(counts(names))]


def counts(names: Names) -> list[int]:
    return list(map(len, names))


def sizes(state: dict[str, Any]) -> list[int]:
    """Of its groups. An optimizer with a state of its own making has none."""
    block = next(blocks(state), None)
    return [len(group["params"]) for group in block["param_groups"]] if block else []


def moved(saved: Saved, live: Saved, found: list[list[Place | None]]) -> Saved:
    """A parameter without a saved state, and a group of only such, keep what `live` has."""
    count, origins = len(sizes(saved.state)), []
    for position, group in enumerate(found):
        votes = collections.Counter(place[0] for place in group if place)
        same = position if len(found) == count else None
        origins.append(votes.most_common(1)[0][0] if votes else same)
    state = map_leaves(lambda _, leaf: leaf, saved.state)
    for block, mine in zip(list(blocks(state)), blocks(live.state), strict=False):
        indices = [group["params"] for group in block["param_groups"]]
        known = set(_flat(indices))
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
        return Saved(state, None)
    start, then, now = saved.start.copy(), saved.start["groups"], live.start["groups"]
    start["groups"] = [
        then[origin] if origin is not None and origin < len(then) else first
        for origin, first in zip(origins, now, strict=False)
    ]
    return Saved(state, start)


def _text(owner: str, name: str, home: str) -> str:
    return name if owner == home else f"{owner}/{name}"


def _flat(groups: list[list[Any]]) -> list[Any]:
    return list(itertools.chain(*groups))
