"""One step of each API stack, from raw observation to env action, in torch alone."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.models import preprocessors
from ray.rllib.policy import Policy
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.torch_policy_v2 import TorchPolicyV2
from ray.rllib.utils.annotations import is_overridden

from rllib_ckpt.reading.releases.new_stack import DEFAULT_CONNECTORS
from rllib_ckpt.rllib.migrated import FloatObservations
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.actor import Actor
from rllib_ckpt.serving.details import Q_VALUES, Tensors, copied, soft_q_temperature
from rllib_ckpt.serving.new_stack import NewStackActor
from rllib_ckpt.serving.normalizing import NormalizingActor
from rllib_ckpt.serving.old_stack import HISTORY, SCALING, OldStackActor

# Connectors that only carry data between episodes, batches, numpy and torch.
_PLUMBING = {*DEFAULT_CONNECTORS, *HISTORY} - {"NormalizeAndClipActions"}


def step(actor: Actor, obs: Any, memory: ops.Memory, details: bool = False) -> tuple[Any, Tensors]:
    """The env's actions for a batch of observations, and the details if they are asked for."""
    if isinstance(actor, NormalizingActor):
        if actor.observations:
            obs = actor.observations.trace(obs)
        if actor.rewards:
            memory.scale_reward = actor.rewards.trace
        return step(actor.inner, obs, memory, details)
    if isinstance(actor, NewStackActor):
        return _new_step(actor, obs, memory, details)
    assert isinstance(actor, OldStackActor)
    return _old_step(actor, obs, memory, details)


def _kinds(connectors: list[Any]) -> list[tuple[str | None, Any]]:
    """The connectors that compute something, each with its name if it is RLlib's own."""
    kinds = [(type(c), c) for c in connectors]
    named = [
        (k.__name__ if k.__module__.startswith("ray.rllib.conn") else None, c) for k, c in kinds
    ]
    return [(name, connector) for name, connector in named if name not in _PLUMBING]


def _unknown(connector: Any) -> ops.NotExportable:
    return ops.NotExportable(f"The connector {type(connector).__name__}")


def _new_step(
    actor: NewStackActor, obs: Any, memory: ops.Memory, details: bool
) -> tuple[Any, Tensors]:
    stacked = None
    for kind, connector in _kinds(actor.env_to_module.connectors):
        space = actor.agents_part(connector.input_observation_space)
        if isinstance(connector, FloatObservations):
            obs = obs.float()
        elif kind == "MeanStdFilter":
            obs = ops.normalize(obs, connector._filters[actor.agent_id])
        elif kind == "FlattenObservations":
            obs = _flatten(connector, obs, space, actor.agent_id)
        elif kind == "FrameStacking" and stacked is None:
            frames = memory.window("frames", connector.num_frames, obs)
            stacked = torch.cat(frames.unbind(1), 3)
        elif kind == "PrevActionsPrevRewards":
            obs = _with_previous(connector, obs, actor.action_space, memory)
        else:
            raise _unknown(connector)
    memory.push("frames", obs)  # as the last connector left it in the episode

    actions, found = _run_module(actor, obs if stacked is None else stacked, memory, details)
    if "actions" in memory.inputs:
        memory.push("actions", ops.flat(actions, actor.action_space))
    for kind, connector in _kinds(actor.module_to_env.connectors):
        if kind != "NormalizeAndClipActions":
            raise _unknown(connector)
    for connector in actor.scaling:
        fit = ops.unsquash if connector.normalize_actions else ops.clip
        actions = fit(actions, actor.action_space)
    return actions, found


def _flatten(connector: Any, obs: Any, space: spaces.Space, agent_id: Hashable) -> Any:
    if agent_id is not None and connector._agent_ids and agent_id not in connector._agent_ids:
        return obs
    parts = tree.map_structure(ops.flat, obs, ops.leaves(space))
    if isinstance(parts, dict):
        removed = getattr(connector, "_keys_to_remove", ())  # which Ray 2.49 lacks
        parts = {key: part for key, part in parts.items() if key not in removed}
    return torch.cat(tree.flatten(parts), 1)


def _with_previous(connector: Any, obs: Any, action_space: Any, memory: ops.Memory) -> Any:
    result = {connector.ORIG_OBS_KEY: obs}
    if count := connector.n_prev_actions:
        actions = memory.read("actions", (count, int(action_space.n)))
        result[connector.PREV_ACTIONS_KEY] = actions.flatten(1)
    if count := connector.n_prev_rewards:
        result[connector.PREV_REWARDS_KEY] = memory.window("rewards", count, memory.reward())
        memory.push("rewards", memory.reward())
    return result


