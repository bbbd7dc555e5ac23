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

import numpy as np
import tree
from gymnasium import spaces

from rllib_ckpt import credentials, schema
from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.evaluation import env_state, envs
from rllib_ckpt.evaluation.episodes import play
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
from rllib_ckpt.serving.stock_classes import real

_FROM_ENV, _EPISODE_STEPS, _MOST_GIVEN = 128, 64, 4096
# A file goes to strangers. Any longer or other text may be a path, an address or a secret.
_WORDS, _MOST_CHARACTERS = re.compile(r"[\w +-]{0,30}"), 4096


def observed(loaded: Loaded, given: Iterable[Any] | None) -> list[Observed]:
    """Returns the `given` observations, or else the env's or the checkpoint's, and invented ones.

    Those reach further into the space, and give away no data. The user's network may refuse them.
    """
    actor, space = loaded.actor, loaded.actor.observation_space
    if given is not None:
        is_batch = isinstance(given, Mapping) or not isinstance(given, Iterable)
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
    checkpoint, recipe, seen = loaded.checkpoint, recipe_of(loaded.checkpoint), list[Any]()
    # It may need trust or a server, or fail on a random move.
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
    source = json.loads(json.dumps(source), object_hook=_without_paths, parse_constant=str)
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
        "agents": [a for a, ids in checkpoint.seats().items() if source["policy_id"] in ids],
    }
    return {"source": source, "task": task}


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(path := fields.get("path"), str):  # a parent's, which may be in a bucket
        fields["path"] = posixpath.basename(path)
    return tree.map_structure(
        lambda x: LocalPaths().in_text(x) if isinstance(x, str) else x, fields
    )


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
            data = encode(value := credentials.without(real(value, name, checkpoint), name))
            texts = [each for each in tree.flatten(data) if isinstance(each, str)]
            if len(json.dumps(data)) <= _MOST_CHARACTERS and all(map(_WORDS.fullmatch, texts)):
                values[name] = value
    return {"values": encode(values), "withheld": sorted(map(str, saved.keys() - values.keys()))}
