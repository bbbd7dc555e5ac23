"""Which agent a module plays. The new stack keeps spaces and filters by agent, not by module."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import tree
from ray.rllib.connectors.env_to_module import (
    AgentToModuleMapping,
    EnvToModulePipeline,
    MeanStdFilter,
)
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.view import Checkpoint


def choose_agent(
    checkpoint: Checkpoint, policy_id: str, agent_id: Hashable, pipeline: EnvToModulePipeline
) -> Any:
    """The agent whose observations `pipeline` is to handle, or None in a single-agent run."""
    mappers = pipeline[AgentToModuleMapping]
    if not mappers:
        return None
    agents = list(pipeline.input_observation_space.spaces)
    if agent_id is not None:
        named = [agent for agent in agents if str(agent) == str(agent_id)]
        if not named:
            raise UsageError(f"There is no agent {agent_id!r}. The agents: {agents}.")
        return named[0]

    module, seen = checkpoint.modules[policy_id], mappers[0]
    fitting = [
        agent
        for agent in agents
        if seen.input_observation_space[agent] == module.observation_space
        and seen.input_action_space[agent] == module.action_space
    ] or agents
    fitting = _mapped(checkpoint, policy_id, fitting) or fitting
    if _treated_alike(fitting, pipeline):
        return fitting[0]
    namesakes = [agent for agent in fitting if _ending(agent) == _ending(policy_id)]
    # A trusted mapping has had its say, and left several.
    if len(namesakes) == 1 and not callable(checkpoint.config.get("policy_mapping_fn")):
        checkpoint.assumed.append(
            f"each agent has its own filter or spaces, and by its name {policy_id!r} is assumed to "
            f"play agent_id={namesakes[0]!r}"
        )
        return namesakes[0]
    raise UsageError(
        f"The agents {fitting} each have their own filter or spaces, and any could be the one "
        f"that {policy_id!r} is to play. Give agent_id (--agent on the command line)."
    )


def _mapped(checkpoint: Checkpoint, policy_id: str, agents: list[Any]) -> list[Any]:
    """Those that the run's own mapping gives to the module. It is callable only if trusted."""
    mapping: Any = checkpoint.config.get("policy_mapping_fn")
    try:
        return [agent for agent in agents if mapping(agent, MultiAgentEpisode()) == policy_id]
    except Exception:  # it is a record, or it needs a real episode
        return []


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


def _ending(name: object) -> str:
    """What "p1", "agent_1" and 1 have in common, or "red" and "red_policy"."""
    number = re.search(r"\d+$", str(name))
    return number[0] if number else re.sub("(?i)policy|agent|module|[_-]", "", str(name))
