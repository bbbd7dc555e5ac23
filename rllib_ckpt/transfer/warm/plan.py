"""What a warm start is to load where. Making the plan changes nothing."""

import contextlib
import functools
import glob
from collections.abc import Hashable

import numpy as np

from rllib_ckpt.errors import CheckpointError, Misfit
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.serving.live import viewed
from rllib_ckpt.serving.mapping import modules_playing
from rllib_ckpt.serving.networks import acting_ids
from rllib_ckpt.state.convert import to_torch
from rllib_ckpt.state.weights import some_names
from rllib_ckpt.transfer.warm import filters, flattening, sources, transplant
from rllib_ckpt.transfer.warm.report import FILTER, WarmStartReport, full_name, layer_of
from rllib_ckpt.transfer.warm.sources import Modules, Rename, Selection, Source

_SHOWN = 8  # misfits in an error
_UNPADDED = "The old stack does not pad its last convolution: end that filter with 'valid'."
_BLIND = "RandomRLModule"  # it does not look at its observations


class Plan:
    """`carrying` adds to it what goes with the weights.

    Attributes:
        pairs: For each of the target's modules that is to be loaded, the source's.
        loaded: For each of the target's full names that is, the source's.
        mine, theirs: The full names of the target's and the source's state beside the weights.
        givers: By the target's module and agent, the source's agent whose filter it gets.
    """

    def __init__(
        self, target: Algorithm, source: Source, selection: Selection, stack: contextlib.ExitStack
    ) -> None:
        self.target, self.source, self.selection, self._stack = target, source, selection, stack
        self.builds, self.is_new = transplant.builds(target), compat.is_new_stack(target.config)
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
        """Of the target as it is."""
        if self.source.algorithm is self.target and self.source.checkpoint:
            return self.source.checkpoint
        return self._stack.enter_context(viewed(self.target))

    @functools.cached_property
    def seating(self) -> dict[Hashable, set[str]]:
        """The modules that may play each agent, if the target is multi-agent on the new stack."""
        config = self.target.config
        if not self.is_new or not config.is_multi_agent or not self.view.env_to_module:
            return {}
        functions = (
            config.policy_mapping_fn,
            (config.evaluation_config or {}).get("policy_mapping_fn"),
        )
        records, found = (self.view.seats("train"), self.view.seats("eval")), {}
        for agent in fields_of(getattr(self.view.env_to_module.observation_space, "spaces", None)):
            asked = [modules_playing(function, agent) for function in functions]
            playing = set[str]().union(*asked, *(each.get(str(agent), ()) for each in records))
            found[agent] = playing or set(acting_ids(self.view))
        return found

    def seats_of(self, target_id: str) -> list[Hashable]:
        """One that plays no agent yet may come to play any."""
        return [a for a, each in self.seating.items() if target_id in each] or list(self.seating)

    def bystanders(self, agent: Hashable = None) -> list[str]:
        """The modules that get no weights, and act on the observations of `agent`, or of any."""
        if len(self.builds) == 1 and not self.target.config.is_multi_agent:
            return []
        playing = self.seating[agent] if agent in self.seating else acting_ids(self.view)
        modules = self.view.modules
        others = [i for i in playing if i in modules and i not in self.transplant.weights]
        return sorted(i for i in others if getattr(modules[i].cls, "__name__", "") != _BLIND)

    def counterpart(self, target_id: str, agent: Hashable) -> Hashable:
        """The agent that the source's module plays, as the target's plays `agent`."""
        saved = self.source.checkpoint
        if (target_id, agent) in self.givers:
            return self.givers[target_id, agent]
        if saved is None or saved.env_to_module is None:
            return None
        agents = list(fields_of(getattr(saved.env_to_module.observation_space, "spaces", None)))
        mapping = self.target.config.policy_mapping_fn
        agents = filters.agents_played(saved, self.pairs[target_id], agents, mapping) or agents
        return agent if agent in agents else next(iter(agents), None)

    def first_layer(self, target_id: str) -> str | None:
        """The name of the actor's first weight, if it is known and is to be loaded."""
        name = roles.roles_of(self.shapes[target_id]).get(roles.Role("actor", "0", "weight"))
        return name if name in self.transplant.weights.get(target_id, ()) else None

    def takes_inputs(self, target_id: str) -> bool:
        """Whether the layer that the actor's observations meet may be among the loaded."""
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
        if saved is None or self.is_new == (saved.stack == "new"):
            return None
        if self.is_new:
            source_id = self.pairs[target_id]
            saved = flattening.with_key_order(saved, source_id, self.source.algorithm)
            return flattening.positions_in(saved, source_id)
        view = flattening.with_key_order(self.view, target_id, self.target)
        positions = flattening.positions_in(view, target_id)
        return None if positions is None else np.argsort(positions)

    def add_weights(self, modules: Modules, rename: Rename) -> None:
        self.pairs = sources.module_pairs(modules, self.shapes, self.source)
        sources.check_rename(rename, self.source.weights.values())
        for target_id, source_id in self.pairs.items():
            shapes, weights = self.shapes[target_id], self.source.weights[source_id]
            names = sources.renamed(weights, rename)
            theirs = {name: tuple(weights[names[name]].shape) for name in names}
            for name, match in roles.matches(
                shapes, theirs, self.input_positions(target_id)
            ).items():
                if not self.selection.takes(target_id, name):
                    continue
                mine = full_name(target_id, name)
                if match.shape != shapes[name]:
                    problem = (
                        f"has shape {list(shapes[name])}, and the source's {list(match.shape)}"
                    )
                    self._misfits.append((layer_of(glob.escape(mine)), f"{mine} {problem}"))
                    continue
                value = match.convert(to_torch(weights[names[match.source]]))
                self.transplant.weights.setdefault(target_id, {})[name] = value
                self.loaded[mine] = full_name(source_id, names[match.source])

    def refuse(self, name: str, problem: str) -> None:
        """For what goes with the weights. `check` raises."""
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
            if self.is_new and any(
                n.startswith("_convs.") for each in theirs.values() for n in each
            ):
                more.append(_UNPADDED)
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
