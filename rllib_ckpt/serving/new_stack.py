"""Acting with an RLModule and its two connector pipelines, as an EnvRunner does."""

from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.connectors.module_to_env import GetActions
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_ckpt.reading.new_stack import LEARNER
from rllib_ckpt.reading.records import short_name
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.serving import pipelines
from rllib_ckpt.serving.agents import choose_agent
from rllib_ckpt.serving.classes import is_rllibs, real
from rllib_ckpt.serving.networks import load_module_weights, rebuild_network, rebuilding
from rllib_ckpt.state.devices import to_device

# An episode is cut down to its last steps now and then, so that one without end takes no memory.
_CUT_EVERY = 1000
_LEAST_LOOKBACK = 100
_FOR_STATE = {
    "AddTimeDimToBatchAndZeroPad",
    "AddStatesFromEpisodesToBatch",
    "RemoveSingleTsTimeRankFromBatch",
}


class NewStackActor:
    """In a multi-agent run it plays one agent, through the pipelines that all agents shared."""

    def __init__(self, checkpoint: Checkpoint, policy_id: str, agent_id: Any, device: Any) -> None:
        self.policy_id = policy_id
        with rebuilding(checkpoint, f"the connectors of {policy_id!r}"):
            saved = pipelines.saved_or_default(checkpoint, policy_id)
            self.env_to_module, self.module_to_env = (
                pipelines.build(checkpoint, each, policy_id, device) for each in saved
            )
            self.agent_id = choose_agent(checkpoint, policy_id, agent_id, self.env_to_module)
            self.network = to_device(self._network(checkpoint), device)
        self.module = self.own_outputs(self.network)
        self.observation_space = self.own(self.env_to_module.input_observation_space)
        self.action_space = self.own(self.env_to_module.input_action_space)

        connectors = [*self.env_to_module.connectors, *self.module_to_env.connectors]
        history = [
            getattr(connector, name, 0)
            for connector in connectors
            for name in ("num_frames", "n_prev_actions", "n_prev_rewards")
        ]
        self._has_custom = not all(is_rllibs(type(c).__module__) for c in connectors)
        self.takes_reward = any(getattr(c, "n_prev_rewards", 0) for c in connectors)
        self.remembers = self.module.is_stateful() or any(history) or self._has_custom
        horizon = checkpoint.config.get("episode_lookback_horizon", 0)
        self._lookback = max(_LEAST_LOOKBACK, horizon, *history)
        self._timestep = checkpoint.counters.get("num_env_steps_sampled", 0)
        self._episodes: dict[int, Any] = {}
        self._last: dict[int, tuple[Any, dict]] = {}  # each row's action and other outputs
        self._shared: dict[str, Any] = {}
        if not self._has_custom:
            self._drop_idle_connectors()

    def own(self, by_agent: Any) -> Any:
        """The part of a space or of the env's data that is this agent's."""
        return by_agent if self.agent_id is None else by_agent[self.agent_id]

    def module_inputs(self, inputs: Any) -> Any:
        return inputs if self.agent_id is None else {self.policy_id: inputs}

    def own_outputs(self, outputs: Any) -> Any:
        return outputs if self.agent_id is None else outputs[self.policy_id]

    def forward(self, inputs: Any, explore: bool) -> Any:
        with torch.no_grad():
            if explore:
                return self.network.forward_exploration(inputs, t=self._timestep)
            # All that it adds is to put every layer in evaluation mode, at every step.
            if type(self.network).forward_inference is TorchRLModule.forward_inference:
                return self.network._forward_inference(inputs)
            return self.network.forward_inference(inputs)

    def best_actions(self, outputs: dict[str, Any]) -> Any:
        """`GetActions` without the log-probabilities, which fail on a batch of mixed actions."""
        if Columns.ACTIONS in outputs:
            return outputs[Columns.ACTIONS]
        distribution = self.module.get_inference_action_dist_cls()
        distribution = distribution.from_logits(outputs[Columns.ACTION_DIST_INPUTS])
        return distribution.to_deterministic().sample()

    def step(self, observations: list[Any], rewards: list[float], explore: bool) -> list[Any]:
        episodes = list(map(self._advance, range(len(observations)), observations, rewards))
        context = {"rl_module": self.network, "episodes": episodes, "explore": explore}
        inputs = self.env_to_module(batch={}, shared_data=self._shared, **context)
        outputs = self.forward(inputs, explore)
        if not explore and type(self.module_to_env.connectors[0]) is GetActions:
            own = self.own_outputs(outputs)
            own[Columns.ACTIONS] = self.best_actions(own)
            if not self._has_custom:
                own.pop(Columns.ACTION_DIST_INPUTS, None)
        outputs = self.module_to_env(batch=outputs, shared_data=self._shared, **context)

        rows = unbatch if self.agent_id is None else list
        actions = rows(outputs.pop(Columns.ACTIONS))
        for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, None)
        for row, action in enumerate(actions) if self.remembers else ():
            self._last[row] = action, {key: self.own(each[row]) for key, each in outputs.items()}
        return list(map(self.own, actions if for_env is None else rows(for_env)))

    def reset(self, row: int | None = None) -> None:
        for each in list(self._last) if row is None else [row]:
            self._last.pop(each, None)

    def _advance(self, row: int, obs: Any, reward: float) -> Any:
        """The row's episode with `obs` as its newest observation."""
        agent = self.agent_id
        if row not in self._last:
            self._episodes[row] = episode = self._new_episode(row)
            if agent is None:
                episode.add_env_reset(obs)
            else:
                episode.add_env_reset(observations={agent: obs})
            return episode
        episode, (action, extra) = self._episodes[row], self._last[row]
        if len(episode) >= _CUT_EVERY:
            episode = self._episodes[row] = episode.cut(len_lookback_buffer=self._lookback)
        if agent is not None:
            obs, reward, extra = {agent: obs}, {agent: reward}, {agent: extra}  # type: ignore[assignment]
        episode.add_env_step(obs, action, reward, extra_model_outputs=extra)
        return episode

    def _new_episode(self, row: int) -> Any:
        # Connectors of the user's may keep state by the episode's id.
        common: dict[str, Any] = {"id_": None if self._has_custom else f"row{row}"}
        if self.agent_id is None:
            return SingleAgentEpisode(
                observation_space=self.observation_space, action_space=self.action_space, **common
            )
        return MultiAgentEpisode(
            observation_space={self.agent_id: self.observation_space},
            action_space={self.agent_id: self.action_space},
            agent_to_module_mapping_fn=lambda *_: self.policy_id,
            **common,
        )

    def _network(self, checkpoint: Checkpoint) -> Any:
        if self.agent_id is None:
            return rebuild_network(checkpoint, self.policy_id)
        saved = checkpoint.folder.need("class_and_ctor_args", f"{LEARNER}/rl_module")
        cls = real(saved["class"], "MultiRLModule class", checkpoint)
        if cls is MultiRLModule:
            network = MultiRLModule()
            network.add_module(self.policy_id, rebuild_network(checkpoint, self.policy_id))
            return network
        # The user's own may pass one module's output to another, as with a shared encoder.
        args, kwargs = real(saved["ctor_args_and_kwargs"], "MultiRLModule's setting", checkpoint)
        network = cls(*args, **kwargs)
        for key, module in checkpoint.modules.items():
            load_module_weights(checkpoint, network[key], module.weights)
        return network

    def _drop_idle_connectors(self) -> None:
        """Those that would change nothing still cost a good part of a step."""
        idle = set() if self.module.is_stateful() else set(_FOR_STATE)
        if isinstance(self.action_space, spaces.Discrete | spaces.MultiDiscrete):
            idle.add("NormalizeAndClipActions")
        for pipeline in (self.env_to_module, self.module_to_env):
            pipeline.connectors = [c for c in pipeline.connectors if short_name(c) not in idle]
