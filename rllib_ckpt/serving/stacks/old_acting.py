"""Acting with a Policy and its agent and action connectors, as a RolloutWorker does."""

import copy
import inspect
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.connectors.agent.mean_std_filter import MeanStdObservationFilterAgentConnector
from ray.rllib.connectors.connector import AgentConnector, ConnectorContext
from ray.rllib.connectors.registry import get_connector
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.models import preprocessors
from ray.rllib.models.torch.modules.noisy_layer import NoisyLayer
from ray.rllib.policy import Policy
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples
from ray.rllib.policy.torch_policy_v2 import TorchPolicyV2
from ray.rllib.utils.annotations import is_overridden
from ray.rllib.utils.spaces.space_utils import batch, unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor
from ray.rllib.utils.typing import ActionConnectorDataType, AgentConnectorDataType

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import fields_of, name_of
from rllib_ckpt.reading.releases.view import Checkpoint, Module
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.actor import (
    Q_VALUES,
    Details,
    NoInfo,
    OwnState,
    Tensors,
    as_arrays,
    digest_of_weights,
    is_stock_distribution,
)
from rllib_ckpt.serving.key_order import KeyOrder
from rllib_ckpt.serving.observations import leaves
from rllib_ckpt.serving.saved_networks import (
    assume_alone,
    frozen_filter,
    is_users,
    rebuilding,
    spaces_of,
)
from rllib_ckpt.serving.stacks import old_networks
from rllib_ckpt.serving.stacks.old_networks import (
    FETCHES,
    PolicyDetails,
    is_preprocessed,
    soft_q_temperature,
)
from rllib_ckpt.serving.stock_classes import is_rllibs, refusal
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.devices import Device, to_device
from rllib_ckpt.storage.names import DEFAULT_ID

_AGENT = "agent"
_HISTORY = ("StateBufferConnector", "ViewRequirementAgentConnector")
_SCALING = {
    "NormalizeActionsConnector": "normalize_actions",
    "ClipActionsConnector": "clip_actions",
}
# RLlib's own that need nothing from the file. Its StateBufferConnector would unpickle its state.
_PLAIN = (*_HISTORY, "ObsPreprocessorConnector", *_SCALING)
# Actions are numpy already, and the caller may change them.
_NEEDLESS = ("ConvertToNumpyConnector", "ImmutableActionsConnector")
# Every Policy starts with these views. `compute_actions` gets two of them, as these arguments.
_ARGUMENTS = {
    SampleBatch.PREV_ACTIONS: "prev_action_batch",
    SampleBatch.PREV_REWARDS: "prev_reward_batch",
}
_BOOKKEEPING = "rewards terminateds truncateds eps_id unroll_id agent_index t".split()  # noqa: SIM905


