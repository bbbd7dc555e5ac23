"""Whether the target of a warm start would act as the source does. Nothing live is changed."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.connectors import util as old_connectors

from rllib_ckpt.errors import CheckpointError, Misfit, UsageError
from rllib_ckpt.reading.files.records import Record, fields_of, has_users_class, name_of, short_name
from rllib_ckpt.reading.releases import roles
from rllib_ckpt.reading.releases.stacks.new_layouts import DEFAULT_CONNECTORS
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.networks import probe
from rllib_ckpt.schema import Probe
from rllib_ckpt.serving.actor import DISTRIBUTION_INPUTS, Q_VALUES
from rllib_ckpt.serving.building import build_actor
from rllib_ckpt.serving.export.proof import invented
from rllib_ckpt.serving.exported import largest_gap
from rllib_ckpt.serving.observations import conform
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.serving.stacks import rebuild_network, serving_of
from rllib_ckpt.serving.stock_classes import NeedsTrust
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import to_torch
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN
from rllib_ckpt.state.weights import plain_name
from rllib_ckpt.transfer.warm import carrying, transplant, warm_stacks
from rllib_ckpt.transfer.warm.plan import FILTER, Plan, full_name

_SEATS = 4  # in which one module is compared
_HOW = "config={...}"
_ROWS, _STEPS = 8, 6
Outputs = dict[str, np.ndarray]


class Player(NamedTuple):
    """A module in one seat."""

    checkpoint: Checkpoint
    module_id: str
    agent: Hashable = None
    connectors: dict[str, transplant.ConnectorState] | None = None  # in place of the saved states

    def policy(self) -> Policy:
        # Building one adds to what is assumed.
        checkpoint = dataclasses.replace(self.checkpoint, assumed=[])
        actor: Any = build_actor(checkpoint, self.module_id, self.agent, "cpu")
        if self.connectors:
            both = actor.env_to_module, actor.module_to_env
            transplant.put_connectors(both, self.connectors, [])
        return Policy(actor)

    def network(self) -> Any:
        built = rebuild_network(self.checkpoint, self.module_id)
        return serving_of(self.checkpoint).networks.torch_network(built)

    def with_weights(self, weights: dict[str, torch.Tensor]) -> "Player":
        saved = self.checkpoint.modules[self.module_id]
        changed = {name: weights.get(plain_name(name), v) for name, v in saved.weights.items()}
        module = dataclasses.replace(saved, weights=changed)
        modules = self.checkpoint.modules | {self.module_id: module}
        return self._replace(checkpoint=dataclasses.replace(self.checkpoint, modules=modules))


def prove(plan: Plan, target_id: str, is_chosen: bool) -> None:
    """Raises unless the module would act as its source. Of a part, only the activation is known."""
    source, source_id = plan.source, plan.pairs[target_id]
    if getattr(source.checkpoint, "framework", "") != "torch" and source_id not in source.networks:
        return
    players = _targets(plan, target_id)
    is_whole = _is_whole(plan, players[0], is_chosen)
    activation = _other_activation(plan, target_id)
    if source.checkpoint and plan.has_connectors and (is_whole or plan.first_layer(target_id)):
        source.checkpoint.require_settings(_HOW)
    try:
        differs = _first_difference(plan, players) if is_whole else None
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
    """Returns the module as it will be, in some of its seats."""
    loaded = plan.transplant
    view = plan.view.with_filters(loaded.filters)
    view = warm_stacks.with_key_order(view, target_id, plan.target)
    if full_name(target_id, FILTER) not in plan.loaded:
        view = view.without_filter(target_id)
    player = Player(view, target_id, None, loaded.connectors)
    player = player.with_weights(loaded.weights[target_id])
    return [player._replace(agent=agent) for agent in plan.seats_of(target_id)[:_SEATS] or [None]]


def _is_whole(plan: Plan, player: Player, is_chosen: bool) -> bool:
    """Tells whether all that the target acts with is loaded, or all that the source has."""
    target_id = player.module_id
    if any(plan.selection.skips(target_id, n) for n in plan.theirs if n.startswith("connectors.")):
        return False
    left = plan.shapes[target_id].keys() - plan.transplant.weights[target_id].keys()
    source_id = plan.pairs[target_id]
    theirs = {full_name(source_id, name) for name in plan.source.weights[source_id]}
    if not left or (not is_chosen and theirs <= set(plan.loaded.values())):
        return True
    acts = _acts_with(player, left)
    return not (is_chosen if acts is None else acts)


def _first_difference(plan: Plan, players: list[Player]) -> str | None:
    target_id, saved = players[0].module_id, plan.source.checkpoint
    source_id, config, networks = plan.pairs[target_id], plan.target.config, plan.source.networks
    if saved is None or not plan.has_connectors:  # it is only a network
        network = Player(saved, source_id).network if saved else lambda: networks[source_id]
        recorded = warm_stacks.probe_of(config, network)
        return _replayed(recorded, players[0]) if recorded else None
    # Within one stack, the order of an observation's keys is the env's business.
    is_across = warm_stacks.is_across_stacks(config, saved)
    asked = plan.source.algorithm or (None if is_across else plan.target)
    saved = warm_stacks.with_key_order(saved, source_id, asked)
    if full_name(target_id, FILTER) not in plan.loaded:
        saved = saved.without_filter(source_id)
    for player in players:
        agent = plan.counterpart(target_id, player.agent)
        if differs := _difference(Player(saved, source_id, agent), player):
            return differs
    return None


def _other_activation(plan: Plan, target_id: str) -> str | None:
    """Compares the activations of RLlib's own networks, which their weights do not hold."""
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
    if mine == theirs:
        return None
    return f"the weights were trained with {theirs}, the target has {mine}"


