"""What an export takes from the run's env: real observations, and the task to play the file on."""

import contextlib
import copy
import dataclasses
import itertools
import json
import posixpath
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces

from rllib_ckpt import credentials, schema
from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.evaluation import env_state, envs
from rllib_ckpt.evaluation.episodes import play
from rllib_ckpt.evaluation.opponents import only_policy
from rllib_ckpt.evaluation.players import Opponent, Players
from rllib_ckpt.evaluation.task import Evaluated, atari_wrapping, evaluated, recipe_of
from rllib_ckpt.evaluation.wrapping import Wrapping
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.wrappers import is_wrapper
from rllib_ckpt.serving.as_json import encode
from rllib_ckpt.serving.building import Loaded
from rllib_ckpt.serving.export.plain import LocalPaths
from rllib_ckpt.serving.export.proof import ROWS, Observed, invented
from rllib_ckpt.serving.observations import conform, split
from rllib_ckpt.serving.opening import Seating
from rllib_ckpt.serving.stacks.new_acting import agents_known_to
from rllib_ckpt.serving.stock_classes import real
from rllib_ckpt.verification.process import forking

_FROM_ENV, _EPISODE_STEPS, _MOST_GIVEN = 128, 64, 4096
# A file goes to strangers. Any longer or other text may be a path, an address or a secret.
_WORDS, _MOST_CHARACTERS = re.compile(r"[\w +-]{0,30}"), 4096
_NOTE = re.compile(
    rf"{_WORDS.pattern}|v?\d+(\.\d+){{1,2}}|[0-9a-f]{{40}}"
)  # or a version or a commit
_PRIVATE = re.compile(r"(?i)(?<![a-z])(pw|user|host|port|login|e?mail)(?![a-z])|passw|token|secret")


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
        env = envs.with_atari_wrappers(env, atari_wrapping(checkpoint), recipe.env_config)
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


def about(loaded: Loaded, wrappers: bool | None) -> dict[str, Any]:
    """Returns the `source` and the `task` of a file's description."""
    checkpoint, source = loaded.checkpoint, dict(loaded.source)
    source["checkpoint"] = posixpath.basename(source.pop("path"))
    source["env"] = source["env"] and LocalPaths().in_text(source["env"])
    notes = source["metadata"] or {}
    source["metadata"] = {k: v for k, v in notes.items() if _is_public([k, v], _NOTE)}
    source = json.loads(json.dumps(source), object_hook=_without_path, parse_constant=str)
    own = fields_of(checkpoint.config.get("evaluation_config"))
    own = {key: own[key] for key in own.keys() & {"env", "env_config"}}  # the rest is the policy's
    config = checkpoint.config | {"evaluation_config": own}
    try:
        run = evaluated(dataclasses.replace(checkpoint, config=config))
        settings = run.checkpoint.config["env_config"]
    except CheckpointError:  # its curriculum needs trust
        run = Evaluated(checkpoint, Seating(checkpoint, None))
        settings = dict.fromkeys(recipe_of(checkpoint).env_config, ...)
    env = run.checkpoint.config.get("env")
    task = {
        "env": env and LocalPaths().in_text(envs.name_of_choice(env)),
        "env_config": _shipped(settings, checkpoint),
        "worker": run.worker,
        "state": {kind: _shipped(each, checkpoint) for kind, each in _changed(run).items() if each},
        "needs": sorted(env_state.needed_wrappers(run)),
        "normalizers": encode(checkpoint.normalizers()),
        "wrappers": bool(wrappers),
        "atari": atari_wrapping(checkpoint),
        **_seats(loaded, run),
    }
    return {"source": source, "task": task}


def _without_path(fields: dict[str, Any]) -> dict[str, Any]:
    """Cuts a parent's path, which may be in a bucket, to its last part."""
    return (
        fields | {"path": posixpath.basename(fields["path"])}
        if "iteration" in fields and "path" in fields
        else fields
    )


def _seats(loaded: Loaded, run: Evaluated) -> dict[str, Any]:
    """Returns the `agents` that it has played, and those that it is `only` for. None is any."""
    checkpoint, policy_id = loaded.checkpoint, loaded.source["policy_id"]
    played = [agent for agent, ids in run.seating.seats.items() if policy_id in ids]
    if sides := run.seating.sides(policy_id, sorted(agents_known_to(checkpoint), key=str)):
        played = sorted({str(agent) for side in sides for agent in side}) or played
    filters = checkpoint.filters(policy_id)
    own = filters.get(loaded.actor.agent_id)
    alike = [str(agent) for agent, each in filters.items() if own and each.is_like(own)]
    return {
        "agents": None if only_policy(checkpoint) else played,
        "only": alike if own and len(alike) < len(filters) else None,
    }


def _changed(run: Evaluated) -> dict[str, dict[str, Any]]:
    """Returns by class what the run had changed in the env. `...` stands for what is no data."""
    found: dict[str, dict[str, Any]] = {}
    if (set_up := env_state.set_up_of(run)) and not run.has_own_env:
        for key, pairs in set_up["given"].items():
            found[key.partition("/")[2]] = {name: given for name, (_, given) in pairs.items()}
    for key, entry in env_state.saved_entries(run).items():
        if is_wrapper(key) or not run.has_own_env:
            values = dict.fromkeys([*schema.names_in(entry), *entry["lost"]], ...)
            values |= {} if key.startswith("classes/") else env_state.data_in(run, entry)
            found.setdefault(key.partition("/")[2], {}).update(values)
    for kind, values in {} if run.has_own_env else env_state.listed_by(run).items():
        found.setdefault(kind, {}).update(values)
    return found


def _shipped(saved: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the values that are a few numbers and words, and the names of the others."""
    values = {}
    for name, value in saved.items():
        with contextlib.suppress(TypeError, CheckpointError, RecursionError):
            value = credentials.without(real(value, name, checkpoint), name)
            if _is_public([name, encode(value)], _WORDS):
                values[name] = value
    others = [LocalPaths().in_text(str(name)) for name in saved if name not in values]
    return {"values": encode(values), "withheld": others}


def _is_public(data: Any, allowed: re.Pattern[str]) -> bool:
    text = json.dumps(data, ensure_ascii=False)
    words = re.findall(r'"((?:[^"\\]|\\.)*)"', text)  # its keys too
    is_plain = all(map(allowed.fullmatch, words)) and not _PRIVATE.search(text)
    return is_plain and len(text) <= _MOST_CHARACTERS