class PolicyActor:
    """Plays a Policy, which has its own filter and spaces for any agent. See `actor.Actor`."""

    agent_id = None

    def __init__(
        self, checkpoint: Checkpoint, policy_id: str, _: Hashable, device: Device, from_env: bool
    ) -> None:
        saved = checkpoint.modules[policy_id]
        policy = old_networks.rebuild(checkpoint, policy_id, to_act=True)
        old_networks.prove(checkpoint, policy_id, policy)
        self.acting = to_device(policy, device)
        self.network = getattr(policy, "model", None)  # a heuristic has none
        self.is_scripted = not isinstance(self.network, torch.nn.Module)
        self.details = PolicyDetails(checkpoint, policy_id, self.acting)
        self.observation_space, self.action_space = spaces_of(checkpoint, saved)
        self._timestep = policy.global_timestep
        layers = () if self.is_scripted else policy.model.modules()
        noisy = [layer for layer in layers if isinstance(layer, NoisyLayer)]
        self._noise = [(p, p.detach().clone()) for n in noisy for p in (n.sigma_w, n.sigma_b)]
        self._set_noise(False)

        if self.network is None:
            _drop_unused_views(policy)
        views = {k: v for k, v in policy.view_requirements.items() if v.used_for_compute_actions}
        self.views, self.initial_state = views, policy.get_initial_state()
        self._columns = {view.data_col or name for name, view in views.items()}
        self._not_over = dict.fromkeys(self._columns & {"terminateds", "truncateds"}, False)
        self.takes_reward = "rewards" in self._columns
        self._uses_history = list(views) != ["obs"] or list(views["obs"].shift_arr) != [0]
        self._has_custom = False
        self._key_order = KeyOrder(checkpoint, policy_id, self.observation_space, from_env)
        self._is_flattened = is_preprocessed(saved)
        with rebuilding(checkpoint, f"the connectors of {policy_id!r}"):
            listed = _listed(saved, policy.config)
            self.agent_connectors, self.action_connectors = (
                self._connectors(checkpoint, saved, listed[side]) for side in ("agent", "action")
            )
        _note_other_agents(checkpoint, saved, self.agent_connectors)
        self.remembers = self._uses_history or self._has_custom
        self.has_users_code = self._has_custom or is_users(checkpoint, policy_id)
        self.acts_by_row = (
            not (self.has_users_code or self.is_scripted)
            and is_stock_distribution(policy.dist_class or object)
            and is_rllibs(policy.exploration)
        )
        self.digest = digest_of_weights(self.network) if self.remembers else ""
        self._own_state = OwnState(self.agent_connectors + self.action_connectors)

    def critic(self) -> None:
        """Returns None, as the Policy's own model gives the details."""

    def _in_order(self, obs: Any) -> Any:
        """Returns `obs` with its dicts' keys as the preprocessor has seen them."""
        return self._key_order.applied(obs) if self._is_flattened else obs

    def step(
        self,
        observations: list[Any],
        rewards: list[float],
        explore: bool,
        details: bool = False,
        infos: list[Any] | None = None,
    ) -> tuple[list[Any], Details]:
        rows = range(len(observations))
        if explore != self._is_noisy:
            self._set_noise(explore)
        items = []
        for row, obs, reward in zip(rows, observations, rewards, strict=True):
            data = {"new_obs": self._in_order(obs), "rewards": reward} | self._not_over
            if self._has_custom or "infos" in self._columns:
                data["infos"] = infos[row] if infos else NoInfo()
            items.append(AgentConnectorDataType(row, _AGENT, data))
        for connector in self.agent_connectors:
            items = connector(items)
        if self._uses_history:
            batches = [item.data.sample_batch for item in items]
            inputs = concat_samples(batches) if len(batches) > 1 else batches[0]
        else:
            inputs = SampleBatch(obs=batch([item.data["new_obs"] for item in items]))
        actions, state, extra = self.acting.compute_actions_from_input_dict(
            inputs, explore=explore, timestep=self._timestep
        )
        if isinstance(actions, list):  # as a heuristic may give them
            actions = batch(actions)
        found = self._details(inputs["obs"], extra, actions) if details else {}

        if not self._has_custom:
            extra = {key: value for key, value in extra.items() if key in self._columns}
        sent = []
        for row, action in enumerate(unbatch(actions)):
            extras = {k: tree.map_structure(itemgetter(row), v) for k, v in extra.items()}
            raw = items[row].data.raw_dict if self._uses_history else items[row].data
            output = action, [piece[row] for piece in state], extras
            item = ActionConnectorDataType(row, _AGENT, raw, output)
            for connector in self.agent_connectors:
                connector.on_policy_output(item)
            for connector in self.action_connectors:
                item = connector(item)
            sent.append(item.output[0])
        return copy.deepcopy(sent) if self.remembers else sent, found  # the caller may change them

    def trace(self, obs: Any, memory: ops.Memory, details: bool) -> tuple[Any, Tensors]:
        columns = {"rewards": memory.reward()} if self.takes_reward else {}
        for kind, connector in ops.computing(self.agent_connectors, _HISTORY):
            if kind == "ObsPreprocessorConnector":
                obs = _preprocess(connector._preprocessor, self._in_order(obs))
            elif kind == "MeanStdObservationFilterAgentConnector":
                obs = ops.normalize(obs, connector.filter)
            elif kind == "ClipRewardAgentConnector":
                limit = connector.limit
                for key, reward in columns.items():
                    columns[key] = reward.sign() if connector.sign else reward.clamp(-limit, limit)
            else:
                raise ops.unknown(connector)

        inputs = _views(self, tree.map_structure(ops.as_input, obs), columns, memory)
        actions, state, fetches = _run_policy(self.acting, inputs, memory.size, details)
        found = self.details.of(inputs["obs"], fetches, actions) if details else {}
        for i, (piece, start) in enumerate(zip(state, self.initial_state, strict=False)):
            memory.push(f"state_out_{i}", piece - torch.as_tensor(start))
        for i, piece in enumerate(tree.flatten(actions)):
            memory.push(f"actions {i}", piece)

        for kind, connector in ops.computing(self.action_connectors, _HISTORY):
            if kind not in _SCALING:
                raise ops.unknown(connector)
            fit = ops.unsquash if kind == "NormalizeActionsConnector" else ops.clip
            actions = fit(actions, self.action_space)
        return actions, found

    def reset(self, row: int) -> None:
        for connector in self.agent_connectors:
            connector.reset(row)

    def get_episode(self, row: int) -> Any:
        """Returns the last outputs, and the steps that RLlib has kept for the model's views."""
        self._own_state.refuse()
        if not self._uses_history:
            return ()
        last, collector = (each[row][_AGENT] for each in self._histories())
        infos: Any = [{} if isinstance(x, NoInfo) else x for x in collector.buffers["infos"][0]]
        padded = sorted(collector.data_cols_with_dummy_values)
        return last, collector.buffers | {"infos": [infos]}, collector.buffer_structs, padded

    def set_episodes(self, saved: dict[int, Any]) -> None:
        if not self._uses_history:
            return
        parts = {row: (a, dict(b), dict(c), set(d)) for row, (a, b, c, d) in saved.items()}
        lasts, collectors = self._histories()
        lasts.clear()
        collectors.clear()
        for row, (last, *kept) in parts.items():
            lasts[row][_AGENT], each = last, collectors[row][_AGENT]
            each.buffers, each.buffer_structs, each.data_cols_with_dummy_values = kept
            each.episode_id = row

    def _histories(self) -> tuple[Any, Any]:
        by_name = {type(each).__name__: each for each in self.agent_connectors}
        return by_name[_HISTORY[0]]._states, by_name[_HISTORY[1]].agent_collectors

    def _details(self, obs: Any, extra: dict[str, Any], actions: Any) -> Details:
        fetches = {key: extra[key] for key in FETCHES if key in extra}
        if not fetches:
            return {}
        device = getattr(self.acting, "device", None)
        tensors = convert_to_torch_tensor((obs, fetches, actions), device)
        return as_arrays(self.details.of(*tensors))

    def _set_noise(self, on: bool) -> None:
        """Switches RLlib's noisy layers, which draw noise even when they are not exploring."""
        self._is_noisy = on
        for scale, trained in self._noise:
            scale.data.copy_(trained * on)

    def _connectors(self, checkpoint: Checkpoint, saved: Module, listed: list) -> list[Any]:
        context = ConnectorContext.from_policy(self.acting)
        connectors = []
        for name, params in listed:
            if name in _NEEDLESS or (name in _HISTORY and not self._uses_history):
                continue
            if name.endswith("MeanStdObservationFilterAgentConnector"):
                connector = MeanStdObservationFilterAgentConnector(
                    ConnectorContext(observation_space=spaces.Box(0, 1))
                )
                connector.filter = frozen_filter(saved.filter, self.acting.observation_space)
            elif name in _PLAIN or name == "ClipRewardAgentConnector":
                connector = get_connector(name, context, None if name in _PLAIN else params)
            elif checkpoint.folder.trusted:
                connector, self._has_custom = get_connector(name, context, params), True
            else:
                raise refusal(name, "connector", checkpoint)
            if name == "ObsPreprocessorConnector":
                _accept_any_value(connector._preprocessor)
            connector.in_eval()
            connectors.append(connector)
        return connectors


