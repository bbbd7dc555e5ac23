"""Acting for all agents of an episode at once, on the new API stack."""

from collections.abc import Callable, Hashable
from typing import Any

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt.reading.files.records import short_name
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ordering import OrderedEpisode, sorted_dict
from rllib_ckpt.serving.observations import ByAgent, Step
from rllib_ckpt.serving.saved_networks import acting_ids, rebuilding
from rllib_ckpt.serving.stacks import new_networks, new_pipelines
from rllib_ckpt.serving.stacks.new_acting import forward
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.state.devices import Device, to_device


def agents_known_to(checkpoint: Checkpoint) -> set[Hashable]:
    """Returns those that its pipelines have spaces for, if these are multi-agent ones."""
    saved = checkpoint.env_to_module
    if not saved or "AgentToModuleMapping" not in [short_name(c.cls) for c in saved.connectors]:
        return set()
    return set(getattr(saved.observation_space, "spaces", ()))


def has_users_connectors(checkpoint: Checkpoint) -> bool:
    both = filter(None, (checkpoint.env_to_module, checkpoint.module_to_env))
    return not all(is_rllibs(each.cls) for saved in both for each in saved.connectors)


class JointActor:
    """Acts for all agents of an episode at once, as a MultiAgentEnvRunner does.

    The agents share the two pipelines and one episode, so a connector sees all of them. A module
    is built and proven when it first gets an agent, as a league has many.
    """

    def __init__(self, checkpoint: Checkpoint, device: Device) -> None:
        self._checkpoint, self._device = checkpoint, device
        with rebuilding(checkpoint, "the connectors"):
            first = acting_ids(checkpoint)[0]
            self._to_module, self._to_env = new_pipelines.build_both(checkpoint, first, device)
            own = new_networks.own_multi_module(checkpoint)
            self.network = MultiRLModule() if own is None else to_device(own, device)
        checkpoint.require_settings("config={...} (--config KEY=VALUE)")
        self.action_spaces = dict(self._to_module.input_action_space.spaces)
        self._shared: dict[str, Any] = {}

    def begin(
        self, name: str, first: Step, seat: Callable[[Hashable, MultiAgentEpisode], str]
    ) -> None:
        """Starts an episode. `seat` names each agent's module once, and gets it from `module`."""
        self._episode = episode = OrderedEpisode(
            observation_space=dict(self._to_module.input_observation_space.spaces),
            action_space=self.action_spaces,
            agent_to_module_mapping_fn=seat,
        )
        episode.id_ = name
        episode.add_env_reset(observations=first.observations, infos=first.infos)
        episode.agent_episodes = sorted_dict(episode.agent_episodes)
        self._latest = {Columns.OBS: first.observations, Columns.INFOS: first.infos}

    def act(self, explore: bool) -> ByAgent:
        """Returns the env's action for each agent whose turn it is."""
        outputs: dict[str, Any] = {}
        if inputs := self._inputs(explore):
            steps = self._checkpoint.counters.get("num_env_steps_sampled", 0)
            outputs = forward(self.network, inputs, explore, steps)
            outputs = self._to_env(batch=outputs, **self._context(explore))
        self._actions = outputs.pop(Columns.ACTIONS, [{}])[0]
        for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, [self._actions])[0]
        self._extras: dict[Hashable, dict[str, Any]] = {}
        for column, (by_agent,) in outputs.items():
            for agent, value in by_agent.items():
                self._extras.setdefault(agent, {})[column] = value
        return dict(for_env)

    def observe(self, step: Step, others: ByAgent, explore: bool) -> None:
        """Adds a step, in which the env was sent the actions `others` in place of ours."""
        episode, actions = self._episode, {**self._actions, **others}
        episode.add_env_step(
            step.observations,
            actions,
            step.rewards,
            step.infos,
            terminateds=step.terminateds,
            truncateds=step.truncateds,
            extra_model_outputs=self._extras,
        )
        columns = Columns.OBS, Columns.REWARDS, Columns.TERMINATEDS, Columns.TRUNCATEDS
        self._latest = dict(zip((*columns, Columns.INFOS), step, strict=True))
        self._latest[Columns.ACTIONS] = actions
        if episode.is_done:  # at which a connector may forget it
            episode.agent_episodes = {a: e for a, e in episode.agent_episodes.items() if len(e)}
            self._inputs(explore)

    def _inputs(self, explore: bool) -> dict[str, Any]:
        self._shared["vector_env_episodes_map"] = {}
        latest = {column: [value] for column, value in self._latest.items()}
        return self._to_module(batch={}, **self._context(explore), **latest)

    def _context(self, explore: bool) -> dict[str, Any]:
        return {
            "rl_module": self.network,
            "episodes": [self._episode],
            "explore": explore,
            "shared_data": self._shared,
        }

    def module(self, module_id: str) -> Any:
        if module_id not in self.network:
            module = new_networks.proven_module(self._checkpoint, module_id)
            self.network.add_module(module_id, to_device(module, self._device))
            self.network.framework = "torch"  # though a heuristic has none
        return self.network[module_id]
