"""`warm_start`: weights from anywhere into a new run."""

import warnings

from rllib_ckpt.api.reusing import filters, sources, transplant
from rllib_ckpt.api.reusing.plan import Plan
from rllib_ckpt.api.reusing.report import WarmStartReport
from rllib_ckpt.api.reusing.selection import (
    Modules,
    Patterns,
    Rename,
    Selection,
    check_rename,
    module_pairs,
)
from rllib_ckpt.errors import UsageError, printable
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.rllib.ray_types import Algorithm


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
        plan = Plan(target, opened, selection)
        pairs = module_pairs(modules, plan.shapes, opened)
        check_rename(rename, opened.weights.values())
        for target_id, source_id in pairs.items():
            plan.add(target_id, source_id, rename)
        plan.check()
    if notes := _notes(plan):  # first, since the caller may have made warnings errors
        lines = [f"Warm start from {opened.name}:", *notes]
        warnings.warn("\n- ".join(map(printable, lines)), stacklevel=2)
    transplant.apply(target, plan.transplant)
    return plan.report()


def _notes(plan: Plan) -> list[str]:
    notes = list(plan.warnings)
    if idle := plan.selection.idle_patterns():
        notes.append(f"no name of the target matches {', '.join(map(repr, idle))}")
    if (checkpoint := plan.source.checkpoint) and (left := filters.left_behind(checkpoint)):
        notes.append(f"it was trained with {', '.join(left)}, whose state is not loaded")
    return notes