def _listed(saved: Module, config: dict[str, Any]) -> dict[str, list]:
    """Returns the saved connectors, or ones that do what the worker did before there were any."""
    pipelines = fields_of(saved.state.get("connector_configs"))
    agent = list(pipelines["agent"][1]) if "agent" in pipelines else _default(saved, config)
    # The scaling connectors follow the config, which the caller can change.
    wanted = [name for name, key in _SCALING.items() if config[key]]
    if "action" not in pipelines:
        return {"agent": agent, "action": [(name, None) for name in wanted[:1]]}
    action = [c for c in pipelines["action"][1] if c[0] not in _SCALING or c[0] in wanted]
    added = [(name, None) for name in wanted if name not in saved.connectors]
    return {"agent": agent, "action": action + added}


def _default(saved: Module, config: dict[str, Any]) -> list[tuple[str, Any]]:
    listed: list[tuple[str, Any]] = []
    if limit := config["clip_rewards"]:
        params = {"sign": True} if limit is True else {"limit": abs(limit)}
        listed.append(("ClipRewardAgentConnector", params))
    if is_preprocessed(saved):
        listed.append(("ObsPreprocessorConnector", None))
    if saved.filter:
        listed.append(("MeanStdObservationFilterAgentConnector", None))
    elif (kind := config["observation_filter"]) != "NoFilter":
        name = kind if isinstance(kind, str) else name_of(kind)
        raise CheckpointError(f"It was trained with the filter {name!r}, which cannot be restored.")
    return listed + [(name, None) for name in _HISTORY]