# Two players, side by side


def _acts_with(player: Player, names: Collection[str]) -> bool | None:
    """Tells whether its actions depend on these tensors, or returns None if it cannot be run."""
    saved, draws = player.checkpoint.modules[player.module_id], torch.Generator().manual_seed(0)
    tensors = {
        plain_name(n): to_torch(v) for n, v in saved.weights.items() if plain_name(n) in names
    }
    shaken = {
        name: value + torch.rand(value.shape, generator=draws).to(value)
        for name, value in tensors.items()
        if value.is_floating_point()
    }
    try:
        first = player.policy()
        episodes = _drawn(first.observation_space)
        expected = _play(first, episodes, player)
        found = _play(player.with_weights(shaken).policy(), episodes, player)
    except Exception:  # the user's code, on observations that it has never seen
        return None
    return bool(_gap(expected, found))


def _difference(source: Player, target: Player) -> str | None:
    """Says how the two differ from the env's observations to the env's actions, if they do.

    Raises:
        NeedsTrust: Only the source's own code could tell.
    """
    try:
        theirs, mine = source.policy(), target.policy()
        episodes = _drawn(theirs.observation_space)
        try:
            conform(episodes[0][0], mine.observation_space)
        except UsageError:
            return (
                f"observations: expected {theirs.observation_space}, found {mine.observation_space}"
            )
        expected, found = _play(theirs, episodes, source), _play(mine, episodes, target)
    except Exception as error:  # code that is not trusted, or cannot do with random observations
        return _recorded_difference(source, target, error)
    return _gap(expected, found)


def _recorded_difference(source: Player, target: Player, error: Exception) -> str | None:
    """Compares two that cannot be run side by side, by the checkpoint's probe and settings."""
    saved, mine = source.checkpoint, target.checkpoint
    recorded = saved.extras["probes"].get(source.module_id) if saved.extras else None
    crosses_stacks = serving_of(saved) is not serving_of(mine)
    if isinstance(error, NeedsTrust) and (crosses_stacks or _is_open(source, recorded)):
        raise error
    if crosses_stacks:
        return f"they cannot be compared ({error})"
    left = carrying.saved_connectors(saved).keys() - (target.connectors or {}).keys()
    if left and saved.folder is not mine.folder:
        return f"the state of {min(left)} cannot be loaded"
    expected, found = _settings(source), _settings(target)
    if recorded:
        try:
            if differs := _replayed(recorded, target):
                return differs
            del expected["network"], found["network"]
        except CheckpointError:  # the target's cannot be rebuilt
            pass
    for name in expected:
        if expected[name] != found[name]:
            return f"{name}: expected {expected[name]}, found {found[name]}"
    return None


