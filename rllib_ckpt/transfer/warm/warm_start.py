"""`warm_start`: weights from anywhere into a new run."""

import contextlib
from collections.abc import Hashable

import numpy as np

from rllib_ckpt.errors import Misfit, UsageError
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.schema import Parent
from rllib_ckpt.serving.classes import NeedsTrust
from rllib_ckpt.transfer.warm import carrying, filters, flattening, proof, sources, transplant
from rllib_ckpt.transfer.warm.plan import Plan
from rllib_ckpt.transfer.warm.proof import Player
from rllib_ckpt.transfer.warm.report import WarmStartReport
from rllib_ckpt.transfer.warm.sources import Modules, Patterns, Rename, Selection, Settings

_PARENTS = 100  # in a manifest. A league may warm-start an opponent in each iteration.
_SEATS = 4  # in which one module is compared
_HOW = "config={...}"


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
    names.require(names.FOR_TOOLS)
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
            _prove(plan, target_id, is_chosen)
    transplant.apply(target, plan.transplant)
    if hasattr(target, "_ckpt"):
        checkpointer_of(target).note_new_weights()
        origins = checkpointer_of(target).origins
        iteration = opened.checkpoint.iteration if opened.checkpoint else None
        parent: Parent = {"path": opened.name, "iteration": iteration}
        earlier = [each for each in origins.get("warm_started_from", []) if each != parent]
        origins["warm_started_from"] = [*earlier, parent][-_PARENTS:]
    return plan.report()


def _prove(plan: Plan, target_id: str, is_chosen: bool) -> None:
    """A whole module is compared by what it does. Of a part, only the activation is known."""
    source, source_id = plan.source, plan.pairs[target_id]
    if source.checkpoint is None and source_id not in source.networks:
        return
    players = _targets(plan, target_id)
    is_whole = _is_whole(plan, players[0], is_chosen)
    activation = _other_activation(plan, target_id)
    if source.checkpoint and plan.has_connectors and (is_whole or plan.first_layer(target_id)):
        source.checkpoint.require_settings(_HOW)
    try:
        differs = _difference(plan, players) if is_whole else None
    except NeedsTrust as error:
        raise NeedsTrust(
            f"Whether {target_id} would act as the source does is unknown, so nothing was loaded:",
            *error.args,
            "To load the weights unproven, pass accept_changed_outputs=True.",
        ) from None
    if differs or (activation and not (is_whole and plan.has_connectors)):
        raise Misfit(
            f"{target_id} would not act as {source_id} of {source.name} does, "
            "so nothing was loaded:",
            *filter(None, [differs, activation]),
            "Give the target the source's model settings, connectors and action scaling. "
            "If the change is intended, pass accept_changed_outputs=True.",
        )


def _targets(plan: Plan, target_id: str) -> list[Player]:
    """The module as it will be, in some of its seats."""
    view, loaded = filters.replaced(plan.view, plan.transplant.filters), plan.transplant
    view = flattening.with_key_order(view, target_id, plan.target)
    if not plan.gets_filter(target_id):
        view = filters.switched_off(view, target_id)
    return [
        Player(view, target_id, agent, loaded.learned.connectors).with_weights(
            loaded.weights[target_id]
        )
        for agent in plan.seats_of(target_id)[:_SEATS] or [None]
    ]


def _is_whole(plan: Plan, player: Player, is_chosen: bool) -> bool:
    """Whether all that the target acts with is loaded, or all that the source has."""
    target_id = player.module_id
    if any(plan.selection.skips(target_id, n) for n in plan.theirs if n.startswith("connectors.")):
        return False
    left = plan.shapes[target_id].keys() - plan.transplant.weights[target_id].keys()
    if not left or (not is_chosen and plan.uses_all_of(target_id)):
        return True
    acts = proof.acts_with(player, left)
    return not (is_chosen if acts is None else acts)


def _difference(plan: Plan, players: list[Player]) -> str | None:
    target_id, saved = players[0].module_id, plan.source.checkpoint
    source_id = plan.pairs[target_id]
    if saved is None or not plan.has_connectors:
        if not plan.is_new:  # whose networks take other inputs
            return None
        network = Player(saved, source_id).network() if saved else plan.source.networks[source_id]
        return proof.network_difference(network, players[0])
    # Between two policies of the old stack, the order is the env's business.
    asked = plan.source.algorithm or (None if plan.is_new else plan.target)
    saved = flattening.with_key_order(saved, source_id, asked)
    if not plan.gets_filter(target_id):
        saved = filters.switched_off(saved, source_id)
    for player in players:
        agent = plan.counterpart(target_id, player.agent)
        if differs := proof.difference(Player(saved, source_id, agent), player):
            return differs
    return None


def _other_activation(plan: Plan, target_id: str) -> str | None:
    """Of RLlib's own networks, if the first layer is loaded. Weights do not hold theirs."""
    source, source_id = plan.source, plan.pairs[target_id]
    shapes = {name: tuple(np.shape(value)) for name, value in source.weights[source_id].items()}
    if not (first := plan.first_layer(target_id)) or not roles.paths_of(shapes):
        return None
    if source.checkpoint:
        saved = source.checkpoint.modules[source_id]
        settings = saved.config or saved.kwargs.get("model_config")
    else:
        settings = source.networks[source_id].model_config
    axes = len(plan.shapes[target_id][first])
    theirs = transplant.activations_in(fields_of(settings)).get(axes)
    mine = plan.builds[target_id].activations.get(axes)
    return (
        None if mine == theirs else f"the weights were trained with {theirs}, the target has {mine}"
    )
