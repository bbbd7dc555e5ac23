"""A network's weights: whether saved ones fit, which goes where, and loading them."""

import dataclasses
import functools
import glob
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError, Misfit, printable, shortened
from rllib_ckpt.state.compare import digest_of
from rllib_ckpt.state.convert import memory_of, sharing_memory, to_array, unpack
from rllib_ckpt.state.findings import Finding, Outcome, first_few
from rllib_ckpt.state.renaming import Renaming

ADVICE = "Build it with the model settings and spaces that it was saved with."
_COMPILED = "_orig_mod"
_METHODS = ("state_dict", "load_state_dict", "_load_from_state_dict")
_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


class Leftovers(NamedTuple):
    """Names what a load of some weights did not match."""

    untouched: tuple[str, ...]
    unused: tuple[str, ...]

    def message(self, owner: str) -> str:
        return printable(
            f"Loaded a part of {owner}. Left untouched: {some_names(self.untouched)}. "
            f"Given and unused: {some_names(self.unused)}."
        )


def plain_name(name: str) -> str:
    """Returns `name` without the level that `torch.compile` adds around a network or a layer."""
    if not isinstance(name, str) or _COMPILED not in name:
        return name
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def named_like(live: Iterable[str], weights: dict[str, Any]) -> dict[str, Any]:
    """Returns `weights` under the `live` names, whichever of the two networks was compiled."""
    keys = {plain_name(key): key for key in live}
    named = {keys.get(plain_name(key), key): value for key, value in weights.items()}
    return weights if named.keys() == weights.keys() else named


def misfit(saved: Any, live: Any) -> str:
    """Says why a live weight cannot take the saved value, or nothing if it can."""
    if not is_sized(live) or (then := tuple(np.shape(saved))) == live.shape:
        return ""
    return f"has shape {list(then)}, the model's is {list(live.shape)}"


def check_weights(
    expected: dict[str, Any], found: dict[str, Any], owner: str, advice: str = ADVICE
) -> None:
    """Raises, naming the keys, unless `found` has the keys and shapes of `expected`."""
    found = named_like(expected, found)
    problems = [f"{key} is missing" for key in expected if key not in found]
    problems += [f"{key} is not in the model" for key in found if key not in expected]
    for key, value in expected.items():
        if key in found and (problem := misfit(found[key], value)):
            problems.append(f"{key} {problem}")
    if problems:
        listing = "; ".join(first_few(problems))
        raise Misfit(f"The saved weights do not fit {owner}: {listing}. {advice}")


def check_some_weights(
    expected: dict[str, Any], found: dict[str, Any], owner: str, may_rename: bool = False
) -> Leftovers:
    """Checks a part of a network's weights. Raises if a shape is wrong, or if no key matches.

    Also if a weight has no place while one of its shape gets no value, unless the loader
    `may_rename`: that is a layer under another name, which would stay as it is.
    """
    found = named_like(expected, found)
    shared = [key for key in found if key in expected]
    if not shared:
        raise CheckpointError(
            f"None of the given weights is in {owner}. Given: {some_names(list(found))}. It has: "
            f"{some_names(list(expected))}. Rename the keys, or build it with the same layers."
        )
    check_weights({k: expected[k] for k in shared}, {k: found[k] for k in shared}, owner)
    untouched = tuple(key for key in expected if key not in found)
    unused = tuple(key for key in found if key not in expected)
    waiting = {_shape(expected[key]): key for key in reversed(untouched)}
    for key in () if may_rename else unused:
        if (shape := _shape(found[key])) is not None and shape in waiting:
            raise Misfit(
                f"The given weights do not fit {owner}: it has no {key}, and its {waiting[shape]} "
                f"of the same shape gets no value. Unused: {some_names(unused)}. Rename these keys "
                "or leave them out, as `rllib_ckpt.warm_start` does with `rename=` and `only=`."
            )
    return Leftovers(untouched, unused)


def check_some_ids(expected: Collection[str], found: Collection[str], kind: str) -> Leftovers:
    """Checks the ids of some modules or policies. Raises if one looks like another, misnamed."""
    untouched = [each for each in expected if each not in found]
    unused = tuple(each for each in found if each not in expected)
    if unused and untouched:
        raise Misfit(
            f"This run has no {kind} {some_names(unused)}, and no weights are given for its "
            f"{some_names(untouched)}. Rename that id or leave it out. `restore_from_path` takes "
            f"one {kind} as `component=`, and `rllib_ckpt.warm_start` maps ids with `modules=`."
        )
    return Leftovers((), unused)


