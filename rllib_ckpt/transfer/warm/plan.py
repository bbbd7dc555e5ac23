"""What a warm start is to load where, and the report of it. Making the plan changes nothing."""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from itertools import chain

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError, Misfit, UsageError
from rllib_ckpt.reading.files.records import Record, fields_of, name_of
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.rllib.ray_types import Algorithm, RLModule
from rllib_ckpt.serving.opening import function_of, viewed
from rllib_ckpt.serving.saved_networks import acting_ids
from rllib_ckpt.state.convert import to_torch
from rllib_ckpt.state.weights import some_names
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.tables import table
from rllib_ckpt.transfer.warm import transplant, warm_stacks

FILTER = "observation_filter"  # the name under which a module's filter is listed
_SHOWN = 8  # misfits in an error
_BLIND = "RandomRLModule"  # it does not look at its observations
_STATE = ("wrappers", "connectors")  # which have a name only once they have state

Array = np.ndarray | torch.Tensor
Modules = Mapping[str, str] | Iterable[str] | str | None
Names = Mapping[str, Iterable[str]]  # by module
Patterns = Iterable[str] | str | None
Rename = Mapping[str, str] | Callable[[str], str] | None


@dataclasses.dataclass
class Source:
    name: str
    weights: dict[str, dict[str, Array]]  # by module
    checkpoint: Checkpoint | None = None  # of RLlib, which may hold filters too
    algorithm: Algorithm | None = None
    networks: dict[str, RLModule] = dataclasses.field(default_factory=dict)  # if it is only those


@dataclasses.dataclass(frozen=True, repr=False)
class WarmStartReport:
    """What was loaded. Each name is that of a tensor, after `module/` in a multi-agent run.

    Attributes:
        sources: For each of the target's names that was loaded, the source's.
        unused: The source's that went nowhere.
        untouched: The target's that are as they were.
    """

    sources: dict[str, str]
    unused: list[str]
    untouched: list[str]

    @property
    def loaded(self) -> list[str]:
        """The target's names that were loaded."""
        return list(self.sources)

    def __repr__(self) -> str:
        entries = [("loaded", target, source) for target, source in self.sources.items()]
        entries += [("unused", "-", name) for name in _short(self.unused, self.sources.values())]
        entries += [("untouched", name, "-") for name in _short(self.untouched, self.sources)]
        by_layer: dict[tuple[str, ...], list[tuple[str, str, str]]] = {}
        for entry in entries:
            by_layer.setdefault(tuple(map(_layer_of, entry)), []).append(entry)
        rows = [list(layer if len(each) > 1 else each[0]) for layer, each in by_layer.items()]
        return (
            f"{table([['', 'target', 'source'], *rows], left=range(3))}\n{len(self.sources)} "
            f"loaded, {len(self.unused)} unused, {len(self.untouched)} untouched"
        )


class Selection:
    """The patterns of `only` and `skip`. Each also takes in all below the name that it matches."""

    def __init__(self, only: Patterns, skip: Patterns) -> None:
        self._only = None if only is None else _listed("only", only)
        self.skip = [] if skip is None else _listed("skip", skip)

    def takes(self, module_id: str, name: str) -> bool:
        is_wanted = self._only is None or _matches(self._only, module_id, name)
        return is_wanted and not self.skips(module_id, name)

    def skips(self, module_id: str, name: str) -> bool:
        return _matches(self.skip, module_id, name)

    def check(self, targets: Names, sources: Names) -> None:
        """Refuses a mistyped pattern, which would load what was to stay, or the reverse."""
        for patterns, known in ((self._only or [], [targets]), (self.skip, [targets, sources])):
            listed = [(i, name) for each in known for i, names in each.items() for name in names]
            for pattern in patterns:
                is_of_state = patterns is self.skip and pattern.startswith(_STATE)
                if not is_of_state and not any(_matches([pattern], *each) for each in listed):
                    mine = [full_name(i, name) for i, names in targets.items() for name in names]
                    raise UsageError(
                        f"{pattern!r} in `{'skip' if patterns is self.skip else 'only'}` matches "
                        f"no name of the target. It has: {some_names(mine)}."
                    )


