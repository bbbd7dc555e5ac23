"""One agent out of several: which one a module plays, and whether its connectors need the others.

The new stack keeps spaces and filters by agent, not by module. And a policy is never given the
other agents' data. Reading a connector's code cannot tell whether it needs them, as it may also
treat each agent on its own. So copies are tried on random episodes where only the others differ.
"""

import copy
from collections.abc import Hashable
from typing import Any

import numpy as np
import tree
from gymnasium import spaces
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import (
    AgentToModuleMapping,
    EnvToModulePipeline,
    MeanStdFilter,
)
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files.records import short_name
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.serving.saved_networks import assume_alone
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.rng import rngs_preserved

_AGENT_STEPS, _LEAST_STEPS = 64, 4  # in one episode
_OWN_SEED, _OTHERS_SEEDS = 0, (1, 2)
# Shares of an array's largest value. Rounding depends on how many agents are in a batch.
_ROUNDING, _DRIFT = 1e-5, 0.2


def possible(
    checkpoint: Checkpoint, policy_id: str, agent_id: Hashable, pipeline: EnvToModulePipeline
) -> list[Any]:
    """Returns the agents that the module may play, which RLlib's connectors treat alike.

    In a single-agent run that is `[None]`.
    """
    mappers = pipeline[AgentToModuleMapping]
    if not mappers:
        return [None]
    agents = list(pipeline.input_observation_space.spaces)
    if agent_id is not None:
        named = [agent for agent in agents if str(agent) == str(agent_id)]
        if not named:
            raise UsageError(f"There is no agent {agent_id!r}. The agents: {agents}.")
        return named[:1]

    module, seen = checkpoint.modules[policy_id], mappers[0]
    fitting = [
        agent
        for agent in agents
        if seen.input_observation_space[agent] == module.observation_space
        and seen.input_action_space[agent] == module.action_space
    ] or agents
    fitting = _played(checkpoint, policy_id, fitting) or fitting
    if not _treated_alike(fitting, pipeline):
        raise _which(fitting, policy_id, "each have their own filter or spaces")
    return fitting


def _which(agents: list[Any], policy_id: str, difference: str) -> UsageError:
    return UsageError(
        f"The agents {agents} {difference}, and any could be the one that {policy_id!r} is to "
        "play. Give agent_id (--agent on the command line)."
    )


def _played(checkpoint: Checkpoint, policy_id: str, agents: list[Any]) -> list[Any]:
    """Asks the record of the run, and its mapping function, which is callable only if trusted."""
    seats, function = checkpoint.seats(), checkpoint.config.get("policy_mapping_fn")
    return [
        agent
        for agent in agents
        if policy_id in seats.get(str(agent), ()) or policy_id in modules_playing(function, agent)
    ]


def _treated_alike(agents: list[Any], pipeline: EnvToModulePipeline) -> bool:
    first = agents[0]
    for space in (pipeline.input_observation_space, pipeline.input_action_space):
        if any(space[agent] != space[first] for agent in agents):
            return False
    means = [
        [[stats.mean for stats in tree.flatten(c._filters[a].running_stats)] for a in agents]
        for c in pipeline[MeanStdFilter]
    ]
    return all(all(map(np.array_equal, each[0], other)) for each in means for other in each)


def refuse_readers(
    checkpoint: Checkpoint,
    network: MultiRLModule,
    policy_id: str,
    agents: list[Any],
    pipelines: tuple[ConnectorPipelineV2, ConnectorPipelineV2],
) -> None:
    """Raises if a connector of the user's needs other agents' data, or tells `agents` apart.

    `pipelines` are env-to-module and module-to-env. The first of `agents` is the one to play.
    """
    to_module, (agent_id, *others) = pipelines[0], agents
    if len(to_module.input_observation_space.spaces) < 2:
        return
    for pipeline in pipelines:
        is_to_module = isinstance(pipeline, EnvToModulePipeline)
        for at, connector in enumerate(pipeline.connectors):
            if is_rllibs(connector):
                continue
            # Those before it make its input. On the way to the env, the trial makes up actions.
            chain = pipeline.connectors[: at + 1] if is_to_module else [connector]
            trial = _Trial(chain, to_module, network, policy_id, agent_id, not is_to_module)
            is_per_agent = type(connector).__call__ is SingleAgentObservationPreprocessor.__call__
            reads = False if is_per_agent else trial.reads_others()
            if reads:
                raise CheckpointError(
                    f"The connector {short_name(connector)} of {checkpoint.folder} reads other "
                    f"agents' observations or actions for agent {agent_id!r}. A loaded policy is "
                    "given only its own agent's, so its actions would be wrong. `evaluate` plays "
                    "all agents together. To serve one, have the env put that data into each "
                    "agent's observation."
                )
            if reads is None:
                assume_alone(checkpoint, connector)
            if any(map(trial.tells_from, others)):
                raise _which(agents, policy_id, f"differ for {short_name(connector)}")


