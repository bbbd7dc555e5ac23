"""Acting with an RLModule and its two connector pipelines, as an EnvRunner does."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.connectors.module_to_env import NormalizeAndClipActions
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import batch, clip_action, unbatch, unsquash_action
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rllib_ckpt.reading.releases.stacks.new_layouts import DEFAULT_CONNECTORS
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.migrated import FloatObservations
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.actor import (
    Details,
    NoInfo,
    OwnState,
    Tensors,
    as_arrays,
    digest_of_weights,
)
from rllib_ckpt.serving.observations import leaves
from rllib_ckpt.serving.saved_networks import is_users, rebuilding
from rllib_ckpt.serving.stacks import latents, new_networks, new_pipelines
from rllib_ckpt.serving.stacks.new_networks import ModuleDetails, copied
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.state.devices import Device, to_device
from rllib_ckpt.state.origins import is_a

# An episode is cut down to its last steps now and then, so that one without end takes no memory.
_CUT_EVERY = 1000
_LEAST_LOOKBACK = 100
_PLUMBING = {*DEFAULT_CONNECTORS, "WriteObservationsToEpisodes"} - {"NormalizeAndClipActions"}


class ModuleActor:
    """Plays an RLModule between its pipelines. See `actor.Actor` for the methods.

    In a multi-agent run it plays one agent, through the pipelines that all agents shared.
    """

    def __init__(
        self, checkpoint: Checkpoint, policy_id: str, agent_id: Hashable, device: Device, _: bool
    ) -> None:
        self.policy_id = policy_id
        with rebuilding(checkpoint, f"the connectors of {policy_id!r}"):
            both = new_pipelines.build_both(checkpoint, policy_id, device)
            self.env_to_module, self.module_to_env = both
            possible = new_pipelines.possible_agents(checkpoint, policy_id, agent_id, both[0])
            self.agent_id = possible[0]
            self.network = to_device(self._network(checkpoint), device)
        self.acting = self._module_outputs(self.network)
        self.is_scripted = not isinstance(self.acting, torch.nn.Module)
        self.details = ModuleDetails(checkpoint, policy_id, self.acting, device)
        self.observation_space = self._agents_part(self.env_to_module.input_observation_space)
        self.action_space = self._agents_part(self.env_to_module.input_action_space)

        connectors = [*self.env_to_module.connectors, *self.module_to_env.connectors]
        history = [
            getattr(connector, name, 0)
            for connector in connectors
            for name in ("num_frames", "n_prev_actions", "n_prev_rewards")
        ]
        self._has_custom = not all(is_rllibs(c) for c in connectors)
        if self._has_custom and self.agent_id is not None:
            new_pipelines.refuse_readers(checkpoint, self.network, policy_id, possible, both)
        self.has_users_code = self._has_custom or is_users(checkpoint, policy_id)
        self.acts_by_row = not (self.has_users_code or self.is_scripted)
        self.takes_reward = any(getattr(c, "n_prev_rewards", 0) for c in connectors)
        self.remembers = self.acting.is_stateful() or any(history) or self._has_custom
        self.digest = digest_of_weights(self.network) if self.remembers else ""
        self._own_state, self._history = OwnState(connectors), max(history)
        horizon = checkpoint.config.get("episode_lookback_horizon", 0)
        self._lookback = max(_LEAST_LOOKBACK, horizon, *history)
        self._timestep = checkpoint.counters.get("num_env_steps_sampled", 0)
        self._episodes: dict[int, Any] = {}
        self._last: dict[int, tuple[Any, dict]] = {}  # each row's action and other outputs
        self._shared: dict[str, Any] = {}
        scaling = self.module_to_env[NormalizeAndClipActions]
        # Each starts from the module's actions, so only the last one counts.
        self._scaling = [c for c in scaling if c.normalize_actions or c.clip_actions][-1:]

    def critic(self) -> Any:
        return self.details.critic()

    def _agents_part(self, by_agent: Any) -> Any:
        """Returns the part of a space or of the env's data that is this agent's."""
        return by_agent if self.agent_id is None else by_agent[self.agent_id]

    def _module_outputs(self, outputs: Any) -> Any:
        return outputs if self.agent_id is None else outputs[self.policy_id]

    def _actions_of(self, outputs: dict[str, Any], explore: bool) -> Any:
        """Does `GetActions` without log-probabilities, which fail on a batch of mixed actions."""
        if Columns.ACTIONS in outputs:
            return outputs[Columns.ACTIONS]
        logits = outputs[Columns.ACTION_DIST_INPUTS]
        if explore:
            return self.acting.get_exploration_action_dist_cls().from_logits(logits).sample()
        distribution = self.acting.get_inference_action_dist_cls().from_logits(logits)
        return distribution.to_deterministic().sample()

    def _bounded(self, actions: Any) -> Any:
        """Clips the module's actions in its own units, as happens on their way to the env."""
        if not self._scaling or not isinstance(self.action_space, spaces.Box):
            return actions
        if not self._scaling[0].normalize_actions:
            return ops.clip(actions.cpu(), self.action_space).to(actions)
        return actions.clamp(-1, 1) if self.action_space.is_bounded() else actions

    def step(
        self,
        observations: list[Any],
        rewards: list[float],
        explore: bool,
        details: bool = False,
        infos: list[Any] | None = None,
    ) -> tuple[list[Any], Details]:
        if details:
            self.details.critic()  # which may fail, so before any episode moves on
        rows = range(len(observations))
        infos = infos or [NoInfo() for _ in rows]
        episodes = list(map(self._advance, rows, observations, rewards, infos))
        context = {"rl_module": self.network, "episodes": episodes, "explore": explore}
        inputs = self.env_to_module(batch={}, shared_data=self._shared, **context)
        given = copied(inputs) if details else inputs
        outputs = forward(self.network, given, explore, self._timestep)
        if not details:
            return self._act(outputs, context)[1], {}
        chosen, sent = self._act(copied(outputs), context)
        inputs, outputs = self._module_outputs(inputs), self._module_outputs(outputs)
        device = getattr(tree.flatten(inputs)[0], "device", None)
        found = self.details.of(
            inputs, outputs, self._bounded(convert_to_torch_tensor(chosen, device))
        )
        return sent, as_arrays(found)

    def _act(self, outputs: Any, context: dict[str, Any]) -> tuple[Any, list[Any]]:
        """Returns the batch of the module's actions, and each row's action for the env."""
        if not self._has_custom:
            return self._to_env(self._module_outputs(outputs), context["explore"])
        outputs = self.module_to_env(batch=outputs, shared_data=self._shared, **context)
        rows = unbatch if self.agent_id is None else list
        actions = rows(outputs.pop(Columns.ACTIONS))
        for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, None)
        for row, action in enumerate(actions):
            extra = {key: self._agents_part(column[row]) for key, column in outputs.items()}
            self._last[row] = self._agents_part(action), extra
        sent = list(map(self._agents_part, actions if for_env is None else rows(for_env)))
        return batch(list(map(self._agents_part, actions))), sent

    def _to_env(self, outputs: dict[str, Any], explore: bool) -> tuple[Any, list[Any]]:
        """Does on the whole batch what RLlib's own module-to-env connectors do row by row."""
        actions = convert_to_numpy(self._actions_of(outputs, explore))
        if self.acting.is_stateful():
            actions = tree.map_structure(lambda a: a[:, 0], actions)
        if self.remembers:
            state = outputs.get(Columns.STATE_OUT)
            states = unbatch(convert_to_numpy(state)) if state else None
            for row, action in enumerate(unbatch(tree.map_structure(np.copy, actions))):
                self._last[row] = action, {Columns.STATE_OUT: states[row]} if states else {}
        sent = actions
        for connector in self._scaling:
            fit = unsquash_action if connector.normalize_actions else clip_action
            sent = fit(actions, self._agents_part(connector._action_space_struct))
        return actions, list(sent) if isinstance(sent, np.ndarray) else unbatch(sent)

    def reset(self, row: int) -> None:
        self._last.pop(row, None)

    def get_episode(self, row: int) -> Any:
        """Returns the steps that the connectors can look back on. The user's may read any."""
        self._own_state.refuse()
        single = self._single(self._episodes[row])
        count = len(single.actions.data)
        start = 0 if self._has_custom else max(count - self._history, 0)
        infos = [None if isinstance(each, NoInfo) else each for each in single.infos.data]
        seen = list(zip(single.observations.data, infos, strict=True))
        extras = single.extra_model_outputs.items()
        steps = [
            (single.actions.data[t], single.rewards.data[t], {k: v.data[t] for k, v in extras})
            for t in range(start, count)
        ]
        saved: Any = {"seen": [(obs, None) for obs, _ in seen[start:]], "steps": steps}
        if self._has_custom:
            saved["seen"], saved["cut"] = seen, (single.t_started, single.actions.lookback)
            saved["custom_data"] = self._episodes[row].custom_data, single.custom_data
        return saved | {"last": self._last[row]}

    def set_episodes(self, saved: dict[int, Any]) -> None:
        episodes = {row: self._replayed(each) for row, each in saved.items()}
        self._last, self._episodes = {row: each["last"] for row, each in saved.items()}, episodes

    def _replayed(self, saved: Any) -> Any:
        first, *seen = [(obs, NoInfo() if info is None else info) for obs, info in saved["seen"]]
        episode, (t, lookback) = self._new_episode(*first), saved.get("cut", (0, 0))
        for at, (obs, info) in enumerate(seen):
            action, reward, extra = saved["steps"][at]
            self._add_step(episode, obs, action, reward, info, extra)
            if at + 1 == lookback:
                episode = episode.cut(len_lookback_buffer=lookback)
                self._single(episode).t_started = self._single(episode).t = t
        whole, own = saved.get("custom_data", ({}, {}))
        episode.custom_data.update(whole)
        self._single(episode).custom_data.update(own)
        return episode

    def _single(self, episode: Any) -> SingleAgentEpisode:
        return episode if self.agent_id is None else episode.agent_episodes[self.agent_id]

    def _advance(self, row: int, obs: Any, reward: float, info: Any) -> Any:
        """Returns the row's episode with `obs` as its newest observation."""
        if not self.remembers and row in self._episodes:  # making one costs a tenth of a step
            self._single(self._episodes[row]).set_observations(new_data=obs, at_indices=-1)
            return self._episodes[row]
        if row not in self._last:
            self._episodes[row] = self._new_episode(obs, info)
            return self._episodes[row]
        episode, (action, extra) = self._episodes[row], self._last[row]
        if len(episode) >= _CUT_EVERY:
            episode = self._episodes[row] = episode.cut(len_lookback_buffer=self._lookback)
        self._add_step(episode, obs, action, reward, info, extra)
        return episode

    def _add_step(self, episode: Any, *step: Any) -> None:
        if self.agent_id is not None:
            step = tuple({self.agent_id: part} for part in step)
        episode.add_env_step(*step[:4], extra_model_outputs=step[4])

    def _new_episode(self, obs: Any, info: Any) -> Any:
        if (agent := self.agent_id) is None:
            episode = SingleAgentEpisode(
                observation_space=self.observation_space, action_space=self.action_space
            )
            episode.add_env_reset(obs, info)
        else:
            episode = MultiAgentEpisode(
                observation_space={agent: self.observation_space},
                action_space={agent: self.action_space},
                agent_to_module_mapping_fn=lambda *_: self.policy_id,
            )
            episode.add_env_reset(observations={agent: obs}, infos={agent: info})
        return episode

    def _network(self, checkpoint: Checkpoint) -> Any:
        if self.agent_id is None:
            network = new_networks.proven_module(checkpoint, self.policy_id)
        elif (network := new_networks.own_multi_module(checkpoint)) is None:
            module = new_networks.proven_module(checkpoint, self.policy_id)
            network = MultiRLModule()
            network.add_module(self.policy_id, module)
        network.framework = "torch"  # RLlib's connectors need one, and a heuristic has none
        return network

    def trace(self, obs: Any, memory: ops.Memory, details: bool) -> tuple[Any, Tensors]:
        stacked, others = None, {}
        for kind, connector in ops.computing(self.env_to_module.connectors, _PLUMBING):
            space = self._agents_part(connector.input_observation_space)
            if isinstance(connector, FloatObservations):
                obs = obs.float()
            elif kind == "MeanStdFilter":
                obs = ops.normalize(obs, connector._filters[self.agent_id])
            elif kind == "FlattenObservations":
                obs = _flatten(connector, obs, space, self.agent_id)
            elif kind == "FrameStacking" and stacked is None:
                frames = memory.window("frames", connector.num_frames, obs)
                stacked = torch.cat(frames.unbind(1), 3)
            elif kind == "PrevActionsPrevRewards":
                obs = _with_previous(connector, obs, self.action_space, memory)
            elif kind == "AddIsFirstsToBatch":
                others["is_first"] = 1 - memory.started()[:, 0]
            else:
                raise ops.unknown(connector)
        memory.push("frames", obs)  # as the last connector left it in the episode

        obs = tree.map_structure(ops.as_input, obs if stacked is None else stacked)
        with latents.drawn_from(self.acting, memory.noise):
            actions, found = self._trace_module({Columns.OBS: obs, **others}, memory, details)
        if "actions" in memory.inputs:
            memory.push("actions", ops.flat(actions, self.action_space))
        for kind, connector in ops.computing(self.module_to_env.connectors, _PLUMBING):
            if kind != "NormalizeAndClipActions":
                raise ops.unknown(connector)
        for connector in self._scaling:
            fit = ops.unsquash if connector.normalize_actions else ops.clip
            actions = fit(actions, self.action_space)
        return actions, found

    def _trace_module(self, inputs: Any, memory: ops.Memory, details: bool) -> tuple[Any, Tensors]:
        initial = tree.map_structure(torch.as_tensor, self.acting.get_initial_state())
        if "is_first" in inputs:  # DreamerV3, which then puts in its initial state itself
            initial = tree.map_structure(lambda start: torch.zeros(start.shape), initial)
        if initial and is_a(self.acting, "ModelV2ToRLModule"):  # or it makes a list of them
            inputs[Columns.SEQ_LENS] = torch.ones(memory.size)
        if initial:
            # What is carried is the distance from the initial state, so that it starts at zero.
            inputs[Columns.OBS] = tree.map_structure(lambda x: x[:, None], inputs[Columns.OBS])
            inputs[Columns.STATE_IN] = tree.map_structure_with_path(
                lambda path, start: (memory.read(str(path), start.shape) + start).to(start.dtype),
                tree.map_structure(ops.as_input, initial),
            )
        given = copied(inputs) if details else inputs
        given = given if self.agent_id is None else {self.policy_id: given}
        outputs = self._module_outputs(forward(self.network, given, False, self._timestep))
        actions = self._actions_of(copied(outputs) if details else outputs, explore=False)
        if initial:
            tree.map_structure_with_path(
                lambda path, state, start: memory.write(str(path), state - start),
                outputs[Columns.STATE_OUT],
                initial,
            )
            actions = tree.map_structure(lambda a: a[:, 0], actions)
        return actions, self.details.of(inputs, outputs, self._bounded(actions)) if details else {}


def forward(network: Any, inputs: Any, explore: bool, timestep: int) -> Any:
    with torch.no_grad():
        if explore:
            return network.forward_exploration(inputs, t=timestep)
        # All that it adds is to put every layer in evaluation mode, at every step.
        if type(network).forward_inference is TorchRLModule.forward_inference:
            return network._forward_inference(inputs)
        return network.forward_inference(inputs)


def _flatten(connector: Any, obs: Any, space: spaces.Space, agent_id: Hashable) -> Any:
    if agent_id is not None and connector._agent_ids and agent_id not in connector._agent_ids:
        return obs
    parts = tree.map_structure(ops.flat, obs, leaves(space))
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
