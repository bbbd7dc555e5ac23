"""`warm_start`: weights from anywhere into a new run."""

import dataclasses
import glob
from collections.abc import Hashable, Iterable

import numpy as np

from rllib_ckpt.api.mapping import modules_playing
from rllib_ckpt.api.reusing import filters, flattening, sources, transplant
from rllib_ckpt.api.reusing.sources import (
    Modules,
    Patterns,
    Rename,
    Selection,
    check_rename,
    module_pairs,
    renamed,
)
from rllib_ckpt.api.reusing.transplant import activation_in
from rllib_ckpt.api.text import table, warn
from rllib_ckpt.errors import CheckpointError, Misfit, UsageError
from rllib_ckpt.reading import roles
from rllib_ckpt.reading.records import fields_of
from rllib_ckpt.reading.view import Filter, Module
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.ray_internals import compat, names
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.schema import Parent
from rllib_ckpt.state.convert import to_torch
from rllib_ckpt.state.weights import some_names
from rllib_ckpt.storage.names import DEFAULT_ID

FILTER = "observation_filter"  # the name under which a module's filter is listed
_SHOWN = 8  # misfits in an error
_PARENTS = 100  # in a manifest. A league may warm-start an opponent in each iteration.
_UNPADDED = "The old stack does not pad its last convolution: end that filter with 'valid'."


def full_name(module_id: str, name: str) -> str:
    return name if module_id == DEFAULT_ID else f"{module_id}/{name}"


def layer_of(name: str) -> str:
    """A pattern for a layer's weight and bias. Any other tensor stands for itself."""
    layer, _, tensor = name.rpartition(".")
    return f"{layer}.*" if layer and tensor in ("weight", "bias") else name


def _short(names: list[str], loaded: Iterable[str]) -> list[str]:
    """With one pattern for a module of which nothing was loaded. A league has many such."""
    modules = {name.partition("/")[0] for name in loaded}
    parts = (name.partition("/") for name in names)
    short = (
        f"{m}/*" if slash and m not in modules else m + slash + rest for m, slash, rest in parts
    )
    return list(dict.fromkeys(short))


@dataclasses.dataclass(frozen=True, repr=False)
class WarmStartReport:
    """Each name is that of a tensor, after `module/` in a multi-agent run.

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
        """The target's names."""
        return list(self.sources)

    def __repr__(self) -> str:
        entries = [("loaded", target, source) for target, source in self.sources.items()]
        entries += [("unused", "-", name) for name in _short(self.unused, self.sources.values())]
        entries += [("untouched", name, "-") for name in _short(self.untouched, self.sources)]
        by_layer: dict[tuple[str, ...], list[tuple[str, str, str]]] = {}
        for entry in entries:
            by_layer.setdefault(tuple(map(layer_of, entry)), []).append(entry)
        rows = [list(layer if len(each) > 1 else each[0]) for layer, each in by_layer.items()]
        return (
            f"{table([['', 'target', 'source'], *rows], left=range(3))}\n{len(self.sources)} "
            f"loaded, {len(self.unused)} unused, {len(self.untouched)} untouched"
        )


