"""Measuring one policy against a fixed opponent: who that is, and which sides the policy takes.

A side is one agent, or a team.
"""

import copy
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_ckpt.errors import UsageError
from rllib_ckpt.evaluation import envs
from rllib_ckpt.evaluation.task import Evaluated, evaluated
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import Env, agents_of
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.observations import flat_size
from rllib_ckpt.serving.opening import trained_ids
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.serving.saved_networks import acting_ids
from rllib_ckpt.storage.location import CheckpointPath, locate
from rllib_ckpt.storage.names import is_rllib_file, is_segment

RANDOM = "random"
Side = tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True)
class Saved:
    """One policy of a checkpoint whose files have been read."""

    run: Evaluated
    policy_id: str


@dataclasses.dataclass(frozen=True)
class Opponent:
    name: str
    player: Saved | Policy | Callable[[Any], Any] | None  # None plays at random


OpponentChoice = CheckpointPath | Policy | Callable[[Any], Any] | Opponent


class Scripted:
    """A function from an observation to an action, in a `Policy`'s place."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def act(self, obs: Any, explore: bool, reward: float, info: Any = None) -> Any:
        return self._function(obs)

    def reset(self) -> None:
        """Does nothing, as it has no past that we know of."""


class RandomMoves(Scripted):
    """Moves at random, and legally if the observation has a mask, so as not to forfeit the game."""

    def __init__(self, space: Space) -> None:
        super().__init__(self._draw)
        self.space = copy.deepcopy(space)  # the env's generator stays its own

    def _draw(self, obs: Any) -> Any:
        space = self.space
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return space.sample()
        sizes = ops.choices(space)
        named = obs.items() if isinstance(obs, Mapping) else ()
        masks = [v for k, v in named if "mask" in str(k) and np.size(v) == sizes.sum()]
        if not masks:
            return space.sample()
        parts = np.split((np.ravel(masks[0]) > 0).astype(np.int8), np.cumsum(sizes)[:-1])
        if isinstance(space, spaces.Discrete):
            return space.sample(parts[0])
        return space.sample(tuple(parts))


def find(given: OpponentChoice, run: Evaluated, policy_id: str | None) -> Opponent:
    """Finds the opponent in the open checkpoint. The result outlasts the pruning of its files."""
    checkpoint = run.checkpoint
    if isinstance(given, Opponent):
        return given
    if isinstance(given, Policy):
        return Opponent("the given policy", given)
    if callable(given):
        return Opponent(getattr(given, "__name__", type(given).__name__), given)
    if isinstance(given, str) and given in checkpoint.modules:
        return _saved(run, given)
    if given == RANDOM:
        return Opponent("random moves", None)
    path, its_id = _path_and_id(given, checkpoint)
    with newest.opened(path, buffers=False) as source:
        other = eras.read(source, trusted=checkpoint.folder.trusted, optimizers=False)
        trained = trained_ids(other)
        if len(trained) == 2:  # two roles, of which the opponent has the one that is left
            trained = [each for each in trained if each != policy_id]
        its_id = its_id or (trained[0] if len(trained) == 1 else None)
        if its_id is None or its_id not in other.modules:
            raise UsageError(
                f"Name one of the opponent's policies {sorted(other.modules)}, as in "
                f"{path}:{next(iter(other.modules), 'ID')}."
            )
        return _saved(evaluated(other), its_id)


def sides_of(
    run: Evaluated, policy_id: str, env: Env, given: Iterable[Hashable] | None
) -> list[Side]:
    """Returns the `given` side, or those of the run, or else the one that alone fits its spaces."""
    # RLlib's PettingZoo wrappers have a set's order.
    agents = sorted(agents_of(envs.multi_agent_layer(env)), key=str)
    if len(agents) < 2:
        raise UsageError(
            "An opponent needs a multi-agent env with at least two `possible_agents`, and this one "
            f"has {agents or 'none'}."
        )
    if given is not None:
        is_several = isinstance(given, Iterable) and not isinstance(given, str)
        names = set(map(str, given if is_several else [given]))
        named = tuple(agent for agent in agents if str(agent) in names)
        if len(named) == len(names) and 0 < len(named) < len(agents):
            return [named]
        raise UsageError(f"side (--side) must be some of the agents {agents}, not {sorted(names)}.")
    checkpoint, had = run.checkpoint, None
    if only_policy(checkpoint) is None:
        had = run.seating.sides(policy_id, agents)
    if proper := [side for side in had or () if 0 < len(side) < len(agents)]:
        return sorted(proper, key=str)
    module, fits = checkpoint.modules[policy_id], {}
    for agent in agents:  # the actions count first, as a connector may resize the observations
        acts_alike = envs.space_of(env, agent, "action") == module.action_space
        size = flat_size(envs.space_of(env, agent, "observation"))
        fits[agent] = acts_alike, size == flat_size(module.observation_space)
    fitting = tuple(agent for agent in agents if fits[agent] == max(fits.values()))
    if len(fitting) == 1:
        return [fitting]
    is_known = had is not None or only_policy(checkpoint) is not None
    if is_known and len(agents) == 2:  # it has played both, or is a league's member out of play
        return [(agent,) for agent in fitting]
    problem = f"{checkpoint.folder} does not tell which of {agents} are the side of {policy_id!r}."
    advice = "side=[...] (--side AGENT, once for each agent of a team)"
    if is_known or callable(run.seating.function):
        raise UsageError(f"{problem} Pass {advice}.")
    raise run.seating.refusal(f"{problem} Its policy_mapping_fn may.", advice)


def only_policy(checkpoint: Checkpoint) -> str | None:
    """Returns the run's one policy, if any. The old stack may have saved only the trained ones."""
    had = fields_of(checkpoint.state.get("worker")).get("policy_ids") or ()
    acting = acting_ids(checkpoint)
    return acting[0] if len(acting) == 1 and len(had) <= 1 else None


def read_ahead(checkpoint: Checkpoint) -> None:
    """Reads its files. An agent's policy is built when it first acts, maybe after their pruning."""
    folder = checkpoint.folder
    for name in folder.names:
        is_unused = is_segment(name) or name.endswith(("replay_buffer.pkl", ".is_checkpoint"))
        if is_rllib_file(name) and not is_unused:
            folder[name]


def _saved(run: Evaluated, policy_id: str) -> Opponent:
    read_ahead(run.checkpoint)
    return Opponent(f"{policy_id} of {run.checkpoint.folder}", Saved(run, policy_id))


def _path_and_id(given: Any, checkpoint: Checkpoint) -> tuple[CheckpointPath, str | None]:
    """Splits `PATH` or `PATH:ID`."""
    if not isinstance(given, str | os.PathLike) or locate(given).exists():
        return given, None
    path, _, policy_id = os.fspath(given).rpartition(":")
    if path and locate(path).exists():
        return path, policy_id
    raise UsageError(
        f"There is no opponent {os.fspath(given)!r}. Give {RANDOM!r}, one of the policies "
        f"{sorted(checkpoint.modules)}, or a checkpoint as PATH or PATH:ID."
    )
