"""What a warm start is to load where, and the report of it. Making the plan changes nothing."""

import contextlib
import dataclasses
import functools
import glob
from collections.abc import Collection, Hashable, Iterable

import numpy as np

from rllib_ckpt.errors import CheckpointError, Misfit
from rllib_ckpt.reading.files.records import Record, fields_of, name_of
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.serving.opening import viewed
from rllib_ckpt.serving.saved_networks import acting_ids
from rllib_ckpt.serving.seating import function_of
from rllib_ckpt.state.convert import to_torch
from rllib_ckpt.state.weights import some_names
from rllib_ckpt.tables import table
from rllib_ckpt.transfer.warm import sources, transplant
from rllib_ckpt.transfer.warm.sources import Modules, Rename, Selection, Source, full_name
from rllib_ckpt.transfer.warm.stacks import starting_of

FILTER = "observation_filter"  # the name under which a module's filter is listed
_SHOWN = 8  # misfits in an error
_BLIND = "RandomRLModule"  # it does not look at its observations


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
        self.builds, self.stack = transplant.builds(target), starting_of(target)
        self.has_connectors = (
            source.checkpoint is not None and source.checkpoint.era != "one module"
        )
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
        return self.stack.seating(self.target.config, lambda: self.view)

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
        is_known = "actor" in roles.paths_of(self.shapes[target_id])
        return (
            bool(self.first_layer(target_id)) if is_known else target_id in self.transplant.weights
        )

    def gets_filter(self, target_id: str) -> bool:
        return full_name(target_id, FILTER) in self.loaded

    def uses_all_of(self, target_id: str) -> bool:
        source_id, used = self.pairs[target_id], set(self.loaded.values())
        return all(full_name(source_id, name) in used for name in self.source.weights[source_id])

    def input_positions(self, target_id: str) -> np.ndarray | None:
        saved = self.source.checkpoint
        if saved is None or (other := starting_of(saved)) is self.stack:
            return None
        theirs = other.input_positions(lambda: saved, self.pairs[target_id], self.source.algorithm)
        mine = self.stack.input_positions(lambda: self.view, target_id, self.target)
        return theirs if mine is None else np.argsort(mine)

    def add_weights(self, modules: Modules, rename: Rename) -> None:
        self.pairs = sources.module_pairs(modules, self.shapes, self.source)
        sources.check_rename(rename, self.source.weights.values())
        for target_id, source_id in self.pairs.items():
            shapes, weights = self.shapes[target_id], self.source.weights[source_id]
            names = sources.renamed(weights, rename)
            theirs = {name: tuple(weights[names[name]].shape) for name in names}
            matches = roles.matches(shapes, theirs, self.input_positions(target_id))
            for name, match in matches.items():
                if not self.selection.takes(target_id, name):
                    continue
                mine = full_name(target_id, name)
                if match.shape != shapes[name]:
                    problem = (
                        f"has shape {list(shapes[name])}, and the source's {list(match.shape)}"
                    )
                    self._misfits.append((_layer_of(glob.escape(mine)), f"{mine} {problem}"))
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
            more += self.stack.advice_on_misfits(n for each in theirs.values() for n in each)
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