def warm_start(
    target: Algorithm,
    source: sources.Origin,
    *,
    modules: Modules = None,
    only: Patterns = None,
    skip: Patterns = None,
    rename: Rename = None,
) -> WarmStartReport:
    """Load weights, and the observation filter that they were trained with, into `target`.

    Weights match by name, and those of RLlib's own networks also by role, across algorithms and
    API stacks. Target networks follow, and every Learner and runner has the result. No counter,
    schedule or optimizer state is taken over. If it raises, `target` is as it was.

    Args:
        target: A built Algorithm, with or without `enable`.
        source: The path of a checkpoint or a file of weights, whose code is not run. Or an
            Algorithm, a module, a policy or a state dict.
        modules: The source's module for each of the target's, as in `{"opponent": "main"}`. By
            default they match by id, and a source's only module goes into all if none does.
        only: Glob patterns for the target's names that are to be loaded, such as "encoder.*".
        skip: Glob patterns for those that are not. The filter's name is "observation_filter".
        rename: From the start of the source's names to that of the target's, as in
            `{"body": "encoder"}`, or a function from one whole name to the other.

    Raises:
        CheckpointError: A shape does not fit, nothing matches, or the source cannot be read.
    """
    names.require(names.FOR_TOOLS)
    if not isinstance(target, Algorithm):
        raise UsageError(
            f"The target must be a built Algorithm, not a {type(target).__name__}. "
            "It comes first: warm_start(config.build_algo(), source)."
        )
    selection = Selection(only, skip)
    with sources.opened(source) as opened:
        plan = _Plan(target, opened, selection)
        pairs = module_pairs(modules, plan.shapes, opened)
        check_rename(rename, opened.weights.values())
        for target_id, source_id in pairs.items():
            plan.add(target_id, source_id, rename)
        plan.check()
    if notes := plan.notes():  # first, since the caller may have made warnings errors
        warn(f"Warm start from {opened.name}:", *notes)
    transplant.apply(target, plan.transplant)
    if hasattr(target, "_ckpt"):
        checkpointer_of(target).note_new_weights()
        origins = checkpointer_of(target).origins
        iteration = opened.checkpoint.iteration if opened.checkpoint else None
        parent: Parent = {"path": opened.name, "iteration": iteration}
        earlier = [each for each in origins.get("warm_started_from", []) if each != parent]
        origins["warm_started_from"] = [*earlier, parent][-_PARENTS:]
    return plan.report()