def _is_open(player: Player, recorded: Probe | None) -> bool:
    """Tells whether it has code of which neither a probe nor a name tells what it does."""
    saved, module = player.checkpoint, player.checkpoint.modules[player.module_id]
    both = filter(None, (saved.env_to_module, saved.module_to_env))
    if has_users_class([each.cls for pipeline in both for each in pipeline.connectors]):
        return True  # whose arguments are not recorded
    if not all(hasattr(old_connectors, name) for name in module.connectors):
        return True
    code = [module.cls, *module.kwargs.values(), *fields_of(module.config.get("model")).values()]
    embedded = [each for each in code if isinstance(each, Record) and each.embedded]
    return not recorded and has_users_class(embedded)


def _replayed(recorded: Probe, target: Player) -> str | None:
    outputs = recorded["outputs"]
    acting = {k: v for k, v in outputs.items() if "action" in k or "model_out" in k} or outputs
    found = probe.replay(target.network(), {**recorded, "outputs": acting}, target.module_id)
    return str(found[0]) if found else None


def _settings(player: Player) -> dict[str, object]:
    """Returns all that is recorded of the way from an observation to an action, less the filter."""
    checkpoint = player.checkpoint
    module = checkpoint.modules[player.module_id]
    config = module.config or checkpoint.config
    listed: list[Any] = [name for name in module.connectors if "MeanStd" not in name]
    for pipeline in filter(None, (checkpoint.env_to_module, checkpoint.module_to_env)):
        listed += [
            (short_name(each.cls), {k: v for k, v in each.kwargs.items() if type(v) in PLAIN})
            for each in pipeline.connectors
            if short_name(each.cls) not in (*DEFAULT_CONNECTORS, "MeanStdFilter")
        ]
    model = fields_of(module.kwargs.get("model_config") or config.get("model"))
    code = [module.cls, module.kwargs.get("catalog_class")]
    found = {
        "connectors": listed,
        "action space": module.action_space,
        "network": ([name_of(each) for each in code if has_users_class(each)], _plain(model)),
    }
    if not isinstance(module.action_space, spaces.Discrete | spaces.MultiDiscrete):
        found |= {name: config.get(name) for name in ("normalize_actions", "clip_actions")}
    return {"normalize_actions": None, "clip_actions": None} | found


def _plain(value: Any) -> Any:
    """Returns a form that is the same for an object and for its record."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if type(value) in PLAIN else short_name(value)


def _drawn(space: Space) -> list[list[Any]]:
    """Draws, for each step, an observation for each row."""
    steps = invented(space, _ROWS * _STEPS).steps
    return [steps[t::_STEPS] for t in range(_STEPS)]


def _play(policy: Policy, episodes: list[list[Any]], player: Player) -> Outputs:
    """Returns the actions, and what they were chosen from, which shows a difference much sooner."""
    found: dict[str, list[np.ndarray]] = {"actions": []}
    with rngs_preserved(seed=0):
        for observations in episodes:
            reward, info = np.linspace(-2, 2, _ROWS), [dict[str, Any]() for _ in observations]
            actions, details = policy.act_batch(
                observations, reward=reward, info=info, details=True
            )
            found["actions"] += [np.ravel(part) for part in tree.flatten(actions)]
            # DQN's inputs are its Q-values, which an exploration may have scaled.
            name = Q_VALUES if player.checkpoint.algorithm == "DQN" else DISTRIBUTION_INPUTS
            if (scores := details.get(name)) is not None:
                if isinstance(policy.action_space, spaces.Discrete):  # where a shift means nothing
                    scores = scores - scores.max(-1, keepdims=True)
                found.setdefault("outputs", []).append(np.ravel(scores))
    return {name: np.concatenate(parts) for name, parts in reversed(found.items())}


def _gap(expected: Outputs, found: Outputs) -> str | None:
    for name in filter(found.__contains__, expected):
        try:
            if compare(expected[name], found[name]):  # or else a NaN on both sides would count
                largest_gap(expected[name], found[name], f"{name} on random observations", "")
        except CheckpointError as error:
            return str(error).rstrip(". ")
    return None
