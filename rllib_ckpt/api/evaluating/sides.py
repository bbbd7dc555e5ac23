"""The sides that a policy takes in turn against an opponent. A side is one agent, or a team."""

import re
import warnings
from collections.abc import Hashable

import gymnasium as gym

from rllib_ckpt.api import mapping
from rllib_ckpt.api.evaluating import envs
from rllib_ckpt.errors import UsageError, printable
from rllib_ckpt.reading.view import Checkpoint, Module
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.serving.networks import trained_ids

Side = tuple[Hashable, ...]


def sides_of(checkpoint: Checkpoint, policy_id: str, env: Env) -> list[Side]:
    """Those that it had in training, if the mapping function tells. Else all that it fits."""
    agents = sorted(envs.agents_of(env), key=str)  # RLlib's PettingZoo wrappers have a set's order
    if len(agents) < 2:
        raise UsageError(
            "An opponent needs a multi-agent env with at least two `possible_agents`, and this one "
            f"has {agents or 'none'}."
        )
    if mapped := mapping.sides_played(checkpoint, policy_id, agents):
        return mapped
    if policy_id in agents:
        return [(policy_id,)]
    teams = _teams(agents)
    if policy_id in teams:
        return [teams[policy_id]]
    module = checkpoint.modules[policy_id]
    fits = {side: min(_fit(module, env, agent) for agent in side) for side in teams.values()}
    sides = [side for side, fit in fits.items() if fit == max(fits.values())]
    if len(sides) > 1 and len(trained_ids(checkpoint)) > 1 and not checkpoint.folder.trusted:
        message = (
            f"The run trains several policies, and {policy_id!r} is assumed to play every side. To "
            "give it only those that it had in training, pass trusted=True (--trusted)."
        )
        warnings.warn(printable(message), stacklevel=2)
    return sides


def _teams(agents: list[Hashable]) -> dict[Hashable, Side]:
    """By PettingZoo's way to name them: red_0 and red_1 against blue_0. Or each on its own."""
    teams: dict[Hashable, Side] = {}
    for agent in agents:
        name = re.sub(r"_\d+$", "", str(agent))
        teams[name] = (*teams.get(name, ()), agent)
    return teams if len(teams) > 1 else {agent: (agent,) for agent in agents}


def _fit(module: Module, env: Env, agent: Hashable) -> tuple[bool, bool]:
    """Of its actions, and of its observations, whose size a connector may have changed."""
    actions, observations = (envs.space_of(env, agent, of) for of in ("action", "observation"))
    return actions == module.action_space, _size(observations) == _size(module.observation_space)


def _size(space: object) -> int | None:
    try:
        return gym.spaces.flatdim(space)  # type: ignore[arg-type]
    except (NotImplementedError, ValueError):  # an unknown space, or one of no fixed size
        return None