class Plan:
    """The weights that are to be loaded. `carrying` adds what goes with them.

    Attributes:
        pairs: For each of the target's modules that is to be loaded, the source's.
        loaded: For each of the target's full names that is, the source's.
        mine, theirs: The full names of the target's and the source's state beside the weights.
        givers: By the target's module and agent, the source's agent whose filter it gets.
    """

    def __init__(
        self, target: Algorithm, source: Source, selection: Selection, exits: contextlib.ExitStack
    ) -> None:
        self.target, self.source, self.selection, self._exits = target, source, selection, exits
        self.builds = transplant.builds(target)
        saved = source.checkpoint
        self.has_connectors = saved is not None and saved.era != "one module"
        self.shapes = {i: each.shapes for i, each in self.builds.items() if each.shapes}
        self.transplant = transplant.Transplant({}, {})
        self.pairs: dict[str, str] = {}
        self.loaded: dict[str, str] = {}
        self.mine: list[str] = []
        self.theirs: list[str] = []
        self.givers: dict[tuple[str, Hashable], Hashable] = {}
        self._misfits: list[tuple[str, str]] = []  # the pattern that skips it, and what is wrong

    @functools.cached_property
    def view(self) -> Checkpoint:
        """A snapshot of the target as it is."""
        if self.source.algorithm is self.target and self.source.checkpoint:
            return self.source.checkpoint
        return self._exits.enter_context(viewed(self.target))

    @functools.cached_property
    def seating(self) -> dict[Hashable, set[str]]:
        """The modules that may play each agent, if the target is multi-agent on the new stack."""
        return warm_stacks.seating(self.target.config, lambda: self.view)

    def seats_of(self, target_id: str) -> list[Hashable]:
        """Returns the agents that a module may play. One that plays none may come to play any."""
        return [a for a, each in self.seating.items() if target_id in each] or list(self.seating)

    def bystanders(self, agent: Hashable = None) -> list[str]:
        """Returns the modules that get no weights, and act on what `agent`, or any, observes."""
        if len(self.builds) == 1 and not self.target.config.is_multi_agent:
            return []
        playing = self.seating[agent] if agent in self.seating else acting_ids(self.view)
        modules = self.view.modules
        others = [i for i in playing if i in modules and i not in self.transplant.weights]
        return sorted(i for i in others if getattr(modules[i].cls, "__name__", "") != _BLIND)

    def counterpart(self, target_id: str, agent: Hashable) -> Hashable:
        """Returns the agent that the source's module plays, as the target's plays `agent`."""
        saved = self.source.checkpoint
        if (target_id, agent) in self.givers:
            return self.givers[target_id, agent]
        if saved is None or saved.env_to_module is None:
            return None
        agents = list(fields_of(getattr(saved.env_to_module.observation_space, "spaces", None)))
        agents = self.agents_played(saved, self.pairs[target_id], agents) or agents
        return agent if agent in agents else next(iter(agents), None)

    def agents_played(
        self, saved: Checkpoint, source_id: str, agents: Collection[Hashable]
    ) -> list[Hashable] | None:
        """Returns those of the `agents` that a saved module plays, or None if nothing tells."""
        if len(saved.modules) == 1:
            return list(agents)
        function: object = function_of(saved)
        seats = saved.seats()
        recorded = {agent: seats.get(str(agent), set()) for agent in agents}
        # The target's function may be asked if it is the one that the file names. A record that it
        # cannot have made is of a function that has taken its place.
        own = self.target.config.policy_mapping_fn
        is_named = isinstance(function, Record) and function == Record(name_of(own))
        if is_named and all(recorded[a] <= modules_playing(own, a) for a in agents):
            function = own
        playing = {a: recorded[a] | modules_playing(function, a) for a in agents}
        return [a for a in playing if source_id in playing[a]] if any(playing.values()) else None

    def first_layer(self, target_id: str) -> str | None:
        """Returns the name of the actor's first weight, if it is known and is to be loaded."""
        name = roles.roles_of(self.shapes[target_id]).get(roles.Role("actor", "0", "weight"))
        return name if name in self.transplant.weights.get(target_id, ()) else None

    def takes_inputs(self, target_id: str) -> bool:
        """Tells whether the layer that the actor's observations meet may be among the loaded."""
        if "actor" in roles.paths_of(self.shapes[target_id]):
            return bool(self.first_layer(target_id))
        return target_id in self.transplant.weights

    def input_positions(self, target_id: str) -> np.ndarray | None:
        if (saved := self.source.checkpoint) is None:
            return None
        theirs = saved, self.pairs[target_id], self.source.algorithm
        return warm_stacks.input_positions(self.target, lambda: self.view, target_id, theirs)

    def add_weights(self, modules: Modules, rename: Rename) -> None:
        self.pairs = _module_pairs(modules, self.shapes, self.source)
        _check_rename(rename, self.source.weights.values())
        for target_id, source_id in self.pairs.items():
            shapes, weights = self.shapes[target_id], self.source.weights[source_id]
            names = _renamed(weights, rename)
            theirs = {name: tuple(weights[names[name]].shape) for name in names}
            matches = roles.matches(shapes, theirs, self.input_positions(target_id))
            for name, match in matches.items():
                if not self.selection.takes(target_id, name):
                    continue
                mine = full_name(target_id, name)
                if match.shape != shapes[name]:
                    both = f"{list(shapes[name])}, and the source's {list(match.shape)}"
                    self._misfits.append((_layer_of(glob.escape(mine)), f"{mine} has shape {both}"))
                    continue
                value = match.convert(to_torch(weights[names[match.source]]))
                self.transplant.weights.setdefault(target_id, {})[name] = value
                self.loaded[mine] = full_name(source_id, names[match.source])

    def refuse(self, name: str, problem: str) -> None:
        """Notes a misfit of something that goes with the weights, for `check` to raise."""
        self._misfits.append((glob.escape(name), f"{name}: {problem}"))

    def check(self) -> None:
        beside = [FILTER, *self.mine, *self.theirs]
        ids = {*self.source.weights, *self.shapes}
        theirs = {i: [*self.source.weights.get(i, ()), *beside] for i in ids}
        self.selection.check(self.shapes, theirs)
        if self._misfits:
            skip = [*self.selection.skip, *dict.fromkeys(pattern for pattern, _ in self._misfits)]
            problems = list(dict.fromkeys(problem for _, problem in self._misfits))
            more = [f"and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
            more += warm_stacks.advice_on_misfits(self.target.config, chain(*theirs.values()))
            raise Misfit(
                f"Not all of {self.source.name} fits the target, so nothing was loaded:",
                *problems[:_SHOWN],
                *more,
                f"To load the rest, pass skip={skip!r}.",
            )
        if not self.transplant.weights:
            report = self.report()
            raise CheckpointError(
                f"Nothing in {self.source.name} matches the target, within `only` and `skip`.",
                f"The source has: {some_names(report.unused)}.",
                f"The target has: {some_names(report.untouched)}.",
                "If the names differ, pass rename={source's name or its start: target's}.",
            )

    def report(self) -> WarmStartReport:
        theirs = [full_name(i, name) for i, each in self.source.weights.items() for name in each]
        mine = [full_name(i, name) for i, each in self.shapes.items() for name in each]
        used = set(self.loaded.values())
        unused = [name for name in dict.fromkeys(theirs + self.theirs) if name not in used]
        untouched = [name for name in dict.fromkeys(mine + self.mine) if name not in self.loaded]
        return WarmStartReport(self.loaded, unused, untouched)


def _layer_of(name: str) -> str:
    """Returns a pattern for a layer's weight and bias. Any other tensor stands for itself."""
    layer, _, tensor = name.rpartition(".")
    return f"{layer}.*" if layer and tensor in ("weight", "bias") else name


def _short(names: list[str], loaded: Iterable[str]) -> list[str]:
    """Gives one pattern for a module of which nothing was loaded. A league has many such."""
    modules = {name.partition("/")[0] for name in loaded}
    parts = (name.partition("/") for name in names)
    short = (
        f"{m}/*" if slash and m not in modules else m + slash + rest for m, slash, rest in parts
    )
    return list(dict.fromkeys(short))


# The arguments that say what goes where


def full_name(module_id: str, name: str) -> str:
    return name if module_id == DEFAULT_ID else f"{module_id}/{name}"


def _module_pairs(modules: Modules, targets: Collection[str], source: Source) -> dict[str, str]:
    """Returns the source's module for each of the target's that is to be loaded."""
    sources = list(source.weights)
    if not sources:
        raise UsageError(f"{source.name} holds no weights.")
    if modules is None:
        ids = [each for each in targets if each in sources] or list(targets)
    else:
        ids = _listed("modules", modules)
    pairs = {each: sources[0] if len(sources) == 1 else each for each in ids}
    if isinstance(modules, Mapping):
        pairs = dict(modules)
    if pairs and pairs.keys() <= set(targets) and set(pairs.values()) <= set(sources):
        return pairs
    raise UsageError(
        f"The target has the modules {list(targets)}, and {source.name} has {sources}. "
        "Say which goes where, as modules={target's id: source's id}"
        + ("." if modules is None else f", which {modules!r} does not.")
    )


def _matches(patterns: list[str], module_id: str, name: str) -> bool:
    return any(
        fnmatch.fnmatchcase(spelling, widened)
        for pattern in patterns
        for spelling in (name, f"{module_id}/{name}")
        for widened in (pattern, f"{pattern.rstrip('./')}[./]*")
    )


def _renamed(names: Collection[str], rename: Rename) -> dict[str, str]:
    """Maps the name that each of the source's weights is to go by to the name that it has."""
    if callable(rename):
        new_names = [rename(name) for name in names]
    elif isinstance(rename, Mapping):
        new_names = [_with_prefix_replaced(name, rename) for name in names]
    elif rename is None:
        new_names = list(names)
    else:
        raise UsageError(f"rename must be a dict or a function, not {rename!r}.")
    # A weight that was renamed takes the place of one that has that name already.
    pairs = sorted(zip(new_names, names, strict=True), key=lambda pair: pair[0] != pair[1])
    return dict(pairs)


def _check_rename(rename: Rename, weights: Iterable[Mapping[str, Array]]) -> None:
    if not isinstance(rename, Mapping):
        return
    names = [name for each in weights for name in each]
    for old, new in rename.items():
        if not isinstance(old, str) or not isinstance(new, str):
            raise UsageError(f"rename must map names to names, not {old!r} to {new!r}.")
        parts = _parts(old)
        if not any(name.split(".")[: len(parts)] == parts for name in names):
            raise UsageError(
                f"rename goes from the source's names to the target's, and the source has no "
                f"{old!r}. It has: {some_names(names)}."
            )


def _with_prefix_replaced(name: str, rename: Mapping[str, str]) -> str:
    for old in sorted(rename, key=len, reverse=True):
        start, parts = _parts(old), name.split(".")
        if parts[: len(start)] == start:
            return ".".join([*_parts(rename[old]), *parts[len(start) :]])
    return name


def _parts(prefix: str) -> list[str]:
    """Splits a prefix, so that "body", "body." and "body.*" mean the same."""
    return [part for part in prefix.rstrip("*").split(".") if part]


def _listed(argument: str, given: Iterable[str] | str) -> list[str]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) for each in listed):
        raise UsageError(f"{argument} must be a string or a list of strings, not {given!r}.")
    return listed