class _Trial:
    """Plays random episodes on copies of some connectors."""

    def __init__(
        self,
        connectors: list[ConnectorV2],
        to_module: ConnectorPipelineV2,
        network: MultiRLModule,
        policy_id: str,
        agent_id: Hashable,
        takes_actions: bool,
    ) -> None:
        self.connectors, self.network, self.takes_actions = connectors, network, takes_actions
        self.policy_id, self.agent_id = policy_id, agent_id
        self.others_module = "other_agents"
        self.observation_spaces = dict(to_module.input_observation_space.spaces)
        self.action_spaces = dict(to_module.input_action_space.spaces)
        self.steps = max(_LEAST_STEPS, _AGENT_STEPS // len(self.observation_spaces))

    def reads_others(self) -> bool | None:
        """Returns None if the trial cannot tell."""
        alone = self._results(others_seed=None, seeds=(0, 0, 1))
        first, second = (self._results(others_seed, seeds=(0,)) for others_seed in _OTHERS_SEEDS)
        if first is None or second is None:
            if self.others_module == self.policy_id:
                return None
            self.others_module = self.policy_id  # it may know only the run's own modules
            return self.reads_others()
        if alone is None:
            return True
        if _same(alone[0], first[0]) and _same(alone[0], second[0]):
            return False
        if not _same(alone[0], alone[1]):  # it learns as it goes
            if _same(first, second):
                return False
            # One such as a shared normaliser only drifts with the others.
            return None if _same(first, second, tolerance=_DRIFT) else True
        # The others' mere presence shifts the draws of one that adds noise.
        is_random = not _same(alone[0], alone[2])
        return not (is_random and _same(first, second))

    def tells_from(self, other: Hashable) -> bool:
        """Whether the same episode gives something else if that agent plays it."""
        swapped = copy.copy(self)
        swapped.agent_id = other
        return not _same(self._results(None, seeds=(0,)), swapped._results(None, seeds=(0,)))

    def _results(self, others_seed: int | None, seeds: tuple[int, ...]) -> list[Any] | None:
        """Plays the same episode on one copy, once per seed of the process's generators."""
        try:
            connectors, results = copy.deepcopy(self.connectors), []
            for seed in seeds:
                with rngs_preserved(seed):
                    results.append(self._play(connectors, others_seed))
        except Exception:  # it misses the others, or cannot do with random observations
            return None
        return results

    def _play(self, connectors: list[ConnectorV2], others_seed: int | None) -> list[Any]:
        """Returns what the connectors give our agent at each step. Without a seed it is alone."""
        agents = [self.agent_id] if others_seed is None else list(self.observation_spaces)
        draws = {agent: self._draws(agent, others_seed) for agent in agents}
        episode = MultiAgentEpisode(
            id_="trial",
            observation_space={agent: self.observation_spaces[agent] for agent in agents},
            action_space={agent: self.action_spaces[agent] for agent in agents},
            agent_to_module_mapping_fn=lambda agent, *_: (
                self.policy_id if agent == self.agent_id else self.others_module
            ),
        )
        shared: dict[str, Any] = {}
        context = {
            "rl_module": self.network,
            "explore": False,
            "shared_data": shared,
            "metrics": None,
        }
        results = []
        for t in range(self.steps):
            obs, actions, rewards = ({a: draws[a][t][i] for a in agents} for i in range(3))
            if t:
                episode.add_env_step(obs, actions, rewards)
            else:
                episode.add_env_reset(observations=obs)
            batch: dict[str, Any] = {}
            if self.takes_actions:
                for agent, own in episode.agent_episodes.items():
                    action = copy.deepcopy(draws[agent][t + 1][1])
                    ConnectorV2.add_batch_item(batch, Columns.ACTIONS, action, own)
            for connector in connectors:
                batch = connector(batch=batch, episodes=[episode], **context)
            observation = episode.agent_episodes[self.agent_id].get_observations(-1)
            results.append(copy.deepcopy((observation, self._own_part(batch))))
        return results

    def _draws(self, agent: Hashable, others_seed: int | None) -> list[tuple[Any, Any, float]]:
        """Draws each step's observation, and the action and the reward that led to it."""
        is_own = others_seed is None or agent == self.agent_id
        seed = [_OWN_SEED] if is_own else [others_seed, list(self.observation_spaces).index(agent)]
        rng = np.random.default_rng(np.array(seed))
        observations = _seeded(self.observation_spaces[agent], rng)
        actions = _seeded(self.action_spaces[agent], rng)
        steps = range(self.steps + 1)
        return [(observations.sample(), actions.sample(), float(rng.normal())) for _ in steps]

    def _own_part(self, batch: dict[str, Any]) -> Any:
        """A batch is by column and then by episode, agent and module, until it is by module."""
        if self.policy_id in batch:
            return batch[self.policy_id]
        key = "trial", self.agent_id, self.policy_id
        return {
            column: items.get(key) if isinstance(items, dict) else items
            for column, items in batch.items()
            if not isinstance(items, dict) or key in items
        }


def _seeded(space: spaces.Space, rng: np.random.Generator) -> spaces.Space:
    space = copy.deepcopy(space)
    space.seed(int(rng.integers(2**31)))
    return space


def _same(first: Any, second: Any, tolerance: float = _ROUNDING) -> bool:
    return not compare(first, second, tolerance=tolerance)
