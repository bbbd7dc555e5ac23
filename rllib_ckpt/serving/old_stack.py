"""Acting with a Policy and its agent and action connectors, as a RolloutWorker does."""

import copy
import dis
import inspect
from operator import itemgetter
from typing import Any

import torch
import tree
from gymnasium import spaces
from ray.rllib.connectors.agent.mean_std_filter import MeanStdObservationFilterAgentConnector
from ray.rllib.connectors.connector import ConnectorContext
from ray.rllib.connectors.registry import get_connector
from ray.rllib.models.torch.modules.noisy_layer import NoisyLayer
from ray.rllib.policy import Policy
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples
from ray.rllib.utils.spaces.space_utils import batch, unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor
from ray.rllib.utils.typing import ActionConnectorDataType, AgentConnectorDataType

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import fields_of, name_of
from rllib_ckpt.reading.releases.view import Checkpoint, Module
from rllib_ckpt.serving import agents
from rllib_ckpt.serving.actor import Details, NoInfo
from rllib_ckpt.serving.classes import refusal
from rllib_ckpt.serving.details import FETCHES, PolicyDetails, as_arrays
from rllib_ckpt.serving.extras import spaces_of
from rllib_ckpt.serving.key_order import KeyOrder
from rllib_ckpt.serving.networks import is_users, rebuild_network, rebuilding
from rllib_ckpt.serving.normalizing import frozen_filter
from rllib_ckpt.serving.old_networks import is_preprocessed
from rllib_ckpt.serving.proof import prove
from rllib_ckpt.state.devices import Device, to_device

_AGENT = "agent"
HISTORY = ("StateBufferConnector", "ViewRequirementAgentConnector")
SCALING = {"NormalizeActionsConnector": "normalize_actions", "ClipActionsConnector": "clip_actions"}
# RLlib's own that need nothing from the file. Its StateBufferConnector would unpickle its state.
_PLAIN = (*HISTORY, "ObsPreprocessorConnector", *SCALING)
# Actions are numpy already, and the caller may change them.
_NEEDLESS = ("ConvertToNumpyConnector", "ImmutableActionsConnector")
# Every Policy starts with these views. `compute_actions` gets two of them, as these arguments.
_ARGUMENTS = {
    SampleBatch.PREV_ACTIONS: "prev_action_batch",
    SampleBatch.PREV_REWARDS: "prev_reward_batch",
}
_BOOKKEEPING = "rewards terminateds truncateds eps_id unroll_id agent_index t".split()  # noqa: SIM905


class OldStackActor:
    def __init__(
        self, checkpoint: Checkpoint, policy_id: str, device: Device, from_env: bool
    ) -> None:
        saved = checkpoint.modules[policy_id]
        policy = rebuild_network(checkpoint, policy_id, to_act=True)
        prove(checkpoint, policy_id, policy)
        self.policy = to_device(policy, device)
        self.network = getattr(policy, "model", None)  # a heuristic has none
        self.details = PolicyDetails(checkpoint, policy_id, self.policy)
        self.observation_space, self.action_space = spaces_of(checkpoint, saved)
        self._timestep = policy.global_timestep
        layers = self.network.modules() if isinstance(self.network, torch.nn.Module) else ()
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
        agents.note_on_old_stack(checkpoint, saved, self.agent_connectors)
        self.remembers = self._uses_history or self._has_custom
        self.has_users_code = self._has_custom or is_users(checkpoint, policy_id)

    def in_order(self, obs: Any) -> Any:
        """With its dicts' keys as the preprocessor has seen them."""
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
            data = {"new_obs": self.in_order(obs), "rewards": reward} | self._not_over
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
        actions, state, extra = self.policy.compute_actions_from_input_dict(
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

    def reset(self, row: int) -> None:
        for connector in self.agent_connectors:
            connector.reset(row)

    def _details(self, obs: Any, extra: dict[str, Any], actions: Any) -> Details:
        fetches = {key: extra[key] for key in FETCHES if key in extra}
        if not fetches:
            return {}
        device = getattr(self.policy, "device", None)
        tensors = convert_to_torch_tensor((obs, fetches, actions), device)
        return as_arrays(self.details.of(*tensors))

    def _set_noise(self, on: bool) -> None:
        """RLlib's noisy layers draw noise even when they are not exploring."""
        self._is_noisy = on
        for scale, trained in self._noise:
            scale.data.copy_(trained * on)

    def _connectors(self, checkpoint: Checkpoint, saved: Module, listed: list) -> list[Any]:
        context = ConnectorContext.from_policy(self.policy)
        connectors = []
        for name, params in listed:
            if name in _NEEDLESS or (name in HISTORY and not self._uses_history):
                continue
            if name.endswith("MeanStdObservationFilterAgentConnector"):
                connector = MeanStdObservationFilterAgentConnector(
                    ConnectorContext(observation_space=spaces.Box(0, 1))
                )
                connector.filter = frozen_filter(saved.filter, self.policy.observation_space)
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
    """The saved connectors, or the ones that do what the worker did before there were any."""
    pipelines = fields_of(saved.state.get("connector_configs"))
    agent = list(pipelines["agent"][1]) if "agent" in pipelines else _default(saved, config)
    # The scaling connectors follow the config, which the caller can change.
    wanted = [name for name, key in SCALING.items() if config[key]]
    if "action" not in pipelines:
        return {"agent": agent, "action": [(name, None) for name in wanted[:1]]}
    action = [c for c in pipelines["action"][1] if c[0] not in SCALING or c[0] in wanted]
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
    return listed + [(name, None) for name in HISTORY]


def _accept_any_value(preprocessor: Any) -> None:
    """RLlib raises on a value outside the Box, but looks at only every hundredth observation."""
    preprocessor.check_shape = lambda obs: None
    for part in getattr(preprocessor, "preprocessors", ()):
        _accept_any_value(part)


def _drop_unused_views(policy: Policy) -> None:
    """Of a Policy without a model, such as a random or scripted one.

    RLlib does so only for a policy with a loss. Any other would need rewards, and a history.
    """
    words = _words_in_code(type(policy))
    if _passes_arguments_on(policy):
        words |= set(_ARGUMENTS.values())
    sees_batch = "compute_actions_from_input_dict" in words
    for name in policy.view_requirements.keys() & {*_ARGUMENTS, *_BOOKKEEPING}:
        if _ARGUMENTS.get(name) not in words and not (sees_batch and name in words):
            policy.view_requirements[name].used_for_compute_actions = False


def _passes_arguments_on(policy: Policy) -> bool:
    """Whether `compute_actions` uses its `**kwargs`, in which any other code may look."""
    method = inspect.unwrap(type(policy).compute_actions)
    used = tree.flatten([each.argval for each in dis.get_instructions(method)])
    rest = inspect.getfullargspec(method).varkw
    return rest is not None and rest in used


def _words_in_code(cls: type[Policy]) -> set[str]:
    """The names of its own methods and all that they use. An unused argument is not among them."""
    words = []
    for base in cls.__mro__[: cls.__mro__.index(Policy)]:
        for name, method in vars(base).items():
            if inspect.isfunction(method):
                instructions = dis.get_instructions(inspect.unwrap(method))
                words += [name, *tree.flatten([each.argval for each in instructions])]
    return {word.lower() for word in words if isinstance(word, str)}