def is_sized(value: Any) -> bool:
    """Tells whether it is a tensor that has its shape. A lazy one takes any."""
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, np.ndarray) or is_sized(value) else None


def some_names(keys: Sequence[Any]) -> str:
    more = f" and {len(keys) - 6} more" if len(keys) > 6 else ""
    return ", ".join(shortened(key, 80) for key in keys[:6]) + more if keys else "none"


def load_weights(module: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Loads whichever of the module's weights are given. `check_weights` is the strict part."""
    live = module.state_dict()
    with sharing_memory():  # loading copies
        tensors = unpack(named_like(live, weights), {})
    for key, value in tensors.items():
        if torch.is_tensor(live.get(key)) and not torch.is_tensor(value):
            tensors[key] = torch.tensor(value, dtype=live[key].dtype)  # stock's 0-d tensors
    module.load_state_dict(tensors, strict=False)


def has_already(module: torch.nn.Module, weights: object) -> bool:
    """Tells whether loading all of these weights would change nothing."""
    if not isinstance(weights, dict) or not loads_plainly(module):
        return False
    live = module.state_dict()
    return live.keys() == weights.keys() and all(_is_same(live[k], weights[k]) for k in live)


def _is_same(live: object, saved: Any) -> bool:
    if type(live) is not torch.Tensor or not live.is_cpu or live.layout != torch.strided:
        return False
    if type(saved) is torch.Tensor and memory_of(saved) == memory_of(live):
        return True
    mine = to_array(live)
    is_alike = type(saved) is type(mine) and (saved.dtype, saved.shape) == (mine.dtype, mine.shape)
    return is_alike and digest_of(saved) == digest_of(mine)


def loads_plainly(module: object) -> TypeGuard[torch.nn.Module]:
    """Tells whether torch's own code alone gets and loads a network's weights."""
    return isinstance(module, torch.nn.Module) and all(
        is_torchs_own(each, _METHODS, _HOOKS) for each in module.modules()
    )


def is_torchs_own(obj: object, methods: tuple[str, ...], hooks: tuple[str, ...]) -> bool:
    """Tells whether torch alone defines these methods, and none of these hooks is set."""
    fields = vars(obj)
    kind: type = type(obj)
    is_hooked = not fields.keys().isdisjoint(methods) or any(fields.get(n, True) for n in hooks)
    return not is_hooked and _has_from_torch(kind, methods)


@functools.lru_cache(maxsize=1024)
def _has_from_torch(cls: type, methods: tuple[str, ...]) -> bool:
    owners = [base for base in cls.__mro__ if any(name in vars(base) for name in methods)]
    return all(base.__module__.startswith(("torch.nn.", "torch.optim.")) for base in owners)


def damaged_by_stock(weights: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries that RLlib's own conversions change: all but float32 with a shape."""
    return {
        key: value
        for key, value in weights.items()
        if hasattr(value, "dtype") and not (str(value.dtype).endswith("float32") and value.ndim)
    }


# Which saved weight goes where, and what to say of the others


@dataclasses.dataclass(eq=False)
class Match:
    """Pairs a live network's weights with saved ones, by names without `torch.compile`'s prefix."""

    owner: str  # the id of the network's module or policy
    label: str  # what its names begin with in a message: "" if it is the run's only one
    weights: dict[str, Any]  # the live ones, by their own keys
    saved: dict[str, Any]
    renaming: Renaming
    # By the start of a target network's names, that of the online network which it follows.
    online: dict[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.live = {plain_name(key): value for key, value in self.weights.items()}
        self.saved = {plain_name(key): value for key, value in self.saved.items()}
        moved = {old: self.new_name(old) for old in self.saved} if self.renaming.renamed else {}
        # A name that this network still has, with no such new one, was renamed in another.
        moved = {old: new for old, new in moved.items() if new != old and new in self.live}
        staying = {name: name for name in self.saved if name in self.live and name not in moved}
        # By live name, the saved one, whatever its shape.
        self.places = staying | {new: old for old, new in moved.items()}
        self.sources = {
            new: old
            for new, old in self.places.items()
            if not misfit(self.saved[old], self.live[new])
        }
        self.fresh = {n for n in self.live if self._is_fresh(n, fits=n in self.sources)}
        if self.fresh or len(self.sources) < len(self.live):
            self._follow_ties()
        self.sources = {new: old for new, old in self.sources.items() if new not in self.fresh}
        self.unfilled = [n for n in self.live if n not in self.sources and n not in self.fresh]
        placed = set(self.places.values())
        self.gone = [old for old in self.saved if old not in placed]
        self.lost = [old for old in self.gone if not self._may_go(old)]

    @property
    def is_whole(self) -> bool:
        """Tells whether the network gets all that was saved, and nothing else."""
        return not (self.fresh or self.unfilled or self.gone)

    @property
    def is_same(self) -> bool:
        return self.is_whole and all(new == old for new, old in self.sources.items())

    @property
    def is_in_order(self) -> bool:
        """Tells whether each weight stands where its saved one stood."""
        return [self.places.get(name) for name in self.live] == list(self.saved)

    def rewritten(self, built: dict[str, Any]) -> dict[str, Any]:
        """Returns the weights as this network would have saved them, and what does not fit."""
        found = {old: self.saved[old] for old in self.lost}
        for key in self.weights:
            if (name := plain_name(key)) in self.fresh:
                found[key] = built[key]
            elif (old := self.sources.get(name, self.places.get(name))) is not None:
                found[key] = self.saved[old]
        return found

    def new_name(self, old: str) -> str:
        """Renames a weight or a layer. What is renamed in an online network is so in its target."""
        owner = self.owner
        earlier = [then for then, now in self.renaming.renamed.items() if now == owner]
        if (new := self.renaming.new_name(old, owner, *earlier)) != old:
            return new
        for target, online in self.online.items():
            if old.startswith(target):
                new = self.renaming.new_name(self._online(old), owner, *earlier)
                return target + new.removeprefix(online) if new.startswith(online) else old
        return old

    def moved_layers(self) -> dict[str, str | None]:
        """Returns by saved name each renamed layer's new one, or None if it starts fresh."""
        layers = {start for old in self.saved for start in _starts(old)}
        now = {start for name in self.live for start in _starts(name)}
        moved = {old: self.new_name(f"{old}.").removesuffix(".") for old in layers}
        fresh = dict.fromkeys(old for old in layers if self._is_fresh(f"{moved[old]}.", fits=True))
        return {old: new for old, new in moved.items() if new != old and new in now} | fresh

    def findings(self) -> list[Finding]:
        label, found, is_same = self.label, [], self.is_same
        for name in self.live:
            # The weights of a layer share a row, and those of an unchanged network's parts.
            layer = name.partition(".")[0] if is_same else _layer(name)
            old = self.sources.get(name)
            outcome: Outcome = "new" if old is None else "restored"
            each = Finding(outcome, label + name, group=f"{label}{layer}.*")
            if old is not None:
                if old != name:
                    is_alike = old.rpartition(".")[2] == name.rpartition(".")[2]
                    each = each._replace(was=label + (_layer(old) if is_alike else old))
            elif name in self.fresh:
                each = each._replace(detail="starts fresh")
            elif name in self.places:
                problem = misfit(self.saved[self.places[name]], self.live[name])
                each = each._replace(detail="another shape", refusal=f"{each.name} {problem}")
            else:
                each = each._replace(refusal=f"{each.name} is missing from the checkpoint")
            found.append(each)
        for old in self.gone:
            refusal = f"{label}{old} is not in the model" if old in self.lost else ""
            group = f"{label}{_layer(old)}.*"
            found.append(Finding("dropped", label + old, refusal=refusal, group=group))
        if self.unfilled or self.lost:
            renamed, globs = _remedy(self)
            first = next(position for position, each in enumerate(found) if each.refusal)
            found[first] = found[first]._replace(renamed=(*renamed.items(),), start_fresh=globs)
        return found

    def _is_fresh(self, name: str, fits: bool) -> bool:
        if not self.renaming.start_fresh and fits:
            return False
        names = {name, self._online(name)}
        return any(self.renaming.is_fresh(each, self.owner, fits=fits) for each in names)

    def _may_go(self, old: str) -> bool:
        is_replaced = self.new_name(old) in self.places  # by one that was renamed to it
        return is_replaced or any(self._is_fresh(n, fits=False) for n in (old, self.new_name(old)))

    def _online(self, name: str) -> str:
        for target, online in self.online.items():
            if name.startswith(target):
                return online + name.removeprefix(target)
        return name

    def _follow_ties(self) -> None:
        """Gives a tensor that has several names one value."""
        ties: dict[object, list[str]] = {}
        for name, value in self.live.items():
            if is_sized(value):
                ties.setdefault(memory_of(value), []).append(name)
        for names in (each for each in ties.values() if len(each) > 1):
            filled = [name for name in names if name in self.sources]
            if self.fresh.intersection(filled or names):
                self.fresh.update(names)
            elif filled:
                self.fresh.difference_update(names)
                self.sources = dict.fromkeys(names, self.sources[filled[0]]) | self.sources


def _remedy(match: Match) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the entries of `renamed` and `start_fresh` with which the weights would fit."""
    label, renamed = match.label, {}
    for with_targets in (False, True):  # which may follow their online networks unasked
        pairs = _pairs(match, with_targets)
        for old, new in pairs.items():
            old, new = _shortest_rename(old, new, pairs, match.saved)
            renamed[label + old] = label + new
        renaming = dataclasses.replace(match.renaming, renamed=match.renaming.renamed | renamed)
        match = dataclasses.replace(match, renaming=renaming)
    wrong = [*match.unfilled, *match.lost]
    wrong = [name for name in wrong if match._online(name) not in {*wrong} - {name}]
    globs = (glob.escape(label) + _shortest_glob(name, match.sources) for name in wrong)
    return renamed, tuple(dict.fromkeys(globs))


def _pairs(match: Match, with_targets: bool) -> dict[str, str]:
    """Returns for each saved weight without a place the new one that stands in its role."""

    def layers(names: list[str], weights: dict[str, Any]) -> list[dict[str, tuple]]:
        found: dict[str, dict[str, tuple]] = {}
        for name in (n for n in names if with_targets or match._online(n) == n):
            found.setdefault(_layer(name), {})[name] = tuple(getattr(weights[name], "shape", ()))
        return list(found.values())

    def distance(old: str, new: str) -> tuple[int, int]:
        """Ranks by how many last parts of the names are alike, and then by their positions."""
        ends = zip(reversed(old.split(".")), reversed(new.split(".")), strict=False)
        common_end = list(itertools.takewhile(lambda pair: pair[0] == pair[1], ends))
        return -len(common_end), abs(list(match.live).index(new) - list(match.saved).index(old))

    # A layer of another shape may be a new one, which has pushed the saved one further on.
    unfit = {_layer(name) for name in match.unfilled if name in match.places}
    shifted = [name for name in match.places if _layer(name) in unfit]
    wanting = [name for name in match.live if name in match.unfilled or name in shifted]
    free = layers(wanting, match.live)
    pairs: dict[str, str] = {}
    for old in layers([*match.lost, *(match.places[name] for name in shifted)], match.saved):
        alike = [new for new in free if list(new.values()) == list(old.values())]
        if alike:
            best = min(alike, key=lambda new: distance(next(iter(old)), next(iter(new))))
            free.remove(best)
            pairs |= zip(old, best, strict=True)
    return pairs


def _shortest_rename(
    old: str, new: str, pairs: dict[str, str], saved: Collection[str]
) -> tuple[str, str]:
    for start in _starts(old):
        if new.endswith(rest := old.removeprefix(start)):
            other = new.removesuffix(rest)
            below = (name for name in saved if name.startswith(f"{start}."))
            if all(pairs.get(name) == other + name.removeprefix(start) for name in below):
                return start, other
    return old, new


def _shortest_glob(name: str, kept: Collection[str]) -> str:
    for start in _starts(name):
        if not any(each.startswith(f"{start}.") for each in kept):
            return f"{glob.escape(start)}.*"
    return glob.escape(name)


def _starts(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts)))


def _layer(name: str) -> str:
    return name.rpartition(".")[0] or name
