"""Whether the target of a warm start would act as the source does. Nothing live is changed."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.connectors import util as old_connectors
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files.records import Record, fields_of, has_users_class, name_of, short_name
from rllib_ckpt.reading.releases.new_stack import DEFAULT_CONNECTORS
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.networks import probe
from rllib_ckpt.schema import Probe
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.classes import NeedsTrust
from rllib_ckpt.serving.details import DISTRIBUTION_INPUTS, Q_VALUES
from rllib_ckpt.serving.export.program import largest_gap, sample
from rllib_ckpt.serving.networks import rebuild_network
from rllib_ckpt.serving.observations import conform
from rllib_ckpt.serving.policy import Policy, build_actor
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import to_torch
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN
from rllib_ckpt.state.weights import plain_name
from rllib_ckpt.transfer.warm import learned

_ROWS, _STEPS = 8, 6
Outputs = dict[str, np.ndarray]


class Player(NamedTuple):
    """A module in one seat."""

    checkpoint: Checkpoint
    module_id: str
    agent: Hashable = None
    connectors: dict[str, learned.ConnectorState] | None = None  # in place of the saved states

    def policy(self) -> Policy:
        # Building one adds to what is assumed.
        checkpoint = dataclasses.replace(self.checkpoint, assumed=[])
        actor: Any = build_actor(checkpoint, self.module_id, self.agent, "cpu")
        if self.connectors:
            learned.put_connectors([actor.env_to_module, actor.module_to_env], self.connectors, [])
        return Policy(actor)

    def network(self) -> Any:
        built = rebuild_network(self.checkpoint, self.module_id)
        return built.model if self.checkpoint.stack == "old" else built

    def with_weights(self, weights: dict[str, torch.Tensor]) -> "Player":
        saved = self.checkpoint.modules[self.module_id]
        changed = {name: weights.get(plain_name(name), v) for name, v in saved.weights.items()}
        module = dataclasses.replace(saved, weights=changed)
        modules = self.checkpoint.modules | {self.module_id: module}
        return self._replace(checkpoint=dataclasses.replace(self.checkpoint, modules=modules))


def acts_with(player: Player, names: Collection[str]) -> bool | None:
    """Whether its actions depend on these tensors. None if it cannot be run."""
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


def difference(source: Player, target: Player) -> str | None:
    """How the two differ from the env's observations to the env's actions, if they do.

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


def network_difference(source: Any, target: Player) -> str | None:
    """For a source that is only a network, without what lay between it and the env."""
    recorded = probe.record(source, None)
    return _replayed(recorded, target) if recorded else None


def _recorded_difference(source: Player, target: Player, error: Exception) -> str | None:
    """By the checkpoint's probe and settings, for two that cannot be run side by side."""
    saved, mine = source.checkpoint, target.checkpoint
    recorded = saved.extras["probes"].get(source.module_id) if saved.extras else None
    if isinstance(error, NeedsTrust) and (saved.stack != mine.stack or _is_open(source, recorded)):
        raise error
    if saved.stack != mine.stack:
        return f"they cannot be compared ({error})"
    left = learned.saved_connectors(saved).keys() - (target.connectors or {}).keys()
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
    differing = (name for name in expected if expected[name] != found[name])
    if name := next(differing, None):
        return f"{name}: expected {expected[name]}, found {found[name]}"
    return None


def _is_open(player: Player, recorded: Probe | None) -> bool:
    """Whether it has code of which neither a probe nor a name tells what it does."""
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
    """All that is recorded of the way from an observation to an action, less the filter."""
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
    """The same for an object and for its record."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if type(value) in PLAIN else short_name(value)


def _drawn(space: Space) -> list[list[Any]]:
    """For each step, an observation for each row."""
    rng, leaves = np.random.default_rng(0), ops.leaves(space)
    draws = (tree.map_structure(lambda s: sample(s, _ROWS, rng), leaves) for _ in range(_STEPS))
    return list(map(unbatch, draws))


def _play(policy: Policy, episodes: list[list[Any]], player: Player) -> Outputs:
    """The actions, and what they were chosen from, which shows a difference much sooner."""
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