def _run_module(
    actor: NewStackActor, obs: Any, memory: ops.Memory, details: bool
) -> tuple[Any, Tensors]:
    inputs = {Columns.OBS: tree.map_structure(ops.as_input, obs)}
    initial = tree.map_structure(torch.as_tensor, actor.module.get_initial_state())
    if initial:
        # What is carried is the distance from the initial state, so that it starts at zero.
        inputs[Columns.OBS] = tree.map_structure(lambda x: x[:, None], inputs[Columns.OBS])
        inputs[Columns.STATE_IN] = tree.map_structure_with_path(
            lambda path, start: (memory.read(str(path), start.shape) + start).to(start.dtype),
            tree.map_structure(ops.as_input, initial),
        )
    given = actor.module_inputs(copied(inputs) if details else inputs)
    outputs = actor.module_outputs(actor.forward(given, explore=False))
    actions = actor.actions_of(copied(outputs) if details else outputs, explore=False)
    if initial:
        tree.map_structure_with_path(
            lambda path, state, start: memory.write(str(path), state - start),
            outputs[Columns.STATE_OUT],
            initial,
        )
        actions = tree.map_structure(lambda a: a[:, 0], actions)
    return actions, actor.details.of(inputs, outputs, actor.bounded(actions)) if details else {}


def _old_step(
    actor: OldStackActor, obs: Any, memory: ops.Memory, details: bool
) -> tuple[Any, Tensors]:
    columns = {"rewards": memory.reward()} if actor.takes_reward else {}
    for kind, connector in _kinds(actor.agent_connectors):
        if kind == "ObsPreprocessorConnector":
            obs = _preprocess(connector._preprocessor, actor.in_order(obs))
        elif kind == "MeanStdObservationFilterAgentConnector":
            obs = ops.normalize(obs, connector.filter)
        elif kind == "ClipRewardAgentConnector":
            limit = connector.limit
            for key, reward in columns.items():
                columns[key] = reward.sign() if connector.sign else reward.clamp(-limit, limit)
        else:
            raise _unknown(connector)

    inputs = _views(actor, tree.map_structure(ops.as_input, obs), columns, memory)
    actions, state, fetches = _run_policy(actor.policy, inputs, memory.size, details)
    found = actor.details.of(inputs["obs"], fetches, actions) if details else {}
    for i, (piece, start) in enumerate(zip(state, actor.initial_state, strict=False)):
        memory.push(f"state_out_{i}", piece - torch.as_tensor(start))
    for i, piece in enumerate(tree.flatten(actions)):
        memory.push(f"actions {i}", piece)

    for kind, connector in _kinds(actor.action_connectors):
        if kind not in SCALING:
            raise _unknown(connector)
        fit = ops.unsquash if kind == "NormalizeActionsConnector" else ops.clip
        actions = fit(actions, actor.action_space)
    return actions, found


def _preprocess(preprocessor: Any, obs: Any) -> torch.Tensor:
    kind, space = type(preprocessor), preprocessor._obs_space
    if kind is preprocessors.NoPreprocessor:
        return obs
    if kind is preprocessors.OneHotPreprocessor:
        return ops.one_hot(obs - torch.tensor(space.start), space)
    if kind is preprocessors.AtariRamPreprocessor:
        return (obs.float() - 128) / 128
    if kind is preprocessors.DictFlatteningPreprocessor:
        obs = obs.values()
    elif kind is not preprocessors.TupleFlatteningPreprocessor:
        raise ops.NotExportable(f"The preprocessor {kind.__name__}")
    pairs = zip(preprocessor.preprocessors, obs, strict=True)
    parts = [_preprocess(each, part) for each, part in pairs]
    return torch.cat([ops.flat(part) for part in parts], 1)