def _accept_any_value(preprocessor: Any) -> None:
    """Turns off RLlib's check for values outside the Box, which sees every hundredth only."""
    preprocessor.check_shape = lambda obs: None
    for part in getattr(preprocessor, "preprocessors", ()):
        _accept_any_value(part)


def _note_other_agents(
    checkpoint: Checkpoint, saved: Module, connectors: list[AgentConnector]
) -> None:
    """Notes the two places in which one agent's observation is shown to another's code."""
    if saved.config.get("observation_fn") and not saved.connectors:  # which ignore it
        checkpoint.assumed.append("observation_fn (None, once you apply it to each observation)")
    if list(checkpoint.modules) == [DEFAULT_ID]:
        return
    for connector in connectors:
        if type(connector).__call__ is not AgentConnector.__call__:  # it gets all agents at once
            assume_alone(checkpoint, connector)


def _drop_unused_views(policy: Policy) -> None:
    """Drops the unused views of a Policy without a model, such as a random or scripted one.

    RLlib does so only for a policy with a loss. Any other would need rewards, and a history.
    """
    cls = type(policy)
    used = []  # its own methods and all that they use, but no unused argument
    for base in cls.__mro__[: cls.__mro__.index(Policy)]:
        for name, method in vars(base).items():
            if inspect.isfunction(method):
                used += [name, *tree.flatten(bytecode.operands_of(inspect.unwrap(method)))]
    words = {word.lower() for word in used if isinstance(word, str)}
    compute = inspect.unwrap(cls.compute_actions)
    rest = inspect.getfullargspec(compute).varkw
    if rest is not None and rest in tree.flatten(bytecode.operands_of(compute)):
        words |= set(_ARGUMENTS.values())  # any other code may look in its `**kwargs`
    sees_batch = "compute_actions_from_input_dict" in words
    for name in policy.view_requirements.keys() & {*_ARGUMENTS, *_BOOKKEEPING}:
        if _ARGUMENTS.get(name) not in words and not (sees_batch and name in words):
            policy.view_requirements[name].used_for_compute_actions = False


def _preprocess(preprocessor: Any, obs: Any) -> torch.Tensor:
    kind, space = type(preprocessor), preprocessor._obs_space
    if kind is preprocessors.NoPreprocessor:
        return obs
    if kind is preprocessors.MultiBinaryPreprocessor:
        return obs.float()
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


def _views(actor: PolicyActor, obs: Any, columns: dict, memory: ops.Memory) -> dict[str, Any]:
    """Returns what the model's views ask for, from histories that end with the last step."""
    views = {name: _shifts(actor.acting, name) for name in actor.views}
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
    """Returns the column of a view, and the steps of it that RLlib's collector hands over."""
    view = policy.view_requirements[name]
    column, shifts = view.data_col or name, [int(shift) for shift in view.shift_arr]
    if column not in ("actions", "rewards") or f"prev_{column}" not in policy.view_requirements:
        return column, shifts
    # For actions and rewards it reads one step too far back, and wraps around its buffer.
    length = AgentCollector(policy.view_requirements).shift_before
    return column, [shift - 1 if -shift < length else -1 for shift in shifts]


def _obs_history(obs: Any, depth: int, memory: ops.Memory) -> Any:
    """Returns the last observations. Before the episode's start, RLlib repeats its first."""
    if not depth:
        return tree.map_structure(lambda x: x[:, None], obs)
    started = memory.started()

    def one(path: tuple, x: torch.Tensor) -> torch.Tensor:
        window = memory.window(f"obs {path}", depth + 1, x)
        window = torch.where(started.view(-1, *[1] * x.dim()) > 0, window, x[:, None])
        memory.write(f"obs {path}", window[:, 1:])
        return window

    return tree.map_structure_with_path(one, obs)


def _action_history(space: spaces.Space, depth: int, memory: ops.Memory) -> Any:
    structure = leaves(space)
    pieces = []
    for i, leaf in enumerate(tree.flatten(structure)):
        piece = memory.read(f"actions {i}", (depth, *leaf.shape))
        is_real = isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating)
        pieces.append(piece if is_real else piece.long())
    return tree.unflatten_as(structure, pieces)


def _run_policy(
    policy: Policy, inputs: dict[str, Any], size: int, fetch: bool
) -> tuple[Any, list, Tensors]:
    """Does `Policy._compute_action_helper` without exploration and its turn to numpy."""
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
