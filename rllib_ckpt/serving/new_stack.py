"""Acting with an RLModule and its two connector pipelines, as an EnvRunner does."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium.spaces import Box
from ray.rllib.connectors.module_to_env import NormalizeAndClipActions
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import batch, clip_action, unbatch, unsquash_action
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.serving import agents, ops, pipelines, proof
from rllib_ckpt.serving.actor import Details, NoInfo
from rllib_ckpt.serving.classes import is_rllibs
from rllib_ckpt.serving.details import ModuleDetails, as_arrays, copied
from rllib_ckpt.serving.networks import is_users, rebuilding
from rllib_ckpt.state.devices import Device, to_device

# An episode is cut down to its last steps now and then, so that one without end takes no memory.
_CUT_EVERY = 1000
_LEAST_LOOKBACK = 100


class NewStackActor:
    """In a multi-agent run it plays one agent, through the pipelines that all agents shared."""

    def __init__(
        self, checkpoint: Checkpoint, policy_id: str, agent_id: Hashable, device: Device
    ) -> None:
        self.policy_id = policy_id
        with rebuilding(checkpoint, f"the connectors of {policy_id!r}"):
            saved = pipelines.saved_or_default(checkpoint, policy_id)
            self.env_to_module, self.module_to_env = (
                pipelines.build(checkpoint, each, device) for each in saved
            )
            possible = agents.possible(checkpoint, policy_id, agent_id, self.env_to_module)
            self.agent_id = possible[0]
            self.network = to_device(self._network(checkpoint), device)
        self.module = self.module_outputs(self.network)
        self.details = ModuleDetails(checkpoint, policy_id, self.module, device)
        self.observation_space = self.agents_part(self.env_to_module.input_observation_space)
        self.action_space = self.agents_part(self.env_to_module.input_action_space)

        connectors = [*self.env_to_module.connectors, *self.module_to_env.connectors]
        history = [
            getattr(connector, name, 0)
            for connector in connectors
            for name in ("num_frames", "n_prev_actions", "n_prev_rewards")
        ]
        self._has_custom = not all(is_rllibs(type(c).__module__) for c in connectors)
        if self._has_custom and self.agent_id is not None:
            both = self.env_to_module, self.module_to_env
            agents.refuse_readers(checkpoint, self.network, policy_id, possible, both)
        self.has_users_code = self._has_custom or is_users(checkpoint, policy_id)
        self.takes_reward = any(getattr(c, "n_prev_rewards", 0) for c in connectors)
        self.remembers = self.module.is_stateful() or any(history) or self._has_custom
        horizon = checkpoint.config.get("episode_lookback_horizon", 0)
        self._lookback = max(_LEAST_LOOKBACK, horizon, *history)
        self._timestep = checkpoint.counters.get("num_env_steps_sampled", 0)
        self._episodes: dict[int, Any] = {}
        self._last: dict[int, tuple[Any, dict]] = {}  # each row's action and other outputs
        self._shared: dict[str, Any] = {}
        scaling = self.module_to_env[NormalizeAndClipActions]
        # Each starts from the module's actions, so only the last one counts.
        self.scaling = [c for c in scaling if c.normalize_actions or c.clip_actions][-1:]

    def agents_part(self, by_agent: Any) -> Any:
        """The part of a space or of the env's data that is this agent's."""
        return by_agent if self.agent_id is None else by_agent[self.agent_id]

    def module_inputs(self, inputs: Any) -> Any:
        return inputs if self.agent_id is None else {self.policy_id: inputs}

    def module_outputs(self, outputs: Any) -> Any:
        return outputs if self.agent_id is None else outputs[self.policy_id]

    def forward(self, inputs: Any, explore: bool) -> Any:
        with torch.no_grad():
            if explore:
                return self.network.forward_exploration(inputs, t=self._timestep)
            # All that it adds is to put every layer in evaluation mode, at every step.
            if type(self.network).forward_inference is TorchRLModule.forward_inference:
                return self.network._forward_inference(inputs)
            return self.network.forward_inference(inputs)

    def actions_of(self, outputs: dict[str, Any], explore: bool) -> Any:
        """`GetActions` without the log-probabilities, which fail on a batch of mixed actions."""
        if Columns.ACTIONS in outputs:
            return outputs[Columns.ACTIONS]
        logits = outputs[Columns.ACTION_DIST_INPUTS]
        if explore:
            return self.module.get_exploration_action_dist_cls().from_logits(logits).sample()
        distribution = self.module.get_inference_action_dist_cls().from_logits(logits)
        return distribution.to_deterministic().sample()

    def bounded(self, actions: Any) -> Any:
        """The module's actions in its own units, clipped as they are on their way to the env."""
        if not self.scaling or not isinstance(self.action_space, Box):
            return actions
        if not self.scaling[0].normalize_actions:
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
        if not details:
            return self._act(self.forward(inputs, explore), context)[1], {}
        outputs = self.forward(copied(inputs), explore)
        chosen, sent = self._act(copied(outputs), context)
        inputs, outputs = self.module_outputs(inputs), self.module_outputs(outputs)
        device = getattr(tree.flatten(inputs)[0], "device", None)
        found = self.details.of(
            inputs, outputs, self.bounded(convert_to_torch_tensor(chosen, device))
        )
        return sent, as_arrays(found)

    def _act(self, outputs: Any, context: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The batch of the module's actions, and each row's action for the env."""
        if not self._has_custom:
            return self._to_env(self.module_outputs(outputs), context["explore"])
        outputs = self.module_to_env(batch=outputs, shared_data=self._shared, **context)
        rows = unbatch if self.agent_id is None else list
        actions = rows(outputs.pop(Columns.ACTIONS))
        for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, None)
        for row, action in enumerate(actions):
            extra = {key: self.agents_part(column[row]) for key, column in outputs.items()}
            self._last[row] = self.agents_part(action), extra
        sent = list(map(self.agents_part, actions if for_env is None else rows(for_env)))
        return batch(list(map(self.agents_part, actions))), sent

    def _to_env(self, outputs: dict[str, Any], explore: bool) -> tuple[Any, list[Any]]:
        """What RLlib's own module-to-env connectors do row by row, on the whole batch."""
        actions = convert_to_numpy(self.actions_of(outputs, explore))
        if self.module.is_stateful():
            actions = tree.map_structure(lambda a: a[:, 0], actions)
        if self.remembers:
            state = outputs.get(Columns.STATE_OUT)
            states = unbatch(convert_to_numpy(state)) if state else None
            for row, action in enumerate(unbatch(tree.map_structure(np.copy, actions))):
                self._last[row] = action, {Columns.STATE_OUT: states[row]} if states else {}
        sent = actions
        for connector in self.scaling:
            fit = unsquash_action if connector.normalize_actions else clip_action
            sent = fit(actions, self.agents_part(connector._action_space_struct))
        return actions, list(sent) if isinstance(sent, np.ndarray) else unbatch(sent)

    def reset(self, row: int) -> None:
        self._last.pop(row, None)

    def _advance(self, row: int, obs: Any, reward: float, info: Any) -> Any:
        """The row's episode with `obs` as its newest observation."""
        agent = self.agent_id
        if not self.remembers and row in self._episodes:  # making one costs a tenth of a step
            episode = self._episodes[row]
            single = episode if agent is None else episode.agent_episodes[agent]
            single.set_observations(new_data=obs, at_indices=-1)
            return episode
        if row not in self._last:
            self._episodes[row] = self._new_episode(obs, info)
            return self._episodes[row]
        episode, (action, extra) = self._episodes[row], self._last[row]
        if len(episode) >= _CUT_EVERY:
            episode = self._episodes[row] = episode.cut(len_lookback_buffer=self._lookback)
        step = [obs, action, reward, info, extra]
        if agent is not None:
            step = [{agent: part} for part in step]
        episode.add_env_step(*step[:4], extra_model_outputs=step[4])
        return episode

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
            network = proof.proven_module(checkpoint, self.policy_id)
        elif (network := proof.own_multi_module(checkpoint)) is None:
            network = MultiRLModule()
            network.add_module(self.policy_id, proof.proven_module(checkpoint, self.policy_id))
        network.framework = "torch"  # RLlib's connectors need one, and a heuristic has none
        return network
