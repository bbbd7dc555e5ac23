"""Real observations for an export or a pin: the caller's, the env's or the checkpoint's."""

import contextlib
import copy
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces

from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.evaluation import atari, envs
from rllib_ckpt.evaluation.episodes import play
from rllib_ckpt.evaluation.players import Opponent, Players
from rllib_ckpt.evaluation.task import atari_wrapping, recipe_of
from rllib_ckpt.evaluation.wrapping import Wrapping
from rllib_ckpt.serving.building import Loaded
from rllib_ckpt.serving.export.proof import ROWS, Observed, invented
from rllib_ckpt.serving.observations import conform, split
from rllib_ckpt.verification.process import forking

_FROM_ENV, _EPISODE_STEPS, _MOST_GIVEN = 128, 64, 4096


def observed(loaded: Loaded, given: Iterable[Any] | None) -> list[Observed]:
    """Returns the `given` observations, or else the env's or the checkpoint's, and invented ones.

    Those reach further into the space, and give away no data. The user's network may refuse them.
    """
    actor, space = loaded.actor, loaded.actor.observation_space
    if given is not None:
        is_batch = isinstance(given, Mapping) or not isinstance(given, Iterable)
        if isinstance(space, spaces.Tuple) and isinstance(given, tuple):  # one array for each part
            is_batch = not all(isinstance(each, tuple | list) for each in given)
        rows = enumerate(itertools.islice(split(given) if is_batch else given, _MOST_GIVEN))
        found = Observed([conform(obs, space, f"observations[{at}]") for at, obs in rows], "given")
        if not found.steps:
            raise UsageError("observations is empty. Give at least one, or None.")
        if actor.has_users_code:
            return [found]
    elif not (found := Observed(_from_env(loaded), "the env's")).steps:
        found = Observed(_from_probe(loaded), "the checkpoint's")
    problem = "The policy fails on invented observations, and no real ones are at hand"
    try:
        with explained(problem, "Pass some as observations=[...], or let it make its env."):
            made_up = invented(space)
            for batch in made_up.batches(ROWS, 1):
                actions, _ = actor.step(copy.deepcopy(batch), [0.0] * ROWS, False)
                tree.map_structure(np.asarray_chkfinite, actions)
    except CheckpointError:
        if not found.steps:
            raise
        return [found]
    return [found, made_up] if found.steps else [made_up]


class _Onlooker(Players):
    """Lets every agent move at random, and notes the observations that the policy takes."""

    def __init__(self, wrapping: Wrapping, loaded: Loaded, seen: list[Any]) -> None:
        super().__init__(wrapping, loaded.actor, Opponent("random moves", None), sides=[()])
        self._seen = seen

    def act(self, agent: Hashable, obs: Any, explore: bool, reward: float) -> Any:
        with contextlib.suppress(UsageError):  # it is for another kind of agent
            self._seen.append(conform(obs, self._own.observation_space))
        return super().act(agent, obs, explore, reward)


def _from_env(loaded: Loaded) -> list[Any]:
    """Plays Gymnasium's own envs here. Any other may have side effects, and so plays in a fork."""
    name = loaded.checkpoint.config.get("env")
    creator = envs.registered_env(name) if isinstance(name, str) else None
    entry = getattr(gym.registry.get(name), "entry_point", "") if isinstance(name, str) else ""
    if not creator and str(entry).startswith(("gymnasium.envs.", "ale_py.")):
        return _played(loaded)

    def apart() -> list[Any]:
        envs.registered_env = {name: creator}.get  # type: ignore[assignment]  # Ray is out of reach
        return _played(loaded)

    return forking.isolated(apart, lambda why: []) if forking.is_possible() else []


def _played(loaded: Loaded) -> list[Any]:
    checkpoint, recipe, seen = loaded.checkpoint, recipe_of(loaded.checkpoint), list[Any]()
    # It may need trust, or fail on a random move.
    with contextlib.suppress(Exception), envs.opened(recipe, None, renders=False) as env:
        env = atari.with_atari_wrappers(env, atari_wrapping(checkpoint), recipe.env_config)
        players = _Onlooker(wrapping := Wrapping(checkpoint.normalizers(), env), loaded, seen)
        for seed in range(_FROM_ENV):
            play(wrapping, players, seed, False, _EPISODE_STEPS, show=lambda: None)
            if not 0 < len(seen) < _FROM_ENV:
                break
    return seen[:_FROM_ENV]


def _from_probe(loaded: Loaded) -> list[Any]:
    """Returns the rows of a train batch that it holds, if at most a flattening has changed them."""
    checkpoint, policy_id = loaded.checkpoint, loaded.source["policy_id"]
    space: Any = loaded.actor.observation_space
    probe = checkpoint.extras["probes"].get(policy_id) if checkpoint.extras else None
    if not probe or not probe["real"] or checkpoint.filters(policy_id):
        return []
    rows = probe["inputs"].get("obs")
    if "state_in" in probe["inputs"]:  # sequences, whose ends are padding
        rows = tree.map_structure(lambda each: each[:, 0], rows)
    with contextlib.suppress(Exception):
        if isinstance(rows, np.ndarray) and rows.shape[1:] != space.shape:
            flat = rows.reshape(len(rows), spaces.flatdim(space))
            rows = [spaces.unflatten(space, row) for row in flat]
        return [conform(row, space) for row in split(rows)]
    return []