class _Plan:
    """Making it does all that can fail, and changes nothing."""

    def __init__(self, target: Algorithm, source: sources.Source, selection: Selection) -> None:
        self.source, self.selection = source, selection
        self._config, self._builds = target.config, transplant.builds(target)
        self._is_new = compat.is_new_stack(target.config)
        self.shapes = {i: each.shapes for i, each in self._builds.items() if each.shapes}
        self.transplant = transplant.Transplant({}, {})
        self.warnings: list[str] = []
        self._filter_shapes = transplant.filter_shapes(target)
        self._sources: dict[str, str] = {}  # by the target's full names
        self._saved_filters: list[str] = []
        self._misfits: list[tuple[str, str]] = []  # the pattern that skips it, and what is wrong

    def add(self, target_id: str, source_id: str, rename: Rename) -> None:
        inputs = self._input_positions(target_id, source_id)
        self._add_weights(target_id, source_id, rename, inputs)
        is_wanted = not self.selection.skips(target_id, FILTER)
        if self.source.checkpoint is None:
            return
        self._compare_activations(target_id, self.source.checkpoint.modules[source_id])
        mapping = self._config.policy_mapping_fn
        saved = filters.trained_with(self.source.checkpoint, source_id, mapping, self.warnings)
        if saved:
            self._saved_filters.append(full_name(source_id, FILTER))
        if is_wanted and target_id in self.transplant.weights:
            saved = {agent: filters.reordered(each, inputs) for agent, each in saved.items()}
            self._add_filters(target_id, source_id, saved)

    def check(self) -> None:
        if self._misfits:
            skip = [*self.selection.skip, *dict.fromkeys(pattern for pattern, _ in self._misfits)]
            problems = list(dict.fromkeys(problem for _, problem in self._misfits))
            more = [f"and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
            theirs = [name for each in self.source.weights.values() for name in each]
            if self._is_new and any(name.startswith("_convs.") for name in theirs):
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

    def notes(self) -> list[str]:
        """For the warning."""
        notes = list(self.warnings)
        if idle := self.selection.idle_patterns():
            notes.append(f"no name of the target matches {', '.join(map(repr, idle))}")
        if (checkpoint := self.source.checkpoint) and (left := filters.left_behind(checkpoint)):
            notes.append(f"it was trained with {', '.join(left)}, whose state is not loaded")
        return notes

    def report(self) -> WarmStartReport:
        theirs = [full_name(i, name) for i, each in self.source.weights.items() for name in each]
        theirs += dict.fromkeys(self._saved_filters)
        mine = [full_name(i, name) for i, each in self.shapes.items() for name in each]
        mine += [full_name(i, FILTER) for i in self.shapes if self._filter_keys(i)]
        used = set(self._sources.values())
        unused = [name for name in theirs if name not in used]
        return WarmStartReport(self._sources, unused, [n for n in mine if n not in self._sources])

    def _add_weights(
        self, target_id: str, source_id: str, rename: Rename, inputs: np.ndarray | None
    ) -> None:
        shapes, weights = self.shapes[target_id], self.source.weights[source_id]
        names = renamed(weights, rename)
        found = roles.matches(shapes, {n: tuple(weights[names[n]].shape) for n in names}, inputs)
        for name in shapes:
            if not self.selection.takes(target_id, name) or name not in found:
                continue
            match, mine = found[name], full_name(target_id, name)
            theirs = full_name(source_id, names[match.source])
            if match.shape != shapes[name]:
                problem = (
                    f"{mine} has shape {list(shapes[name])}, and the source's {list(match.shape)}"
                )
                self._misfits.append((layer_of(glob.escape(mine)), problem))
                continue
            value = match.convert(to_torch(weights[names[match.source]]))
            self.transplant.weights.setdefault(target_id, {})[name] = value
            self._sources[mine] = theirs

    def _add_filters(self, target_id: str, source_id: str, saved: dict[Hashable, Filter]) -> None:
        keys, name = self._filter_keys(target_id), full_name(target_id, FILTER)
        if not saved:
            if keys:
                self.warnings.append(
                    f"{target_id} has a filter, and its weights were trained without one"
                )
            return
        if not self._filter_shapes:
            self._misfit_filter(name, f"the target has none. {self._how_to_add_a_filter()}")
        for key in keys:
            shapes = self._filter_shapes[key]
            candidates = [saved[key]] if key in saved else list(saved.values())
            fitting = [c for c in candidates if [s.mean.shape for s in c.stats] == shapes]
            if not fitting:
                self._misfit_filter(name, "the target's is for observations of another shape")
                continue
            chosen = filters.pooled(fitting)
            if not filters.are_alike([chosen, self.transplant.filters.setdefault(key, chosen)]):
                self._misfit_filter(name, f"agent {key!r} gets another module's filter already")
            self._sources[name] = full_name(source_id, FILTER)

    def _misfit_filter(self, name: str, problem: str) -> None:
        problem = f"{name}: the weights were trained with a MeanStdFilter, and {problem}"
        self._misfits.append((glob.escape(name), problem))

    def _how_to_add_a_filter(self) -> str:
        if not self._is_new:
            return "Give it observation_filter='MeanStdFilter'"
        arguments = "multi_agent=True" if self._config.is_multi_agent else ""
        return f"Give it env_to_module_connector=lambda *_: MeanStdFilter({arguments})"

    def _filter_keys(self, module_id: str) -> list[Hashable]:
        """Those of the target's filters behind which the module acts."""
        keys = list(self._filter_shapes)
        if not self._is_new:
            return [key for key in keys if key == module_id]
        if not self._config.is_multi_agent:
            return keys
        playing = {key: modules_playing(self._config.policy_mapping_fn, key) for key in keys}
        return [key for key in keys if module_id in playing[key] or not playing[key]]

    def _input_positions(self, target_id: str, source_id: str) -> np.ndarray | None:
        checkpoint = self.source.checkpoint
        if checkpoint is None or self._is_new == (checkpoint.stack == "new"):
            return None
        if self._is_new:
            return flattening.old_positions(checkpoint.modules[source_id].observation_space)
        positions = flattening.old_positions(self._builds[target_id].observation_space)
        return None if positions is None else np.argsort(positions)

    def _compare_activations(self, target_id: str, saved: Module) -> None:
        """Of RLlib's own MLPs, if the first layer is loaded. Weights do not hold theirs."""
        first = roles.roles_of(self.shapes[target_id]).get(roles.Role("actor", "0", "weight"), "")
        loaded = self.transplant.weights.get(target_id, {}).get(first)
        is_builtin = bool(roles.paths_of({n: tuple(np.shape(v)) for n, v in saved.weights.items()}))
        mine = self._builds[target_id].activation
        theirs = activation_in(saved.config or fields_of(saved.kwargs.get("model_config")))
        if loaded is not None and loaded.ndim == 2 and is_builtin and mine != theirs:
            self.warnings.append(
                f"{target_id} uses {mine}, and the weights were trained with {theirs}"
            )