def _views(actor: OldStackActor, obs: Any, columns: dict, memory: ops.Memory) -> dict[str, Any]:
    """What the model's view requirements ask for, from histories that end with the last step."""
    views = {name: _shifts(actor.policy, name) for name in actor.views}
    depths: dict[str, int] = {}
    for column, shifts in views.values():
        depths[column] = max(depths.get(column, 0), -min(shifts))

    histories = {}
    for column, depth in depths.items():
        if column == "obs":
            histories[column] = _obs_history(obs, depth, memory)
        elif column == "rewards" and depth:
            histories[column] = memory.window(column, depth, columns[column])
            memory.push(column, columns[column])
        elif column == "actions" and depth:
            histories[column] = _action_history(actor.action_space, depth, memory)
        elif column.startswith("state_out_"):
            start = torch.as_tensor(actor.initial_state[int(column.split("_")[-1])]).float()
            histories[column] = memory.read(column, (depth, *start.shape)) + start
        else:
            raise ops.NotExportable(f"The model's view of {column!r}")

    inputs = {}
    for name, (column, shifts) in views.items():
        rows = [shift + depths[column] for shift in shifts]
        pick = rows[0] if len(rows) == 1 else rows
        inputs[name] = tree.map_structure(lambda x, pick=pick: x[:, pick], histories[column])
    return inputs


def _shifts(policy: Policy, name: str) -> tuple[str, list[int]]:
    """The column of a view, and the steps of it that RLlib's collector really hands over."""
    view = policy.view_requirements[name]
    column, shifts = view.data_col or name, [int(shift) for shift in view.shift_arr]
    if column not in ("actions", "rewards") or f"prev_{column}" not in policy.view_requirements:
        return column, shifts
    # For actions and rewards it reads one step too far back, and wraps around its buffer.
    length = AgentCollector(policy.view_requirements).shift_before
    return column, [shift - 1 if -shift < length else -1 for shift in shifts]


def _obs_history(obs: Any, depth: int, memory: ops.Memory) -> Any:
    """Before the episode's start, RLlib repeats its first observation."""
    if not depth:
        return tree.map_structure(lambda x: x[:, None], obs)
    started = memory.read("started", (1,))
    memory.write("started", torch.ones_like(started))

    def one(path: tuple, x: torch.Tensor) -> torch.Tensor:
        window = memory.window(f"obs {path}", depth + 1, x)
        window = torch.where(started.view(-1, *[1] * x.dim()) > 0, window, x[:, None])
        memory.write(f"obs {path}", window[:, 1:])
        return window

    return tree.map_structure_with_path(one, obs)


def _action_history(space: spaces.Space, depth: int, memory: ops.Memory) -> Any:
    structure = ops.leaves(space)
    pieces = []
    for i, leaf in enumerate(tree.flatten(structure)):
        piece = memory.read(f"actions {i}", (depth, *leaf.shape))
        is_real = isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating)
        pieces.append(piece if is_real else piece.long())
    return tree.unflatten_as(structure, pieces)


def _run_policy(
    policy: Policy, inputs: dict[str, Any], size: int, fetch: bool
) -> tuple[Any, list, Tensors]:
    """`Policy._compute_action_helper` without exploration, and without its turn to numpy."""
    state = state_in = [inputs[key] for key in inputs if key.startswith("state_in_")]
    lengths = torch.ones(size, dtype=torch.long) if state else None
    is_v2 = isinstance(policy, TorchPolicyV2)
    uses = is_overridden if is_v2 else bool
    if uses(policy.action_sampler_fn):
        raise ops.NotExportable("The policy's own action_sampler_fn")
    batch = SampleBatch(inputs, _is_training=True)
    if uses(policy.action_distribution_fn):
        first = (policy.model,) if is_v2 else (policy, policy.model)
        logits, distribution, state = policy.action_distribution_fn(
            *first,
            **{"obs_batch" if is_v2 else "input_dict": batch},
            **{"state_batches": state, "seq_lens": lengths, "timestep": policy.global_timestep},
            **{"explore": False, "is_training": False},
        )
    else:
        distribution = policy.dist_class
        logits, state = policy.model(batch, state, lengths)
    choices = distribution(logits, policy.model)
    actions = choices.deterministic_sample()
    if not fetch:
        return actions, state, {}
    logits /= soft_q_temperature(policy)  # in place, as that exploration does
    fetches = {SampleBatch.ACTION_DIST_INPUTS: logits}
    if is_v2:
        fetches |= policy.extra_action_out(batch, state_in, policy.model, choices)
    # The others, such as DQN's, turn their fetches into numpy, which cannot be traced.
    elif Q_VALUES in policy.model.tower_stats:
        fetches[Q_VALUES] = policy.model.tower_stats[Q_VALUES]
    elif SampleBatch.VF_PREDS in policy.view_requirements:
        fetches[SampleBatch.VF_PREDS] = policy.model.value_function()
    return actions, state, fetches
