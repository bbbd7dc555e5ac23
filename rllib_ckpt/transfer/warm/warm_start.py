"""`warm_start`: weights from anywhere into a new run."""

import contextlib
from collections.abc import Hashable

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.ray_internals import private_names
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.schema import Parent
from rllib_ckpt.transfer.warm import carrying, sources, transplant, warm_proof
from rllib_ckpt.transfer.warm.plan import Plan, WarmStartReport
from rllib_ckpt.transfer.warm.sources import Modules, Patterns, Rename, Selection, Settings

_PARENTS = 100  # in a manifest. A league may warm-start an opponent in each iteration.


def warm_start(
    target: Algorithm,
    source: sources.Origin,
    *,
    modules: Modules = None,
    only: Patterns = None,
    skip: Patterns = None,
    rename: Rename = None,
    agent_id: Hashable = None,
    config: Settings = None,
    trusted: bool = False,
    accept_changed_outputs: bool = False,
) -> WarmStartReport:
    """Load weights into `target`, with what was learned about the observations that they take.

    Weights match by name, and those of RLlib's own networks also by role, across algorithms and
    API stacks. Target networks follow, and every Learner and runner has the result. No counter,
    schedule or optimizer state is taken over. A module that is loaded whole acts as the source's
    does. If it raises, `target` is as it was.

    Args:
        target: A built Algorithm, with or without `enable`.
        source: The path of a checkpoint or a file of weights. Or an Algorithm, a module, a policy
            or a state dict.
        modules: The source's module for each of the target's, as in `{"opponent": "main"}`. By
            default they match by id, and a source's only module goes into all if none does.
        only: Glob patterns for the target's tensors that are to be loaded, such as "encoder.*".
        skip: Glob patterns for what is not, which may also be "observation_filter",
            "wrappers.<class>" or "connectors.<class>".
        rename: From the start of the source's names to that of the target's, as in
            `{"body": "encoder"}`, or a function from one whole name to the other.
        agent_id: The source's agent whose filter is to be loaded, where several could be.
        config: Settings of the source that its checkpoint does not record.
        trusted: Whether to import and run the code that a checkpoint names.
        accept_changed_outputs: Whether to load weights with which the target acts otherwise.

    Raises:
        CheckpointError: Something does not fit, the target would not act as the source does,
            nothing matches, or the source cannot be read.
    """
    private_names.require(private_names.FOR_TOOLS)
    if not isinstance(target, Algorithm):
        raise UsageError(
            f"The target must be a built Algorithm, not a {type(target).__name__}. "
            "It comes first: warm_start(config.build_algo(), source)."
        )
    selection = Selection(only, skip)
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(sources.opened(source, trusted, config))
        plan = Plan(target, opened, selection, stack)
        plan.add_weights(modules, rename)
        carrying.add_filters(plan, agent_id)
        carrying.add_learned(plan)
        plan.check()
        is_chosen = any(each is not None for each in (only, skip, rename))
        for target_id in () if accept_changed_outputs else plan.transplant.weights:
            warm_proof.prove(plan, target_id, is_chosen)
    transplant.apply(target, plan.transplant)
    if hasattr(target, "_ckpt"):
        checkpointer_of(target).note_new_weights()
        origins = checkpointer_of(target).origins
        iteration = opened.checkpoint.iteration if opened.checkpoint else None
        parent: Parent = {"path": opened.name, "iteration": iteration}
        earlier = [each for each in origins.get("warm_started_from", []) if each != parent]
        origins["warm_started_from"] = [*earlier, parent][-_PARENTS:]
    return plan.report()
